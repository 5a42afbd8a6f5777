"""Epochs as the consumer counts them, and passes over a split that leave the saved state alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch

from ..common.errors import ConfigError
from ..common.format.meta import IGNORE_INDEX, Meta
from ..common.protocol.cursors import Share
from ..common.protocol.directory import check_split
from .device import Batch
from .state import check_index

FILLER = "is_filler"
EVAL_BATCHES = 50


def epoch_sizes(meta: Meta, split: str) -> list[int]:
    """Return `meta.epoch_sizes(split)`, or say that there are none."""
    if sizes := meta.epoch_sizes(check_split(split, meta.split_names)):
        return sizes
    raise ConfigError(
        f"the {split} split of {meta.provider} has no epochs: its rows are drawn without end. Count steps, "
        "and evaluate with eval_batches or full_pass(split, rows=...). A provider that does go through its "
        "data in epochs says so in build_meta, with an int for each split in rows_per_epoch."
    )


def epochs_in(rows: int, sizes: Sequence[int]) -> float:
    cycles, rows = divmod(rows, sum(sizes))
    epochs = cycles * len(sizes)
    for size in sizes:
        if rows < size:
            break
        epochs, rows = epochs + 1, rows - size
    return epochs + rows / size


def rows_in(epochs: float, sizes: Sequence[int]) -> int:
    exact = Fraction(str(epochs))  # 1.1 epochs of 10 rows are 11, and not a hair more.
    cycles, rest = divmod(math.floor(exact), len(sizes))
    return cycles * sum(sizes) + sum(sizes[:rest]) + math.ceil(exact % 1 * sizes[rest])


def evaluation_rows(meta: Meta, batches: int | None) -> int:
    """Return the size of a validation set of at most `batches` of the stream's, with no row twice."""
    if batches is None and (sizes := meta.epoch_sizes("val")):
        return sizes[0]
    return meta.validation_rows(EVAL_BATCHES if batches is None else check_index(batches, "eval_batches"))


def plan_pass(rows: int, size: int, rank: int, world_size: int) -> list[tuple[Share, int, int]]:
    """Return one rank's shares of `rows` rows, each with its number of batches and of real rows in each.

    The rows that are left after the full steps are dealt out evenly. Every rank takes as many as the rank
    with the most, so that batches can be gathered. A rank that has one too few takes the next as a filler.
    """
    steps, rest = divmod(rows, size * world_size)
    each, more = divmod(rest, world_size)
    start, last = rows - rest + rank * each + min(rank, more), each + bool(more)
    parts = [
        (Share(rank * size, size * world_size, rows - rest, size), steps, size),
        (Share(start, last, start + last, last), int(rest > 0), each + (rank < more)),
    ]
    return [part for part in parts if part[1]]


def mark_fillers(batch: Batch, real: int, meta: Meta) -> Batch:
    """Mark all rows but the first `real` as fillers, and take their loss away."""
    if FILLER in batch:
        raise ConfigError(f"full_pass adds a field {FILLER!r}, but the stream has one. Rename that.")
    first = next(iter(batch.values()))
    blanks = {"labels": meta.own.get("ignore_index", IGNORE_INDEX), "lengths": 0, "packed_rows": 0}
    for name, role in meta.field_roles.items() if real < len(first) else ():
        if role in blanks and batch[name].dtype.is_signed and not batch[name].is_floating_point():
            batch[name][real:] = blanks[role]
    return batch | {FILLER: torch.arange(len(first), device=first.device) >= real}


def mark_whole(batch: Any, real: int | None, is_even: bool, meta: Meta) -> Any:
    """Mark all rows of a whole batch but the first `real`, if given.

    Only a dict can be marked. Anything else passes if the pass `is_even`, and so needs no marks.
    """
    if not isinstance(batch, dict):
        if is_even:
            return batch
        raise ConfigError(
            f"the rows do not make full batches for every rank, and a {type(batch).__name__} cannot be "
            "marked as a filler. Collate into a dict, or use eval_batches."
        )
    tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor) and value.ndim}
    roles = {name: role for name, role in meta.field_roles.items() if name in tensors}
    tensors = tensors or {"": torch.empty(1)}
    first = next(iter(tensors.values()))
    marked = mark_fillers(tensors, len(first) if real is None else real, replace(meta, field_roles=roles))
    return batch | {FILLER: marked[FILLER]}


class Loader[T]:
    """What frameworks take for a data loader: each iteration calls `start`."""

    def __init__(self, start: Callable[[], Iterator[T]], **attributes: Any) -> None:
        self._start = start
        vars(self).update(attributes)

    def __iter__(self) -> Iterator[T]:
        return self._start()


class SizedLoader[T](Loader[T]):
    """One with the attribute `length`."""

    length: int

    def __len__(self) -> int:
        return self.length
