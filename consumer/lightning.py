"""A Lightning data module that reads a queue and resumes exactly."""

import os
from collections.abc import Iterator
from typing import Any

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
            Trainer counts epochs, and otherwise endless. The stream runs on from one into the next.
        eval_batches: The size of the validation set, rounded up so that every rank has as many. By default,
            or if `val` has fewer, it is `data.full_pass("val")`. With no epochs, the default is 50.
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
        self._progress = [0, 0]  # Lightning's epoch, and the batches that it has had in that one.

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
        if (
            stage == "fit" and self._follows_epochs()
        ):  # Their lengths differ, so Lightning must ask for each.
            self.trainer.reload_dataloaders_every_n_epochs = 1

    def teardown(self, stage: str) -> None:
        self._state, self._open = self.state_dict(), False
        self.data.close()

    def state_dict(self) -> dict[str, Any]:
        return self.data.state_dict() | {PROGRESS: list(self._progress)} if self._open else self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state
        if state and self._open:
            self._progress = list(state.get(PROGRESS, [0, 0]))
            self.data.load_state_dict({key: value for key, value in state.items() if key != PROGRESS})

    def train_dataloader(self) -> SizedLoader[Batch]:
        """It has a length because Lightning reads one batch ahead of a loader that has none. That batch
        would be skipped on resume, and would miss a `steer`.
        """
        length = self._batches_per_epoch or ENDLESS_EPOCH
        if self._follows_epochs():
            epoch = max(self.trainer.current_epoch, self._progress[0])
            done = self._progress[1] if self._progress[0] == epoch else 0
            length = max(1, done + self.data.batches_until(epoch + 1))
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
        count = (
            EVAL_BATCHES if self._eval_batches is None else check_index(self._eval_batches, "eval_batches")
        )
        steps, step_rows = -(-count // data.world_size), data.batch_size * data.world_size
        for rows in meta.epoch_sizes("val")[:1]:
            if self._eval_batches is None or rows < steps * step_rows:
                return SizedLoader(lambda: data.full_pass("val"), length=-(-rows // step_rows))
        return SizedLoader(lambda: data.eval_batches("val", steps * data.world_size), length=steps)

    def _follows_epochs(self) -> bool:
        """A Trainer with only `max_steps` keeps one endless epoch, which any `val_check_interval` fits."""
        counts_epochs = self.trainer and (
            self.trainer.max_steps == -1 or (self.trainer.max_epochs or 0) > 0
        )
        return bool(counts_epochs and not self._batches_per_epoch and self.data.epoch() is not None)

    def _train_batches(self) -> Iterator[Batch]:
        for batch in self.data:
            epoch = self.trainer.current_epoch if self.trainer else 0
            self._progress = [epoch, 1 + self._progress[1] * (self._progress[0] == epoch)]
            yield batch
