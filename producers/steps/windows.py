"""`Rows`, the value that the steps hand on, and the steps that cut rows out of a text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...common.errors import ProviderError
from ...common.format.meta import IGNORE_INDEX
from ...common.kernels import Ints, kernel
from ..base import FileRequest
from ..randomness import below
from ..sources.text import Text, Vocabulary

PIECES_AT_ONCE = 1 << 20
"""Rows are planned for this many documents or lines at a time, so that memory is bounded."""


class Rows(NamedTuple):
    """Rows of uncorrupted tokens, with what the steps so far have found out about them."""

    tokens: Ints
    """(rows, width), in the narrowest signed type that holds the vocabulary."""
    lengths: NDArray[np.int64]
    """(rows,): how many tokens of each row are text. The rest is padding."""
    trainable: NDArray[np.bool_] | None = None
    """(rows, width): the positions that carry a loss, once `select` or `pack` has said."""
    positions: Ints | None = None
    """(rows, width), for packed rows: from 0 in each document, and in the padding."""
    origins: NDArray[np.int64] | None = None
    """(rows,), for windows: where each starts in its text."""
    t: NDArray[np.float32] | None = None
    """After `select`: the masking rate of each row, or of each token. It is 1 if a selector gives none."""
    numbers: NDArray[np.int64] | None = None
    """(rows,): each row's number in its stream, for a selector with `strata`. By default from 0 on."""
    word_starts: NDArray[np.bool_] | None = None
    """(rows, width), for a selector that `needs_words`: the first token of each word."""


def cut_windows(
    text: Text, starts: ArrayLike, width: int, lengths: ArrayLike | None = None, pad_id: int = 0
) -> Rows:
    """Return one row of `width` tokens for each of `starts`.

    Args:
        lengths: Ends each row sooner. A row also ends where the text does, and is padded with `pad_id`.

    Raises:
        ProviderError: If a row starts outside the text.
    """
    origins, room = _checked_starts(text, starts)
    kept = np.minimum(room, width if lengths is None else np.asarray(lengths, np.int64).clip(0, width))
    rows = Rows(np.empty((len(origins), width), text.vocabulary.dtype), kept, origins=origins)
    tokens, _, places = text.excerpt(origins, kept)
    _gather(rows.tokens, tokens, places, kept, pad_id)
    return rows


def causal_windows(text: Text, starts: ArrayLike, width: int) -> tuple[Rows, Ints]:
    """Return rows whose every token has a successor, and those successors as labels.

    It is `cut_windows` and `next_tokens` with one read of the text. Padding is 0, and has the label -100.
    """
    origins, room = _checked_starts(text, starts)
    kept = (room - 1).clip(0, width)
    inputs, labels = (np.empty((len(origins), width), text.vocabulary.dtype) for _ in range(2))
    tokens, _, places = text.excerpt(origins, kept + (kept > 0))
    _gather(inputs, tokens, places, kept, 0)
    _gather(labels, tokens, places + 1, kept, IGNORE_INDEX)
    return Rows(inputs, kept, origins=origins), labels


def _checked_starts(text: Text, starts: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return them as an array, and the tokens that are left from each."""
    origins = np.asarray(starts, np.int64)
    room = len(text) - origins
    if origins.ndim != 1 or (origins < 0).any() or (room < 0).any():
        raise ProviderError(f"windows need a list of starts from 0 to {len(text):,}")
    return origins, room


def random_windows(text: Text, request: FileRequest, width: int) -> Rows:
    """Return full windows that start anywhere, each as likely as any other. They make no epochs."""
    return cut_windows(text, below(request.rng, max(len(text) - width, 0) + 1, request.rows), width)


def line_windows(
    text: Text, request: FileRequest, width: int, lines: NDArray[np.int64], pad_id: int
) -> Rows:
    """Return as many whole lines as fit in a row, from a uniformly drawn one on.

    Args:
        lines: From `short_lines`. Any other pieces of the text will do, such as its documents.
    """
    starts = lines[below(request.rng, len(lines) - 1, request.rows)]
    lengths = lines[np.searchsorted(lines, starts + width, "right") - 1] - starts
    return cut_windows(text, starts, width, lengths, pad_id)


def epoch_windows(text: Text, width: int) -> NDArray[np.int64]:
    """Return the offsets that divide a text into rows of as many whole `lines` as fit."""

    def parts() -> Iterator[dict[str, Any]]:
        yield {"offsets": [0]}
        for lines in short_pieces(text.lines, width):
            yield {"offsets": _row_ends(lines, width)}

    offsets: NDArray[np.int64] = text.derived(["lines", width, PIECES_AT_ONCE], parts)["offsets"]
    return offsets


def wrap(rows: Rows, vocabulary: Vocabulary, pad_id: int = 0) -> Rows:
    """Put the tokenizer's own tokens around each row's text, such as `[CLS]` and `[SEP]`.

    The rows become wider by those of `vocabulary.wrapping`, which are not `trainable`.
    """
    before, after = (np.array(ids, np.int64) for ids in vocabulary.wrapping)
    added = len(before) + len(after)
    tokens = np.empty((len(rows.tokens), rows.tokens.shape[1] + added), rows.tokens.dtype)
    _wrap(
        tokens,
        trainable := np.zeros(tokens.shape, np.bool_),
        rows.tokens,
        rows.lengths,
        before,
        after,
        pad_id,
    )
    return Rows(tokens, rows.lengths + added, trainable, numbers=rows.numbers)


def short_pieces(offsets: Any, width: int) -> Iterator[NDArray[np.int64]]:
    """Yield what `short_lines` gives, in runs of bounded size. Each begins where the last one ended."""
    start, first, most = 0, 0, PIECES_AT_ONCE
    while start < offsets[-1]:
        own = np.append(start, offsets[first + 1 : first + 1 + most])
        counts = (-(-np.diff(own) // width)).cumsum()
        if whole := int(np.searchsorted(counts, most, "right")):
            own, first = own[: whole + 1], first + whole
        else:  # One item has more pieces than that.
            own = np.array([start, start + most * width])
        yield short_lines(own, width)
        start = int(own[-1])


def short_lines(lines: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """Return the offsets `lines`, and one more after each `width` tokens within a line."""
    pieces = -(-np.diff(lines) // width)
    if (pieces == 1).all():
        return lines  # Mapped from the cache, and so shared between workers.
    within = np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)
    return np.append(np.repeat(lines[:-1], pieces) + width * within, lines[-1])


@kernel
def _row_ends(lines: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    ends, count, start = np.empty(len(lines) - 1, np.int64), 0, lines[0]
    for n in range(1, len(lines)):
        if n + 1 == len(lines) or lines[n + 1] - start > width:
            ends[count] = start = lines[n]
            count += 1
    return ends[:count]


@kernel
def _wrap(
    out: Ints,
    trainable: NDArray[np.bool_],
    tokens: Ints,
    lengths: Ints,
    before: Ints,
    after: Ints,
    pad_id: int,
) -> None:
    for i in range(len(out)):
        row, source, length = out[i, len(before) :], tokens[i], lengths[i]
        for j in range(length):
            row[j] = source[j]
        for j, token in enumerate(before):
            out[i, j] = token
        for j, token in enumerate(after):
            row[length + j] = token
        row[length + len(after) :] = pad_id
        trainable[i, len(before) : len(before) + length] = True


@kernel
def _gather(rows: Ints, tokens: NDArray[Any], starts: Ints, lengths: Ints, pad_id: int) -> None:
    for i in range(len(rows)):
        row, source = rows[i], tokens[starts[i] : starts[i] + lengths[i]]
        for j in range(len(source)):
            row[j] = source[j]
        row[len(source) :] = pad_id
