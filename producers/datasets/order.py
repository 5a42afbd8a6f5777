"""Which examples make each batch: the epochs of a recipe, and one rank's steps through them."""

import copy
from bisect import bisect_right
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt, model_validator

from ...common.config import Settings
from ...common.errors import ProviderError
from ..randomness import seed_all
from ..steps.order import order_key, permuted_items
from .objects import GLOBAL_GENERATORS, ObjectHasher
from .recipe import Recipe, follows_epoch, layers_of

MOST_EXAMPLES = 2**29
"""In one epoch of a user's sampler, which each worker holds as a list."""


class Route(Settings):
    """One rank's way through the epochs. It is the stream's controls, so each rank has files of its own."""

    rank: NonNegativeInt = 0
    world_size: PositiveInt = 1
    start: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)
    """The epoch of the stream's first step, and how many of its batches are done by then."""

    @model_validator(mode="after")
    def _check_rank(self) -> "Route":
        if self.rank >= self.world_size:
            raise ValueError("rank must be below world_size")
        return self


@dataclass(frozen=True)
class Epoch:
    """The examples of one epoch, in order."""

    number: int
    examples: int
    batches: int
    listed: NDArray[np.int64] | list[Any] | None = None
    """A user's sampler's indexes."""
    bounds: NDArray[np.int64] | None = None
    """Where a user's batch sampler began each batch, and ended the last."""
    shuffle_key: np.uint64 | None = None
    unused: int = 0
    """Examples that take part in the shuffle, and are then left out."""

    def indexes(self, start: int, stop: int) -> list[Any]:
        if isinstance(self.listed, list):
            return self.listed[start:stop]
        if self.listed is not None:
            return list(self.listed[start:stop].tolist())
        if self.shuffle_key is None:
            return list(range(start, stop))
        count = self.examples + self.unused
        return list(
            permuted_items(self.number * count + start, stop - start, count, self.shuffle_key).tolist()
        )


class Step(NamedTuple):
    """One batch of one rank."""

    epoch: Epoch
    number: int
    """Within the epoch, over all ranks."""
    indexes: list[Any]


class Order:
    """Any step costs the same with our own orders. A user's sampler is run once an epoch in each worker."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._draws = None if recipe.sampler is None else _SamplerDraws(recipe)
        self._examples = 0 if self._draws else len(recipe.dataset) - recipe.unused
        self._epochs: dict[int, Epoch] = {}
        self._ends: dict[Route, list[int]] = {}  # The stream's steps up to the end of each epoch.

    def step(self, route: Route, index: int) -> Step:
        """Return step `index` of a route."""
        recipe, world = self._recipe, route.world_size
        epoch, done = self._locate(route, index)
        number, size = done + route.rank, recipe.batch_size or 1
        if (
            epoch.bounds is not None
        ):  # Such batches are not ours to cut, so spare ranks repeat the first ones.
            return Step(epoch, number, epoch.indexes(*epoch.bounds[number % epoch.batches :][:2].tolist()))
        left = epoch.examples - done * size
        if left >= world * size:
            return Step(epoch, number, epoch.indexes(number * size, (number + 1) * size))
        # The last step. Ranks get equal parts, made up with the epoch's first examples.
        each = -(-left // world)
        start = (done * size + route.rank * each) % epoch.examples
        own = epoch.indexes(start, min(start + each, epoch.examples))
        return Step(epoch, number, own + epoch.indexes(0, each - len(own)))

    def _locate(self, route: Route, index: int) -> tuple[Epoch, int]:
        """Return a step's epoch, and the batches that all ranks have taken of it before."""
        (first, done), world = route.start, route.world_size
        ends = self._ends.setdefault(route, [])
        while len(ends) < 2 if self._draws is None else not ends or ends[-1] <= index:
            batches = self.epoch(first + len(ends)).batches
            if not self._recipe.count_steps(batches, world):
                raise ProviderError(
                    f"epoch {first + len(ends)} has {batches} batches, too few for {world} ranks. "
                    "Check the dataset's length and the sampler, or set drop_last to false."
                )
            steps = self._recipe.count_steps(max(batches - done * (not ends), 0), world)
            ends.append(steps + sum(ends[-1:]))
        if self._draws is None and index >= ends[0]:
            later, step = divmod(index - ends[0], ends[1] - ends[0])
            return self.epoch(first + 1 + later), step * world
        later = bisect_right(ends, index)
        return self.epoch(first + later), (
            index - ends[later - 1]
        ) * world if later else done + index * world

    def epoch(self, number: int) -> Epoch:
        """Return an epoch. The last two are kept."""
        if number not in self._epochs:
            self._epochs = dict([*self._epochs.items()][-1:]) | {number: self._make_epoch(number)}
        return self._epochs[number]

    def _make_epoch(self, number: int) -> Epoch:
        recipe = self._recipe
        if self._draws is None:
            key = order_key(recipe.seed, "train") if recipe.shuffle else None
            return Epoch(
                number,
                self._examples,
                recipe.count_batches(self._examples),
                shuffle_key=key,
                unused=recipe.unused,
            )
        drawn, bounds = self._draws.of_epoch(number), None
        if recipe.yields_batches:
            bounds, drawn = np.cumsum([0, *map(len, drawn)]), list(chain.from_iterable(drawn))
        listed = np.array(drawn, np.int64) if set(map(type, drawn)) == {int} else drawn
        batches = recipe.count_batches(len(drawn)) if bounds is None else len(bounds) - 1
        return Epoch(number, len(drawn), batches, listed, bounds)


class _SamplerDraws:
    """Runs a user's sampler so that every worker gets the same list for an epoch.

    One that keeps state, such as a generator of its own, is run through all the earlier epochs first.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._sampler, self._next_epoch = self._fresh(), 0
        before = ObjectHasher(thorough=False, skip=(recipe.dataset,))
        outline, first = before.hash(self._sampler), self._draw(0)
        after = ObjectHasher(thorough=False, skip=(recipe.dataset,))
        self._keeps_state = after.hash(self._sampler) != outline or bool(after.generators)
        self._keeps_state = self._keeps_state or not _same(self._draw(0), first)
        if self._keeps_state:
            self._sampler = self._fresh()
            if not _same(self._draw(0), first):
                raise ProviderError(
                    f"the {type(recipe.sampler).__name__} gives another order each time, so workers would "
                    "disagree on the batches. Let it draw from random, np.random or torch's own generator, "
                    "which are seeded for each epoch, or from a seeded generator that it keeps."
                )
        self._first: list[Any] | None = first

    def of_epoch(self, epoch: int) -> list[Any]:
        first, self._first = self._first, None
        if first is not None and epoch == 0:
            return first
        if self._keeps_state:
            if epoch < self._next_epoch:
                self._sampler, self._next_epoch = self._fresh(), 0
            for earlier in range(self._next_epoch, epoch):
                self._draw(earlier)
        return self._draw(epoch)

    def _fresh(self) -> Any:
        """Return a copy of the sampler as it was given, which still refers to the same datasets."""
        dataset, sampler = self._recipe.dataset, self._recipe.sampler
        if isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor):
            return sampler
        memo: dict[int, Any] = {id(kept): kept for kept in (dataset, *GLOBAL_GENERATORS)}
        for value in (v for layer in layers_of(sampler) for v in getattr(layer, "__dict__", {}).values()):
            if isinstance(value, torch.utils.data.Dataset):
                memo[id(value)] = value
            elif (
                type(value) is list and value is not dataset and set(map(type, value)) <= {int, float, str}
            ):
                memo[id(value)] = value.copy()  # A hundred times faster than `deepcopy`.
        try:
            return copy.deepcopy(sampler, memo)
        except TypeError as error:
            raise ProviderError(
                f"the sampler cannot be copied ({error}), and workers need to start it over. Give a "
                "list, or an object whose __iter__ yields one epoch."
            ) from None

    def _draw(self, epoch: int) -> list[Any]:
        recipe, sampler = self._recipe, self._sampler
        seed_all(recipe.seed, "sampler", epoch)
        for layer in layers_of(sampler):
            if follows_epoch(layer):
                layer.set_epoch(epoch)
        most = 10**6 + 10 * (len(recipe.dataset) if isinstance(recipe.dataset, Sized) else 10**6)
        with suppress(TypeError, NotImplementedError):
            most = max(most, 2 * len(sampler))
        # A batch sampler may fill one list again and again.
        items = map(list, sampler) if recipe.yields_batches else iter(sampler)
        drawn = list(islice(items, most + 1)) if most <= 2 * MOST_EXAMPLES else None
        if drawn is None or len(drawn) > most:
            raise ProviderError(
                f"the {type(sampler).__name__} seems to be endless, and must yield one epoch of at "
                f"most {MOST_EXAMPLES:,} examples. Let it stop, and loop over the loader once an epoch."
            )
        self._next_epoch = epoch + 1
        return drawn


def _same(one: list[Any], other: list[Any]) -> bool:
    try:
        return one == other
    except (ValueError, RuntimeError):  # The indexes are arrays.
        return ObjectHasher(thorough=True).hash(one) == ObjectHasher(thorough=True).hash(other)
