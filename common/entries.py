"""A process's own entries in the queue's private folders."""

import fcntl
import os
import threading
from contextlib import suppress

from .layout import GONE, QueueDir, remove

_held: set[int] = set()


def _drop_inherited_locks() -> None:
    # Otherwise a forked child, such as a DataLoader worker, would keep its dead parent "alive".
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


class Entry:
    """A small file named `<key>.<state>`: what changes is in the name, and the content is fixed.

    A change is then one rename, and one listing shows everybody's state even where file contents and
    attributes are cached. With `locked`, the file is held under flock for as long as it is shown.
    """

    def __init__(
        self, queue: QueueDir, folder: str, key: str, content: bytes, *, locked: bool = False
    ) -> None:
        self._queue, self._folder, self._key = queue, folder, key
        self._content, self._locked = content, locked
        self._mutex = threading.Lock()
        self._wanted: str | None = None
        self._shown: str | None = None
        self._descriptor: int | None = None
        self._closed = False

    def show(self, state: str, content: bytes | None = None) -> None:
        """Show a new state. If this raises `OSError`, a later `restore` catches up."""
        with self._mutex:
            if self._closed:
                return
            name = self._wanted = f"{self._key}.{state}"
            if content is not None:
                self._content, self._shown = content, None
            if self._shown is not None:
                try:
                    os.rename(self._path(self._shown), self._path(name))
                    self._shown = name
                    return
                except OSError as error:
                    if error.errno not in GONE:
                        raise
            self._write(name)

    def restore(self) -> None:
        """Put the entry back if it has vanished or fallen behind."""
        with self._mutex:
            if not self._closed and self._wanted and self._own_names() != [self._wanted]:
                self._write(self._wanted)

    def close(self, *, keep: bool = False) -> None:
        with self._mutex:
            self._closed = True
            if not keep:
                with suppress(OSError):
                    self._remove_all_but(None)
            self._hold(None)

    def _path(self, name: str) -> str:
        return self._queue.path(self._folder, name)

    def _own_names(self) -> list[str]:
        return [name for name in self._queue.names(self._folder) if name.startswith(f"{self._key}.")]

    def _remove_all_but(self, kept: str | None) -> None:
        for name in self._own_names():
            if name != kept:
                remove(self._path(name))

    def _write(self, name: str) -> None:
        self._queue.prepare()
        draft = self._queue.draft_path(self._key.partition(".")[0])
        try:
            with self._queue.create(draft) as file:
                file.write(self._content)
                file.flush()
                if self._locked:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.rename(draft, self._path(name))
                self._hold(os.dup(file.fileno()) if self._locked else None)
        finally:
            remove(draft)
        self._shown = name
        self._remove_all_but(name)

    def _hold(self, descriptor: int | None) -> None:
        if self._descriptor is not None:
            _held.discard(self._descriptor)
            os.close(self._descriptor)
        self._descriptor = descriptor
        if descriptor is not None:
            _held.add(descriptor)
