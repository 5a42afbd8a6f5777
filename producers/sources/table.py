"""All the shards of a corpus, laid end to end, and how stretches of them are read and checked.

Tokens are read with `pread` and not mapped. So a file that is cut short is noticed and kills nothing, no
page table grows with the corpus, and the number of shards has no limit. Every block is compared with its
checksum each time, and a shard that fails is made again.
"""

import logging
import os
import resource
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from ...common.errors import CorpusError
from ...common.kernels import kernel
from .checksums import BLOCK_BYTES, BLOCK_WORDS, FACTORS, checksum
from .contents import File, check_unchanged
from .shards import Recipe, rebuild_shard, shard_path

log = logging.getLogger("batchspool")

Numbers = NDArray[np.int64]
COLUMNS = FILE, PART, WIDTH, OFFSET, FIRST_BLOCK = range(5)
"""Of a shard's row. `OFFSET` is where its tokens lie in the user's file, or -1 if they are in its own."""
READ_BLOCKS = 256
OPEN_FILES = 8192
"""The limit on open files is raised to twice this, where that is allowed and needed."""

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))
_open: list[tuple[NDArray[np.int32], int]] = []
"""The shards that this process has open, as a table's descriptors and a place in them."""


class Table:
    """Shard `s` holds the tokens from `starts[s]` on, and has the `COLUMNS` of `shards[s]`."""

    def __init__(
        self, recipe: Recipe, files: Sequence[File], starts: Numbers, shards: Numbers, sums: NDArray[Any]
    ) -> None:
        self._recipe, self._files, self._sums = recipe, files, sums
        self.starts, self.shards = starts, shards.reshape(-1, len(COLUMNS))
        self._descriptors = np.full(len(self.shards), -1, np.int32)
        weakref.finalize(self, _close, self._descriptors)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._recipe, self._files, self.starts, self.shards, self._sums)

    def read(self, out: NDArray[Any], pieces: Numbers) -> None:
        """Fill `out` from pieces, each (its place in the table, its length, its place in `out`).

        `pieces` is used up. Raises `CorpusError` if a shard is damaged and cannot be made again.
        """
        buffer, done = np.empty(READ_BLOCKS * BLOCK_BYTES, np.uint8), 0
        failures: Counter[int] = Counter()
        while True:
            done, shard = _read(
                out, pieces, done, self.starts, self.shards, self._descriptors, self._sums, FACTORS, buffer
            )
            if shard < 0:
                return
            if self._descriptors[shard] < 0 and self._open(shard):
                continue
            _close(self._descriptors[shard : shard + 1])
            failures[shard] += 1
            if failures[shard] > 1:  # The first time, another process may have mended it already.
                self._mend(shard, is_last_try=failures[shard] > 2)

    def in_place(self, start: int, stop: int, dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """Map a stretch straight from the user's file, if it lies in one with this width."""
        first, last = np.searchsorted(self.starts, [start, stop - 1], "right") - 1
        file, _, width, offset, _ = self.shards[first].tolist()
        if offset < 0 or width != dtype.itemsize or self.shards[last, FILE] != file:
            return None
        check_unchanged(self._files[file])
        offset += (start - int(self.starts[first])) * width
        return np.asarray(np.memmap(self._files[file].path, dtype, "r", offset, stop - start))

    def _path(self, shard: int) -> str:
        file, part, _, offset, _ = self.shards[shard].tolist()
        return (
            self._files[file].path if offset >= 0 else shard_path(self._recipe.key, self._files[file], part)
        )

    def _open(self, shard: int) -> bool:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 2 * OPEN_FILES and len(_open) >= soft // 2:
            with suppress(OSError, ValueError):
                soft = 2 * OPEN_FILES if hard < 0 else min(hard, 2 * OPEN_FILES)
                resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        if len(_open) >= min(OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2):
            while _open:
                descriptors, place = _open.pop()
                _close(descriptors[place : place + 1])
        try:
            self._descriptors[shard] = os.open(self._path(shard), os.O_RDONLY)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise CorpusError(f"cannot read {error.filename}: {error.strerror}") from None
        _open.append((self._descriptors, shard))
        return True

    def _mend(self, shard: int, *, is_last_try: bool) -> None:
        file, part, _, offset, _ = self.shards[shard].tolist()
        if offset >= 0:
            raise CorpusError(
                f"{self._files[file]} is gone or has changed since it was prepared, and its tokens are "
                "read in place. Put it back, or start again."
            )
        if is_last_try:
            raise CorpusError(
                f"{self._path(shard)} is damaged, and is no better for being made again from "
                f"{self._files[file]}. Check the disk, run `batchspool clean --cache`, and start again."
            )
        log.warning(
            "A shard of %s is damaged or missing in the cache, and is made again.", self._files[file]
        )
        rebuild_shard(self._recipe, self._files[file], part)


def _close(descriptors: NDArray[np.int32]) -> None:
    for place in np.flatnonzero(descriptors >= 0):
        descriptor, descriptors[place] = int(descriptors[place]), -1
        os.close(descriptor)


@kernel
def _read(
    out: NDArray[Any],
    pieces: Numbers,
    first: int,
    starts: Numbers,
    shards: Numbers,
    descriptors: NDArray[np.int32],
    sums: NDArray[np.uint32],
    factors: NDArray[np.uint32],
    buffer: NDArray[np.uint8],
) -> tuple[int, int]:
    """Return (0, -1), or the piece to go on from and a shard that is not open or not sound."""
    words, low, high, width = buffer.view(np.uint32), 0, 0, 1  # The buffer holds the tokens low to high.
    for i in range(first, len(pieces)):
        while pieces[i, 1]:
            place, count, at = pieces[i, 0], pieces[i, 1], pieces[i, 2]
            if not low <= place < high:
                s = int(np.searchsorted(starts, place, "right")) - 1
                if descriptors[s] < 0:
                    return i, s
                width = shards[s, WIDTH]
                step = BLOCK_BYTES // width
                block = (place - starts[s]) // step
                low, end, j = starts[s] + block * step, place + count, i + 1
                limit = min(low + READ_BLOCKS * step, starts[s + 1])
                while j < len(pieces) and end < limit and end <= pieces[j, 0] <= end + step:
                    end, j = pieces[j, 0] + pieces[j, 1], j + 1  # The next documents of the same row.
                high = min(end + (low - end) % step, limit)
                size, offset = (high - low) * width, max(shards[s, OFFSET], 0) + block * BLOCK_BYTES
                if _pread(descriptors[s], buffer.ctypes.data, size, offset) != size:
                    return i, s
                buffer[size : size + -size % BLOCK_BYTES] = 0
                for n in range(-(-size // BLOCK_BYTES)):
                    found = checksum(words[n * BLOCK_WORDS : (n + 1) * BLOCK_WORDS], factors)
                    if found != sums[shards[s, FIRST_BLOCK] + block + n]:
                        return i, s
            count = min(count, high - place)
            if width == 2:
                _copy(out[at : at + count], buffer.view(np.uint16)[place - low :])
            elif width == 4:
                _copy(out[at : at + count], words[place - low :])
            elif width == 1:
                _copy(out[at : at + count], buffer[place - low :])
            else:
                _copy(out[at : at + count], buffer.view(np.uint64)[place - low :])
            pieces[i, 0] += count
            pieces[i, 1] -= count
            pieces[i, 2] += count
    return 0, -1


@kernel
def _copy(out: NDArray[Any], source: NDArray[Any]) -> None:
    for j in range(len(out)):
        out[j] = source[j]
