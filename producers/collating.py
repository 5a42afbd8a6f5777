"""Take what a provider returns as whole batches, where it is not rows of one shape."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..common.errors import ProviderError
from ..common.format.collated import Noted
from ..common.format.schema import Field
from .columns import Columns, NotRows, as_values


def cut_batches(result: Any, rows: int, size: int) -> Iterator[Any]:
    """Return the batches in a result of `sample_file`: those of a list, or slices of a dict's fields."""
    if isinstance(result, list | Iterator):
        return iter(result)
    if not isinstance(result, Mapping):
        raise ProviderError(
            f"sample_file must return a dict or a list of batches, not {type(result).__name__}"
        )

    def cut(value: Any, start: int, path: str) -> Any:
        if isinstance(value, Mapping):
            return {key: cut(item, start, f"{path}[{key!r}]") for key, item in value.items()}
        if not (
            isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim)
        ):
            return value
        if len(value) != rows:
            raise ProviderError(
                f"sample_file returned {len(value)} rows in {path}, but every field needs {rows} rows. For "
                "batches that are not made of rows, return a list of them."
            )
        return value[start : start + size]

    return (cut(result, start, "batch") for start in range(0, rows, size))


def conform(batch: Any, declared: Sequence[Field], known: Sequence[Field], rows: int, method: str) -> Any:
    """Return a batch whose fields arrive as they would from a file of rows.

    Args:
        declared: The fields of the provider's `batch_schema`, which must fit it.
        known: Those, and any that the stream's first file had. They keep their types.
    """
    if type(batch) is Noted:
        return batch
    if not (isinstance(batch, Mapping | list | tuple) and batch) and not (
        isinstance(batch, torch.Tensor | np.ndarray) or dataclasses.is_dataclass(batch)
    ):
        found = "an empty one" if isinstance(batch, Mapping | list | tuple) else type(batch).__name__
        raise ProviderError(f"{method} must return a batch, such as a dict of tensors, not {found}")
    if not known:
        return batch
    batch = dict(batch) if isinstance(batch, Mapping) else {}
    if missing := [field.name for field in known if field.name not in batch]:
        raise ProviderError(f"{method} returned no {missing[0]!r}, but the stream has that field")
    for field in known:
        try:
            value = batch[field.name]
            own = rows if field in declared else len(value)
            values = as_values({field.name: value}, own, method)
            shape = field.shape if field in declared else tuple(values[field.name].shape[1:])
        except (NotRows, TypeError):
            if field in declared:
                raise
            continue  # It is ragged, or no rows of numbers.
        columns = Columns([field._replace(shape=shape)], own, method)
        columns.add(values)
        batch[field.name] = columns.tensors()[field.name].to(field.dtype)
    return batch


def refuse_other_size(batches: Iterator[Any], size: int) -> None:
    """Raise if all batches are plain rows of one shape, but not `size` of them. That is a slip."""
    seen = set()
    for batch in batches:
        arrays = list(batch.values()) if isinstance(batch, Mapping) else []
        if not arrays or not all(isinstance(a, torch.Tensor | np.ndarray) and a.ndim for a in arrays):
            return
        seen.add(tuple(tuple(array.shape) for array in arrays))
        if len(seen) > 1 or len({len(array) for array in arrays}) > 1 or len(arrays[0]) == size:
            return
    raise ProviderError(
        f"sample_batch returned the shape {seen.pop()[0]}, but every field needs {size} rows. "
        "If the first axis is not the batch's, set `collated = True` on the class."
    )
