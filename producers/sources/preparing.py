"""Make the shards that a corpus lacks, with a crew, and with any other process that wants the same ones.

Each file is dealt out in one or more lanes: of n, lane j has the parts j, j + n and so on. Processes first
take lanes that nobody has, then help with any part that is left, and at last wait for those in hand. The
locks only save work, since a shard is the same whoever makes it.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...common.errors import CorpusError
from ...common.filesystem import INDEX, SHARDS, cache_root, lock, remove
from . import readers, sharing
from .cache import CacheError, writing_cache
from .checksums import checksums
from .contents import File
from .opening import extension_of
from .shards import Recipe, identity_of, numbered_parts, read_shard, remove_drafts, shard_path, write_shard

OWN_LANES, HELPING, WAITING = range(3)
PACKING_RATIO = 4
"""A guess at how much larger a compressed file becomes."""
POLLED_FILES = 64

_loaded: dict[str, Recipe] = {}
"""The recipe that this process works on, so that a worker loads it once."""


class _Lane(NamedTuple):
    file: File
    number: int
    lanes: int


class _Tally:
    """How far each file has got, as the cache shows. That counts the work of other processes too."""

    def __init__(self, recipe: Recipe, files: list[File]) -> None:
        self._key, self.done_bytes = recipe.key, 0
        self.left = dict.fromkeys(files, (0, 0))
        """For each unfinished file, the first shard that it lacks and the bytes before that."""
        for file in files:
            self.look_at(file)

    def look_at(self, file: File) -> None:
        while file in self.left and (record := read_shard(shard_path(self._key, file, self.left[file][0]))):
            number, before = self.left[file]
            through = file.size if record["is_last"] else record["through_bytes"]
            self.left[file], self.done_bytes = (number + 1, through), self.done_bytes + through - before
            if record["is_last"]:
                del self.left[file]


def prepare_shards(recipe: Recipe, files: list[File]) -> None:
    """See that every file has all its shards.

    Raises:
        CorpusError: Naming every bad file. The others have been prepared all the same.
    """
    tally = _Tally(recipe, list({identity_of(file): file for file in reversed(files)}.values())[::-1])
    if not tally.left:
        return
    recipe.load()
    checksums(np.zeros(4, np.uint8))  # So that forked workers need not each load the kernel.
    crew = sharing.crew_or(sharing.Crew() if recipe.is_threadsafe else sharing.Crew(1))
    errors: dict[File, tuple[int, CorpusError]] = {}
    total = sum(file.size - through for file, (_, through) in tally.left.items())
    tally.done_bytes, look_at_s = 0, 0.0
    _loaded.clear()
    _loaded[recipe.key] = recipe
    with _in_use(), sharing.showing_progress("Tokenizing", len(tally.left), total) as show:
        for turn in (OWN_LANES, HELPING, WAITING):
            lanes = _lanes([file for file in tally.left if file not in errors], crew.size)
            tasks = sharing.bundles(lanes, lambda lane: lane.file.size)
            for ended in crew.run(partial(_work, recipe, turn), tasks) if tasks else ():
                for task, failures in ended:
                    for file, number, error in failures:
                        errors[file] = min(errors.get(file, (number, error)), (number, error), key=_first)
                    for lane in task:
                        tally.look_at(lane.file)
                if time.monotonic() > look_at_s:
                    look_at_s = time.monotonic() + sharing.TICK_S
                    for file in list(islice(tally.left, POLLED_FILES)):
                        tally.look_at(file)
                show(tally.done_bytes)
    _loaded.clear()
    # Copies of a bad file are read once, but each is named.
    bad = {identity_of(file): (file, error) for file, (_, error) in errors.items()}
    found = [(file, *bad[identity_of(file)]) for file in files if bad and identity_of(file) in bad]
    sharing.raise_for([CorpusError(str(e).replace(str(read), str(file))) for file, read, e in found])


def _first(pair: tuple[int, CorpusError]) -> int:
    return pair[0]


def _lanes(files: list[File], workers: int) -> list[_Lane]:
    """Divide a file only if it is a good share of the work, since each lane may read all of it."""
    total, lanes = max(sum(file.size for file in files), 1), []
    for file in files:
        size = file.size * (PACKING_RATIO if extension_of(file.name)[1] or file.kind == "parquet" else 1)
        limits = (size / readers.PART_BYTES, 2 * workers * file.size / total, workers)
        count = max(math.ceil(min(limits)), 1)
        lanes += [_Lane(file, number, count) for number in range(count)]
    return lanes


@contextmanager
def _in_use() -> Iterator[None]:
    """Keep `batchspool clean` away."""
    with writing_cache():
        (folder := cache_root() / SHARDS).mkdir(parents=True, exist_ok=True)
        guard = (folder / INDEX).open("a+b")
    with guard:
        lock(guard, shared=True, wait=True)
        yield


@contextmanager
def _claim(path: str, *, wait: bool) -> Iterator[bool]:
    """Yield False if another worker has this shard or lane."""
    with writing_cache():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        was_left = os.path.exists(f"{path}.lock")
        claim = open(f"{path}.lock", "ab")  # noqa: SIM115
    with claim:
        if (is_held := lock(claim, wait=wait)) is False:
            yield False
            return
        try:
            if was_left and is_held:
                remove_drafts(path)
            yield True
        finally:
            remove(claim.name)


def _work(recipe: Recipe, turn: int, lanes: list[_Lane]) -> list[tuple[File, int, CorpusError]]:
    """Make the shards of some lanes. Return each bad file, with the part that showed it and the cause."""
    if recipe.key not in _loaded:
        _loaded.clear()
    recipe = _loaded.setdefault(recipe.key, recipe)
    recipe.load()
    failures = []
    for file, lane, count in lanes:
        with _claim(f"{shard_path(recipe.key, file, 0)}.{lane}", wait=False) as is_free:
            number = 0
            try:
                for number, part, is_last in numbered_parts(recipe, file) if is_free or turn else ():
                    if sharing.is_abandoned():
                        return []
                    path = shard_path(recipe.key, file, number)
                    if number % count == lane and not read_shard(path):
                        with _claim(path, wait=turn == WAITING) as is_mine:
                            if is_mine and not read_shard(path):
                                write_shard(path, recipe, file, part, is_last)
            except CacheError:
                raise
            except CorpusError as error:
                failures.append((file, number, error))
    return failures
