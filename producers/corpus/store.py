"""A cache entry: named flat arrays that are memory-mapped, and a small checksummed index."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from rich import progress

from ...common import records
from ...common.cache import INDEX
from ...common.errors import CorpusError
from ...common.locks import lock
from ...common.stream import digest
from ...common.terminal import console
from ..disk import cached, content_hashes
from .readers import Reader
from .snapshot import remembered

log = logging.getLogger("batchspool")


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

    def read(self, name: str) -> NDArray[Any]:
        return _map(self._folder, name, *self.arrays[name])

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


@remembered
def corpus_hashes(files: Sequence[Path]) -> list[str]:
    return content_hashes(files)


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


@contextmanager
def showing_progress(label: str, files: Sequence[Path], reader: Reader) -> Iterator[Callable[[], None]]:
    """Show a bar for one pass of `reader` over `files`. Call the result now and then to move it."""
    total, start = sum(file.stat().st_size for file in files), reader.bytes_read
    log.info("%s: %d file%s, %.1f MB", label, len(files), "s" * (len(files) != 1), total / 1e6)
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    shown = console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=not shown) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.update(task, completed=reader.bytes_read - start)
