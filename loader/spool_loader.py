"""`SpoolLoader`: `DataLoader`'s arguments in, the same batches out, through a queue."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self

import torch

from ..common.errors import ConfigError, StreamMismatchError
from ..common.format.meta import Reproducible
from ..common.format.migrations import LOADER_VERSION
from ..consumer.dataset import place_of
from ..consumer.state import check_index
from .arguments import Arguments
from .connection import Connection, Plan
from .position import NOT_STRICT, Batches, Position, Sampler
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
        persistent_workers: If true, workers are kept even after a change to the dataset or the collator.
            Otherwise they are then started again for the next epoch.
        in_order: Has no effect. Batches always come in order.
        seed: Decides the shuffle and every draw. It is 0 by default, or a `DistributedSampler`'s.
        device: Where tensors are delivered.
        queue: A directory. Loaders that name the same one share one set of workers, and must have the same
            dataset and arguments. By default the queue is private and temporary.
        rank, world_size: The data-parallel position, by default torch.distributed's. Set `world_size=1`
            for a dataset that you have divided among the ranks yourself.
        bad_examples: With "skip", an example that raises is replaced by another, and counted in `stats`.
        reproducible: "within_rounding" for a dataset whose floats may round otherwise each time, or False
            for one that may give other values. The order stays exact.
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
        in_order: bool = True,
        seed: int | None = None,
        device: str | int | torch.device = "cpu",
        queue: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        bad_examples: Literal["raise", "skip"] = "raise",
        reproducible: Reproducible = True,
        dataset_id: str | None = None,
        batches_per_file: int | None = None,
    ) -> None:
        if generator is not None:
            raise ConfigError("SpoolLoader takes no generator. Give seed=..., the same on every rank.")
        given = {
            "dataset": dataset,
            "batch_size": batch_size,
            "shuffle": shuffle,
            "sampler": sampler,
            "batch_sampler": batch_sampler,
            "collate_fn": collate_fn,
            "drop_last": drop_last,
            "worker_init_fn": worker_init_fn,
            "seed": None if seed is None else check_index(seed, "seed"),
            "bad_examples": bad_examples,
        }
        self._arguments = Arguments(given, persistent=persistent_workers)
        self._options: dict[str, Any] = {
            "queue": None if queue is None else os.path.abspath(os.path.expanduser(queue)),
            "num_workers": 1 if num_workers is None else check_index(num_workers, "num_workers"),
            "multiprocessing_context": multiprocessing_context,
            "device": device,
            "pin_memory": pin_memory,
            "prefetch_factor": prefetch_factor,
            "timeout": timeout,
            "persistent_workers": persistent_workers,
            "reproducible": reproducible,
            "dataset_id": dataset_id,
            "batches_per_file": batches_per_file,
        }
        self._given_place = (rank, world_size)
        self._position = Position(self._arguments)
        self._sampler = Sampler(self._arguments, self._position)
        self._first_batch: str | None = None  # Of a loaded state, and then of our own workers.
        self._is_steady = self._arguments.recipe.own_share is None and reproducible  # That hash can tell.
        self._connection: Connection | None = None
        self._loops = self._bad_examples = 0
        Plan.of(self._arguments.recipe, **self._options)  # Both check their arguments.
        self._place()

    def __getattr__(self, name: str) -> Any:
        """Give `dataset`, `batch_size`, `sampler` and the like, as `DataLoader` does."""
        known: dict[str, Any] = {}
        if sys._getframe(1).f_globals.get("__name__") == "accelerate.data_loader":
            known = skipping_view(self)
        elif not name.startswith("_"):
            given, recipe = self._arguments.given, self._arguments.recipe
            known = given | self._options | {"sampler": self._sampler, "batch_size": recipe.batch_size}
            known["collate_fn"] = given["collate_fn"] or recipe.collate_fn
            if given["batch_sampler"] is None and recipe.batch_size:
                known["batch_sampler"] = Batches(self._sampler, given)
        if name not in known:
            raise AttributeError(f"a SpoolLoader has no {name!r}")
        return known[name]

    def __setattr__(self, name: str, value: Any) -> None:
        """Let the functions be replaced, as on `DataLoader`. Any other argument would be ignored."""
        if getattr(getattr(value, "func", None), "__name__", None) == "pl_worker_init_function":
            return  # Lightning's seeds each rank's workers. Ours are seeded, and ranks may share them.
        if name in ("collate_fn", "worker_init_fn"):
            self._arguments.given[name] = value
        elif not name.startswith("_") and name in self._arguments.given | self._options:
            raise ConfigError(f"{name} cannot be changed on a SpoolLoader. Make another.")
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process, as under `torch.multiprocessing.spawn`, starts its own workers."""
        return vars(self) | {"_connection": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __len__(self) -> int:
        """Return each rank's steps in a whole epoch."""
        recipe = self._arguments.current()
        return recipe.count_steps(recipe.count_batches(), self._place()[1])

    def __iter__(self) -> Iterator[Any]:
        """Return an epoch: the rest of a loaded one, or else the first that has not been begun.

        Any earlier iterator of this loader ends when this one gives its first batch.
        """
        return _Loop(self)

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0. It moves on when a loop over the loader ends."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop this epoch. That is optional, and keeps the place of a state just loaded."""
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out: small, JSON-able, the same on every rank."""
        position = self._position
        return {
            "loader_version": LOADER_VERSION,
            "epoch": position.epoch,
            "batches_done": position.done,
            "batches_in_epoch": position.batches,
            "settings": self._arguments.recipe.settings(),
            "first_batch": self._first_batch,
        }

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Let the next loop go on from a saved state, with any number of ranks and workers.

        A state of another dataset or other arguments is refused, here or at the first batch, unless
        `strict` is false. `batch_size` may change if the examples done are a whole number of new batches.
        """
        self._heed_changes()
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
        recipe = self._arguments.recipe
        if recipe.own_share:
            return 0, 1
        return (
            recipe.place
            if recipe.place and self._given_place == (None, None)
            else place_of(*self._given_place)
        )

    def _heed_changes(self) -> None:
        if not self._arguments.refresh():
            return
        if self._loops and (queue := self._options["queue"]):
            log.warning(
                "The dataset, the collator or the sampler has changed, so this loader leaves %s, and "
                "starts workers of its own. If that change does not matter, set persistent_workers=True.",
                queue,
            )
            self._options["queue"] = None
        self._is_steady, self._first_batch = False, None
        self.close()

    def _begin_loop(self) -> int:
        """Return the loop's number."""
        self._heed_changes()
        self._position.begin_loop()
        self._loops += 1
        return self._loops

    def _take(self, rank: int, world_size: int) -> Any:
        """Return the next batch. After an error, the position has not moved."""
        position, connection = self._position, self._connection
        if position.is_at_end(world_size):
            position.end_epoch()
            raise StopIteration
        try:
            if connection is None or connection.pid != os.getpid():
                connection = self._connection = Connection(Plan.of(self._arguments.recipe, **self._options))
                if self._options["queue"]:
                    self._arguments.refresh()  # Hashing the objects has filled their caches.
            if not connection.is_checked:
                self._check_first_batch(connection)
            batch, note = connection.take(position.epoch, position.done, rank, world_size)
        except Exception:
            if connection and connection.has_failed:  # Trying again then starts afresh.
                self.close()
            raise
        position.advance(note["batches_in_epoch"], world_size)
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


class _Loop:
    """One loop over a loader. Unlike a generator, it can be asked again after an error.

    It begins at its first batch, since Lightning makes the iterator before it sets the epoch.
    """

    def __init__(self, loader: SpoolLoader) -> None:
        self._loader, self._number, self._place, self._has_ended = loader, 0, (0, 1), False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        if not self._number:
            self._number, self._place = self._loader._begin_loop(), self._loader._place()
        if self._number != self._loader._loops:
            raise ConfigError(
                "a SpoolLoader has one position, and a newer loop over it has begun. For two loops "
                "at once, as when you evaluate in the middle of an epoch, make a second loader."
            )
        try:
            return self._loader._take(*self._place)
        except StopIteration:
            self._has_ended = True
            raise
