"""The queue directory: its names, and how entries appear in it and leave it.

Paths are plain strings here because these calls are made for every file, and `pathlib` would
cost as much as the system calls do.
"""

import errno
import math
import os
import re
import secrets
import stat
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import PurePath
from typing import BinaryIO, NamedTuple

from ..errors import ConfigError, QueueError
from ..filesystem import lock, remove, replacing

SPLITS = ("train", "val")
"""Those of most streams. Every queue has their folders."""
DRAFTS, CURSORS, FAILURES = ".drafts", ".cursors", ".failures"
MEMBERS, TRAINERS = ".members", ".trainers"
"""Producers and trainers are listed apart, so that no rank has to list all the others."""
PRIVATE_FOLDERS = (DRAFTS, CURSORS, MEMBERS, TRAINERS, FAILURES)
SPARES = ".spares"
"""If a queue has this folder, used files wait in it to be overwritten, which is several times as fast as
filling a new one. Only a private queue has it, since someone else might have such a file open."""
MOST_SPARES_IN_USE = 4

# Pieces of the patterns that recognise our own names. Nothing else is ever deleted.
OWNER = r"([0-9a-f]{20})"
SPLIT = r"([a-z][a-z0-9_-]{0,31})"
TAG = r"([0-9a-f]{12})"
_FILE = re.compile(rf"([0-9]{{10}}|[1-9][0-9]{{10,}})-{TAG}\.pt")
_DRAFT = re.compile(rf"{OWNER}\.(?:{SPLIT}\.([0-9]+)\.{TAG}|[0-9a-f]{{8}})\.draft")

GONE = (errno.ENOENT, errno.ESTALE)
FULL = (errno.ENOSPC, errno.EDQUOT)
REFUSED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EXDEV, errno.EISDIR)


def check_split(split: str, known: Sequence[str] | None = None) -> str:
    """Return `split` if it is one of `known` or, while those are unknown, if it could be."""
    if known is not None and split not in known:
        why = " There is no val if val_fraction is 0." * (split == "val")
        raise ConfigError(f"unknown split {split!r}. The stream has {', '.join(known)}.{why}")
    if not isinstance(split, str) or not re.fullmatch(SPLIT, split):
        raise ConfigError(f"{split!r} cannot name a split. Use a small letter, then up to 31 of a-z0-9_-.")
    return split


class FileId(NamedTuple):
    """The address of a queue file, which decides its contents."""

    split: str
    file_idx: int
    tag: str

    @property
    def name(self) -> str:
        return f"{self.file_idx:010d}-{self.tag}.pt"

    def __str__(self) -> str:
        return f"{self.split}/{self.name}"


class Draft(NamedTuple):
    """An unfinished file. The draft of a queue file is also its owner's claim on that file."""

    name: str
    owner: str
    file: FileId | None


class QueueDir:
    """One queue directory. Any part of it may vanish at any moment."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = os.path.abspath(os.path.expanduser(root))
        self.splits: Sequence[str] = SPLITS
        """A producer sets its own here, so that their folders are made."""
        self._access: tuple[int, int] | None = None
        self._spares: bool | None = None

    def __str__(self) -> str:
        return self.root

    def path(self, *parts: object) -> str:
        return "/".join([self.root, *map(str, parts)])

    def exists(self) -> bool:
        """NFS remembers that the root was missing, until a listing of the folder above shows otherwise."""
        if os.path.isdir(self.root):
            return True
        for parent in reversed(PurePath(self.root).parents):
            with suppress(OSError):
                os.scandir(parent).close()
        return os.path.isdir(self.root)

    def prepare(self) -> None:
        """Create whatever folders are missing, with the root's group and permissions."""
        if not self.exists():
            os.makedirs(self.root, exist_ok=True)
            self._share(self.root, 0o2777)
        root = os.stat(self.root)
        self._access = (stat.S_IMODE(root.st_mode), root.st_gid)
        for folder in {*SPLITS, *self.splits, *PRIVATE_FOLDERS}.difference(self.names()):
            with suppress(FileExistsError):
                os.mkdir(self.path(folder))
                # Without the sticky bit, since each user deletes what another has made.
                self._share(self.path(folder), 0o2777)

    def _share(self, entry: str | int, mask: int) -> None:
        if self._access is not None:
            mode, group = self._access
            with suppress(OSError):  # Not in that group, or a filesystem without owners.
                os.chown(entry, -1, group)
            with suppress(OSError):
                os.chmod(entry, mode & mask)

    def names(self, folder: str = "") -> list[str]:
        """List a folder. Open only names that a listing shows: NFS caches "no such file"."""
        try:
            return os.listdir(self.path(folder))
        except OSError as error:
            if error.errno in GONE:
                return []
            raise

    def files(self, split: str) -> set[FileId]:
        matches = map(_FILE.fullmatch, self.names(split))
        return {FileId(split, int(match[1]), match[2]) for match in matches if match}

    def has(self, file: FileId) -> bool:
        return file.name in self.names(file.split)

    def drafts(self) -> list[Draft]:
        return [
            Draft(match[0], match[1], FileId(match[2], int(match[3]), match[4]) if match[2] else None)
            for match in map(_DRAFT.fullmatch, self.names(DRAFTS))
            if match
        ]

    def draft_path(self, owner: str, file: FileId | None = None) -> str:
        subject = ".".join(map(str, file)) if file else secrets.token_hex(4)
        return self.path(DRAFTS, f"{owner}.{subject}.draft")

    def create(self, path: str) -> BinaryIO:
        """Open a new file that everyone who may use the queue can use."""
        if self._access is None:
            self.prepare()
        file = open(path, "xb", buffering=1 << 16)  # noqa: SIM115
        self._share(file.fileno(), 0o666)
        return file

    def discard(self, file: FileId) -> None:
        """Take a used file out of the queue."""
        if not self._has_spares():
            remove(self.path(file))
            return
        with suppress(OSError):
            os.rename(self.path(file), self.path(SPARES, f"{time.monotonic_ns():020d}"))

    def create_large(self, path: str) -> BinaryIO:
        """Do as `create` does, with a spare file if there is one. Truncate it after writing."""
        spares = self.spares()
        for number, name in enumerate(spares):
            with suppress(OSError), ExitStack() as unused:
                file = unused.enter_context(
                    open(os.open(spare := self.path(SPARES, name), os.O_WRONLY), "wb")
                )
                if lock(file):  # Otherwise a batch in the trainer's hands still lies in it.
                    os.rename(spare, path)
                    unused.pop_all()
                    return file
                if number < len(spares) - MOST_SPARES_IN_USE:
                    remove(spare)
        return self.create(path)

    def spares(self) -> list[str]:
        """Return their names, the oldest first."""
        return sorted(self.names(SPARES)) if self._has_spares() else []

    def _has_spares(self) -> bool:
        if self._spares is None:
            self._spares = SPARES in self.names()
        return self._spares

    def publish(self, data: bytes, path: str, owner: str) -> None:
        """Show `path` whole or not at all. A killed writer leaves at most a draft."""
        with replacing(path, self.draft_path(owner)) as draft, self.create(draft) as file:
            file.write(data)

    def space(self) -> tuple[float, float]:
        """Return the free and the total bytes of the disk. Both are infinite if it does not say."""
        disk = os.statvfs(self.root)
        if not disk.f_blocks:
            return math.inf, math.inf
        return disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize

    def unusable(self, error: OSError) -> QueueError:
        return QueueError(
            f"cannot use {self.root} as a queue: {error}. Producers and trainers both need a "
            "directory that they can write to; change its permissions or choose another."
        )


class Backoff:
    """Pauses that grow with the wait, so that looking adds at most `share` to it, or `longest_s`."""

    def __init__(self, *, longest_s: float, shortest_s: float = 0.0002, share: float = 1 / 8) -> None:
        self._shortest_s, self._longest_s, self._share = shortest_s, longest_s, share
        self._since: float | None = None

    def reset(self) -> None:
        self._since = None

    def next_s(self) -> float:
        now = time.monotonic()
        if self._since is None:
            self._since = now
        return min(max((now - self._since) * self._share, self._shortest_s), self._longest_s)
