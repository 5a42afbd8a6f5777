"""Exact shuffled epochs with no list of rows, and random draws that follow from a row's number alone."""

from functools import cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ...common.errors import ProviderError
from ...common.kernels import fill, kernel, word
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


def row_rng(request: FileRequest) -> np.random.Generator:
    """Return a stand-in for `request.rng` whose draws for a row do not depend on the file that it is in.

    It serves the steps and the built-in selectors, and has none of NumPy's distributions.
    """
    row_keys = np.empty(request.rows, np.uint64)
    fill(row_keys, order_key(request.seed, f"{request.split} rows"), request.first_row)
    return RowRandom.generator(row_keys)


class RowRandom:
    """Raw words for rows that each have a key. The first axis of a draw is the rows."""

    def __init__(self, keys: NDArray[np.uint64]) -> None:
        self._keys, self._drawn, self.bit_generator = keys, 0, self

    @classmethod
    def generator(cls, keys: NDArray[np.uint64]) -> np.random.Generator:
        return cast(np.random.Generator, cls(keys))

    def random_raw(self, shape: int | tuple[int, ...]) -> NDArray[np.uint64]:
        words = np.empty(shape, np.uint64)
        if len(words) != len(self._keys):
            raise ProviderError(f"row_rng draws for {len(self._keys):,} rows, and not in the shape {shape}")
        _fill_rows(words.reshape(len(words), -1), self._keys, self._drawn)
        self._drawn += words[0].size
        return words


@kernel
def _fill_rows(words: NDArray[np.uint64], keys: NDArray[np.uint64], counter: int) -> None:
    for i in range(len(words)):
        fill(words[i], keys[i], counter)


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
