"""Choosing windows of a corpus."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.kernels import Ints, kernel
from ..randomness import below


class Windows(NamedTuple):
    """Rows of uncorrupted text."""

    tokens: Ints
    """(rows, block_size), in the narrowest signed type that holds the vocabulary."""
    lengths: NDArray[np.int64]
    """(rows,): how many tokens of each row are text. The rest is padding."""


@kernel
def gather(rows: Ints, tokens: NDArray[Any], starts: Ints, lengths: Ints, pad_id: int) -> None:
    """Fill each row with its run of `tokens`, then with padding."""
    for i in range(len(rows)):
        row, source = rows[i], tokens[starts[i] : starts[i] + lengths[i]]
        for j in range(len(source)):
            row[j] = source[j]
        row[len(source) :] = pad_id


class UniformWindows:
    """Full windows that start anywhere, each as likely as any other."""

    def __init__(self, tokens: NDArray[Any], width: int, dtype: np.dtype[Any]) -> None:
        self._tokens, self._width, self._dtype = tokens, width, dtype

    def draw(self, rng: np.random.Generator, rows: int) -> Windows:
        starts = below(rng, len(self._tokens) - self._width + 1, rows)
        windows = Windows(np.empty((rows, self._width), self._dtype), np.full(rows, self._width))
        gather(windows.tokens, self._tokens, starts, windows.lengths, 0)
        return windows


class LineWindows:
    """As many whole lines as fit, from a uniformly drawn one on.

    A line longer than a row counts as several: full rows, then what is left.
    """

    def __init__(
        self, tokens: NDArray[Any], lines: NDArray[np.int64], width: int, dtype: np.dtype[Any], pad: int
    ) -> None:
        self._tokens, self._lines, self._width = tokens, _divided(lines, width), width
        self._dtype, self._pad = dtype, pad

    def draw(self, rng: np.random.Generator, rows: int) -> Windows:
        lines = self._lines
        starts = lines[below(rng, len(lines) - 1, rows)]
        lengths = lines[np.searchsorted(lines, starts + self._width, "right") - 1] - starts
        windows = Windows(np.empty((rows, self._width), self._dtype), lengths)
        gather(windows.tokens, self._tokens, starts, lengths, self._pad)
        return windows


def _divided(lines: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """Return the offsets of `lines`, and one more after each `width` tokens within a line."""
    pieces = -(-np.diff(lines) // width)
    if (pieces == 1).all():
        return lines  # Mapped from the cache, and so shared between workers.
    within = np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)
    return np.append(np.repeat(lines[:-1], pieces) + width * within, lines[-1])
