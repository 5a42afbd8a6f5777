"""List and hash users' files, without reading them on every start.

A job also keeps a snapshot of what it saw of its corpus. The files may grow or move, but their tokens stay
in the cache, so a worker that is replaced later opens the old entry and never reads the files.
"""

import io
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import lru_cache, partial, wraps
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from ...common.errors import CorpusError
from ...common.filesystem import cache_root, replacing
from ...common.format import records
from ...common.format.stream import digest
from . import remote
from .sharing import Crew, bundles, crew_or, raise_for, showing_progress

Snapshot = dict[str, Any]

_given: Snapshot = {}
_taken: Snapshot | None = None


def begin_snapshot(given: Snapshot) -> Snapshot:
    """From now on answer from `given` where it can, and note every answer in the dict that is returned."""
    global _given, _taken
    _given, _taken = given, {}
    return _taken


def remembered[**P, R](look: Callable[P, R]) -> Callable[P, R]:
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
SHARED_BYTES = 1 << 28
"""Less than this is looked at on the spot, with no crew and no progress bar."""
SAVE_EVERY_S = 10.0


def walk(root: Path, repeats: set[Path] | None = None) -> Iterator[tuple[Path, bool]]:
    """Yield all that is below a folder in a fixed order, and whether each is a folder.

    Hidden names and system litter are left out. Links are followed, but never in a circle. Given `repeats`,
    no folder is entered twice either, and the links that would do so are added to that set.
    """
    real_root, seen = root.resolve(), set()

    def is_walked(real: Path) -> bool:
        return real.is_relative_to(real_root) and all(map(is_shown, real.relative_to(real_root).parts))

    def visit(folder: Path, parents: frozenset[Path]) -> Iterator[tuple[Path, bool]]:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path = Path(entry)
            if not is_shown(entry.name):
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


def is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def files_under(path: Path, repeats: set[Path] | None = None) -> list[Path]:
    """Return a file, or the files that `walk` finds in a folder."""
    return [file for file, is_folder in walk(path, repeats) if not is_folder] if path.is_dir() else [path]


class File(NamedTuple):
    """A file of a corpus as it was listed, on a disk or at an address."""

    path: str
    size: int
    stamp: str
    """It changes whenever the file does. Empty if nothing can be relied on to."""
    kind: str = "text"
    content: str = ""
    """A hash of its bytes, or for a remote file of its size and version."""
    idx: "File | None" = None
    """The `.idx` that goes with a `.bin` of Megatron's."""

    def __str__(self) -> str:
        return remote.shown(self.path)

    @property
    def name(self) -> str:
        return os.path.basename(str(self))

    def open(self, buffer_bytes: int = 1 << 22) -> IO[bytes]:
        if remote.is_remote(self.path):
            return io.BufferedReader(remote.RemoteFile(self.path, self.size), buffer_bytes)
        return open(self.path, "rb", min(buffer_bytes, 1 << 16))


def look_at(path: str) -> File:
    """Describe a file without reading it. The stamp has the change time, which no program can set back."""
    if remote.is_remote(path):
        if found := remote.look(path):
            return File(*found)
        raise CorpusError(f"cannot read {remote.shown(path)}: there is no such file")
    try:
        now, status = time.time(), os.stat(path)
    except OSError as error:
        raise CorpusError(f"cannot read {path}: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):
        raise CorpusError(f"{path} is not a regular file. Save its contents to one.")
    stamp = f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    return File(path, status.st_size, stamp if now - status.st_ctime > SETTLED_S else "")


def recalled[R](
    question: str, files: Sequence[File], answer: Callable[[File], R], label: str | None = None
) -> list[R]:
    """Return `answer(file)` for each file, or the answer that it had if it has not been touched since.

    Answers are builtin values, kept in one memo for each question and folder.

    Args:
        label: Says that `answer` reads the whole file, and what for. A large task is then shared out.

    Raises:
        CorpusError: Naming every file for which `answer` has raised one.
    """
    root, memos, unsaved = cache_root() / "hashes", dict[str, dict[str, Any]](), set[str]()
    answers: dict[str, Any] = {}

    def path_of(folder: str) -> Path:
        return root / f"{digest([question, folder])}.pkl"

    def save() -> None:
        with suppress(OSError):
            while unsaved:
                root.mkdir(parents=True, exist_ok=True)
                path = path_of(folder := unsaved.pop())
                with replacing(path, path.with_suffix(f".{secrets.token_hex(4)}.draft")) as draft:
                    draft.write_bytes(records.encode(memos[folder]))

    for file in files:
        folder, _, name = file.path.rpartition("/")
        if folder not in memos:
            memos[folder] = {}
            with suppress(OSError):
                memos[folder] = records.read(path_of(folder)) or {}
        if (known := memos[folder].get(name)) and known[:2] == (file.size, file.stamp):
            answers[file.path] = known[2]
    new = [file for file in files if file.path not in answers]
    total, done, ask = sum(file.size for file in new), 0, partial(_ask, answer)
    is_large = bool(label and total > SHARED_BYTES)
    tasks, save_at = bundles(new, lambda file: file.size if label else 0), time.monotonic() + SAVE_EVERY_S
    if is_large or (len(new) > 1 and remote.is_remote(new[0].path)):
        results = crew_or(Crew(8)).run(ask, tasks if is_large else [[file] for file in new])
    else:
        results = ([(task, ask(task))] for task in tasks)
    try:
        with showing_progress(str(label), len(new), total) if is_large else nullcontext(float) as show:
            for ended in results:
                for file, found in (pair for task, own in ended for pair in zip(task, own, strict=True)):
                    answers[file.path], done = found, done + file.size
                    if file.stamp and not isinstance(found, CorpusError):
                        folder, _, name = file.path.rpartition("/")
                        memos[folder][name] = (file.size, file.stamp, found)
                        unsaved.add(folder)
                show(done)
                if time.monotonic() > save_at:
                    save()
                    save_at = time.monotonic() + SAVE_EVERY_S
    finally:
        save()
    raise_for([answers[file.path] for file in new if isinstance(answers[file.path], CorpusError)])
    return [answers[file.path] for file in files]


def _ask[R](answer: Callable[[File], R], files: list[File]) -> list[R | CorpusError]:
    found: list[R | CorpusError] = []
    for file in files:
        try:
            found.append(answer(file))
        except CorpusError as error:
            found.append(error)
    return found


def with_contents(files: Sequence[File]) -> list[File]:
    """Return the files with their `content`. A remote one is read only if its server gives no version."""
    to_read = [file for file in files if not (file.stamp and remote.is_remote(file.path))]
    hashes = dict(zip(to_read, recalled("hash", to_read, _hash, "Hashing"), strict=True))
    return [file._replace(content=hashes.get(file) or digest([file.size, file.stamp])) for file in files]


def content_hashes(paths: Sequence[Path]) -> list[str]:
    """Hash each file's bytes, or recall the hash if the file has not been touched since."""
    return [file.content for file in with_contents([look_at(str(path)) for path in paths])]


def _hash(file: File) -> str:
    hasher = xxhash.xxh3_128()
    try:
        with file.open() as opened:
            while block := opened.read(1 << 20):
                hasher.update(block)
    except OSError as error:
        raise CorpusError(f"cannot read {file}: {error.strerror or error}") from None
    return hasher.hexdigest()


_settled_hash = lru_cache(maxsize=64)(_hash)


def check_unchanged(file: File) -> None:
    """Raise `CorpusError` unless a file still holds what it did when it was listed."""
    now = look_at(file.path)
    if not (now.stamp and (now.size, now.stamp) == (file.size, file.stamp)):
        is_versioned = now.stamp and remote.is_remote(file.path)
        if is_versioned or (_settled_hash if now.stamp else _hash)(now) != file.content:
            raise CorpusError(f"{file} has changed since this job first looked at it. Start again.")
    if file.idx:
        check_unchanged(file.idx)
