"""Look inside a user's live objects: hash what they hold, and find their random generators.

A pickle would not do as the hash. It cannot hold lambdas or open handles, it follows the order of sets,
and it names a class without its code. Here, equal objects hash alike in every process.
"""

import dis
import functools
import logging
import mmap
import os
import pickle
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
import xxhash

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
SAMPLED_ITEMS, SAMPLED_BYTES, MOST_OBJECTS, MOST_DEPTH = 16, 1 << 22, 50_000, 100
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_NEVER_USERS = sys.stdlib_module_names | {"batchspool"}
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

    The state of a random generator is left out, and so is the `epoch` of anything that has `set_epoch`.

    Args:
        thorough: Read every value, at the speed of copying it. Otherwise large containers are sampled,
            which takes milliseconds, and shows whether an object has been changed in the usual ways.
        skip: Objects not to look into.
    """

    def __init__(self, *, thorough: bool, skip: tuple[Any, ...] = ()) -> None:
        self.generators: list[Any] = []
        """Those met so far, in a fixed order."""
        self._thorough = thorough
        self._seen = {id(value): (value, "") for value in skip}  # It keeps each alive, and so its id apart.

    def hash(self, value: Any, depth: int = 0) -> str:
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if depth > MOST_DEPTH or (not self._thorough and len(self._seen) > MOST_OBJECTS):
            return ""
        self._seen[id(value)] = (value, "")
        hasher = xxhash.xxh3_128(type(value).__name__.encode())
        for part in self._parts(value, hasher):
            hasher.update(self.hash(part, depth + 1).encode())
        self._seen[id(value)] = (value, hasher.hexdigest())
        return hasher.hexdigest()

    def _parts(self, value: Any, hasher: Any) -> Iterator[Any]:
        """Give `hasher` what is plain in a value, and yield the objects that it holds."""
        cls = type(value)
        if cls in (str, bytes) and not self._thorough:
            _hash_plain((len(value), value[:SAMPLED_BYTES]), hasher)
        elif value is None or cls in (str, bytes, int, float, bool):
            _hash_plain(value, hasher)
        elif cls in (list, tuple, deque, dict):
            items = self._items(value)
            hasher.update(str(len(value)).encode())
            if not _hash_plain(items, hasher):
                yield from items
        elif cls in (set, frozenset):
            yield sorted(map(self.hash, value)) if self._thorough or len(value) < 1000 else len(value)
        elif issubclass(cls, GENERATORS):
            self.generators.append(value)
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
        else:
            yield from (cls, self._state(value))

    def _items(self, value: Any) -> list[Any]:
        is_dict, step = type(value) is dict, -(-len(value) // SAMPLED_ITEMS)
        if is_dict:  # Small ones are settings and attributes, and large ones cannot be entered midway.
            return [*(value.items() if self._thorough else islice(value.items(), 256))]
        if self._thorough or step < 2 or _is_worker(value[0]) or type(value) is deque:
            return [*value]
        return [*value[::step], value[-1]]

    def _state(self, value: Any) -> Any:
        """Return what pickle would save of an object or, if that fails or may be slow, its attributes."""
        rebuilt: Any = None
        state: Any = None
        with suppress(Exception):
            state = object.__getstate__(value)
        with suppress(Exception):
            if self._thorough or (not hasattr(value, "__dict__") and type(value).__module__ == "builtins"):
                reduced: Any = value.__reduce_ex__(4)
                if isinstance(reduced, str):
                    return reduced, state
                arguments, state, *items = [*reduced[1:], None]
                rebuilt = [arguments, *(list(own) for own in items if isinstance(own, Iterator))]
            elif isinstance(value, dict | list | tuple):
                rebuilt = dict(islice(value.items(), 256)) if isinstance(value, dict) else list(value[:256])
            elif isinstance(value, np.generic | os.PathLike):
                return str(value)
        if isinstance(state, dict) and hasattr(type(value), "set_epoch"):
            state = {key: item for key, item in state.items() if key not in ("epoch", "_epoch")}
        return rebuilt, state

    def _array(self, array: Any, hasher: Any) -> Iterator[Any]:
        yield str(array.dtype), tuple(array.shape)
        if isinstance(array, torch.Tensor):
            try:  # Not from a GPU, which a forked worker must not touch.
                array = array.detach().reshape(-1).view(torch.uint8).numpy()
            except (TypeError, RuntimeError):
                return
        base: Any = array
        while isinstance(base, np.ndarray) and not isinstance(base.base, mmap.mmap):
            base = base.base
        if is_mapped := isinstance(base, np.ndarray):  # It may hold terabytes.
            with suppress(OSError, TypeError, AttributeError):
                status = os.stat(name := vars(base).get("filename") or "")
                yield str(name), status.st_size, status.st_mtime_ns
        if array.nbytes > SAMPLED_BYTES and (is_mapped or not self._thorough):
            array = array.flat[:: -(-array.size // (256 * (not is_mapped) + SAMPLED_ITEMS))]
        if array.dtype.hasobject:
            yield array.tolist()
        else:
            hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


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
        for value in (function.__globals__[name] for name in loaded if name in function.__globals__):
            if isinstance(value, ModuleType) and _is_users(value):
                value = {name: vars(value)[name] for name in names if name in vars(value)}
            yield value


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the globals that code reads, and all the names in it."""
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    names = [*code.co_names]
    for inner in (_names(const) for const in code.co_consts if isinstance(const, CodeType)):
        loaded, names = loaded + inner[0], names + inner[1]
    return loaded, names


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
