"""Exact resume through Accelerate's `skip_first_batches`, which Hugging Face's `Trainer` calls too.

That function takes a loader apart, and makes a new `DataLoader` of its dataset and its batch sampler. Given
the real ones, it would lose the seeding. So it is shown a dataset whose item `n` is the loader's step `n`.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from .spool_loader import SpoolLoader


class _Steps:
    """Both the dataset and the batch sampler."""

    def __init__(self, loader: "SpoolLoader") -> None:
        self._loader = loader
        self.set_epoch = loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        loader, position = self._loader, self._loader._position
        loader._begin_loop()
        step = 0
        while not position.is_at_end(loader._place()[1]) if position.done else step < len(loader):
            yield [step]
            step += 1
        position.end_epoch()

    def __getitems__(self, steps: list[int]) -> Any:
        position, (rank, world_size) = self._loader._position, self._loader._place()
        if not position.done:  # A state that was loaded knows better, as after a change of world size.
            position.done = steps[0] * world_size
        return self._loader._take(rank, world_size)


def skipping_view(loader: "SpoolLoader") -> dict[str, Any]:
    """Return the attributes that `skip_first_batches` is to find on a loader."""
    steps = _Steps(loader)
    # A DataLoader draws a seed, which must not come from the trainer's generator.
    return {
        "dataset": steps,
        "sampler": None,
        "batch_sampler": steps,
        "collate_fn": lambda batch: batch,
        "generator": torch.Generator(),
        "prefetch_factor": None,
    }
