"""One cursor's batches, in order, and the position in a split that they move on.

A thread reads the next file ahead, and deletes the passed ones.
"""

import logging
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..common.errors import ConfigError, DamagedFileError, ExampleError, QueueError
from ..common.filesystem import remove
from ..common.format.collated import ERROR, StoredBatch
from ..common.format.files import FileFormat, join_rows
from ..common.protocol.cursors import Share
from ..common.protocol.directory import GONE, Backoff, FileId
from .device import Batch, Column, Device
from .session import QueueSession

log = logging.getLogger("batchspool")

FILES_HELD = 2
"""The file in use and the one read ahead."""
MAX_FAILURES = 3


class Chunk(NamedTuple):
    """The batches that one file has completed. There may be none, if a batch is larger than a file."""

    first: int
    last: int
    columns: list[Column]
    whole: tuple[StoredBatch, ...]
    """In place of the columns, if the file's batches cannot be cut."""
    file: FileId
    rest: Share
    """What is left to read after the file."""


_NO_CHUNK = Chunk(0, -1, [], (), FileId("", 0, ""), Share(0))


class Prefetcher:
    """Cuts `share` into batches of its `size`, whichever files they lie in."""

    def __init__(
        self, session: QueueSession, device: Device, split: str, share: Share, controls: Mapping[str, Any]
    ) -> None:
        self.share, self.taken = share, 0
        self.note: Mapping[str, Any] = {}
        """What came with the last whole batch."""
        self._session, self._device, self._pace = session, device, session.pace
        self._format, self._rows_per_file = FileFormat.of(session.bind()), session.bind().rows_per_file
        if session.bind().collated:
            self._check_uncut("this stream's batches")
        self._cursor, self._entry = session.open_cursor(split, share, controls)
        self._unread, self._batches_read = share, 0
        self._pieces: list[list[torch.Tensor]] = []  # Of a batch that is not yet whole, file by file.
        self._chunks: deque[Chunk] = deque()  # The thread adds and removes; the trainer only looks.
        self._chunk = _NO_CHUNK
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
        number = self.taken
        if number > self._chunk.last:
            self._chunk = self._await_chunk()
        first, last, columns, whole, _, _ = self._chunk
        if whole:
            batch = self._unpack(whole[number - first])
        else:
            batch = {name: convert(batches[number - first]) for name, convert, batches in columns}
        self.taken = number + 1
        self._pace.batches += 1
        if number == last:
            self._wake.set()
        return batch

    def close(self, *, keep_cursor: bool = False) -> None:
        self._closed = True
        self._wake.set()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=5)
        self._chunk = _NO_CHUNK
        self._chunks.clear()
        if not keep_cursor:
            self._session.close_cursor(self._entry)

    def _unpack(self, stored: StoredBatch) -> Batch:
        self.note = stored.note
        if ERROR in stored.note:  # Its cause may pass, so asking again builds the file again.
            self._error = ExampleError(stored.note[ERROR])
            remove(self._session.queue.path(self._chunk.file))
            raise self._error
        batch: Batch = self._device.unpack(stored)
        return batch

    def _check_uncut(self, subject: str) -> None:
        size, share = self._format.batch_size, self.share
        if share.size != size or share.start % size:
            raise ConfigError(
                f"{subject} are collated or vary in shape, so they cannot be cut into others. The consumer "
                f"must take the stream's batch_size, {size}, from a row that is a multiple of it, and it "
                f"asked for {share.size} from row {share.start}. Set batch_size in the producer's config."
            )

    def _next_file(self) -> FileId:
        return FileId(self._cursor.split, self._unread.start // self._rows_per_file, self._cursor.tag)

    def _await_chunk(self) -> Chunk:
        with self._pace:
            if chunk := self._chunk_within(0):
                return chunk
            self._blocked = Backoff(longest_s=self._session.longest_pause_s)
            self._wake.set()
            try:
                chunk = self._chunk_within(0.1)
                while not chunk:
                    with self._session.waiting(file := self._next_file()) as monitor:
                        while not chunk and file == self._next_file():
                            monitor.check()
                            chunk = self._chunk_within(0.1)
                return chunk
            finally:
                self._blocked = None

    def _chunk_within(self, timeout_s: float) -> Chunk | None:
        with self._changed:
            while True:
                for chunk in self._chunks:
                    if chunk.first == self.taken <= chunk.last:
                        return chunk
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
                if len(self._chunks) >= FILES_HELD or self._unread.start >= self._unread.stop:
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
        taken, passed = self.taken, []
        with self._changed:
            while self._chunks and self._chunks[0].last < taken:
                passed.append(self._chunks.popleft())
        if passed:
            # The cursor moves first: of two consumers that pass a file together, one sees both gone.
            self._cursor = self._cursor._replace(share=passed[-1].rest)
            self._session.move_cursor(self._cursor, self._entry)
            self._session.release([chunk.file for chunk in passed])

    def _read_next(self) -> bool:
        """Read the next file if it is there and sound."""
        queue, file = self._session.queue, self._next_file()
        if file.name not in self._listed:  # One listing serves for a whole backlog.
            self._listed = set(queue.names(file.split))
            if file.name not in self._listed:
                return False
        self._listed.remove(file.name)
        first_row = file.file_idx * self._rows_per_file
        try:
            read = self._format.read(queue.path(file), file, self._rows_within(first_row))
        except DamagedFileError as error:
            self._discard(file, error)
            return False
        except OSError as error:
            if error.errno in GONE:
                return False
            raise
        self._failures = 0
        first, columns, whole = self._batches_read, list[Column](), read if isinstance(read, tuple) else ()
        if isinstance(read, tuple):
            self._check_uncut(f"the batches in {file}")
            size = sum(len(batch.data) + len(batch.opcodes) for batch in read)
        else:
            size, columns = sum(tensor.nbytes for tensor in read), self._cut(read)
        self._session.counts.update(files_read=1, bytes_read=size)
        self._batches_read += len(columns[0].batches if columns else whole)
        rest = self._unread.after(first_row + self._rows_per_file)
        with self._changed:
            self._chunks.append(Chunk(first, self._batches_read - 1, columns, whole, file, rest))
            self._unread = rest
            self._changed.notify()
        return True

    def _rows_within(self, first_row: int) -> range | NDArray[np.int64]:
        """Return this reader's rows of the next file, counted from that file's first."""
        start, stride, stop, size, offset = self._unread
        rows = range(start - first_row, min(stop - first_row, self._rows_per_file))
        if size == stride:
            return rows
        return np.asarray(rows.start + np.flatnonzero((np.arange(len(rows)) + offset) % stride < size))

    def _cut(self, tensors: list[torch.Tensor]) -> list[Column]:
        """Return the batches that these rows complete, and keep any rows that are left over."""
        size, fields = self.share.size, self._format.fields
        self._pieces.append(tensors)
        whole, spare = divmod(self._unread.offset + len(tensors[0]), size)
        if not whole:
            return []
        if len(self._pieces) > 1:
            tensors = [join_rows([own[n] for own in self._pieces], field) for n, field in enumerate(fields)]
        self._pieces = [[tensor[-spare:] for tensor in tensors]] if spare else []
        return self._device.columns(fields, [tensor[: whole * size] for tensor in tensors], size)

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


class Position:
    """While there is a prefetcher, each batch that it hands out moves the position on by its stride."""

    def __init__(self) -> None:
        self.prefetcher: Prefetcher | None = None
        self.sought = 0
        """A batch index that is still to become a row, since the stream's batch size was not yet known."""
        self._start = 0
        self._earlier: deque[range] = deque(maxlen=64)  # Where each step began, under earlier prefetchers.

    @property
    def row(self) -> int:
        return self._steps().stop

    def row_before(self, steps: int) -> int:
        """Return the row before the last `steps` batches, whatever their sizes were."""
        rows = [row for own in (*self._earlier, self._steps()) for row in own[-steps:]]
        if len(rows) < steps:
            raise ConfigError(
                f"ahead is {steps}, but only {len(rows)} train batches have been handed out since the "
                "start, the last seek or load_state_dict"
            )
        return rows[-steps]

    def detach(self, row: int | None = None) -> Prefetcher | None:
        """Give up the prefetcher, which the caller must close. Stay in place, or jump to `row`."""
        steps, old, self.prefetcher = self._steps(), self.prefetcher, None
        self._start = steps.stop if row is None else row
        if row is not None:
            self._earlier.clear()
            self.sought = 0
        elif steps:
            self._earlier.append(steps)
        return old

    def _steps(self) -> range:
        taken, stride = (self.prefetcher.taken, self.prefetcher.share.stride) if self.prefetcher else (0, 1)
        return range(self._start, self._start + taken * stride, stride)
