"""`DataLoader`'s arguments, checked and reduced to what decides the batches."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ...common.errors import ConfigError

_WORLD_SIZES = ("num_replicas", "world_size", "_world_size", "num_processes")


@dataclass(frozen=True)
class Recipe:
    """Make one with `Recipe.of`."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], Any] | None
    seed: int
    skips: bool
    """Whether an example that raises is replaced."""
    batch_size: int | None = None
    """None if each index gives a batch by itself, or if `sampler` yields whole batches."""
    shuffle: bool = False
    drop_last: bool = False
    sampler: Any = None
    """None for the orders that we make ourselves: sequential and shuffled."""
    yields_batches: bool = False
    place: tuple[int, int] | None = None
    """The rank and the world size of a `DistributedSampler` that was taken apart."""
    unused: int = 0
    """How many examples its `drop_last` leaves out of each epoch."""

    @classmethod
    def of(cls, dataset: Any, *, seed: int | None, bad_examples: str, **arguments: Any) -> "Recipe":
        """Check `DataLoader`'s `arguments`, and replace torch's own samplers by what they stand for."""
        _check_dataset(dataset, all(arguments.get(key) is None for key in ("sampler", "batch_sampler")))
        if bad_examples not in ("raise", "skip"):
            raise ConfigError(f'bad_examples must be "raise" or "skip", not {bad_examples!r}')
        try:
            plain: Any = DataLoader(dataset, **arguments)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        recipe = cls(dataset, plain.collate_fn, plain.worker_init_fn, seed or 0, bad_examples == "skip")
        batches = plain.batch_sampler
        if batches is not None and type(batches) is not BatchSampler:
            return replace(recipe, sampler=batches, yields_batches=True)
        sampler: Any = plain.sampler if batches is None else batches.sampler
        if batches is not None:
            recipe = replace(recipe, batch_size=batches.batch_size, drop_last=batches.drop_last)
        if not isinstance(dataset, Sized):
            return replace(recipe, sampler=sampler)
        kind = type(sampler)
        if kind is DistributedSampler and len(sampler.dataset) == len(dataset):
            place, seed = (sampler.rank, sampler.num_replicas), sampler.seed if seed is None else seed
            unused = len(dataset) % sampler.num_replicas * bool(sampler.drop_last)
            return replace(recipe, shuffle=sampler.shuffle, place=place, seed=seed, unused=unused)
        shuffle = kind is RandomSampler and not sampler.replacement and not sampler.generator
        if (shuffle or kind is SequentialSampler) and len(sampler) == len(sampler.data_source) == len(
            dataset
        ):
            return replace(recipe, shuffle=shuffle)
        return replace(recipe, sampler=sampler)

    @property
    def own_share(self) -> tuple[int, int] | None:
        """The rank and the world size of a sampler that shards by itself."""
        for layer in layers_of(self.sampler):
            sizes = (getattr(layer, name, None) for name in _WORLD_SIZES)
            if size := next((size for size in sizes if isinstance(size, int) and size > 1), None):
                ranks = (getattr(layer, name, None) for name in ("rank", "_rank", "process_index"))
                return next((rank for rank in ranks if isinstance(rank, int)), 0), size
        return None

    def count_batches(self, examples: int | None = None) -> int:
        """Return the batches, over all ranks, in an epoch of so many examples, or of the usual length."""
        if examples is None:
            examples = len(self.dataset) - self.unused if self.sampler is None else len(self.sampler)
        size = self.batch_size or 1
        return examples // size if self.drop_last else -(-examples // size)

    def count_steps(self, batches: int, world_size: int) -> int:
        """Return how many steps each rank takes over so many batches."""
        return batches // world_size if self.drop_last else -(-batches // world_size)

    def settings(self) -> dict[str, Any]:
        """Return what a saved position depends on. It is the same on every rank."""
        return {
            "examples": len(self.dataset) if isinstance(self.dataset, Sized) else None,
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "seed": self.seed,
            "sampler": None if self.sampler is None else type(self.sampler).__name__,
            "sampler's world size": (self.own_share or (0, 1))[1],
        }


def follows_epoch(sampler: Any) -> bool:
    """Say whether a sampler keeps its epoch as torch's does. Only then do we set it, and follow it."""
    return hasattr(sampler, "set_epoch") and type(getattr(sampler, "epoch", None)) is int


def _check_dataset(dataset: Any, needs_length: bool) -> None:
    if isinstance(dataset, DataLoader):
        raise ConfigError("give the dataset itself, not a DataLoader over it")
    is_iterable = isinstance(dataset, IterableDataset) or type(dataset).__name__ == "IterableDataset"
    if is_iterable or (hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__")):
        raise ConfigError(
            "an IterableDataset cannot be spooled. A batch must follow from its number, so that any worker "
            "can build it, and build it again after a crash, and an iterator can only start over. Give the "
            "dataset __len__ and __getitem__ (in Hugging Face's datasets, leave out streaming=True and "
            "to_iterable_dataset). For text files, use spool('causal_lm', corpus=...). For a stream that "
            "cannot seek, keep DataLoader."
        )
    if not hasattr(dataset, "__getitem__") or (needs_length and not isinstance(dataset, Sized)):
        name = type(dataset).__name__
        raise ConfigError(f"a dataset needs __getitem__ and __len__, and a {name} lacks one")


def layers_of(sampler: Any) -> Iterator[Any]:
    """Yield a sampler and those that it wraps."""
    if sampler is not None:
        yield sampler
        for name in ("sampler", "batch_sampler"):
            if (inner := getattr(sampler, name, None)) is not sampler:
                yield from layers_of(inner)
