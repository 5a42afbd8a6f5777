"""A Lightning data module that reads a queue and resumes exactly."""

import os
from collections.abc import Iterator
from typing import Any

import torch

from ..common.extras import require
from ..common.format.meta import Meta
from .dataset import ENDLESS_EPOCH, DatasetConsumer
from .device import Batch
from .evaluation import EVAL_BATCHES, SizedLoader
from .state import check_index

lightning = require("lightning", "lightning")

PROGRESS = "lightning_progress"


class QueueDataModule(lightning.LightningDataModule):  # type: ignore[misc, name-defined]
    """Opens its consumer, `data`, once Lightning has started the ranks. `options` go to that consumer.

    Args:
        batches_per_epoch: For each rank. By default an epoch is the stream's own, if it has them and the
            Trainer has `max_epochs` and no `max_steps`, and otherwise endless. The stream runs on from one
            into the next.
        eval_batches: Validate on so many batches, rounded up so that every rank has as many. By default,
            on `data.full_pass("val")`, or on 50 batches if `val` has no epochs.
    """

    data: DatasetConsumer

    def __init__(
        self,
        queue: str | os.PathLike[str] = "queue",
        *,
        batches_per_epoch: int | None = None,
        eval_batches: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._queue, self._options = queue, options
        self._batches_per_epoch, self._eval_batches = batches_per_epoch, eval_batches
        self._state: dict[str, Any] = {}
        self._open = False
        self._progress = [-1, 0, 0]
        """Lightning's epoch, its batches so far, and the stream's epoch at its end, if any."""

    def setup(self, stage: str) -> None:
        device = self.trainer.strategy.root_device if self.trainer else "cpu"
        place = (self.trainer and self.trainer.distributed_sampler_kwargs) or {}
        options: dict[str, Any] = {
            "device": device,
            "rank": place.get("rank"),
            "world_size": place.get("num_replicas"),
        }
        self.data = DatasetConsumer(self._queue, **options | self._options)
        self._open = True
        self.load_state_dict(self._state)  # A second `fit` goes on where the first stopped.
        if stage == "fit":
            self._progress = [-1, 0, 0]  # Lightning counts afresh, unless it goes on to load a checkpoint.
            if self._follows_epochs():  # Their lengths differ, so Lightning must ask for each.
                self.trainer.reload_dataloaders_every_n_epochs = 1

    def teardown(self, stage: str) -> None:
        self._state, self._open = self.state_dict(), False
        self.data.close()

    def state_dict(self) -> dict[str, Any]:
        return self.data.state_dict() | {PROGRESS: list(self._progress)} if self._open else self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state
        if state and self._open:
            self._progress = list(state.get(PROGRESS, [-1, 0, 0]))
            self.data.load_state_dict({key: value for key, value in state.items() if key != PROGRESS})

    def train_dataloader(self) -> SizedLoader[Batch]:
        """It has a length because Lightning reads one batch ahead of a loader that has none. That batch
        would be skipped on resume, and would miss a `steer`.
        """
        length = self._batches_per_epoch or ENDLESS_EPOCH
        if self._follows_epochs():
            _, done, goal = self._current_progress()
            length = max(1, done + self.data.batches_until(goal or int(self.data.epoch() or 0) + 1))
            # Resumed after an epoch's last batch, Lightning restarts its count only if that fills the next.
            loop = self.trainer.fit_loop.epoch_loop
            if loop.restarted_on_train_batch_end and not done:
                loop.batch_progress.current.completed = length
        # Without the last two, Lightning would warn that the loader cannot resume.
        state = {"state_dict": self.data.state_dict, "load_state_dict": self.data.load_state_dict}
        return SizedLoader(self._train_batches, length=length, **state)

    def val_dataloader(self) -> SizedLoader[Batch] | list[None]:
        data, meta = self.data, Meta.of(self.data.meta)
        if "val" not in meta.split_names:
            return []
        if self._eval_batches is None and (sizes := meta.epoch_sizes("val")):
            steps, rest = divmod(sizes[0], data.batch_size * data.world_size)
            joins_last = steps > 0 and 0 < rest < data.world_size
            return SizedLoader(
                lambda: self._full_pass(steps * joins_last), length=steps + (rest > 0) - joins_last
            )
        count = (
            EVAL_BATCHES if self._eval_batches is None else check_index(self._eval_batches, "eval_batches")
        )
        steps = -(-count // data.world_size)
        return SizedLoader(lambda: data.eval_batches("val", steps * data.world_size), length=steps)

    def _full_pass(self, joined_at: int) -> Iterator[Batch]:
        """A batch that is only a filler would have a mean loss of NaN, so it joins the one before it."""
        for number, batch in enumerate(batches := self.data.full_pass("val"), 1):
            last = next(batches) if number == joined_at else None
            yield {name: torch.cat([batch[name], last[name]]) for name in batch} if last else batch

    def _follows_epochs(self) -> bool:
        """A Trainer that counts steps or time keeps one endless epoch, which any interval fits."""
        counts_epochs = self.trainer and self.trainer.max_steps == -1 and (self.trainer.max_epochs or 0) > 0
        return bool(counts_epochs and not self._batches_per_epoch and self.data.epoch() is not None)

    def _current_progress(self) -> list[int]:
        """Until a checkpoint's loops are restored, Lightning's epoch is 0, and so is behind ours."""
        epoch = self.trainer.current_epoch if self.trainer else 0
        return self._progress if self._progress[0] >= epoch else [epoch, 0, int(self.data.epoch() or 0) + 1]

    def _train_batches(self) -> Iterator[Batch]:
        follows_epochs = self._follows_epochs()
        while True:
            epoch, done, goal = self._current_progress()
            batch = self.data.get_batch()
            self._progress = [epoch, done + 1, goal * follows_epochs]
            yield batch
