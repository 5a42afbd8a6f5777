"""Where a `SpoolLoader` is in its epochs, and the state that it saves."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import NonNegativeInt
from torch.utils.data import BatchSampler

from ..common.config import Settings, validate
from ..common.errors import ConfigError, StreamMismatchError
from ..common.format.migrations import migrate_loader_state
from ..common.format.stream import differences
from ..consumer.state import check_index
from ..producers.datasets.order import Order
from ..producers.datasets.recipe import follows_epoch
from ..producers.randomness import global_generators_kept
from .arguments import Arguments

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
    """An epoch, and how many of its batches all ranks together have been handed."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self.epoch = self.done = 0
        self.batches: int | None = None
        """In this epoch. It is known from its first batch on, since a user's sampler may vary it."""
        self._is_restored = False  # No batch has been taken since a state was loaded.
        self._is_first = True  # Nor since the start.
        self._before_peek: tuple[int, int | None, bool] | None = None
        self._told = 0  # The epoch that the program's own sampler was last seen to have.

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless a state has just been loaded that lies within it."""
        self._undo_peek()
        if check_index(epoch, "epoch") != self.epoch or not self._is_restored:
            self._go_to(int(epoch))

    def begin_loop(self) -> None:
        """Leave an epoch that was begun, and follow `set_epoch` on the program's own sampler."""
        self._undo_peek()
        if self.done and not self._is_restored:
            self._go_to(self.epoch + 1)
        if (told := self._samplers_epoch()) != self._told:
            self._told = told
            self.set_epoch(max(told, 0))

    def advance(self, batches_in_epoch: int, world_size: int) -> None:
        """Count one step."""
        self._before_peek = (self.done, self.batches, self._is_restored) if self._is_first else None
        self.batches, self._is_restored, self._is_first = batches_in_epoch, False, False
        self.done = min(self.done + world_size, batches_in_epoch)

    def end_epoch(self) -> None:
        self._go_to(self.epoch + 1)

    def is_at_end(self, world_size: int) -> bool:
        recipe, batches = self._arguments.recipe, self.batches
        if batches is None:
            try:
                batches = recipe.count_batches()
            except (TypeError, NotImplementedError):  # The sampler has no length.
                return False
        return not recipe.count_steps(batches - self.done, world_size)

    def _go_to(self, epoch: int) -> None:
        self.epoch, self.done, self.batches = epoch, 0, None
        self._is_restored, self._before_peek = False, None

    def _undo_peek(self) -> None:
        """One batch from a new or restored loader is a look at the data, as in `next(iter(loader))`.

        Only that once, since some programs take all their batches so, and need other ones each time.
        """
        if self._before_peek:
            (self.done, self.batches, self._is_restored), self._before_peek = self._before_peek, None

    def _samplers_epoch(self) -> int:
        return next((sampler.epoch for sampler in self._arguments.samplers if follows_epoch(sampler)), 0)

    def load(self, state: Mapping[str, Any], *, strict: bool) -> str | None:
        """Go to a saved position. Return the hash that the first batch must have, if any."""
        saved, recipe = (
            validate(LoaderState, migrate_loader_state(state), table="state"),
            self._arguments.recipe,
        )
        theirs, done, batches = dict(saved.settings), saved.batches_done, saved.batches_in_epoch
        old, new, is_finished = theirs.get("batch_size"), recipe.batch_size, done == batches
        if old and new and old != new:
            done, rest = divmod(done * old, new)
            theirs["batch_size"] = old if rest and not is_finished else new
        found = differences(theirs, recipe.settings(), "the saved state", "this loader")
        if found and strict:
            raise StreamMismatchError(f"the saved state is of another loader: {found}. {NOT_STRICT}")
        if saved.batches_done and (recipe.sampler is None or found or old != new):
            try:
                batches = recipe.count_batches()
            except TypeError:
                raise ConfigError("a changed sampler needs a length, to go on within an epoch") from None
        self._go_to(saved.epoch)
        if saved.batches_done and batches:
            self.done, self.batches = batches if is_finished else min(done, batches), batches
        self._is_restored = self._is_first = True
        self._told = self._samplers_epoch()
        return saved.first_batch if strict and old == new else None


class Sampler:
    """A loader's `sampler`, on which frameworks call `set_epoch`. It stands for the given one."""

    def __init__(self, arguments: Arguments, position: Position) -> None:
        self._arguments, self._position = arguments, position

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(given := self._arguments.given["sampler"], name):
            raise AttributeError(f"the sampler has no {name!r}")
        return getattr(given, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        elif (given := self._arguments.given["sampler"]) is None:
            raise ConfigError(f"this loader was given no sampler, so its {name!r} cannot be set")
        else:
            setattr(given, name, value)

    def __len__(self) -> int:
        """Return the examples in an epoch, over all ranks."""
        recipe = self._arguments.current()
        return len(recipe.dataset if recipe.sampler is None or recipe.yields_batches else recipe.sampler)

    def __iter__(self) -> Iterator[Any]:
        """Yield the indexes of the loader's present epoch, over all ranks."""
        with global_generators_kept():
            epoch = Order(self._arguments.current()).epoch(self._position.epoch)
        return iter(epoch.indexes(0, epoch.examples))

    def set_epoch(self, epoch: int) -> None:
        self._position.set_epoch(epoch)
        for sampler in self._arguments.samplers:
            if hasattr(sampler, "set_epoch") and not follows_epoch(sampler):  # The workers tell those.
                sampler.set_epoch(epoch)


class Batches(BatchSampler):
    """A loader's `batch_sampler` if it was given none. Its size can be set, as on `DataLoader`."""

    def __init__(self, sampler: Sampler, given: dict[str, Any]) -> None:
        vars(self).update(
            sampler=sampler, batch_size=given["batch_size"], drop_last=given["drop_last"], _given=given
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("batch_size", "drop_last"):
            raise ConfigError(f"{name} cannot be changed on a SpoolLoader's batch_sampler")
        self._given[name] = vars(self)[name] = value  # type: ignore[attr-defined]
