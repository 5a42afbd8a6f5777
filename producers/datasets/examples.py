"""Fetch and collate one batch of a dataset, with draws that depend on nothing but its address."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as collating
from torch.utils.data._utils import worker as torch_worker

from ...common.errors import ExampleError
from ...common.format.trees import Stack
from .. import worker
from ..plugins import users_traceback
from ..randomness import seed_globals
from .objects import ObjectHasher, reseed
from .order import Step
from .recipe import Recipe

MOST_REPLACEMENTS = 100
"""In a row, for one place in a batch."""
STACKED_BYTES = 1 << 15
"""Examples of this size are written from where they lie. Smaller ones are quicker to stack first."""


class Fetcher:
    """Builds the batches of a recipe, as one of `DataLoader`'s workers would."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._dataset, place = recipe, recipe.dataset, worker.place
        self._is_batched = recipe.batch_size is not None or recipe.yields_batches
        self._fetch_many = getattr(self._dataset, "__getitems__", None) if self._is_batched else None
        self._collate = _collate_lazily if recipe.collate_fn is default_collate else recipe.collate_fn
        self._info = torch_worker.WorkerInfo(
            id=place.number, num_workers=max(place.workers, 1), seed=recipe.seed, dataset=self._dataset
        )
        self._key = f"{recipe.seed} {(recipe.own_share or (0,))[0]}"
        if recipe.worker_init_fn:
            with self._as_worker():
                recipe.worker_init_fn(place.number)
        self._generators, self._has_fetched = self._find_generators(), False

    def batch(self, step: Step) -> tuple[Any, list[tuple[str, str]]]:
        """Return a batch, and the index and the error of each example that was replaced in it.

        Raises:
            ExampleError: If the dataset or the collator raises.
        """
        result = self._build(step)
        if not self._has_fetched:  # Some generators are made only when they are first needed.
            known, self._generators, self._has_fetched = self._generators, self._find_generators(), True
            if [*map(id, known)] != [*map(id, self._generators)]:
                return self._build(step)
        return result

    def _build(self, step: Step) -> tuple[Any, list[tuple[str, str]]]:
        skipped: list[tuple[str, str]] = []
        where = f"batch {step.number} of epoch {step.epoch.number}"
        with self._as_worker():
            examples = (self._many if self._fetch_many else self._each)(step, where, skipped)
            worker.place.note(f"collating {where}")
            try:
                return self._collate(examples if self._is_batched else examples[0]), skipped
            except Exception as error:
                raise ExampleError(
                    f"collate_fn failed on {where}, with the examples {_shown(step.indexes)}:\n"
                    f"{users_traceback(error)}"
                ) from None

    def _find_generators(self) -> list[Any]:
        hasher = ObjectHasher(thorough=False, finds_all=True)
        hasher.hash([self._dataset, self._recipe.collate_fn])
        return hasher.generators

    def _bits(self, purpose: str) -> int:
        return xxhash.xxh3_128_intdigest(f"{self._key} {purpose}".encode())

    def _seed(self, where: str) -> None:
        seed_globals(self._bits(where))
        for number, generator in enumerate(self._generators):
            reseed(generator, self._bits(f"{where} {number}") >> 65)

    def _each(self, step: Step, where: str, skipped: list[tuple[str, str]]) -> list[Any]:
        self._seed(where)
        dataset, note, examples = self._dataset, worker.place.note, []
        note(where)
        is_suspect = worker.place.is_suspect()
        for slot, index in enumerate(step.indexes):
            for attempt in range(MOST_REPLACEMENTS + 1):
                if is_suspect:
                    note(f"example {index!r}, in {where}")
                try:
                    examples.append(dataset[index])
                    break
                except Exception as error:
                    index = self._replacement(step, where, (slot, attempt), index, error, skipped)
        return examples

    def _many(self, step: Step, where: str, skipped: list[tuple[str, str]]) -> Any:
        """Call `__getitems__`. If that raises, or has killed a worker, find the example one by one."""
        indexes, place, fetch = step.indexes, worker.place, self._dataset.__getitems__
        for is_last in (False, True):
            place.note(where)
            if is_last or not place.is_suspect():
                self._seed(where)
                try:
                    return fetch(list(indexes))
                except Exception as error:
                    if is_last:
                        raise ExampleError(
                            f"__getitems__ failed on {where}, with the examples {_shown(indexes)}, "
                            f"though on none of them alone:\n{users_traceback(error)}"
                        ) from None
            self._seed(where)
            indexes = list(indexes)
            for slot in range(len(indexes)):
                for attempt in range(MOST_REPLACEMENTS + 1):
                    place.note(f"example {indexes[slot]!r}, in {where}")
                    try:
                        fetch([indexes[slot]])
                        break
                    except Exception as error:
                        indexes[slot] = self._replacement(
                            step, where, (slot, attempt), indexes[slot], error, skipped
                        )

    def _replacement(
        self,
        step: Step,
        where: str,
        attempt: tuple[int, int],
        index: Any,
        error: Exception,
        skipped: list[tuple[str, str]],
    ) -> Any:
        """Return another of the epoch's own indexes, so that nothing comes from outside the sampler."""
        is_stuck = attempt[1] == MOST_REPLACEMENTS
        if is_stuck or not self._recipe.skips or isinstance(error, MemoryError):
            more = f", like the {MOST_REPLACEMENTS} examples that were tried before it" * is_stuck
            advice = '\nMend it, or set bad_examples = "skip" to replace such examples.' * (
                not self._recipe.skips
            )
            raise ExampleError(
                f"the dataset failed on example {index!r}, in {where}{more}:\n"
                f"{users_traceback(error)}{advice}"
            ) from None
        if not attempt[1]:
            skipped.append((repr(index), f"{type(error).__name__}: {error}"[:300]))
        position = self._bits(f"{where} instead of {attempt}") % step.epoch.examples
        return step.epoch.indexes(position, position + 1)[0]

    @contextmanager
    def _as_worker(self) -> Iterator[None]:
        """Let `get_worker_info` answer. Its `seed` is the same in every worker."""
        collators = collating.default_collate_fn_map
        before = (torch_worker._worker_info, collators[torch.Tensor])
        torch_worker._worker_info = self._info
        collators[torch.Tensor] = _stack if before[1] is collating.collate_tensor_fn else before[1]
        try:
            yield
        finally:
            torch_worker._worker_info, collators[torch.Tensor] = before
            worker.place.note("")


def _stack(tensors: Any, *, collate_fn_map: Any = None) -> Any:
    """Stack as outside a worker, where `default_collate` would take the time to allocate shared memory."""
    info, torch_worker._worker_info = torch_worker._worker_info, None
    try:
        return collating.collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)
    finally:
        torch_worker._worker_info = info


def _shown(indexes: list[Any]) -> str:
    return repr(indexes) if len(indexes) <= 256 else reprlib.repr(indexes)


def _stack_lazily(tensors: list[Any], *, collate_fn_map: Any = None) -> Any:
    first = tensors[0]

    def is_like_first(one: Any) -> bool:
        return type(one) is torch.Tensor and one.shape == first.shape and one.dtype == first.dtype

    is_dense = first.layout == torch.strided and not first.is_nested
    if is_dense and first.nbytes >= STACKED_BYTES and all(map(is_like_first, tensors)):
        return Stack(tensors)
    return collating.default_collate_fn_map[torch.Tensor](tensors, collate_fn_map=collate_fn_map)


def _collate_lazily(examples: Any) -> Any:
    """Do as `default_collate` does, without copying large tensors."""
    return collating.collate(
        examples, collate_fn_map=collating.default_collate_fn_map | {torch.Tensor: _stack_lazily}
    )
