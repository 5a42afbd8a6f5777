"""Choose the documents that validation holds out."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...common.errors import CorpusError


def hashes_of(
    tokens: NDArray[Any], starts: NDArray[np.int64], stops: NDArray[np.int64]
) -> NDArray[np.uint64]:
    """Hash each `tokens[starts[i]:stops[i]]`."""
    data = tokens.data
    hashes = (xxhash.xxh3_64_intdigest(data[a:b]) for a, b in zip(starts.data, stops.data, strict=True))
    return np.fromiter(hashes, np.uint64, len(starts))


def hold_out(hashes: NDArray[np.uint64], lengths: NDArray[Any], fraction: float) -> NDArray[np.bool_]:
    """Say which documents go to validation: as near `fraction` of the tokens as whole ones allow.

    They are taken in the order of their hashes, so the choice does not depend on names, order or
    seed, and copies of one document stay together.
    """
    _, group = np.unique(hashes, return_inverse=True)
    sizes = np.bincount(group, lengths)
    if len(sizes) < 2:
        raise CorpusError(
            "the corpus has only one distinct document, so validation would repeat the training "
            "data. Add more, or name a val_corpus."
        )
    target = fraction * sizes.sum()
    fitting = np.flatnonzero(sizes < 2 * target)
    if not len(fitting):
        fitting = np.argmin(sizes, keepdims=True)
    count = int(np.argmin(np.abs(np.cumsum(sizes[fitting]) - target))) + 1
    chosen = np.zeros(len(sizes), np.bool_)
    chosen[fitting[: min(count, len(sizes) - 1)]] = True
    return chosen[group]
