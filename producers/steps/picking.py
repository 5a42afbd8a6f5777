"""The selectors' kernels. They take one random key a row, and fill `picked` in place: (rows, T), 0 or 1."""

import math

import numpy as np
from numpy.typing import NDArray

from ...common.kernels import Ints, fill, kernel, word

STICKY_ROUNDS = 1000

Keys = NDArray[np.uint64]
Picked = NDArray[np.uint8]


@kernel
def _threshold(probability: float, dither: np.uint64) -> np.uint32:
    """Return the bound for 16-bit draws, rounded at random so that any probability is met on average."""
    return np.uint32(probability * 65536.0 + (dither >> np.uint64(32)) * 2.0**-32)


@kernel
def pick_independent(picked: Picked, lengths: Ints, keys: Keys, rates: NDArray[np.float64]) -> None:
    """Pick each position with its row's rate."""
    words = np.empty(picked.shape[1] // 4 + 1, np.uint64)
    draws = words.view(np.uint16)
    for i in range(len(picked)):
        row = picked[i]
        fill(words, keys[i], 1)
        bound = _threshold(rates[i], word(keys[i], 0))
        for j in range(len(row)):
            row[j] = draws[j] < bound
        row[lengths[i] :] = 0


@kernel
def pick_in_blocks(
    picked: Picked, t: NDArray[np.float32], keys: Keys, rates: NDArray[np.float32], block_length: int
) -> None:
    """Pick each position with its block's rate, and write that rate into `t`."""
    words = np.empty(picked.shape[1] // 2 + 1, np.uint64)
    draws = words.view(np.uint32)
    for i in range(len(picked)):
        row, own = picked[i], t[i]
        fill(words, keys[i], 0)
        for block, rate in enumerate(rates[i]):
            own[block * block_length : (block + 1) * block_length] = rate
        for j in range(len(row)):
            row[j] = np.float32(np.int32(draws[j] >> 8)) < own[j] * np.float32(2**24)


@kernel
def find_words(starts: NDArray[np.bool_], tokens: Ints, ends_in: Picked, follows: Picked) -> None:
    """Mark the tokens that begin a word, by the tables of `Spelling.word_rules`."""
    for i in range(len(starts)):
        row, before = starts[i], np.uint8(0)
        for j, token in enumerate(tokens[i]):
            row[j], before = not before & follows[np.uint32(token)], ends_in[np.uint32(token)]


@kernel
def spread_over_words(picked: NDArray[np.bool_], starts: NDArray[np.bool_]) -> None:
    """Let each token be picked exactly if its word's first is."""
    for i in range(len(picked)):
        row, own, last = picked[i], starts[i], False
        for j in range(len(row)):
            row[j] = last = (row[j] & own[j]) | (last & ~own[j])


@kernel
def pick_spans(picked: Picked, ends: Ints) -> None:
    """Pick the inclusive span between each consecutive pair of a row's sorted `ends`."""
    picked[:] = 0
    for i in range(len(picked)):
        for pair in range(0, ends.shape[1], 2):
            picked[i, ends[i, pair] : ends[i, pair + 1] + 1] = 1


@kernel
def pick_sticky(picked: Picked, lengths: Ints, keys: Keys, target: float, p1: float, p2: float) -> None:
    """Grow runs in rounds until ceil(target * length) positions are picked, then trim to exactly that."""
    width = picked.shape[1]
    words = np.empty(width // 4 + 1, np.uint64)
    draws = words.view(np.uint16)
    before = np.zeros(width + 2, np.uint8)  # With an unpicked neighbour at each end.
    for i in range(len(picked)):
        picked[i] = 0
        row, key = picked[i, : lengths[i]], keys[i]
        wanted = math.ceil(target * len(row) * (1 - 1e-12))  # 0.55 * 100 is 55.00000000000001.
        before[:] = 0
        count = counter = 0
        for _ in range(STICKY_ROUNDS):
            dither = word(key, counter)
            fill(words, key, counter + 1)
            counter += 1 + len(words)
            count = _grow(row, before, draws, _threshold(p1, dither), _threshold(p2, dither))
            if count >= wanted:
                break
            for j in range(len(row)):
                before[j + 1] = row[j]
            if p2 == 0 and _all_touched(before, len(row)):
                break
        _flip(row, count > wanted, abs(count - wanted), key, counter)


@kernel
def _grow(
    row: Picked, before: Picked, draws: NDArray[np.uint16], alone: np.uint32, beside: np.uint32
) -> int:
    count = np.int32(0)
    for j in range(len(row)):
        bound = beside if before[j] | before[j + 2] else alone
        value = before[j + 1] | np.uint8(draws[j] < bound)
        row[j] = value
        count = np.int32(count + np.int32(value))
    return int(count)


@kernel
def _all_touched(before: Picked, length: int) -> bool:
    touched = np.uint8(1)
    for j in range(length):
        touched &= before[j] | before[j + 1] | before[j + 2]
    return bool(touched)


@kernel
def _flip(row: Picked, old: bool, count: int, key: np.uint64, counter: int) -> None:
    """Flip `count` uniformly chosen positions that hold `old`, by drawing until enough have hit."""
    length = np.uint64(len(row))
    while count:
        position = (word(key, counter) >> np.uint64(32)) * length >> np.uint64(32)
        count -= row[position] == old
        row[position] = not old
        counter += 1


@kernel
def spare(picked: Picked, tokens: Ints, lengths: Ints, special_runs: Ints) -> None:
    """Unpick padding, and tokens in any of the runs of ids, which are (first, count)."""
    for i in range(len(picked)):
        row, source = picked[i], tokens[i]
        row[lengths[i] :] = 0
        for first, count in special_runs:
            low, high = source.dtype.type(first), source.dtype.type(first + count - 1)
            for j in range(len(row)):
                row[j] &= (source[j] < low) | (source[j] > high)
