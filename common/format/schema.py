"""The fields of a batch, and the narrow types that they are stored in."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
INTEGERS = {*SIGNED.values(), torch.uint8, torch.uint16, torch.uint32, torch.uint64}
_LIMITS = [(np.dtype(f"i{size}"), 1 << (8 * size - 1)) for size in SIGNED]


class Field(NamedTuple):
    """One tensor of a batch, as the trainer receives it. `shape` is that of one row."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def describe(self) -> dict[str, Any]:
        dtype = str(self.dtype).removeprefix("torch.")
        return {"name": self.name, "dtype": dtype, "shape": list(self.shape)}


def parse_schema(entries: Iterable[Mapping[str, Any]]) -> list[Field]:
    """Return the fields of a `batch_schema`: a list of `{"name", "dtype", "shape"}`."""
    fields = []
    for entry in entries:
        dtype = getattr(torch, str(entry["dtype"]).removeprefix("torch."), None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{entry['dtype']!r} is not a torch dtype")
        fields.append(Field(entry["name"], dtype, tuple(int(size) for size in entry["shape"])))
    return fields


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any] | None:
    """Return None for bfloat16 and the 8-bit floats, which NumPy lacks."""
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return None


def narrowest(low: int, high: int) -> np.dtype[Any]:
    """Return the smallest signed type that holds `low` and `high`, or else uint64."""
    for dtype, limit in _LIMITS:
        if -limit <= low and high < limit:
            return dtype
    return np.dtype(np.uint64)
