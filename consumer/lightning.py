"""A Lightning data module that reads a queue and resumes exactly."""

import os
from collections.abc import Iterator
from typing import Any

from ..common.extras import require
from .dataset import ENDLESS_EPOCH, DatasetConsumer
from .device import Batch
from .evaluation import Evaluation

lightning = require("lightning", "lightning")


class QueueDataModule(lightning.LightningDataModule):  # type: ignore[misc, name-defined]
    """Opens its consumer, `data`, once Lightning has started the ranks. `options` go to that consumer.

    Args:
        batches_per_epoch: For each rank. The stream runs on from one epoch into the next.
        eval_batches: The size of the validation set, rounded up so that every rank has as many.
    """

    data: DatasetConsumer

    def __init__(
        self,
        queue: str | os.PathLike[str] = "queue",
        *,
        batches_per_epoch: int = ENDLESS_EPOCH,
        eval_batches: int = 50,
        **options: Any,
    ) -> None:
        super().__init__()
        self._queue, self._options = queue, options
        self._batches_per_epoch, self._eval_batches = batches_per_epoch, eval_batches
        self._state: dict[str, Any] = {}
        self._open = False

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

    def teardown(self, stage: str) -> None:
        self._state, self._open = self.state_dict(), False
        self.data.close()

    def state_dict(self) -> dict[str, Any]:
        return self.data.state_dict() if self._open else self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state
        if state and self._open:
            self.data.load_state_dict(state)

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(self.data, self._batches_per_epoch)

    def val_dataloader(self) -> Evaluation:
        return Evaluation(self.data, self._eval_batches)


class _Epochs:
    """It has a length because Lightning reads one batch ahead of a loader that has none. That batch
    would be skipped on resume, and would miss a `steer`.
    """

    def __init__(self, data: DatasetConsumer, length: int) -> None:
        self._data, self._length = data, length
        # Without these, Lightning would warn that the loader cannot resume.
        self.state_dict, self.load_state_dict = data.state_dict, data.load_state_dict

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._data)
