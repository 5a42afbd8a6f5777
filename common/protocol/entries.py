"""A process's own entries in the queue's private folders."""

import os
import threading
from collections.abc import Callable

from ..filesystem import lock, remove, replacing
from .directory import GONE, QueueDir

_held: set[int] = set()


def _drop_inherited_locks() -> None:
    # Otherwise a forked child, such as a DataLoader worker, would keep its dead parent "alive".
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


class Entry:
    """A small file named `<key>.<state>`: what changes is in the name, and the content is fixed.

    A change is then one rename, and one listing shows everybody's state even where file contents and
    attributes are cached. An entry never lists its folder, so its cost does not grow with the others.

    If `content` is a function, the file is held under flock for as long as it is shown, and the function is
    told whether that lock could be had.
    """

    def __init__(self, queue: QueueDir, folder: str, key: str, content: bytes | Callable[[bool], bytes]):
        self._queue, self._folder, self._key, self._content = queue, folder, key, content
        self._mutex = threading.Lock()
        self._wanted: str | None = None
        self._shown: str | None = None
        self._used: set[str] = set()  # Every name that may exist: a failed rename may have happened.
        self._descriptor: int | None = None
        self._closed = False

    def show(self, state: str, *, anew: bool = False) -> bool:
        """Show a new state, and return whether the file had to be written, as it is with `anew`.

        If this raises `OSError`, a later `show` or `restore` catches up.
        """
        with self._mutex:
            if self._closed:
                return False
            path = self._wanted = self._queue.path(self._folder, f"{self._key}.{state}")
            shown, self._shown = None if anew else self._shown, None
            if shown is not None:
                self._used.add(path)
                if _found(os.rename, shown, path):
                    self._shown, self._used = path, {path}
                    return False
            self._write(path)
            return True

    def restore(self) -> None:
        """Put the entry back if it has vanished or fallen behind."""
        with self._mutex:
            # Unlike `stat`, `utime` cannot be answered from an NFS client's cache.
            if not self._closed and self._wanted and not (self._shown and _found(os.utime, self._shown)):
                self._write(self._wanted)

    def close(self, *, keep: bool = False) -> None:
        with self._mutex:
            self._closed = True
            self._hold(None)  # First, since NFS only renames a file that is open.
            for path in () if keep else self._used:
                remove(path)

    def _write(self, path: str) -> None:
        if not _found(self._publish, path):
            self._queue.prepare()
            self._publish(path)
        for old in self._used - {path}:
            remove(old)
        self._shown, self._used = path, {path}

    def _publish(self, path: str) -> None:
        draft, content = self._queue.draft_path(self._key.partition(".")[0]), self._content
        with self._queue.create(draft) as file:
            with replacing(path, draft):
                locked = callable(content) and bool(lock(file))
                file.write(content(locked) if callable(content) else content)
                file.flush()
                self._used.add(path)
            self._hold(os.dup(file.fileno()) if locked else None)

    def _hold(self, descriptor: int | None) -> None:
        if self._descriptor is not None:
            _held.discard(self._descriptor)
            os.close(self._descriptor)
        self._descriptor = descriptor
        if descriptor is not None:
            _held.add(descriptor)


def _found(call: Callable[..., object], *paths: str) -> bool:
    """Make a call, and return False if something on its paths has vanished."""
    try:
        call(*paths)
    except OSError as error:
        if error.errno not in GONE:
            raise
        return False
    return True
