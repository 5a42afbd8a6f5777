"""`DatasetConsumer`: the trainer's handle on a queue."""

import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from time import perf_counter
from typing import Any, Self

import torch
import torch.distributed as dist
from pydantic_core import from_json, to_json
from torch.utils.data import get_worker_info

from ..common.errors import ConfigError, ControlsError, QueueError
from ..common.format.files import reuse_large_buffers
from ..common.format.meta import Meta
from ..common.format.stream import Stream
from ..common.protocol.cursors import ENDLESS
from ..common.protocol.directory import SPLITS, QueueDir, check_split
from .device import Batch, Device
from .prefetch import Prefetcher
from .session import QueueSession
from .state import STATE_VERSION, check_controls, check_index, parse_state

ENDLESS_EPOCH = 2**53
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


class DatasetConsumer:
    """Blocks on, verifies, loads and deletes a queue's files. Use it from one thread.

    Args:
        queue: The queue directory. It is created if missing.
        device: Where batches are delivered.
        rank, world_size: The data-parallel position. They default to torch.distributed's, then to
            `RANK` and `WORLD_SIZE`. At index `i`, this consumer takes batch `i + rank`.
        timeout_s: Bounds a wait during which no producer is alive, or the disk is full.
            None waits for ever.
        expect: Values that `meta` must have, such as `{"block_size": 1024}`.
        stream: The only stream to accept, from `batchspool.producers.stream_of(config)`.
    """

    def __init__(
        self,
        queue: str | os.PathLike[str] = "queue",
        *,
        device: str | int | torch.device = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        timeout_s: float | None = 300.0,
        expect: Mapping[str, Any] | None = None,
        stream: Stream | None = None,
    ) -> None:
        self.rank, self.world_size = _place(rank, world_size)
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
        self._device = Device(device)
        self._session = QueueSession(
            QueueDir(queue), timeout_s, dict(expect or {}), stream, self.world_size
        )
        self._pid = os.getpid()
        self._starts = dict.fromkeys(SPLITS, 0)  # The position of a split that has no prefetcher.
        self._controls: dict[str, Any] = {}
        self._prefetchers: dict[str, Prefetcher] = {}
        self._evaluations: set[Prefetcher] = set()
        self._anchored: set[str] = set()
        self._first_use: float | None = None
        self._finalizer = weakref.finalize(
            self, _close, self._pid, self._session, self._prefetchers, self._evaluations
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

    @cached_property
    def meta(self) -> dict[str, Any]:
        """The stream's description. Blocks until a producer has given one."""
        return self._meta.as_dict()

    @property
    def _meta(self) -> Meta:
        if self._session.meta is None:
            self._check_usable()
        return self._session.bind()

    def get_batch(self, split: str = "train") -> Batch:
        """Return this rank's next batch, blocking for it. The tensors are the caller's to change."""
        if self._unconfirmed_place and dist.is_initialized():
            self._check_usable()
        prefetcher = self._prefetchers.get(split)
        if prefetcher is None or self._pid != os.getpid():
            controls = self._controls if check_split(split) == "train" else {}
            prefetcher = self._prefetchers[split] = self._open(
                split, self._starts[split], ENDLESS, controls
            )
        try:
            return prefetcher.take()
        except Exception as error:
            if prefetcher.failed or isinstance(error, ControlsError):  # The next call then starts afresh.
                self._starts[split] = self._position(split)
                self._prefetchers.pop(split).close()
            raise

    def eval_batches(self, split: str, count: int) -> Iterator[Batch]:
        """Yield this rank's share of batches 0 to `count - 1`. The saved state does not change."""
        return self._evaluate(check_split(split), check_index(count, "count"))

    def _evaluate(self, split: str, count: int) -> Iterator[Batch]:
        if split not in self._anchored:
            self._check_usable()
            # This cursor never moves, so the first files stay in place for the next evaluation.
            self._session.open_cursor(split, range(self.rank, ENDLESS, self.world_size), {})
            self._anchored.add(split)
        prefetcher = self._open(split, 0, count, {})
        self._evaluations.add(prefetcher)
        try:
            while prefetcher.next_batch < count:
                self._check_usable()
                yield prefetcher.take()
        finally:
            if self._pid == os.getpid():
                self._evaluations.discard(prefetcher)
                prefetcher.close()

    def seek(self, split: str, index: int) -> None:
        """Make `index` the position of a split: rank `r` next receives batch `index + r`."""
        self._check_usable()
        if check_index(index, "index") != self._position(check_split(split)):
            self._restart(split, int(index))

    def steer(self, controls: Mapping[str, Any]) -> None:
        """Build `train` batches with these controls from the next one on. Call it on every rank."""
        self._check_usable()
        controls = check_controls(controls)
        if controls != self._controls:
            self._controls = controls
            self._restart("train", self._position("train"))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out: small, JSON-able, the same on every rank."""
        meta = self._meta
        return {
            "format_version": STATE_VERSION,
            "stream": from_json(to_json(meta.stream)),
            "positions": {split: self._position(split) for split in SPLITS},
            "controls": from_json(to_json(self._controls)),
            "first_files": meta.first_files,
            "made_with": from_json(to_json(meta.made_with)),
        }

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Go on from a saved state, at any world size. Does not block.

        State from another stream is refused, here or at the next use, unless `strict` is false. So is state
        whose stream now begins with other batches, as after an edited default or an upgraded library.
        """
        self._check_usable()
        saved = parse_state(state)
        self._session.insist_on(saved if strict else None)
        self.steer(saved.controls)
        for split in SPLITS:
            self.seek(split, saved.positions.get(split, 0))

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

    def _position(self, split: str) -> int:
        prefetcher = self._prefetchers.get(split)
        return self._starts[split] if prefetcher is None else prefetcher.next_batch - self.rank

    def _open(self, split: str, index: int, stop: int, controls: Mapping[str, Any]) -> Prefetcher:
        self._check_usable()
        batches = range(index + self.rank, stop, self.world_size)
        prefetcher = Prefetcher(self._session, self._device, split, batches, controls)
        self._first_use = self._first_use or perf_counter()
        return prefetcher

    def _restart(self, split: str, index: int) -> None:
        """Move a split. If it is in use, producers hear of the new position at once."""
        self._starts[split] = index
        if (old := self._prefetchers.pop(split, None)) is not None:
            try:
                if not old.failed:
                    controls = self._controls if split == "train" else {}
                    self._prefetchers[split] = self._open(split, index, ENDLESS, controls)
            finally:
                old.close()

    def _check_usable(self) -> None:
        if self._pid != os.getpid():
            raise QueueError(
                "this DatasetConsumer was created before a fork, and using it here would repeat "
                "batches. Use it in the trainer's own process, not inside a DataLoader worker."
            )
        if not self._finalizer.alive:
            raise QueueError("the consumer was closed")
        if self._unconfirmed_place and dist.is_initialized():
            if _place(*self._unconfirmed_place) != (self.rank, self.world_size):
                raise ConfigError(
                    "this DatasetConsumer was created before torch.distributed started, so ranks would get "
                    "the same batches. Create it afterwards, or give it rank and world_size."
                )
            self._unconfirmed_place = None


def _close(
    pid: int, session: QueueSession, prefetchers: dict[str, Prefetcher], evaluations: set[Prefetcher]
) -> None:
    if pid == os.getpid():
        for prefetcher in prefetchers.values():
            prefetcher.close(keep_cursor=True)
        for prefetcher in list(evaluations):
            prefetcher.close()
        session.close()


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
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
