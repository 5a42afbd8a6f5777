"""Exact shuffled epochs with no list of rows: a keyed permutation of the row number."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.errors import ProviderError
from ...common.kernels import kernel, word
from ..base import FileRequest
from ..randomness import seed_sequence

ROUNDS = 6


def epoch_order(request: FileRequest, count: int) -> NDArray[np.int64]:
    """Return which of `count` items each row of a request holds.

    Each epoch of `count` rows has every item once, in an order of its own that depends only on the seed and
    the split. Any row costs the same, however far on it is. Put `count` into `build_meta` as
    `rows_per_epoch`, so that trainers know the epochs.
    """
    if count < 1:
        raise ProviderError(f"an epoch of {request.split} needs at least one item, not {count}")
    return permuted_items(request.first_row, request.rows, count, order_key(request.seed, request.split))


@cache
def order_key(seed: int, split: str) -> np.uint64:
    return np.uint64(seed_sequence(seed, f"{split} order", 0).generate_state(1, np.uint64)[0])


@kernel
def permuted_bits(count: int) -> int:
    """Counts with the same answer are shuffled alike by one key, apart from numbers out of range."""
    bits = 6  # Fewer would mix too little.
    while (count - 1) >> bits:
        bits += 1
    return bits


@kernel
def permute(number: int, count: int, key: np.uint64) -> int:
    """Return where a keyed bijection of `range(count)` takes `number`.

    A Feistel network permutes the next power of two, and is applied again until the result is in range.
    """
    bits = permuted_bits(count)
    high_bits, low_bits = bits // 2, bits - bits // 2
    high: Any
    low: Any
    while True:
        high, low = number >> low_bits, number & ((1 << low_bits) - 1)
        for turn in range(0, ROUNDS, 2):
            high ^= np.int64(word(key, low * ROUNDS + turn) >> np.uint64(64 - high_bits))
            low ^= np.int64(word(key, high * ROUNDS + turn + 1) >> np.uint64(64 - low_bits))
        number = high << low_bits | low
        if number < count:
            return int(number)


@kernel
def permuted_items(first_row: int, rows: int, count: int, key: np.uint64) -> NDArray[np.int64]:
    items = np.empty(rows, np.int64)
    for i in range(rows):
        epoch, number = divmod(first_row + i, count)
        items[i] = permute(number, count, word(key, epoch))
    return items
