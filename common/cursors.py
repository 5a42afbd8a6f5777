"""Cursors: how a consumer says which files it wants."""

import re
from functools import lru_cache
from typing import NamedTuple

from .layout import CURSORS, OWNER, SPLIT, TAG, FileId, QueueDir

ENDLESS = 2**62
_NAME = re.compile(rf"{OWNER}\.([0-9]+)\.{SPLIT}\.([0-9]+)\.([1-9][0-9]*)\.([0-9]+)\.{TAG}")


class Cursor(NamedTuple):
    """Its owner will read `range(next_batch, stop, stride)`. The entry's content is its controls."""

    owner: str
    serial: int
    split: str
    next_batch: int
    stride: int
    stop: int
    tag: str

    @property
    def key(self) -> str:
        return f"{self.owner}.{self.serial}"

    @property
    def state(self) -> str:
        return f"{self.split}.{self.next_batch}.{self.stride}.{self.stop}.{self.tag}"

    @property
    def name(self) -> str:
        return f"{self.key}.{self.state}"


def list_cursors(queue: QueueDir) -> list[Cursor]:
    return [cursor for cursor in map(_parse, queue.names(CURSORS)) if cursor]


@lru_cache(maxsize=1024)
def _parse(name: str) -> Cursor | None:
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    owner, serial, split, next_batch, stride, stop, tag = match.groups()
    return Cursor(owner, int(serial), split, int(next_batch), int(stride), int(stop), tag)


def batches_in_file(first: int, stride: int, stop: int, batches_per_file: int) -> range:
    """Return the part of `range(first, stop, stride)` that lies in the same file as `first`."""
    return range(first, min(stop, (first // batches_per_file + 1) * batches_per_file), stride)


@lru_cache(maxsize=1024)
def window(cursor: Cursor, batches_per_file: int, count: int) -> tuple[FileId, ...]:
    """Return the next `count` files that a cursor will read, nearest first."""
    files: list[FileId] = []
    batch = cursor.next_batch
    while len(files) < count and batch < cursor.stop:
        files.append(FileId(cursor.split, batch // batches_per_file, cursor.tag))
        batch = batches_in_file(batch, cursor.stride, cursor.stop, batches_per_file)[-1]
        batch += cursor.stride
    return tuple(files)
