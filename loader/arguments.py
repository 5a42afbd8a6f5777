"""A loader's `DataLoader` arguments, and the changes that a program makes to them between epochs.

`DataLoader` starts its workers afresh for each epoch, so programs change a dataset or a transform in
between, and count on that. Ours stay, and have to be started again when that happens.
"""

from typing import Any

from ..producers.datasets.objects import ObjectHasher, state_of
from ..producers.datasets.recipe import Recipe, layers_of


class Arguments:
    """Holds the arguments of `Recipe.of`. If `persistent`, changes inside the dataset do not count."""

    def __init__(self, given: dict[str, Any], *, persistent: bool) -> None:
        self.given, self._persistent = given, persistent
        self.recipe = Recipe.of(**given)
        self._outline = self._look()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._outline = self._look()  # It holds addresses.

    @property
    def samplers(self) -> list[Any]:
        """The program's sampler or batch sampler, and those that it wraps."""
        return [layer for key in ("sampler", "batch_sampler") for layer in layers_of(self.given[key])]

    def current(self) -> Recipe:
        """Return the recipe that the next epoch will have."""
        return Recipe.of(**self.given)

    def refresh(self) -> bool:
        """Take any changes in, and say whether there were some."""
        self.recipe, before = self.current(), self._outline
        self._outline = self._look()
        return self._outline != before

    def _look(self) -> str:
        recipe = self.recipe
        in_workers = [] if self._persistent else [recipe.dataset, recipe.collate_fn, recipe.worker_init_fn]
        hashes = [ObjectHasher(thorough=False).hash(part) for part in (recipe.settings(), *in_workers)]
        # Unlike the others', a sampler's generators are not seeded for it, so their states count.
        hasher = ObjectHasher(thorough=False, skip=[recipe.dataset], samplers=[*layers_of(recipe.sampler)])
        hashes.append(hasher.hash(recipe.sampler))
        return hasher.hash([hashes, *map(state_of, hasher.generators)])
