"""Which documents go to validation: as near a share of the tokens as whole ones allow.

They are taken in the order of their hashes, so the choice does not depend on names, order or seed, and
copies of one document stay together. A group of copies with twice the share or more is passed over. To keep
memory bounded, hashes are counted in buckets, and only the few buckets that matter are looked into.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.errors import CorpusError

Hashes = NDArray[np.uint64]
Documents = Callable[[], Iterator[tuple[Hashes, NDArray[np.int64]]]]
"""Goes through all the documents, and yields the hashes and the lengths of some at a time."""


def hold_out(documents: Documents, count: int, fraction: float) -> Callable[[Hashes], NDArray[np.bool_]]:
    """Return a function that says which of some hashes are held out. There are `count` documents."""
    bits = min(max(count.bit_length() - 4, 1), 20)
    shift = np.uint64(64 - bits)
    totals = np.zeros(1 << bits)
    for hashes, lengths in documents():
        totals += np.bincount((hashes >> shift).astype(np.int64), lengths, len(totals))

    def groups_in(wanted: NDArray[np.bool_]) -> tuple[Hashes, NDArray[Any]]:
        found: Hashes = np.zeros(0, np.uint64)
        sizes: NDArray[Any] = np.zeros(0)
        for hashes, lengths in documents() if wanted.any() else ():
            inside = wanted[hashes >> shift]
            found, group = np.unique(np.concatenate([found, hashes[inside]]), return_inverse=True)
            sizes = np.bincount(group, np.concatenate([sizes, lengths[inside]]))
        return found, sizes

    total = totals.sum()
    target = fraction * total
    large, sizes = groups_in(totals >= 2 * target)
    passed_over, their_sizes = large[sizes >= 2 * target], sizes[sizes >= 2 * target]
    np.subtract.at(totals, passed_over >> shift, their_sizes)
    if not totals.any():
        _check_several(len(passed_over) > 1)
        smallest = passed_over[np.argmin(their_sizes)]
        return lambda hashes: np.asarray(hashes == smallest)

    reached = totals.cumsum()
    bucket = int(np.searchsorted(reached, min(target, reached[-1])))
    limits, sizes = groups_in(np.arange(len(totals)) == bucket)
    fits = sizes < 2 * target
    before = reached[bucket] - totals[bucket]
    # The first choice is to stop just short of this bucket. No choice may leave either split empty.
    taken = np.concatenate([[before], before + sizes[fits].cumsum()])
    misses = np.where((taken > 0) & (taken < total), np.abs(taken - target), np.inf)
    _check_several(bool(np.isfinite(misses).any()))
    best = int(np.argmin(misses))
    limit = limits[fits][best - 1] if best else np.uint64((bucket << int(shift)) - 1)
    return lambda hashes: (hashes <= limit) & ~np.isin(hashes, passed_over)


def _check_several(are_several: bool) -> None:
    if not are_several:
        raise CorpusError(
            "the corpus has only one distinct document, so validation would repeat the training "
            "data. Add more, or name a val_corpus."
        )
