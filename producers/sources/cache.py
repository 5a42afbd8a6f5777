"""The cache directory. An entry appears whole, and holds memory-mapped arrays and a checksummed index."""

import os
import secrets
import shutil
import socket
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...common.errors import CorpusError
from ...common.filesystem import INDEX, cache_root, lock, replacing
from ...common.format import records
from ...common.format.stream import digest
from .contents import content_hashes, corpus_hashes


def cached(name: str, build: Callable[[Path], None], sound: Callable[[Path], bool]) -> Path:
    """Return the cache folder `name`, which `build` fills unless it is already there and `sound`.

    Of processes that start together, one builds and the rest wait. The folder appears whole or not
    at all, and what a killed builder left is removed by the next. Where locks do not work, all of them
    build, and the first to finish wins.
    """
    root = cache_root()
    folder = root / name
    if sound(folder):
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with (root / f"{name}.lock").open("ab") as turn:
            is_alone = lock(turn, wait=True)
            if name in os.listdir(root):
                if sound(folder):
                    return folder
                shutil.rmtree(folder, ignore_errors=True)
            # Another host's draft may be in use, since a lock need not reach that far.
            prefix = f"{name}.{digest(socket.gethostname())[:8]}"
            for left in root.glob(f"{prefix}*.draft") if is_alone else ():
                shutil.rmtree(left, ignore_errors=True)
            try:
                # Durable, since unlike a queue file this is not verified at each use.
                draft = root / f"{prefix}{secrets.token_hex(4)}.draft"
                with replacing(folder, draft, durable=True):
                    draft.mkdir()
                    build(draft)
            except OSError:
                if name not in os.listdir(root) or not sound(folder):  # Else another builder was first.
                    raise
    except OSError as error:
        raise CorpusError(
            f"cannot write the cache in {root}: {error}. Set BATCHSPOOL_CACHE to a writable "
            "directory with enough space."
        ) from None
    return folder


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.arrays: dict[str, tuple[str, int]] = {}

    def append(self, name: str, values: Any, dtype: DTypeLike) -> None:
        array = np.ascontiguousarray(values, dtype)
        with (self._folder / f"{name}.bin").open("ab") as file:
            file.write(array.data)
        self.arrays[name] = (array.dtype.str, self.length(name) + array.size)

    def length(self, name: str) -> int:
        return self.arrays[name][1] if name in self.arrays else 0

    def take(self, name: str) -> NDArray[Any]:
        """Return an array that was only a step on the way, and leave it out of the entry."""
        (self._folder / f"{name}.bin").rename(self._folder / f"{name}.taken.bin")
        return _map(self._folder, f"{name}.taken", *self.arrays.pop(name))

    def finish(self, facts: dict[str, Any]) -> None:
        for file in self._folder.glob("*.bin"):
            if file.stem not in self.arrays:
                file.unlink()
        (self._folder / INDEX).write_bytes(records.encode({"arrays": self.arrays, "facts": facts}))


class Store:
    """An open entry. It holds a shared lock, so that `batchspool clean` leaves it alone."""

    def __init__(self, folder: Path) -> None:
        file = (folder / INDEX).open("rb")
        weakref.finalize(self, file.close)
        lock(file, shared=True, wait=True)
        index = records.decode(file.read())
        if index is None:
            raise ValueError(f"{folder / INDEX} is damaged")
        self.name = folder.name
        self.facts: dict[str, Any] = index["facts"]
        self.arrays = {name: _map(folder, name, *shape) for name, shape in index["arrays"].items()}


def _map(folder: Path, name: str, dtype: str, length: int) -> NDArray[Any]:
    if not length:
        return np.frombuffer(b"", dtype)
    return np.asarray(np.memmap(folder / f"{name}.bin", dtype, "r", shape=length))


def open_store(
    kind: str, key: Any, files: Sequence[Path], build: Callable[[StoreWriter], dict[str, Any]]
) -> Store:
    """Return the entry for `key` and the content of `files`, which `build` writes if it is new."""
    hashes = corpus_hashes(files)
    opened: list[Store] = []

    def sound(folder: Path) -> bool:
        with suppress(OSError, ValueError):
            opened.append(Store(folder))
        return bool(opened)

    def write(folder: Path) -> None:
        writer = StoreWriter(folder)
        writer.finish(build(writer))
        if content_hashes(files) != hashes:
            raise CorpusError("the corpus has changed since this job first looked at it. Start again.")

    folder = cached(f"{kind}-{digest([key, hashes])}", write, sound)
    return opened[0] if opened else Store(folder)
