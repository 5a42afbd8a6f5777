"""List and hash users' files, without reading them on every start.

A job also keeps a snapshot of what it saw of its corpus. The files may grow or move, but their tokens stay
in the cache, so a worker that is replaced later opens the old entry and never reads the files.
"""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import xxhash

from ...common.errors import CorpusError
from ...common.filesystem import cache_root, replacing
from ...common.format.stream import digest

P = ParamSpec("P")
R = TypeVar("R")
Snapshot = dict[str, Any]

_given: Snapshot = {}
_taken: Snapshot | None = None


def begin_snapshot(given: Snapshot) -> Snapshot:
    """From now on answer from `given` where it can, and note every answer in the dict that is returned."""
    global _given, _taken
    _given, _taken = given, {}
    return _taken


def remembered(look: Callable[P, R]) -> Callable[P, R]:
    """Make a function that looks at the corpus's files part of the snapshot."""

    @wraps(look)
    def recall(*arguments: P.args, **options: P.kwargs) -> R:
        if _taken is None:
            return look(*arguments, **options)
        key = f"{look.__name__} {digest(repr((arguments, options)))}"
        answer: R = _given[key] if key in _given else look(*arguments, **options)
        _taken[key] = answer
        return answer

    return recall


_LITTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini", "lost+found"}
SETTLED_S = 2.0
"""A file changed more recently than this could change again within one tick of a coarse clock."""


def walk(root: Path, repeats: set[Path] | None = None) -> Iterator[tuple[Path, bool]]:
    """Yield all that is below a folder in a fixed order, and whether each is a folder.

    Hidden names and system litter are left out. Links are followed, but never in a circle. Given `repeats`,
    no folder is entered twice either, and the links that would do so are added to that set.
    """
    real_root, seen = root.resolve(), set()

    def is_walked(real: Path) -> bool:
        return real.is_relative_to(real_root) and all(map(_is_shown, real.relative_to(real_root).parts))

    def visit(folder: Path, parents: frozenset[Path]) -> Iterator[tuple[Path, bool]]:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path = Path(entry)
            if not _is_shown(entry.name):
                continue
            if not entry.is_dir():
                yield path, False
                continue
            real = path.resolve()
            if repeats is not None and (real in seen or (entry.is_symlink() and is_walked(real))):
                repeats.add(path)
            elif real not in parents:
                seen.add(real)
                yield path, True
                yield from visit(path, parents | {real})

    try:
        yield from visit(root, frozenset([real_root]))
    except OSError as error:
        raise CorpusError(f"cannot list {error.filename}: {error.strerror}") from None


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def files_under(path: Path, repeats: set[Path] | None = None) -> list[Path]:
    """Return a file, or the files that `walk` finds in a folder."""
    return [file for file, is_folder in walk(path, repeats) if not is_folder] if path.is_dir() else [path]


def content_hashes(files: Sequence[Path]) -> list[str]:
    """Hash each file's bytes, or recall the hash if the file has not been touched since.

    "Touched" includes the change time, which no program can set back.
    """
    memo = cache_root() / "hashes" / f"{digest(list(map(str, files)))}.json"
    try:
        known: dict[str, str] = json.loads(memo.read_bytes())
    except (OSError, ValueError):
        known = {}
    hashes, settled = [], {}
    for file in files:
        try:
            now, status = time.time(), file.stat()
            stamp = f"{file} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            hashes.append(known.get(stamp) or _hash(file))
        except OSError as error:
            raise CorpusError(f"cannot read {file}: {error.strerror}") from None
        if now - status.st_ctime > SETTLED_S:
            settled[stamp] = hashes[-1]
    if settled != known:
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            with replacing(memo, memo.with_suffix(f".{secrets.token_hex(4)}.draft")) as draft:
                draft.write_text(json.dumps(settled))
    return hashes


def _hash(file: Path) -> str:
    if not file.is_file():
        raise CorpusError(f"{file} is not a regular file. Save its contents to one.")
    hasher = xxhash.xxh3_128()
    with file.open("rb", buffering=0) as opened:
        while block := opened.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


@remembered
def corpus_hashes(files: Sequence[Path]) -> list[str]:
    return content_hashes(files)
