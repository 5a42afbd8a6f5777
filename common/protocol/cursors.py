"""Cursors and waits: how a consumer says which files it wants, and that it is blocked."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from .directory import CURSORS, OWNER, SPLIT, TAG, FileId, QueueDir

ENDLESS = 2**62
_NAME = re.compile(rf"{OWNER}\.([0-9]+)\.{SPLIT}\.([0-9]+(?:\.[0-9]+){{4}})\.{TAG}")
_OLD_NAME = re.compile(rf"{OWNER}\.[0-9]+\.{SPLIT}(\.[0-9]+){{3}}\.{TAG}")
_WAIT = re.compile(rf"{OWNER}\.waits\.[0-9]+(?:\.{SPLIT}\.([0-9]+)\.{TAG})?")


class Share(NamedTuple):
    """The rows that one reader has yet to take: `size` of every `stride`, from `start` up to `stop`."""

    start: int
    stride: int = 1
    stop: int = ENDLESS
    size: int = 1
    offset: int = 0
    """How far into its batch `start` is. A batch may lie in several files."""

    def after(self, row: int) -> "Share":
        """Return what is left from `row` on."""
        offset = (row - self.start + self.offset) % self.stride
        if offset >= self.size:
            row, offset = row + self.stride - offset, 0
        return Share(row, self.stride, self.stop, self.size, offset)

    def files_ahead(self, rows_per_file: int) -> range:
        """Return the indexes of all the files from the next row's to the last one's."""
        return range(self.start // rows_per_file, (self.stop - 1) // rows_per_file + 1)

    def files(self, rows_per_file: int, count: int) -> Sequence[int]:
        """Return the indexes of the next `count` files that hold any of these rows."""
        if self.stride - self.size < rows_per_file and self.start < self.stop:  # No gap holds a whole file.
            return self.files_ahead(rows_per_file)[:count]
        indexes: list[int] = []
        share = self
        while share.start < share.stop and len(indexes) < count:
            indexes.append(share.start // rows_per_file)
            share = share.after((indexes[-1] + 1) * rows_per_file)
        return tuple(indexes)


class Cursor(NamedTuple):
    """Its owner will read `share` of a split. The entry's content is its controls."""

    owner: str
    serial: int
    split: str
    share: Share
    tag: str

    @property
    def key(self) -> str:
        return f"{self.owner}.{self.serial}"

    @property
    def state(self) -> str:
        return ".".join([self.split, *map(str, self.share), self.tag])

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


def old_cursors_in(names: Iterable[str]) -> list[str]:
    """Return the names of the cursors that format 1 left. They counted batches, and are only swept away."""
    return list(filter(_OLD_NAME.fullmatch, names))


def waits_in(names: Iterable[str]) -> list[Wait]:
    matches = (match for name in names if ".waits." in name and (match := _WAIT.fullmatch(name)))
    return [Wait(m[0], m[1], FileId(m[2], int(m[3]), m[4]) if m[2] else None) for m in matches]


@lru_cache(maxsize=4096)
def _parse(name: str) -> Cursor | None:
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    owner, serial, split, numbers, tag = match.groups()
    share = Share(*map(int, numbers.split(".")))
    return Cursor(owner, int(serial), split, share, tag) if 0 < share.size <= share.stride else None
