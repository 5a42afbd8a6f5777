"""Look inside a user's live objects: hash what they hold, and find their random generators.

A pickle would not do as the hash. It cannot hold lambdas or open handles, it follows the order of sets,
and it names a class without its code. Here, equal objects hash alike in every process.
"""

import copyreg
import dis
import functools
import gc
import io
import logging
import mmap
import os
import pickle
import random
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
import xxhash

from ...common.format.schema import SIGNED, numpy_dtype

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
SAMPLED_ITEMS, SAMPLED_WORKERS, SAMPLED_VALUES, SAMPLED_BYTES = 16, 256, 4096, 1 << 22
MOST_OBJECTS, MOST_DEPTH = 50_000, 100
_SCALARS = {str, bytes, int, float, bool, type(None)}
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_NEVER_USERS = sys.stdlib_module_names | {"batchspool"}
_WITHOUT_DATA = re.compile(
    r"batchspool\.loader\..*|_thread\..*|_abc\..*|.*_descriptor|weakref\.ReferenceType"
    r"|.*\.(SemLock|ContextVar|SimpleQueue|BlockValuesRefs)"
)
"""The names of types that need not be read, and mostly cannot be."""
_CACHES = ("_cache", "_item_cache")
"""Attributes that pandas fills when a table is only read."""
GLOBAL_GENERATORS = (torch.default_generator, vars(random)["_inst"], vars(np.random.mtrand)["_rand"])
_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(functools.cache(len)): ("__wrapped__",),
}


class ObjectHasher:
    """Hashes objects by content, and the user's own classes and functions by code.

    The state of a random generator is left out.

    Args:
        thorough: Read every value, at the speed of copying it. Otherwise large containers are sampled,
            which takes milliseconds, and shows whether an object has been changed in the usual ways.
        finds_all: Without reading every value, look at every dataset and transform, for their generators.
        skip: Objects not to look into.
        samplers: Objects whose `epoch` is left out, since workers set it themselves.
    """

    def __init__(
        self,
        *,
        thorough: bool,
        finds_all: bool = False,
        skip: Sequence[Any] = (),
        samplers: Sequence[Any] = (),
    ) -> None:
        self.generators: list[Any] = []
        """Those met so far, in a fixed order."""
        self.unreadable: set[str] = set()
        """The types of those objects that may hold data which the hash does not cover."""
        self._thorough, self._finds_all = thorough, thorough or finds_all
        self._samplers = {*map(id, samplers)}
        self._seen = {id(value): (value, "") for value in skip}  # It keeps each alive, and so its id apart.

    def hash(self, value: Any, depth: int = 0) -> str:
        if type(value) in _SCALARS and (type(value) not in (str, bytes) or len(value) < 100):
            return f"{value!a} "
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if depth > MOST_DEPTH or (not self._finds_all and len(self._seen) > MOST_OBJECTS):
            return ""
        self._seen[id(value)] = (value, "")
        hasher = xxhash.xxh3_128(type(value).__name__.encode())
        try:
            for part in self._parts(value, hasher):
                hasher.update(self.hash(part, depth + 1).encode())
        except Exception:  # As from a nested tensor, which has no shape.
            self.unreadable.add(_name_of(type(value)))
            hasher.update(b"" if self._thorough else str(id(value)).encode())
        self._seen[id(value)] = (value, hasher.hexdigest())
        return hasher.hexdigest()

    def _parts(self, value: Any, hasher: Any) -> Iterator[Any]:
        """Give `hasher` what is plain in a value, and yield the objects that it holds."""
        cls = type(value)
        if cls in (str, bytes):
            _hash_plain((len(value), value if self._thorough else value[:SAMPLED_BYTES]), hasher)
        elif cls in (list, tuple, deque, dict):
            items = self._items(value)
            hasher.update(str(len(value)).encode())
            is_small = self._thorough or _SCALARS.issuperset(map(type, items))  # Or else sample inside it.
            if not (items and is_small and _hash_plain(items, hasher)):
                yield from items
        elif cls in (set, frozenset):
            yield sorted(map(self.hash, value)) if self._thorough or len(value) < 1000 else len(value)
        elif issubclass(cls, GENERATORS):
            self.generators += [] if value in GLOBAL_GENERATORS else [value]
        elif _WITHOUT_DATA.fullmatch(_name_of(cls)):
            pass
        elif issubclass(cls, np.ndarray | torch.Tensor):
            yield from self._array(value, hasher)
        elif cls is FunctionType:
            yield from _function(value)
        elif cls is CodeType:
            yield from (value.co_code, value.co_names, value.co_consts)
        elif cls in _WRAPPED:
            yield from (getattr(value, name) for name in _WRAPPED[cls])
        elif issubclass(cls, type):
            yield value.__qualname__
            for base in filter(_is_users, value.__mro__):
                yield {k: v for k, v in vars(base).items() if k[:2] != "__" or type(v) is FunctionType}
        elif issubclass(cls, ModuleType | logging.Logger):
            yield value.name if isinstance(value, logging.Logger) else value.__name__
        elif cls.__name__.endswith("BlockManager"):  # The rest of it is filled in when pandas reads it.
            yield value.axes, [(block.mgr_locs.as_array, block.values) for block in value.blocks]
        elif cls is MappingProxyType:
            yield dict(value)
        elif issubclass(cls, np.generic | os.PathLike):
            yield str(value)
        elif issubclass(cls, io.IOBase) and isinstance(getattr(value, "name", None), str | os.PathLike):
            yield os.path.realpath(value.name)
        elif (buffer := _buffer_of(value)) is not None:
            yield from self._array(buffer, hasher)
        else:
            yield from (cls, self._pickled(value) if self._thorough else self._held(value))

    def _items(self, value: Any) -> list[Any]:
        is_dict = type(value) is dict
        first = next(iter(value.values() if is_dict else value), None)
        is_whole = self._thorough or (self._finds_all and _is_worker(first))
        if is_dict:  # Small ones are attributes, and large ones cannot be entered midway.
            most = None if is_whole else SAMPLED_WORKERS
            return [*islice(value, most), *islice(value.values(), most)]
        count = SAMPLED_WORKERS if _is_worker(first) else SAMPLED_ITEMS
        count = SAMPLED_VALUES if type(first) in _SCALARS else count
        if is_whole or len(value) <= count or type(value) is deque:
            return [*value]
        return [*value[:: -(-len(value) // count)], value[-1]]

    def _pickled(self, value: Any) -> Any:
        """Return what pickle would save of an object or, if that fails, its attributes."""
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return reduced, self._attributes(value)
            items = [list(own) for own in reduced[3:] if isinstance(own, Iterator)]
            state = {} if len(reduced) < 3 or reduced[2] is None else reduced[2]
            return reduced[1], items, self._attributes(value, state)
        except Exception:
            is_python = any(_is_users(base) for base in type(value).__mro__) or hasattr(value, "__dict__")
            if not is_python:
                self.unreadable.add(_name_of(type(value)))
            return self._attributes(value)

    def _held(self, value: Any) -> Any:
        """Return what an object refers to, and the address of one that is written in C."""
        if isinstance(value, dict | list | tuple):
            items = [*islice(dict.items(value) if isinstance(value, dict) else value, 256)]
            return (len(value), items, self._attributes(value)) if value else self._attributes(value)
        state = self._attributes(value)
        return (id(value), gc.get_referents(value)) if state is None else state

    def _attributes(self, value: Any, state: Any = None) -> Any:
        with suppress(TypeError):
            state = object.__getstate__(value) if state is None else state
        if not isinstance(state, dict):
            return state
        ignored = ("epoch",) * (id(value) in self._samplers) + _CACHES * (
            "pandas" in type(value).__module__
        )
        state = {key: item for key, item in state.items() if key not in ignored} if ignored else state
        # A relative path means other files in another working directory.
        return [state, *map(_real_path, state.values())] if self._thorough else state

    def _array(self, array: Any, hasher: Any) -> Iterator[Any]:
        yield str(array.dtype), tuple(array.shape)
        if isinstance(array, torch.Tensor):
            if array.device.type != "cpu" and not self._thorough:  # A forked worker must not touch a GPU.
                yield id(array)
                return
            if array.layout != torch.strided:
                sparse = array.to_sparse().coalesce()
                yield from (sparse.indices(), sparse.values())
                return
            tensor = (
                array.detach() if numpy_dtype(array.dtype) else array.detach().view(SIGNED[array.itemsize])
            )
            array = np.zeros(0) if array.is_meta else tensor.numpy(force=True)
        elif isinstance(array, np.ma.MaskedArray):
            yield np.ma.getmaskarray(array)
            array = array.data
        base: Any = array
        while not isinstance(base, mmap.mmap | None) and not isinstance(
            getattr(base, "base", None), mmap.mmap
        ):
            base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
        is_whole = self._thorough or array.nbytes <= SAMPLED_BYTES
        if base is not None and array.nbytes > SAMPLED_BYTES:  # It is mapped, and may hold terabytes.
            try:
                status = os.stat(name := base.filename)
                yield str(name), status.st_size, status.st_mtime_ns, array.strides
                yield array.ctypes.data - base.ctypes.data + base.offset
            except (OSError, TypeError, AttributeError):
                self.unreadable.add("mmap.mmap")
                yield _sample(array, SAMPLED_ITEMS)
        elif not is_whole:
            yield _sample(array, SAMPLED_VALUES)
        elif array.dtype.hasobject:
            yield array.tolist()
        else:
            _hash_values(array, hasher)


def _name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _sample(array: Any, count: int) -> Any:
    """Return values from all over an array. Even steps could miss a whole column."""
    return array.flat[(np.arange(count) * 0.6180339887498949 % 1 * array.size).astype(np.int64)]


def _hash_values(array: Any, hasher: Any) -> None:
    low, high = np.lib.array_utils.byte_bounds(array)
    if high - low < array.nbytes and min(array.strides) >= 0:  # Its rows overlap, as after `unfold`.
        hasher.update(str(array.strides).encode())
        array = np.lib.stride_tricks.as_strided(array, [(high - low) // array.itemsize], [array.itemsize])
    rows = np.atleast_1d(array)
    step = max(1, SAMPLED_BYTES // max(rows[:1].nbytes, 1))
    for start in range(0, len(rows), step):
        hasher.update(np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8))


def _buffer_of(value: Any) -> Any:
    """Return the bytes of a bytearray, a mapping, a shared value or the like."""
    try:
        return np.frombuffer(memoryview(value), np.uint8)
    except (TypeError, ValueError, BufferError):
        return None


def _real_path(value: Any) -> str | None:
    """Return where a relative path leads, or the first of a list of them, if that exists."""
    while type(value) in (list, tuple) and value:
        value = value[0]
    is_relative = issubclass(type(value), str | os.PathLike) and not os.path.isabs(value)
    return os.path.realpath(value) if is_relative and os.path.exists(value) else None


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:
        raise ValueError


def _hash_plain(value: Any, hasher: Any) -> bool:
    """Hash strings and numbers in lists, tuples and dicts at the speed of C, and say if that was all."""
    own = xxhash.xxh3_128()
    pickler = _PlainPickler(SimpleNamespace(write=own.update), 3)  # Later protocols would take sets.
    pickler.fast = True  # With no memo, it does not matter which equal values are one object.
    try:
        pickler.dump(value)
    except (ValueError, RecursionError, OverflowError):
        return False
    hasher.update(own.digest())
    return True


def _is_worker(value: Any) -> bool:
    """Say if a value is a transform or a dataset, which may have generators, and not a piece of data."""
    return callable(value) or isinstance(value, (torch.utils.data.Dataset, *GENERATORS))


def _is_users(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file
    is_installed |= name.partition(".")[0] in _NEVER_USERS
    return name == "__main__" or not is_installed


def _function(function: FunctionType) -> Iterator[Any]:
    """Yield a function's name and closure and, if it is the user's, its code and its globals."""
    yield from (function.__qualname__, function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents
    if _is_users(function):
        yield function.__code__
        loaded, names = _names(function.__code__)
        yield from _named(function.__globals__, loaded, names, set())


def _named(
    scope: dict[str, Any], wanted: list[str], names: list[str], seen: set[ModuleType]
) -> Iterator[Any]:
    """Yield what is `wanted` of a scope and, of the user's modules among that, their `names`."""
    for value in (scope[name] for name in wanted if name in scope):
        if not isinstance(value, ModuleType) or not _is_users(value):
            yield value
        elif value not in seen:
            seen.add(value)
            yield from _named(vars(value), names, names, seen)


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the globals that code reads, and all the names in it."""
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    names = [*code.co_names]
    for inner in (_names(const) for const in code.co_consts if isinstance(const, CodeType)):
        loaded, names = loaded + inner[0], names + inner[1]
    return loaded, names


def state_of(generator: Any) -> Any:
    """Return the state of one of `GENERATORS`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def reseed(generator: Any, value: int) -> None:
    """Seed one of `GENERATORS` with 64 bits."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif isinstance(generator, random.Random):
        generator.seed(value)
    else:
        is_new = isinstance(generator, np.random.Generator)
        bits = generator.bit_generator if is_new else generator._bit_generator
        state = type(bits)(value).state
        if is_new:
            bits.state = state
        else:  # Which also drops a spare normal draw.
            generator.set_state(state)
