"""The cache directory, and its entries of checksummed arrays. An entry appears whole or not at all.

A small array is checked as it is read into memory, where nothing can damage it. A large one is mapped, and
so shared between workers. Its file is watched, and if it is damaged it is written again in place, which
mends it for all who have it mapped.
"""

import itertools
import logging
import math
import os
import secrets
import shutil
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from ...common.errors import CorpusError
from ...common.filesystem import INDEX, cache_root, lock, replacing
from ...common.format import records
from ...common.format.stream import digest
from .contents import content_hashes

log = logging.getLogger("batchspool")

VERSION = 4
"""Raise it when what an entry or a shard holds changes. Unlike a setting, it changes no stream."""
MAPPED_BYTES = 32 << 20
TRUSTED_BYTES = 1 << 30
"""An array this large is read through only if its file has been touched since it last was."""


class CacheError(CorpusError):
    """The cache cannot be written, which is no fault of the file in hand."""


@contextmanager
def writing_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(
            f"cannot write the cache in {cache_root()}: {error}. Set BATCHSPOOL_CACHE to a writable "
            "directory with enough space."
        ) from None


def this_host() -> str:
    return digest(socket.gethostname())[:8]


def cached(
    name: str, build: Callable[[Path], None], sound: Callable[[Path], bool], *, durable: bool = True
) -> Path:
    """Return the cache folder `name`, which `build` fills unless it is already there and `sound`.

    Of processes that start together, one builds and the rest wait. The folder appears whole or not
    at all, and what a killed builder left is removed by the next. Where locks do not work, all of them
    build, and the first to finish wins.
    """
    root = cache_root()
    folder = root / name
    if sound(folder):
        return folder
    with writing_cache():
        root.mkdir(parents=True, exist_ok=True)
        with (root / f"{name}.lock").open("ab") as turn:
            is_alone = lock(turn, wait=True)
            if name in os.listdir(root):
                if sound(folder):
                    return folder
                shutil.rmtree(folder, ignore_errors=True)
            # Another host's draft may be in use, since a lock need not reach that far.
            for left in root.glob(f"{name}.{this_host()}*.draft") if is_alone else ():
                shutil.rmtree(left, ignore_errors=True)
            try:
                with replacing(folder, _draft_of(folder), durable=durable) as draft:
                    draft.mkdir()
                    build(draft)
            except OSError:
                if name not in os.listdir(root) or not sound(folder):  # Else another builder was first.
                    raise
    return folder


def _draft_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.{this_host()}{secrets.token_hex(4)}.draft")


class StoreWriter:
    """Writes an entry's arrays a piece at a time."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder, self._files = folder, files
        self._open: dict[str, tuple[IO[bytes], np.dtype[Any], Any]] = {}
        self._dropped: set[str] = set()

    def append(self, name: str, values: Any, dtype: DTypeLike) -> None:
        array = np.ascontiguousarray(values, dtype)
        if name not in self._open:
            new = self._files.enter_context((self._folder / f"{name}.bin").open("wb"))
            self._open[name] = new, array.dtype, xxhash.xxh3_128()
        file, _, hasher = self._open[name]
        file.write(data := array.reshape(-1).view(np.uint8).data)
        hasher.update(data)

    def length(self, name: str) -> int:
        return self._open[name][0].tell() // self._open[name][1].itemsize if name in self._open else 0

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return what has been written of an array."""
        file, dtype, _ = self._open[name]
        file.flush()
        return _map(file.name, dtype, self.length(name), "r+" if name in self._dropped else "r")

    def take(self, name: str) -> NDArray[Any]:
        """Return an array that was only a step on the way, to change at will. The entry will lack it."""
        self._dropped.add(name)
        return self[name]

    def finish(self) -> dict[str, tuple[str, int, str]]:
        """Return each array's type, length and hash."""
        for name in self._dropped:
            (self._folder / f"{name}.bin").unlink()
        return {
            name: (dtype.str, self.length(name), hasher.hexdigest())
            for name, (_, dtype, hasher) in self._open.items()
            if name not in self._dropped
        }


Build = Callable[[StoreWriter], dict[str, Any]]
"""Writes an entry's arrays, and returns its facts as builtin values. It must do the same every time."""


def _write(folder: Path, build: Build, opened_before: float = math.inf) -> dict[str, Any]:
    def write() -> dict[str, Any]:
        with ExitStack() as files:
            return {"facts": build(writer := StoreWriter(folder, files)), "arrays": writer.finish()}

    index = from_sound_cache(write, opened_before)
    (folder / INDEX).write_bytes(records.encode(index))
    return index


def _map(file: Any, dtype: DTypeLike, length: int, mode: Any = "r") -> NDArray[Any]:
    return np.asarray(np.memmap(file, dtype, mode, shape=length)) if length else np.frombuffer(b"", dtype)


class Store:
    """An open entry, whose arrays are loaded by name as they are needed.

    It holds a shared lock, so that `batchspool clean` leaves it alone.
    """

    def __init__(self, folder: Path, build: Build | None) -> None:
        file = (folder / INDEX).open("rb")
        weakref.finalize(self, file.close)
        lock(file, shared=True, wait=True)
        if (index := records.decode(file.read())) is None:
            raise ValueError(f"{folder / INDEX} is damaged")
        self.name, self._folder, self._build = folder.name, folder, build
        self.facts: dict[str, Any] = index["facts"]
        self.number = next(_openings)
        """An entry is built only from those that were opened before it."""
        self._shapes: dict[str, tuple[str, int, str]] = index["arrays"]
        self._arrays: dict[str, NDArray[Any]] = {}
        self._watched: dict[str, tuple[IO[bytes], tuple[int, int]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._folder, None)

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._arrays:
            if (array := self._load(name)) is None:
                self._mend(name)
                array = self._load(name)
            if array is None:
                raise self._beyond_mending(name)
            self._arrays[name] = array
        return self._arrays[name]

    def _load(self, name: str) -> NDArray[Any] | None:
        dtype, length, expected = self._shapes[name]
        with suppress(OSError, CorpusError), ExitStack() as unless_kept:
            path = self._folder / f"{name}.bin"  # It is mended through this, in case its name goes.
            file = unless_kept.enter_context(path.open("r+b" if os.access(path, os.W_OK) else "rb"))
            if (size := length * np.dtype(dtype).itemsize) < MAPPED_BYTES:
                data = file.read(size + 1)
                return np.frombuffer(data, dtype) if xxhash.xxh3_128_hexdigest(data) == expected else None
            stamp = _stamp(file)
            if (_hash(file) if size < TRUSTED_BYTES else content_hashes([path])[0]) == expected:
                weakref.finalize(self, unless_kept.pop_all().close)
                self._watched[name] = file, stamp
                _watching.add(self)
                return _map(file, dtype, length)
        return None

    def was_touched(self) -> bool:
        """Say whether a mapped array was touched since the last call, and if so see that it is sound."""
        touched = [name for name, (file, stamp) in self._watched.items() if _stamp(file) != stamp]
        for name in touched:
            file, expected = self._watched[name][0], self._shapes[name][2]
            for is_last_try in (False, True):
                self._watched[name] = file, _stamp(file)
                if _hash(file) == expected:
                    break
                if is_last_try:
                    self._watched[name] = file, (-1, -1)
                    raise self._beyond_mending(name)
                self._mend(name)
        return bool(touched)

    def _mend(self, name: str) -> None:
        if self._build is None:
            return
        log.warning("%s is damaged, and is built again.", self._folder / f"{name}.bin")
        draft = _draft_of(self._folder)
        try:
            with writing_cache():
                draft.mkdir(parents=True)
                if _write(draft, self._build, self.number)["arrays"] != self._shapes:
                    return
                for own, (file, _) in self._watched.items():
                    _overwrite(os.dup(file.fileno()), draft / f"{own}.bin")
                if not self._folder.exists():
                    with suppress(OSError):  # Another builder may be first.
                        draft.rename(self._folder)
                    return
                # Any other that is damaged too need not cost another build. Equal bytes disturb no reader.
                for source in draft.glob("*.bin"):
                    _overwrite(os.open(self._folder / source.name, os.O_WRONLY | os.O_CREAT, 0o666), source)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _beyond_mending(self, name: str) -> CorpusError:
        return CorpusError(
            f"{self._folder / name}.bin is damaged, and could not be made again as it was. Start again, "
            "after `batchspool clean --cache` if this recurs."
        )


def _overwrite(descriptor: int, source: Path) -> None:
    with open(descriptor, "wb") as file, source.open("rb") as sound:
        file.seek(0)
        shutil.copyfileobj(sound, file)
        file.truncate()


def _stamp(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_ctime_ns


def _hash(file: IO[bytes]) -> str:
    hasher, done = xxhash.xxh3_128(), 0
    while block := os.pread(file.fileno(), 1 << 20, done):
        hasher.update(block)
        done += len(block)
    return hasher.hexdigest()


_openings = itertools.count()
_watching: "weakref.WeakSet[Store]" = weakref.WeakSet()


def from_sound_cache[R](action: Callable[[], R], opened_before: float = math.inf) -> R:
    """Return what `action` gives while every mapped array is sound, calling it again if need be."""
    if not _watching:
        return action()

    def was_touched() -> bool:
        stores = sorted(_watching, key=lambda store: store.number)
        return sum(store.was_touched() for store in stores if store.number < opened_before) > 0

    was_touched()
    while True:
        try:
            result = action()
        except Exception:
            if not was_touched():
                raise
        else:
            if not was_touched():
                return result


def open_store(kind: str, key: Any, build: Build, before: Callable[[], None] = lambda: None) -> Store:
    """Return the entry for `key`, which `build` writes if it is new or damaged.

    Args:
        before: Work that an entry needs, and that all who wait for it can share.
    """
    name, opened = f"{kind}-{digest([VERSION, key])}", list[Store]()

    def sound(folder: Path) -> bool:
        with suppress(OSError, ValueError):
            opened.append(Store(folder, build))
        return bool(opened)

    def write(folder: Path) -> None:
        _write(folder, build)

    if not sound(cache_root() / name):
        before()
        folder = cached(name, write, sound, durable=False)
    return opened[0] if opened else Store(folder, build)
