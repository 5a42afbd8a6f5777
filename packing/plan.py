"""Decide which row each item goes into. Every kind of packing starts here."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..common.errors import ConfigError
from ..common.kernels import kernel

Strategy = Literal["greedy", "best_fit"]
TooLong = Literal["error", "truncate", "drop"]
Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Plan:
    """Item `i` takes `slots[i]` slots from `starts[i]` on, counted through all rows laid end to end."""

    starts: Numbers
    """-1 for an item that is empty or was dropped."""
    slots: Numbers
    """Including the extra ones."""
    rows: int
    row_length: int
    truncated: int
    dropped: int

    @property
    def fill(self) -> float:
        """The share of slots in use."""
        return float(self.slots.sum()) / max(self.rows * self.row_length, 1)


def plan_packing(
    lengths: ArrayLike,
    row_length: int,
    strategy: Strategy = "best_fit",
    *,
    extra: int = 0,
    too_long: TooLong = "error",
) -> Plan:
    """Place items of these lengths, each behind `extra` leading slots. An empty item takes no slot.

    `greedy` keeps the order and starts a row when the next item does not fit. `best_fit` takes the
    longest first and puts each into the fullest row that has room.
    """
    given = np.asarray(lengths)
    if given.ndim != 1 or (given.size and (given.dtype.kind not in "iu" or given.min() < 0)):
        raise ConfigError("lengths must be a flat sequence of whole numbers, none below 0")
    if strategy not in get_args(Strategy) or too_long not in get_args(TooLong):
        raise ConfigError(
            f"strategy is one of {get_args(Strategy)} and too_long one of {get_args(TooLong)}, "
            f"not {strategy!r} and {too_long!r}"
        )
    if not 0 <= extra < row_length:
        raise ConfigError(f"a row of {row_length} slots has no room for an item behind {extra} extra")
    slots = np.where(given > 0, given.astype(np.int64) + extra, 0)
    over = np.flatnonzero(slots > row_length)
    if len(over) and too_long == "error":
        raise ConfigError(
            f"{len(over):,} items are longer than a row of {row_length:,}; item {over[0]} needs "
            f'{slots[over[0]]:,} slots. Lengthen the rows, or set too_long to "truncate" or "drop".'
        )
    slots[over] = row_length if too_long == "truncate" else 0
    starts = np.full(len(slots), -1, np.int64)
    rows = place(starts, slots, row_length, strategy == "best_fit")
    counts = (len(over), 0) if too_long == "truncate" else (0, len(over))
    return Plan(starts, slots, rows, row_length, *counts)


@kernel
def place(starts: Numbers, slots: Numbers, row_length: int, best_fit: bool) -> int:
    """Fill in the start of each item that takes any slots, and return the number of rows."""
    if best_fit:
        return _best_fit(starts, slots, row_length)
    rows = free = 0
    for item, size in enumerate(slots):
        if size > free:
            rows, free = rows + 1, row_length
        if size:
            starts[item] = rows * row_length - free
            free -= size
    return rows


@kernel
def _best_fit(starts: Numbers, slots: Numbers, row_length: int) -> int:
    # Rows with the same room form a stack, and one bit for each amount of room says which stacks exist.
    top, below = np.full(row_length + 1, -1, np.int64), np.empty(len(slots), np.int64)
    exists = np.zeros(row_length // 63 + 1, np.int64)
    rows = 0
    for item in _longest_first(slots, row_length):
        room = _first_bit_from(exists, slots[item])
        if room < 0:
            row, room, rows = rows, row_length, rows + 1
        else:
            row = top[room]
            top[room] = below[row]
            if top[room] < 0:
                exists[room // 63] ^= 1 << room % 63
        starts[item] = (row + 1) * row_length - room
        room -= slots[item]
        below[row], top[room] = top[room], row
        exists[room // 63] |= 1 << room % 63
    return rows


@kernel
def _longest_first(slots: Numbers, row_length: int) -> Numbers:
    """Return the items that take any slots, by a stable counting sort."""
    firsts = np.zeros(row_length + 2, np.int64)
    for size in slots:
        firsts[row_length - size + 1] += 1
    firsts = np.cumsum(firsts)
    order, count = np.empty(len(slots), np.int64), firsts[row_length]
    for item, size in enumerate(slots):
        order[firsts[row_length - size]] = item
        firsts[row_length - size] += 1
    return order[:count]


@kernel
def _first_bit_from(words: Numbers, bit: int) -> int:
    while bit < 63 * len(words):
        rest = words[bit // 63] >> bit % 63
        if rest:
            while not rest & 1:
                rest, bit = rest >> 1, bit + 1
            return bit
        bit += 63 - bit % 63
    return -1
