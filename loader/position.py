"""Where a `SpoolLoader` is in its epochs, and the state that it saves."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt

from ..common.config import Settings, validate
from ..common.errors import ConfigError, StreamMismatchError
from ..common.format.migrations import migrate_loader_state
from ..common.format.stream import differences
from ..consumer.state import check_index
from ..producers.datasets.recipe import Recipe

NOT_STRICT = "To go on regardless from the saved position, call load_state_dict(state, strict=False)."


class LoaderState(Settings):
    """What `SpoolLoader.state_dict` returns."""

    loader_version: int
    epoch: NonNegativeInt
    batches_done: NonNegativeInt
    batches_in_epoch: NonNegativeInt | None
    settings: dict[str, Any]
    first_batch: str | None
    """A hash of the first epoch's first batch, which shows changes that the settings do not."""


class Position:
    """An epoch, and how many of its batches all ranks together have been handed.

    It is also the loader's `sampler`, since programs and frameworks call `loader.sampler.set_epoch`.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.epoch = self.done = 0
        self.batches: int | None = None
        """In this epoch. It is known from its first batch on, since a user's sampler may vary it."""
        self.is_restored = False
        """Whether no batch has been taken since a state was loaded."""

    def __len__(self) -> int:
        """Return the examples in an epoch, over all ranks."""
        recipe = self._recipe
        return len(recipe.dataset if recipe.sampler is None or recipe.yields_batches else recipe.sampler)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless a state has just been loaded that lies within it."""
        if check_index(epoch, "epoch") != self.epoch or not self.is_restored:
            self.epoch, self.done, self.batches, self.is_restored = int(epoch), 0, None, False

    def is_at_end(self, world_size: int) -> bool:
        recipe = self._recipe
        batches = (
            recipe.count_batches() if self.batches is None and recipe.sampler is None else self.batches
        )
        return batches is not None and not recipe.count_steps(batches - self.done, world_size)

    def load(self, state: Mapping[str, Any], *, strict: bool) -> str | None:
        """Go to a saved position. Return the hash that the first batch must have, if any."""
        saved, ours = (
            validate(LoaderState, migrate_loader_state(state), table="state"),
            self._recipe.settings(),
        )
        theirs, done, batches = dict(saved.settings), saved.batches_done, saved.batches_in_epoch
        old, new = theirs.get("batch_size"), ours["batch_size"]
        if is_resized := bool(old and new and old != new):
            is_finished = done == batches
            batches = self._recipe.count_batches() if is_finished else None
            done, rest = (batches or 0, 0) if is_finished else divmod(done * old, new)  # type: ignore[operator]
            theirs["batch_size"] = old if rest else new
        found = differences(theirs, ours, "the saved state", "this loader")
        if found and strict:
            raise StreamMismatchError(f"the saved state is of another loader: {found}. {NOT_STRICT}")
        if self._recipe.sampler is None or ((found or is_resized) and done):
            try:
                batches = self._recipe.count_batches()
            except TypeError:
                raise ConfigError(
                    "a changed sampler needs a length, to go on in the middle of an epoch"
                ) from None
        self.epoch, self.done = saved.epoch, done if batches is None else min(done, batches)
        self.batches, self.is_restored = batches if self.done else None, True
        return saved.first_batch if strict and not is_resized else None
