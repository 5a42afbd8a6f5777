"""A fixed validation set for frameworks that gather from every rank after each batch."""

from collections.abc import Iterator

from .dataset import DatasetConsumer
from .device import Batch
from .state import check_index


class Evaluation:
    """The first `count` batches of `val`, rounded up so that no rank runs out before the others."""

    def __init__(self, data: DatasetConsumer, count: int) -> None:
        self._data, self._length = data, -(-check_index(count, "eval_batches") // data.world_size)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        return self._data.eval_batches("val", self._length * self._data.world_size)
