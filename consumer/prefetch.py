"""One cursor's batches, in order. A thread reads the next file ahead and deletes the passed ones."""

import logging
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..common.errors import DamagedFileError, QueueError
from ..common.filesystem import remove
from ..common.format.files import FileFormat
from ..common.protocol.cursors import batches_in_file
from ..common.protocol.directory import GONE, Backoff, FileId
from .device import Batch, Column, Device
from .session import QueueSession

log = logging.getLogger("batchspool")

FILES_HELD = 2
"""The file in use and the one read ahead."""
MAX_FAILURES = 3


class Share(NamedTuple):
    """This cursor's batches of one file."""

    first: int
    last: int
    columns: list[Column]


_NO_SHARE = Share(0, -1, [])


class Prefetcher:
    def __init__(
        self, session: QueueSession, device: Device, split: str, batches: range, controls: Mapping[str, Any]
    ) -> None:
        self.next_batch = batches.start
        self._session, self._device, self._stride = session, device, batches.step
        self._pace = session.pace
        self._format = FileFormat.of(session.bind())
        self._cursor, self._entry = session.open_cursor(split, batches, controls)
        self._next_to_read = batches.start
        self._shares: deque[Share] = deque()  # The thread adds and removes; the trainer only looks.
        self._share = _NO_SHARE
        self._failures = 0
        self._error: BaseException | None = None
        self._closed = False
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._blocked: Backoff | None = None  # Paces the thread while the trainer waits for it.
        self._listed: set[str] = set()
        self._thread = threading.Thread(target=self._run, name=f"batchspool-{split}", daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def take(self) -> Batch:
        """Return the next batch, blocking for it. If this raises, the position has not moved."""
        index = self.next_batch
        if index > self._share.last:
            self._share = self._await_share()
        first, last, columns = self._share
        row = (index - first) // self._stride
        batch = {name: convert(batches[row]) for name, convert, batches in columns}
        self.next_batch = index + self._stride
        self._pace.batches += 1
        if index == last:
            self._wake.set()
        return batch

    def close(self, *, keep_cursor: bool = False) -> None:
        self._closed = True
        self._wake.set()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=5)
        self._share = _NO_SHARE
        self._shares.clear()
        if not keep_cursor:
            self._session.close_cursor(self._entry)

    def _file_of(self, batch: int) -> FileId:
        return FileId(self._cursor.split, batch // self._format.num_batches, self._cursor.tag)

    def _await_share(self) -> Share:
        with self._pace:
            if share := self._share_within(0):
                return share
            self._blocked = Backoff(longest_s=self._session.longest_pause_s)
            self._wake.set()
            try:
                if share := self._share_within(0.1):
                    return share
                with self._session.waiting(self._file_of(self.next_batch)) as monitor:
                    while not share:
                        monitor.check()
                        share = self._share_within(0.1)
                    return share
            finally:
                self._blocked = None

    def _share_within(self, timeout_s: float) -> Share | None:
        with self._changed:
            while True:
                for share in self._shares:
                    if share.first == self.next_batch:
                        return share
                if self._error is not None:
                    raise self._error
                if self._closed:
                    raise QueueError("the consumer was closed")
                if not timeout_s or not self._changed.wait(timeout_s):
                    return None

    def _run(self) -> None:
        ahead = Backoff(longest_s=1)
        try:
            while True:
                self._wake.clear()
                closing = self._closed
                self._release_passed()
                if closing:
                    return
                if len(self._shares) >= FILES_HELD or self._next_to_read >= self._cursor.stop:
                    self._wake.wait()
                elif self._read_next():
                    ahead.reset()
                else:
                    self._wake.wait((self._blocked or ahead).next_s())
        except BaseException as error:
            with self._changed:
                queue = self._session.queue
                self._error = queue.unusable(error) if isinstance(error, OSError) else error
                self._changed.notify()

    def _release_passed(self) -> None:
        position, passed = self.next_batch, []
        with self._changed:
            while self._shares and self._shares[0].last < position:
                passed.append(self._file_of(self._shares.popleft().first))
        if passed:
            # The cursor moves first: of two consumers that pass a file together, one sees both gone.
            self._cursor = self._cursor._replace(next_batch=position)
            self._session.move_cursor(self._cursor, self._entry)
            self._session.release(passed)

    def _read_next(self) -> bool:
        """Read the next file if it is there and sound."""
        queue, per_file = self._session.queue, self._format.num_batches
        file = self._file_of(self._next_to_read)
        if file.name not in self._listed:  # One listing serves for a whole backlog.
            self._listed = set(queue.names(file.split))
            if file.name not in self._listed:
                return False
        self._listed.remove(file.name)
        batches = batches_in_file(self._next_to_read, self._stride, self._cursor.stop, per_file)
        start = file.file_idx * per_file
        within = range(batches.start - start, batches.stop - start, batches.step)
        try:
            tensors = self._format.read(queue.path(file), file, within)
        except DamagedFileError as error:
            self._discard(file, error)
            return False
        except OSError as error:
            if error.errno in GONE:
                return False
            raise
        self._failures = 0
        self._session.counts.update(files_read=1, bytes_read=sum(tensor.nbytes for tensor in tensors))
        self._next_to_read = batches[-1] + self._stride
        share = Share(batches.start, batches[-1], self._device.columns(self._format.fields, tensors))
        with self._changed:
            self._shares.append(share)
            self._changed.notify()
        return True

    def _discard(self, file: FileId, error: DamagedFileError) -> None:
        path = self._session.queue.path(file)
        self._session.counts["damaged_files"] += 1
        self._failures += 1
        if self._failures >= MAX_FAILURES:
            raise DamagedFileError(
                f"{path} was damaged {MAX_FAILURES} times in a row: {error}. Check the disk, and "
                "that nothing but batchspool writes to the queue."
            )
        log.warning("%s is damaged (%s); it will be built again.", path, error)
        remove(path)
