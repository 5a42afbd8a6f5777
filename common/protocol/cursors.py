"""Cursors and waits: how a consumer says which files it wants, and that it is blocked."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from .directory import CURSORS, OWNER, SPLIT, TAG, FileId, QueueDir

ENDLESS = 2**62
_NAME = re.compile(rf"{OWNER}\.([0-9]+)\.{SPLIT}\.([0-9]+)\.([1-9][0-9]*)\.([0-9]+)\.{TAG}")
_WAIT = re.compile(rf"{OWNER}\.waits\.[0-9]+(?:\.{SPLIT}\.([0-9]+)\.{TAG})?")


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


class Wait(NamedTuple):
    """An entry beside the cursors, for as long as its owner is blocked on `file`, or else on `meta.pkl`.

    It makes idle producers look at the whole queue, and gives that file the first claim on the disk.
    """

    name: str
    owner: str
    file: FileId | None


def list_cursors(queue: QueueDir) -> list[Cursor]:
    return cursors_in(queue.names(CURSORS))


def cursors_in(names: Iterable[str]) -> list[Cursor]:
    return [cursor for cursor in map(_parse, names) if cursor]


def waits_in(names: Iterable[str]) -> list[Wait]:
    matches = (match for name in names if ".waits." in name and (match := _WAIT.fullmatch(name)))
    return [Wait(m[0], m[1], FileId(m[2], int(m[3]), m[4]) if m[2] else None) for m in matches]


@lru_cache(maxsize=4096)
def _parse(name: str) -> Cursor | None:
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    owner, serial, split, next_batch, stride, stop, tag = match.groups()
    return Cursor(owner, int(serial), split, int(next_batch), int(stride), int(stop), tag)


def batches_in_file(first: int, stride: int, stop: int, batches_per_file: int) -> range:
    """Return the part of `range(first, stop, stride)` that lies in the same file as `first`."""
    return range(first, min(stop, (first // batches_per_file + 1) * batches_per_file), stride)


def window(cursor: Cursor, batches_per_file: int, count: int) -> Sequence[int]:
    """Return the indexes of the next `count` files that a cursor will read, nearest first."""
    batches = range(cursor.next_batch, cursor.stop, cursor.stride)
    if cursor.stride > batches_per_file or not batches:  # It takes one batch of a file, and skips some.
        return tuple(batch // batches_per_file for batch in batches[:count])
    return range(batches[0] // batches_per_file, batches[-1] // batches_per_file + 1)[:count]
