"""Check what a provider returns against the batch schema, and gather it in the narrowest types."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..common.errors import ProviderError
from ..common.format.memory import check_file_size
from ..common.format.schema import INTEGERS, SIGNED, Field, narrowest, numpy_dtype
from ..common.kernels import Ints, kernel

Value = NDArray[Any] | torch.Tensor
_INT64 = np.dtype(np.int64)


class NotRows(ProviderError):
    """A batch is not a flat dict of numbers in rows of one shape. It may still be stored whole."""


def as_values(result: object, rows: int, method: str) -> dict[str, Value]:
    """Return a provider's result as arrays of `rows` rows, or as tensors if NumPy lacks their type."""
    if not isinstance(result, Mapping) or not result:
        found = "an empty one" if isinstance(result, Mapping) else type(result).__name__
        raise NotRows(f"{method} must return a dict of arrays or tensors, not {found}")
    values: dict[str, Value] = {}
    for name, value in result.items():
        if type(name) is not str:
            raise NotRows(f"{method} must name its fields with strings, not {name!r}")
        if isinstance(value, torch.Tensor):
            value = value.numpy(force=True) if numpy_dtype(value.dtype) else value.detach().cpu()
        else:
            try:
                value = np.asarray(value)
            except (ValueError, TypeError):
                raise NotRows(
                    f"{method} returned rows of different lengths in {name!r}. Pad them to one length."
                ) from None
            if value.dtype.kind not in "biufc":
                raise NotRows(f"{method} returned {value.dtype} in {name!r}; fields hold numbers")
        if value.shape[:1] != (rows,) or 0 in value.shape:
            raise NotRows(
                f"{method} returned {name!r} with shape {tuple(value.shape)}, "
                f"but every field needs {rows} rows, none of them empty"
            )
        values[name] = value
    return values


def as_array(value: Value) -> NDArray[Any]:
    """Only the narrow floats that NumPy lacks are still tensors, and float32 holds them exactly."""
    return value.float().numpy() if isinstance(value, torch.Tensor) else value


def complete_schema(declared: list[Field], values: Mapping[str, Value]) -> list[Field]:
    """Return the declared fields, and after them any others as they are in `values`."""

    def dtype_of(value: Value) -> torch.dtype:
        if isinstance(value, torch.Tensor):
            return value.dtype
        return torch.from_numpy(np.empty(0, value.dtype.name)).dtype

    others = {name: value for name, value in values.items() if name not in {f.name for f in declared}}
    return declared + [
        Field(name, dtype_of(value), tuple(value.shape[1:])) for name, value in others.items()
    ]


class Columns:
    """The tensors of one file, filled a batch at a time, while each is in cache, or all at once."""

    def __init__(self, fields: Sequence[Field], rows: int, method: str) -> None:
        self._columns = {field.name: _Column(field, rows, method) for field in fields}
        self._method = method

    def add(self, values: Mapping[str, Value]) -> None:
        if values.keys() != self._columns.keys():
            raise ProviderError(
                f"{self._method} returned the fields {list(values)}, but the stream has "
                f"{list(self._columns)}. Every batch of every split needs the same fields, unless "
                "the class sets `collated = True`."
            )
        size = 0
        for name, column in self._columns.items():
            column.add(values[name], size)
            size += column.data.nbytes

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: column.tensor() for name, column in self._columns.items()}


class _Column:
    def __init__(self, field: Field, rows: int, method: str) -> None:
        self.field, self._method = field, method
        self.data: NDArray[Any] = np.empty(0)
        self._shape, self._filled = (rows, *field.shape), 0
        self._dtype = numpy_dtype(field.dtype)
        self._low = self._high = 0

    def add(self, value: Value, other_bytes: int) -> None:
        """`other_bytes` is what the fields before this one take in the file."""
        if value.shape[1:] != self.field.shape:
            raise NotRows(*self._mismatch(f"rows of shape {tuple(value.shape[1:])}", self.field.shape).args)
        if self._filled and self.field.dtype == torch.int64 and value.dtype == _INT64:
            # The usual batch after the first: one pass, instead of one each for min, max and the copy.
            target = self.data[self._filled : self._filled + len(value)]
            if _copy_fits(target.reshape(-1), np.ravel(value)):
                self._filled += len(value)
                return
        array, dtype = self._as_array(value)
        check_file_size(other_bytes + math.prod(self._shape) * dtype.itemsize)
        if len(array) == self._shape[0]:
            self.data = np.require(array, dtype, ["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])
            return
        if not self._filled:
            self.data = np.empty(self._shape, dtype)
        elif dtype != self.data.dtype:
            self.data = self.data.astype(dtype)
        self.data[self._filled : self._filled + len(array)] = array
        self._filled += len(array)

    def tensor(self) -> torch.Tensor:
        tensor = torch.from_numpy(self.data)
        return tensor.view(self.field.dtype) if self._dtype is None else tensor

    def _as_array(self, value: Value) -> tuple[NDArray[Any], np.dtype[Any]]:
        """Return the values, and the type in which they and all earlier ones are to be stored."""
        if self._dtype is None:  # Carried as integers of the same width.
            tensor = torch.as_tensor(value, device="cpu").to(self.field.dtype)
            array = tensor.view(SIGNED[tensor.element_size()]).numpy()
            return array, array.dtype
        array = as_array(value)
        if self.field.dtype not in INTEGERS:
            if array.dtype.kind != self._dtype.kind:
                raise self._mismatch(array.dtype, self._dtype)
            return array, self._dtype
        if array.dtype.kind not in "iub":
            raise self._mismatch(array.dtype, self._dtype)
        if array.dtype != np.int8 or self._dtype.kind == "u":
            self._widen_range(array[:4])
            fits = array.dtype == self._dtype or (array.dtype.kind == "i" and self._dtype == _INT64)
            # If the first rows already need the array's own width, the rest cannot change the answer.
            if not fits or narrowest(self._low, self._high).itemsize < array.itemsize:
                self._widen_range(array)
        limits = _limits(self._dtype)
        if self._low < limits[0] or self._high > limits[1]:
            raise self._mismatch(f"values from {self._low} to {self._high}", self._dtype)
        narrow = narrowest(self._low, self._high)
        return array, narrow if narrow.itemsize < self._dtype.itemsize else self._dtype

    def _widen_range(self, array: NDArray[Any]) -> None:
        self._low, self._high = min(self._low, int(array.min())), max(self._high, int(array.max()))

    def _mismatch(self, found: object, wanted: object) -> ProviderError:
        return ProviderError(
            f"{self._method} returned {found} in {self.field.name!r}, but the stream has {wanted} "
            "there. A field keeps its type, and also its shape if batch_schema declares it."
        )


@kernel
def _copy_fits(target: Ints, source: Ints) -> bool:
    lost = 0
    for i in range(len(source)):
        narrow = target.dtype.type(source[i])
        target[i] = narrow
        lost |= source[i] ^ narrow
    return not lost


@cache
def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max
