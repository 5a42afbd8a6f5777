"""`SpoolLoader`: `DataLoader`'s arguments in, the same batches out, through a queue."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, cast

import torch
from torch.utils.data import BatchSampler

from ..common.errors import ConfigError, StreamMismatchError
from ..common.format.migrations import LOADER_VERSION
from ..consumer.dataset import place_of
from ..consumer.state import check_index
from ..producers.datasets.recipe import Recipe, layers_of
from .connection import Connection, Plan
from .position import NOT_STRICT, Position
from .skipping import skipping_view

log = logging.getLogger("batchspool")


class SpoolLoader:
    """A `DataLoader` that resumes exactly, augmentation included, and whose workers may be killed.

        loader = SpoolLoader(dataset, batch_size=64, shuffle=True, num_workers=8)
        for epoch in range(loader.epoch, 10):
            for batch in loader:
                ...
                state = loader.state_dict()

    Each `for` is one epoch, or the rest of a loaded one. Workers start with the first, stay until
    `close`, and end with this process. Random draws in the dataset and the collator follow from `seed` and
    the batch's number. Use a loader from one thread.

    Args:
        dataset, batch_size, shuffle, sampler, batch_sampler, collate_fn, pin_memory, drop_last,
            worker_init_fn: As for `DataLoader`. The dataset must be map-style.
        num_workers: At least one is started, unless this is 0 and `queue` is given.
        timeout: Seconds after which a worker that is stuck on one file is replaced. With 0, five minutes
            plus 20 times its slowest file.
        multiprocessing_context: "spawn" or "forkserver" starts workers in a new interpreter, where they may
            use CUDA. By default they are forked, on Linux.
        prefetch_factor: Files to keep ready for each worker.
        persistent_workers: If true, workers are kept even after a change to the dataset, the collator or
            the sampler. Otherwise they are then started again for the next epoch.
        seed: Decides the shuffle and every draw. It is 0 by default, or a `DistributedSampler`'s.
        device: Where tensors are delivered.
        queue: A directory. Loaders that name the same one share one set of workers, and must have the same
            dataset and arguments. By default the queue is private and temporary.
        rank, world_size: The data-parallel position, by default torch.distributed's. Set `world_size=1`
            for a dataset that you have divided among the ranks yourself.
        bad_examples: With "skip", an example that raises is replaced by another, and counted in `stats`.
        reproducible: False for a dataset that cannot give the same bits twice. The order stays exact.
        dataset_id: With `queue`, your own name for the dataset, compared in place of its hash.
        batches_per_file: By default, as many as take a tenth of a second or 16 MB.

    Raises:
        ConfigError: For bad arguments, and for an `IterableDataset`.
        ExampleError: From the loop, in place of a batch whose example or collator raised.
        ProviderError: From the loop, if workers die three times on one example.
        StreamMismatchError: From the loop, if the queue or a loaded state is another dataset's.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        seed: int | None = None,
        device: str | int | torch.device = "cpu",
        queue: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        bad_examples: Literal["raise", "skip"] = "raise",
        reproducible: bool = True,
        dataset_id: str | None = None,
        batches_per_file: int | None = None,
    ) -> None:
        if generator is not None:
            raise ConfigError("SpoolLoader takes no generator. Give seed=..., the same on every rank.")
        shared = {"collate_fn": collate_fn, "drop_last": drop_last, "worker_init_fn": worker_init_fn}
        self._recipe = recipe = Recipe.of(
            dataset,
            seed=None if seed is None else check_index(seed, "seed"),
            bad_examples=bad_examples,
            **{
                "batch_size": batch_size,
                "shuffle": shuffle,
                "sampler": sampler,
                "batch_sampler": batch_sampler,
            },
            **shared,
        )
        self._plan = Plan.of(
            recipe,
            queue=queue,
            workers=1 if num_workers is None else check_index(num_workers, "num_workers"),
            context=multiprocessing_context,
            device=device,
            pin_memory=pin_memory,
            prefetch_factor=prefetch_factor,
            max_build_s=timeout or None,
            reproducible=reproducible,
            dataset_id=dataset_id,
            batches_per_file=batches_per_file,
        )
        self._arguments = shared | {
            "dataset": dataset,
            "collate_fn": recipe.collate_fn,
            "pin_memory": pin_memory,
        }
        self._arguments |= {"batch_size": recipe.batch_size, "num_workers": self._plan.workers}
        self._given_place = (rank, world_size)
        self._place()
        self.sampler = self._position = Position(recipe)
        if batch_sampler is None and batch_size is not None:
            batch_sampler = BatchSampler(cast(Any, self.sampler), batch_size, drop_last)
        self._arguments["batch_sampler"] = batch_sampler
        # A program may go on calling `set_epoch` on the sampler that it gave us.
        layers = layers_of(batch_sampler if sampler is None else sampler)
        self._told = next(
            (own for own in layers if own is not self.sampler and hasattr(own, "set_epoch")), None
        )
        self._told_epoch = 0
        self._outline = None if persistent_workers else recipe.outline()
        self._first_batch: str | None = None  # Of a loaded state, and then of our own workers.
        self._is_steady = recipe.own_share is None and reproducible  # Whether that hash means anything.
        self._connection: Connection | None = None
        self._epochs_begun = self._bad_examples = 0

    def __getattr__(self, name: str) -> Any:
        """Give `dataset`, `batch_size`, `collate_fn` and the like, as `DataLoader` does."""
        arguments = vars(self).get("_arguments", {})
        if sys._getframe(1).f_globals.get("__name__") == "accelerate.data_loader":
            arguments = skipping_view(self)
        if name not in arguments:
            raise AttributeError(f"a SpoolLoader has no {name!r}")
        return arguments[name]

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process, as under `torch.multiprocessing.spawn`, starts its own workers."""
        return vars(self) | {"_connection": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __len__(self) -> int:
        """Return each rank's steps in a whole epoch."""
        return self._recipe.count_steps(self._recipe.count_batches(), self._place()[1])

    def __iter__(self) -> Iterator[Any]:
        """Begin an epoch: the rest of a loaded one, or else the first that has not been begun.

        An earlier iterator of this loader ends with that.
        """
        position = self._position
        if position.done and not position.is_restored:
            position.set_epoch(position.epoch + 1)
        if (told := getattr(self._told, "epoch", 0)) != self._told_epoch and type(told) is int:
            self._told_epoch = told
            position.set_epoch(max(told, 0))
        if self._outline is not None and self._outline != (outline := self._recipe.outline()):
            self._outline, self._is_steady, self._first_batch = outline, False, None
            self.close()
        self._epochs_begun += 1
        return _Epoch(self, self._place())

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0. It moves on when a loop over the loader ends."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop this epoch. That is optional, and keeps the place of a state just loaded."""
        self._position.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out: small, JSON-able, the same on every rank."""
        position = self._position
        return {
            "loader_version": LOADER_VERSION,
            "epoch": position.epoch,
            "batches_done": position.done,
            "batches_in_epoch": position.batches,
            "settings": self._recipe.settings(),
            "first_batch": self._first_batch,
        }

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Let the next loop go on from a saved state, with any number of ranks and workers.

        A state of another dataset or other arguments is refused, here or at the first batch, unless
        `strict` is false. `batch_size` may change if the examples done are a whole number of new batches.
        """
        first_batch = self._position.load(state, strict=strict)
        self._first_batch = first_batch if self._is_steady else None
        if self._connection:
            self._connection.is_checked = False

    def stats(self) -> dict[str, float]:
        """Return `DatasetConsumer.stats` for the present workers, and this rank's `bad_examples`."""
        return (self._connection.data.stats() if self._connection else {}) | {
            "bad_examples": self._bad_examples
        }

    def close(self) -> None:
        """Stop the workers, and remove a private queue. Another loop would start them again."""
        connection, self._connection = self._connection, None
        if connection:
            connection.data.close()

    def _place(self) -> tuple[int, int]:
        """Asked anew for each epoch, since frameworks start their ranks after the loaders are made."""
        if self._recipe.own_share:
            return 0, 1
        if self._recipe.place and self._given_place == (None, None):
            return self._recipe.place
        return place_of(*self._given_place)

    def _take(self, rank: int, world_size: int) -> Any:
        """Return the next batch. After an error, the position has not moved."""
        position, connection = self._position, self._connection
        if position.is_at_end(world_size):
            position.set_epoch(position.epoch + 1)
            raise StopIteration
        try:
            if connection is None or connection.pid != os.getpid():
                connection = self._connection = Connection(self._plan)
            if not connection.is_checked:
                self._check_first_batch(connection)
            batch, note = connection.take(position.epoch, position.done, rank, world_size)
        except Exception:
            if connection and connection.has_failed:  # Trying again then starts afresh.
                self.close()
            raise
        position.batches, position.is_restored = note["batches_in_epoch"], False
        position.done = min(position.done + world_size, note["batches_in_epoch"])
        for index, error in note.get("skipped", ()):
            self._bad_examples += 1
            if self._bad_examples.bit_count() == 1:
                log.warning("Replaced example %s (%d so far): %s", index, self._bad_examples, error)
        return batch

    def _check_first_batch(self, connection: Connection) -> None:
        found = connection.first_batch() if self._is_steady else None
        if found and self._first_batch not in (None, found):
            raise StreamMismatchError(
                "the saved state is of other data: the arguments are the same, but the first batch is not. "
                "The dataset, its order (as after an unseeded random_split), a transform, the collator "
                f"or a library has changed. {NOT_STRICT}"
            )
        self._first_batch, connection.is_checked = found, True


class _Epoch:
    """One loop over a loader. Unlike a generator, it can be asked again after an error."""

    def __init__(self, loader: SpoolLoader, place: tuple[int, int]) -> None:
        self._loader, self._place, self._serial = loader, place, loader._epochs_begun
        self._has_ended = False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        if self._serial != self._loader._epochs_begun:
            raise ConfigError(
                "a SpoolLoader has one position, and a newer loop over it has begun. For two loops "
                "at once, as when you evaluate in the middle of an epoch, make a second loader."
            )
        try:
            return self._loader._take(*self._place)
        except StopIteration:
            self._has_ended = True
            raise
