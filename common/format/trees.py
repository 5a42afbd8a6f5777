"""One batch of any structure, as a pickle that `torch.load` reads and that names no code of the user's.

The opcodes are written directly. `torch.save` takes some 40 microseconds a tensor, and needs each in one
piece of memory. The reader knows four fixed names, and calls functions of its own in their place.
"""

import dataclasses
import io
import math
import pickle
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import DamagedFileError, ProviderError
from .schema import SIGNED, numpy_dtype

Bytes = NDArray[np.uint8]

CLASS = "__class__"
"""The first key of a stored namedtuple, dataclass or special dict: its kind, its module and its name."""
HUGGING_FACE = ("BatchEncoding", "BatchFeature")
_SCALARS = {str, int, float, bool, type(None)}
_ALLOWED = (
    "A batch may hold dense tensors, arrays, strings, bytes, numbers and None, inside dicts, lists, "
    "tuples, namedtuples, dataclasses and BatchEncoding."
)


class Stack:
    """Stands for `torch.stack(parts)`, whose parts go to the file as they are."""

    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        self.parts = parts


class _Refused(Exception):
    path = ""


def encode(batch: Any, store: Callable[[list[Bytes], bool], str]) -> bytes:
    """Return the opcodes that build `batch`.

    Args:
        store: Is given each tensor's bytes, and whether it was a NumPy array. It returns their key.

    Raises:
        ProviderError: If the batch holds anything else than plain data. The message has its path.
    """

    try:
        return _Encoder(store).visit(batch)
    except _Refused as refused:
        raise ProviderError(f"batch{refused.path} is {refused}. {_ALLOWED}") from None
    except RecursionError:
        raise ProviderError("the batch contains itself, or is nested hundreds of levels deep") from None


class _Encoder:
    def __init__(self, store: Callable[[list[Bytes], bool], str]) -> None:
        self._store = store

    def visit(self, value: Any) -> bytes:
        cls = type(value)
        if cls is torch.Tensor or cls is torch.nn.Parameter:
            return self._tensor([_bytes_of(value)], value.dtype, value.shape)
        if cls in _SCALARS or (cls in (list, tuple) and _SCALARS.issuperset(map(type, value))):
            return pickle.dumps(value, 2)[2:-1]
        if cls is dict or cls is defaultdict:
            return b"}(%bu" % b"".join(map(b"".join, self._pairs(value, "[{!r}]")))
        if cls is list or cls is tuple:
            items = b"".join(self._inside(enumerate(value), "[{}]"))
            return (b"](%be" if cls is list else b"(%bt") % items
        if cls is Stack:
            first, parts = value.parts[0], [*map(_bytes_of, value.parts)]
            return self._tensor(parts, first.dtype, (len(parts), *first.shape))
        if cls in (np.ndarray, np.memmap) and (dtype := _torch_dtype(value.dtype)):
            native = np.ascontiguousarray(value, value.dtype.newbyteorder("="))
            return self._tensor([native.reshape(-1).view(np.uint8)], dtype, value.shape, is_array=True)
        return self._visit_rare(value)

    def _visit_rare(self, value: Any) -> bytes:
        cls = type(value)
        if cls is bytes:
            return b"c_codecs\nencode\n%b%b\x86R" % (_text(value.decode("latin1")), _text("latin1"))
        if cls is torch.Size:
            return b"ctorch\nSize\n%b\x85R" % self.visit(tuple(value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._record("namedtuple", value, dict(zip(value._fields, value, strict=True)), ".{}")
        if cls is OrderedDict or (cls.__name__ in HUGGING_FACE and "transformers" in cls.__module__):
            return self._record("mapping", value, dict(value), "[{!r}]")
        if dataclasses.is_dataclass(cls) and not isinstance(value, dict | list | tuple):
            names = [*(field.name for field in dataclasses.fields(cls)), *getattr(value, "__dict__", ())]
            fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
            return self._record("dataclass", value, fields, ".{}")
        is_numpy = cls is np.ndarray or isinstance(value, np.generic)
        if is_numpy and value.dtype.kind in "biufSU" and value.dtype != np.longdouble:
            return self._record("numpy", value, {"dtype": value.dtype.str, "values": value.tolist()}, "")
        name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
        raise _Refused(f"a {name} of {value.dtype}" if is_numpy else f"a {name}")

    def _tensor(
        self, parts: list[Bytes], dtype: torch.dtype, shape: tuple[int, ...], *, is_array: bool = False
    ) -> bytes:
        return _BEFORE_KEY + _text(self._store(parts, is_array)) + _after_key(dtype, shape)

    def _record(self, kind: str, value: Any, fields: dict[Any, Any], step: str) -> bytes:
        """An `OrderedDict` is the one container whose making a reader gets to see."""
        label = {CLASS: (kind, type(value).__module__, type(value).__qualname__)}
        pairs = (b"%b%b\x86" % pair for own in (label, fields) for pair in self._pairs(own, step))
        return b"ccollections\nOrderedDict\n](%be\x85R" % b"".join(pairs)

    def _pairs(self, fields: dict[Any, Any], step: str) -> Iterable[tuple[bytes, bytes]]:
        return zip(map(self._key, fields), self._inside(fields.items(), step), strict=True)

    def _key(self, key: Any) -> bytes:
        if type(key) is str:
            return _text(key)
        if isinstance(key, np.generic):  # It finds the same entries.
            key = key.item()
        if type(key) is tuple:
            return b"(%bt" % b"".join(map(self._key, key))
        if type(key) not in _SCALARS and type(key) is not bytes:
            raise _Refused(f"a dict with a {type(key).__name__} for a key")
        return self.visit(key)

    def _inside(self, items: Iterable[tuple[Any, Any]], step: str) -> list[bytes]:
        done = []
        for key, item in items:
            try:
                done.append(self.visit(item))
            except _Refused as refused:
                refused.path = step.format(key) + refused.path
                raise
        return done


def _bytes_of(tensor: torch.Tensor) -> Bytes:
    try:
        if numpy_dtype(tensor.dtype) is None:
            tensor = tensor.detach().view(SIGNED[tensor.element_size()])
        return np.ascontiguousarray(tensor.numpy(force=True)).reshape(-1).view(np.uint8)
    except (TypeError, RuntimeError, KeyError):
        raise _Refused("a tensor that is sparse, nested, quantized or without data") from None


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype | None:
    found = getattr(torch, dtype.name, None) if dtype.kind in "biufc" else None
    return found if isinstance(found, torch.dtype) else None


def _text(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return b"X%b%b" % (len(data).to_bytes(4, "little"), data)


_BEFORE_KEY = b"ctorch._utils\n_rebuild_tensor_v3\n((%bctorch\nByteStorage\n" % _text("storage")


@lru_cache(maxsize=4096)
def _after_key(dtype: torch.dtype, shape: tuple[int, ...]) -> bytes:
    """The rest of the storage's id, then the offset, shape, strides, requires_grad, hooks and dtype."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    size, *rest = (
        pickle.dumps(value, 2)[2:-1]
        for value in (math.prod(shape) * dtype.itemsize, 0, tuple(shape), strides, False, None)
    )
    name = str(dtype).removeprefix("torch.").encode()
    return b"%b%btQ%bctorch\n%b\ntR" % (_text("cpu"), size, b"".join(rest), name)


class Label(NamedTuple):
    """What a batch's container was. It is only ever compared with classes that are already loaded."""

    kind: str
    module: str
    name: str


_CONSTANTS: dict[tuple[str, str], Any] = {
    ("torch", "ByteStorage"): None,
    ("torch", "Size"): torch.Size,
    ("_codecs", "encode"): lambda text, encoding: text.encode("latin1"),
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}


class _Decoder(pickle.Unpickler):
    names: dict[tuple[str, str], Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _CONSTANTS and (module, name) not in self.names:
            raise DamagedFileError(f"it names {module}.{name}, and a batch may name no code")
        return self.names.get((module, name)) or _CONSTANTS[module, name]

    def persistent_load(self, storage: Any) -> Any:
        return storage[2]


def decode(
    opcodes: bytes,
    tensor: Callable[[str, torch.dtype, tuple[int, ...]], Any],
    record: Callable[[Label, dict[Any, Any]], Any],
) -> Any:
    """Build a batch: a tensor from its key, type and shape, and a special container from its fields."""
    # In one frame, or else the unpickler would call `read` for each opcode.
    decoder = _Decoder(io.BytesIO(b"\x80\x04\x95%b%b." % (struct.pack("<Q", len(opcodes) + 1), opcodes)))
    decoder.names = {
        ("torch._utils", "_rebuild_tensor_v3"): lambda key, _, shape, *rest: tensor(key, rest[-1], shape),
        ("collections", "OrderedDict"): lambda pairs: record(Label(*pairs[0][1]), dict(pairs[1:])),
    }
    return decoder.load()
