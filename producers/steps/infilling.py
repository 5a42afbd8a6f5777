"""Kernels that find a fill-in-the-middle row from its number, and write it.

An epoch cuts every document into windows at one offset. Its rows are numbered document by document and
window by window, so prefix sums over the documents lead from a number to a window and a gap.
"""

import math

import numpy as np
from numpy.typing import NDArray

from ...common.format.meta import IGNORE_INDEX
from ...common.kernels import Ints, kernel, word
from .order import permute

SINGLE_GAP, MULTI_GAP, VARIABLE = 0, 1, 2
NO_GAP = -1
Numbers = NDArray[np.int64]


@kernel
def window_rows(variant: int, tokens: int) -> int:
    """Return how many rows a window of this many tokens gives in an epoch."""
    if variant == VARIABLE:
        return tokens * (tokens + 3) // 2
    return 0 if tokens == 0 else tokens + 1 if variant == SINGLE_GAP else 1


@kernel
def document_rows(variant: int, tokens: int, size: int, offset: int) -> int:
    if tokens < size:
        return window_rows(variant, tokens)
    full, tail = divmod(tokens - offset, size)
    return window_rows(variant, offset) + full * window_rows(variant, size) + window_rows(variant, tail)


@kernel
def epoch_sizes(documents: Numbers, variant: int, size: int, offsets: Numbers) -> Numbers:
    """Return the rows of an epoch at each offset, in one pass over the documents."""
    # Full windows beyond a document's first add the same at any offset. What is left of it depends
    # only on its length modulo `size`.
    fixed, by_remainder = 0, np.zeros(size, np.int64)
    for d in range(len(documents) - 1):
        full, remainder = divmod(documents[d + 1] - documents[d], size)
        if full:
            fixed += (full - 1) * window_rows(variant, size)
            by_remainder[remainder] += 1
        else:
            fixed += window_rows(variant, remainder)
    sizes = np.full(len(offsets), fixed, np.int64)
    for remainder in range(size):
        for e, offset in enumerate(offsets if by_remainder[remainder] else offsets[:0]):
            sizes[e] += by_remainder[remainder] * document_rows(variant, size + remainder, size, offset)
    return sizes


@kernel
def locate(
    first_row: int,
    rows: int,
    key: np.uint64,
    documents: Numbers,
    variant: int,
    size: int,
    offsets: Numbers,
    epoch_starts: Numbers,
    prefix: Numbers,
) -> Numbers:
    """Return four arrays: each row's start in the corpus and in its document, its tokens, and its gap.

    `prefix` is scratch space that can be kept between calls: each document's first row number at one
    offset, then that offset. It starts as -1.
    """
    found = np.empty((4, rows), np.int64)
    full_rows = window_rows(variant, size)
    for i in range(rows):
        cycle, number = divmod(first_row + i, epoch_starts[-1])
        e = np.searchsorted(epoch_starts, number, side="right") - 1
        count, offset = epoch_starts[e + 1] - epoch_starts[e], offsets[e]
        number = permute(number - epoch_starts[e], count, word(key, cycle * len(offsets) + e))
        if prefix[-1] != offset:
            prefix[0], prefix[-1] = 0, offset
            for d in range(len(documents) - 2):
                tokens = documents[d + 1] - documents[d]
                prefix[d + 1] = prefix[d] + document_rows(variant, tokens, size, offset)
        d = int(np.searchsorted(prefix[:-1], number, side="right")) - 1
        number -= prefix[d]
        start, tokens = 0, documents[d + 1] - documents[d]
        if tokens >= size:
            if number < window_rows(variant, offset):
                tokens = offset
            else:
                window, number = divmod(number - window_rows(variant, offset), full_rows)
                start = offset + window * size
                tokens = min(size, tokens - start)
        if variant == VARIABLE:  # The prefixes shorter than n have (n - 1)(n + 2) / 2 rows.
            tokens = int((math.sqrt(9 + 8 * number) - 1) / 2)
            number -= window_rows(variant, tokens - 1)
        found[0, i], found[1, i], found[2, i] = documents[d] + start, start, tokens
        found[3, i] = NO_GAP if variant == MULTI_GAP or number == tokens else number
    return found


@kernel
def scatter_gaps(
    x: Ints, gaps: Numbers, lengths: Numbers, keys: NDArray[np.uint64], p: float, mask_id: int
) -> None:
    """Mask k distinct uniform tokens of each row, P(k) ~ (1 - p)^k, and put the first in `gaps`.

    `x` starts at the window and lacks its last token, which may still be a gap.
    """
    taken = np.full(x.shape[1] + 1, -1, np.int64)
    for i in range(len(x)):
        tokens, draws = lengths[i], 0
        while (word(keys[i], draws) >> np.uint64(11)) * 2.0**-53 >= p:
            draws += 1
        # A geometric number modulo n + 1 is one that is cut off at n. Then Floyd's sampling.
        for top in range(tokens - draws % (tokens + 1), tokens):
            gap = np.int64(word(keys[i], draws + 1 + top) % np.uint64(top + 1))
            gap = np.int64(top) if taken[gap] == i else gap
            taken[gap] = i
            if gap < tokens - 1:
                x[i, gap] = mask_id
            if gaps[i] == NO_GAP or gap < gaps[i]:
                gaps[i] = gap


@kernel
def write_inputs(
    x: Ints, header: int, tokens: Ints, starts: Numbers, lengths: Numbers, pad_id: int
) -> None:
    """After each row's header, put its window without the last token, then padding."""
    for i in range(len(x)):
        row, source = x[i, header:], tokens[starts[i] : starts[i] + lengths[i] - 1]
        for j in range(len(source)):
            row[j] = source[j]
        row[len(source) :] = pad_id


@kernel
def mask_and_label(x: Ints, y: Ints, header: int, tokens: Ints, found: Numbers, mask_id: int) -> None:
    """Mask and score each row's gap, at the slot before it, or else score every token."""
    for i in range(len(x)):
        start, length, gap = found[0, i], found[2, i], found[3, i]
        y[i] = IGNORE_INDEX
        labels, source = y[i, header - 1 :], tokens[start : start + length]
        if gap == NO_GAP:
            for j in range(length):
                labels[j] = source[j]
        else:
            labels[gap] = source[gap]
            if gap < length - 1:
                x[i, header + gap] = mask_id
