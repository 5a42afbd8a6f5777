"""`DatasetConsumer`: the trainer's handle on a queue."""

import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from time import perf_counter
from typing import Any, Self

import torch
import torch.distributed as dist
from pydantic_core import from_json, to_json
from torch.utils.data import get_worker_info

from ..common.errors import ConfigError, ControlsError, QueueError
from ..common.format.memory import reuse_large_buffers
from ..common.format.meta import Meta
from ..common.format.migrations import STATE_VERSION
from ..common.format.stream import Stream
from ..common.protocol.cursors import ENDLESS, Share
from ..common.protocol.directory import QueueDir, check_split
from .device import Batch, Device
from .evaluation import epoch_sizes, epochs_in, mark_fillers, mark_whole, plan_pass, rows_in
from .prefetch import Position, Prefetcher
from .session import QueueSession
from .state import check_controls, check_index, parse_state

ENDLESS_EPOCH = 2**33
"""In batches. For many more, the time left would overflow the `timedelta` in Lightning's progress bar."""
_WORLD: Any = dist.distributed_c10d._world if dist.is_available() else None
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


class DatasetConsumer:
    """Blocks on, verifies, loads and deletes a queue's files. Use it from one thread.

    Args:
        queue: The queue directory. It is created if missing.
        device: Where batches are delivered.
        rank, world_size: The data-parallel position. They default to torch.distributed's, then to
            `RANK` and `WORLD_SIZE`. At row `p`, this consumer takes the rows from `p + rank * batch_size`.
        batch_size: Rows in each rank's batch. By default the stream's. Producers need not know it.
        timeout_s: Bounds a wait during which no producer is alive, or the disk is full.
            None waits for ever.
        expect: Values that `meta` must have, such as `{"block_size": 1024}`.
        stream: The only stream to accept, from `batchspool.producers.stream_of(config)`.
    """

    _steered = "train"

    def __init__(
        self,
        queue: str | os.PathLike[str] = "queue",
        *,
        device: str | int | torch.device = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        batch_size: int | None = None,
        timeout_s: float | None = 300.0,
        expect: Mapping[str, Any] | None = None,
        stream: Stream | None = None,
    ) -> None:
        self.rank, self.world_size = place_of(rank, world_size)
        if rank is None and (worker := get_worker_info()) and worker.num_workers > 1:
            raise ConfigError(
                f"this DatasetConsumer is in one of a DataLoader's {worker.num_workers} workers, which "
                "would all deliver the same batches. Use it in the trainer's own process."
            )
        # Until torch.distributed has started, a default place is only a guess.
        guessed = None in (rank, world_size) and dist.is_available() and not dist.is_initialized()
        self._unconfirmed_place = (rank, world_size) if guessed else None
        if timeout_s is not None and not timeout_s >= 0:
            raise ConfigError(f"timeout_s must be None or at least 0, not {timeout_s!r}")
        batch_size = stream.batch_size if stream and batch_size is None else batch_size
        self._batch_size = None if batch_size is None else check_index(batch_size, "batch_size", 1)
        self._device = Device(device)
        self._session = QueueSession(
            QueueDir(queue), timeout_s, dict(expect or {}), stream, self.world_size
        )
        self._pid = os.getpid()
        self._positions: defaultdict[str, Position] = defaultdict(Position)
        self._controls: dict[str, Any] = {}
        self._plain_meta: dict[str, Any] = {}
        self._evaluations: set[Prefetcher] = set()
        self._anchored: set[str] = set()
        self._first_use: float | None = None
        self._finalizer: weakref.finalize[Any, Any] = weakref.finalize(
            self, _close, self._pid, self._session, self._positions, self._evaluations
        )
        reuse_large_buffers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        """Yield `train` batches without end. Nothing is read ahead of the saved state."""
        while True:
            yield self.get_batch()

    def __len__(self) -> int:
        """The stream is endless, so this raises `TypeError`, except to Lightning.

        Lightning reads one batch ahead of a loader that has no length, and would skip that one on resume.
        Any other caller would plan its learning rate by the answer.
        """
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in _LIGHTNING:
            raise TypeError("a DatasetConsumer is endless, so it has no len(). Count steps instead.")
        return ENDLESS_EPOCH

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Stop the threads and leave the queue. `state_dict` and `stats` still work."""
        self._finalizer()

    @property
    def meta(self) -> dict[str, Any]:
        """The stream's description. Blocks until a producer has given one."""
        self._plain_meta = self._plain_meta or self._meta.as_dict()
        return self._plain_meta

    @property
    def _meta(self) -> Meta:
        if self._session.meta is None:
            self._check_usable()
        return self._session.bind()

    @property
    def batch_size(self) -> int:
        """Rows in this rank's batches. If that is the stream's, this blocks as `meta` does."""
        return self._batch_size or self._meta.batch_size

    def set_batch_size(self, size: int) -> None:
        """Cut batches of `size` rows from the next one on. Call it on every rank.

        No row is skipped or repeated, so this can warm the batch size up during a run.
        """
        self._check_usable()
        if self._session.meta and self._meta.collated and size != self._meta.batch_size:
            raise ConfigError(
                "this stream's batches are collated or vary in shape, so they cannot be cut into others. "
                "Set batch_size in the producer's config."
            )
        if check_index(size, "batch_size", 1) != self._batch_size:
            self._batch_size = int(size)
            for split in self._positions:
                self._restart(split)

    def get_batch(self, split: str = "train") -> Batch:
        """Return this rank's next batch, blocking for it. The tensors are the caller's to change."""
        # What dist.is_initialized() looks at. Its three calls would add a sixth to the wait for a batch.
        if self._unconfirmed_place and _WORLD._default_pg is not None:
            self._check_usable()
        position = self._positions.get(split)
        prefetcher = position.prefetcher if position else None
        if prefetcher is None or self._pid != os.getpid():
            prefetcher = self._begin(split)
        try:
            return prefetcher.take()
        except Exception as error:
            if prefetcher.failed or isinstance(error, ControlsError):  # The next call then starts afresh.
                self._positions[split].detach()
                prefetcher.close()
            raise

    def full_pass(self, split: str, rows: int | None = None) -> Iterator[Batch]:
        """Yield this rank's share of the split's first epoch. The saved state does not change.

        Over all ranks, each row comes exactly once. Every rank gets as many batches, of the same sizes, so
        they can reduce or gather after each. The last may be short, and may end in one row that only evens
        the ranks out. Each batch has one more field, `is_filler`, of shape (rows,), which is true for that
        row. Its labels are -100, if they are signed integers. Sum the loss and count the labels, since a
        batch may have none. If the stream's batches cannot be cut, a whole batch may be fillers.

        Args:
            rows: Go through the split's first `rows` instead. That also works if it has no epochs.

        Raises:
            ConfigError: If the split has no epochs, and `rows` is not given.
        """
        check_split(split, self._meta.split_names)
        rows = epoch_sizes(self._meta, split)[0] if rows is None else check_index(rows, "rows")
        if self._meta.collated:
            return self._pass_over_batches(split, rows)
        parts = plan_pass(rows, self.batch_size, self.rank, self.world_size)
        return (mark_fillers(batch, real, self._meta) for batch, real in self._evaluate(split, parts))

    def _pass_over_batches(self, split: str, rows: int) -> Iterator[Batch]:
        """These cannot be cut, so the last step has whole batches, and all past `rows` is a filler."""
        size, stride = self.batch_size, self.batch_size * self.world_size
        steps = -(-rows // stride)
        share = self._share(0)._replace(stop=steps * stride)
        for step, (batch, _) in enumerate(self._evaluate(split, [(share, steps, 0)])):
            left = max(rows - step * stride - self.rank * size, 0)
            yield mark_whole(batch, left if left < size else None, rows % stride == 0, self._meta)

    def eval_batches(self, split: str, count: int) -> Iterator[Batch]:
        """Yield this rank's share of batches 0 to `count - 1`. The saved state does not change.

        Unlike in `full_pass`, ranks get unequal numbers unless `count` is a multiple of the world size.
        """
        steps = len(range(self.rank, check_index(count, "count"), self.world_size))
        check_split(split)

        def batches() -> Iterator[Batch]:
            share = self._share(0)._replace(stop=count * self.batch_size)
            yield from (batch for batch, _ in self._evaluate(split, [(share, steps, 0)]))

        return batches()

    def _evaluate(self, split: str, parts: list[tuple[Share, int, int]]) -> Iterator[tuple[Batch, int]]:
        self._check_usable()
        if split not in self._anchored:
            # This cursor never moves, so the first files stay in place for the next evaluation.
            self._session.open_cursor(split, self._share(0), {})
            self._anchored.add(split)
        prefetchers = [self._open(split, share, {}) for share, _, _ in parts]
        self._evaluations.update(prefetchers)
        try:
            for prefetcher, (_, steps, real) in zip(prefetchers, parts, strict=True):
                for _ in range(steps):
                    self._check_usable()
                    yield prefetcher.take(), real
        finally:
            for prefetcher in prefetchers if self._pid == os.getpid() else ():
                self._evaluations.discard(prefetcher)
                prefetcher.close()

    def row(self, split: str = "train") -> int:
        """Return the position: how many of the split's rows all ranks together have passed."""
        position = self._positions[self._check_split(split)]
        if position.sought:
            position.detach(check_index(position.sought * self._meta.batch_size, "the row"))
        return position.row

    def epoch(self, split: str = "train") -> float | None:
        """Return the position in epochs, such as 1.5, or None if the split has no epochs."""
        sizes = self._meta.epoch_sizes(check_split(split, self._meta.split_names))
        return epochs_in(self.row(split), sizes) if sizes else None

    def batches_until(self, epoch: float, split: str = "train") -> int:
        """Return how many more batches each rank must take for `epoch()` to reach `epoch`.

        Raises:
            ConfigError: If the split has no epochs.
        """
        left = rows_in(epoch, epoch_sizes(self._meta, split)) - self.row(split)
        return max(0, -(-left // (self.batch_size * self.world_size)))

    def seek(self, split: str, index: int = 0, *, row: int = 0) -> None:
        """Move a split to batch `index` of this consumer's size, or to `row`. Does not block.

        Rank `r` next receives the batch that starts `r` batches later.
        """
        self._check_usable()
        self._check_split(split)
        if check_index(index, "index") and row:
            raise ConfigError("give seek an index or a row, not both")
        if index and not (self._batch_size or self._session.meta):
            self._positions[split].sought = int(index)
        else:
            self._jump(split, check_index(int(index) * self.batch_size if index else row, "row"))

    def steer(self, controls: Mapping[str, Any]) -> None:
        """Build `train` batches with these controls from the next one on. Call it on every rank."""
        self._check_usable()
        controls = check_controls(controls)
        if controls != self._controls:
            self._controls = controls
            self._restart(self._steered)

    def state_dict(self, *, ahead: int = 0) -> dict[str, Any]:
        """Return the position after the batches handed out: small, JSON-able, the same on every rank.

        `positions` counts whole batches of this consumer's size, and `extra_rows` any rows beyond those.

        Args:
            ahead: How many of the last train batches were fetched but not trained on. A resumed run gets
                their rows again, under the controls that are set now.
        """
        meta, size = self._meta, self.batch_size
        rows = {split: self.row(split) for split in meta.split_names}
        if check_index(ahead, "ahead"):
            rows["train"] = self._positions["train"].row_before(ahead)
        return {
            "format_version": STATE_VERSION,
            "stream": from_json(to_json(meta.stream)),
            "batch_size": size,
            "positions": {split: row // size for split, row in rows.items()},
            "extra_rows": {split: row % size for split, row in rows.items()},
            "controls": from_json(to_json(self._controls)),
            "first_files": meta.first_files,
            "made_with": from_json(to_json(meta.made_with)),
        }

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Go on from a saved state, at its row, with any world size and batch size. Does not block.

        State from another stream is refused, here or at the next use, unless `strict` is false. So is state
        whose stream now begins with other batches, as after an edited default or an upgraded library.
        """
        self._check_usable()
        saved = parse_state(state)
        self._session.insist_on(saved if strict else None)
        self.steer(saved.controls)
        for split in {*saved.positions, *saved.extra_rows, *self._positions}:
            self._jump(split, saved.row(split))

    def stats(self) -> dict[str, float]:
        """Return totals since the first request for a batch. `wait_s` is time blocked on files."""
        wait_s = self._session.pace.seconds
        elapsed_s = 0.0 if self._first_use is None else perf_counter() - self._first_use
        return {
            "batches": self._session.pace.batches,
            **{key: self._session.counts[key] for key in ("files_read", "bytes_read", "damaged_files")},
            "wait_s": wait_s,
            "elapsed_s": elapsed_s,
            "wait_share": wait_s / elapsed_s if elapsed_s else 0.0,
        }

    def _check_split(self, split: str) -> str:
        """Until the stream is known, any name will do that a split could have."""
        return check_split(split, self._session.meta.split_names if self._session.meta else None)

    def _share(self, row: int) -> Share:
        size = self.batch_size
        return Share(row + self.rank * size, size * self.world_size, ENDLESS, size)

    def _open(self, split: str, share: Share, controls: Mapping[str, Any]) -> Prefetcher:
        prefetcher = Prefetcher(self._session, self._device, split, share, controls)
        self._first_use = self._first_use or perf_counter()
        return prefetcher

    def _begin(self, split: str) -> Prefetcher:
        self._check_usable()
        controls = self._controls if split == self._steered else {}
        prefetcher = self._open(split, self._share(self.row(split)), controls)
        self._positions[split].prefetcher = prefetcher
        return prefetcher

    def _restart(self, split: str, row: int | None = None) -> None:
        """Go on with the present size and controls. If the split is in use, producers hear at once."""
        if old := self._positions[split].detach(row):
            with closing(old):  # Last, so that the files that both want are never unwanted.
                if not old.failed:
                    self._begin(split)

    def _jump(self, split: str, row: int) -> None:
        if self._positions[split].sought or row != self._positions[split].row:
            self._restart(split, row)

    def _check_usable(self) -> None:
        if self._pid != os.getpid():
            raise QueueError(
                "this DatasetConsumer was created before a fork, and using it here would repeat "
                "batches. Use it in the trainer's own process, not inside a DataLoader worker."
            )
        if not self._finalizer.alive:
            raise QueueError("the consumer was closed")
        if self._unconfirmed_place and dist.is_initialized():
            if place_of(*self._unconfirmed_place) != (self.rank, self.world_size):
                raise ConfigError(
                    "this DatasetConsumer was created before torch.distributed started, so ranks would get "
                    "the same batches. Create it afterwards, or give it rank and world_size."
                )
            self._unconfirmed_place = None


def _close(
    pid: int, session: QueueSession, positions: dict[str, Position], evaluations: set[Prefetcher]
) -> None:
    if pid == os.getpid():
        for prefetcher in filter(None, (position.prefetcher for position in positions.values())):
            prefetcher.close(keep_cursor=True)
        for prefetcher in list(evaluations):
            prefetcher.close()
        session.close()


def place_of(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return both, by default torch.distributed's, or else those in the environment."""
    if dist.is_available() and dist.is_initialized():
        default_rank, default_size = dist.get_rank(), dist.get_world_size()
    else:
        default_rank = int(os.environ.get("RANK", "0"))
        default_size = int(os.environ.get("WORLD_SIZE", "1"))
    size = default_size if world_size is None else check_index(world_size, "world_size")
    if rank is None:
        rank = default_rank if size > 1 else 0
    if check_index(rank, "rank") >= size:
        raise ConfigError(f"rank must be below world_size, but they are {rank} and {size}")
    return int(rank), size
