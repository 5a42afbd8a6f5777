"""From rows with chosen positions to a model's inputs and labels."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...common.errors import ProviderError
from ...common.format.meta import IGNORE_INDEX
from ...common.format.schema import narrowest
from ...common.kernels import Ints, fill, kernel, word
from ..randomness import keys
from ..sources.text import Text, Vocabulary
from .picking import Keys, Picked
from .windows import Rows, cut_windows

MASK_BELOW = int(0.8 * 2**32)
REPLACE_BELOW = int(0.9 * 2**32)


def corrupt(rows: Rows, rng: np.random.Generator, vocabulary: Vocabulary, bert: ArrayLike = False) -> Ints:
    """Return the inputs: the tokens, with the mask at each trainable position.

    Args:
        bert: For all rows, or for each. If true, 80% of those positions get the mask, 10% a uniform
            ordinary token, and 10% stay as they are.
    """
    if "mask" not in vocabulary.ids:
        raise ProviderError('corrupt needs a mask token. Set needs_tokens = ("mask",) on the provider.')
    x, ids = np.empty_like(rows.tokens), (vocabulary.ids["mask"], vocabulary.size, vocabulary.special_runs)
    _corrupt(x, rows.tokens, _trainable(rows), keys(rng, len(x)), np.full(len(x), bert, np.bool_), *ids)
    return x


def label(rows: Rows) -> Ints:
    """Return the labels: the token at each trainable position, and -100 elsewhere."""
    y = np.empty_like(rows.tokens)
    _label(y, rows.tokens, _trainable(rows))
    return y


def next_tokens(rows: Rows, text: Text) -> Ints:
    """Return the labels of a causal model for windows of `text`: each token's successor, or else -100."""
    if rows.origins is None:
        raise ProviderError("next_tokens needs rows that were cut from the text as windows")
    starts = np.minimum(rows.origins + 1, len(text))
    return cut_windows(text, starts, rows.tokens.shape[1], rows.lengths, IGNORE_INDEX).tokens


def partition(rng: np.random.Generator, rows: int, total: int, parts: int) -> NDArray[np.int64]:
    """Return (rows, parts) positive numbers that add up to `total` in each row, uniformly at random."""
    if not 1 <= parts <= total:
        raise ProviderError(f"{total:,} cannot be divided into {parts:,} positive parts")
    _partition(sizes := np.empty((rows, parts), np.int64), keys(rng, rows), total)
    return sizes


def replace_spans(
    rows: Rows, lengths: ArrayLike, is_replaced: ArrayLike, sentinels: ArrayLike, end_id: int
) -> Ints:
    """Return the tokens with one sentinel in place of each of some spans, and then `end_id`.

    Rows that come out shorter than others are padded with -100.

    Args:
        lengths: (rows, spans): the spans that each row consists of.
        is_replaced: For each span, or each span of each row.
        sentinels: The ids for a row's first replaced span, its second, and so on.
    """
    sizes, ids = np.asarray(lengths, np.int64), np.asarray(sentinels, np.int64)
    replaced = np.broadcast_to(np.asarray(is_replaced, np.bool_), sizes.shape).copy()
    is_sound = sizes.ndim == 2 and sizes.min() >= 0 and np.array_equal(sizes.sum(1), rows.lengths)
    if not is_sound or replaced.sum(1).max() > len(ids):
        raise ProviderError(
            "replace_spans needs lengths that add up to each row's, and a sentinel for each span"
        )
    dtype = np.promote_types(rows.tokens.dtype, narrowest(0, int(ids.max(initial=end_id))))
    out = np.empty((len(sizes), np.where(replaced, 1, sizes).sum(1).max() + 1), dtype)
    _replace_spans(out, rows.tokens, sizes, replaced, ids, end_id)
    return out


def _trainable(rows: Rows) -> Picked:
    """The kernels check no bounds."""
    if rows.trainable is None or rows.trainable.shape != rows.tokens.shape:
        raise ProviderError(
            "these rows need `trainable` in the shape of their tokens. Call `select` first."
        )
    return np.ascontiguousarray(rows.trainable, np.bool_).view(np.uint8)


@kernel
def _corrupt(
    x: Ints,
    tokens: Ints,
    picked: Picked,
    keys: Keys,
    bert: NDArray[np.bool_],
    mask_id: int,
    vocab_size: int,
    special_runs: Ints,
) -> None:
    """Copy `tokens` to `x`, with picked positions masked or, in `bert` rows, corrupted 80/10/10.

    Replacements are uniform over the ids outside `special_runs`, which are sorted (first, count).
    """
    width = x.shape[1]
    words = np.empty(width // 2 + 1, np.uint64)
    draws = words.view(np.uint32)
    others = np.empty(width, np.uint32)
    ordinary_count = vocab_size - special_runs[:, 1].sum()
    scale = np.float32(ordinary_count / (REPLACE_BELOW - MASK_BELOW))
    last = np.int32(ordinary_count - 1)
    for i in range(len(x)):
        out, source, chosen = x[i], tokens[i], picked[i]
        if not bert[i]:
            for j in range(width):
                token = source[j]
                out[j] = mask_id if chosen[j] else token
            continue
        fill(words, keys[i], 0)
        # Where in the replacement tenth a draw fell says which token replaces.
        for j in range(width):
            others[j] = min(np.int32(np.float32(np.int32(draws[j] - MASK_BELOW)) * scale), last)
        for first, count in special_runs:
            if first + count == vocab_size:  # No ordinary id lies beyond it.
                break
            for j in range(width):
                others[j] += np.uint32(count) if others[j] >= np.uint32(first) else np.uint32(0)
        for j in range(width):
            token, other, draw = source[j], others[j], draws[j]
            changed = mask_id if draw < MASK_BELOW else other
            out[j] = changed if (chosen[j] != 0) & (draw < REPLACE_BELOW) else token


@kernel
def _label(y: Ints, tokens: Ints, picked: Picked) -> None:
    for i in range(len(y)):
        out, source, chosen = y[i], tokens[i], picked[i]
        for j in range(len(out)):
            token = source[j]
            out[j] = token if chosen[j] else IGNORE_INDEX


@kernel
def _partition(sizes: NDArray[np.int64], keys: Keys, total: int) -> None:
    """Floyd's sampling chooses the places of the cuts."""
    is_cut = np.zeros(total, np.bool_)
    for i in range(len(sizes)):
        is_cut[:], is_cut[-1] = False, True
        for top in range(total - sizes.shape[1], total - 1):
            cut = np.int64(word(keys[i], top) % np.uint64(top + 1))
            is_cut[top if is_cut[cut] else cut] = True
        row, part = sizes[i], 0
        for place in range(total):  # Without a branch, which could not be predicted.
            row[part] = place + 1
            part += is_cut[place]
        for part in range(len(row) - 1, 0, -1):
            row[part] -= row[part - 1]


@kernel
def _replace_spans(
    out: Ints, tokens: Ints, sizes: Ints, replaced: NDArray[np.bool_], sentinels: Ints, end_id: int
) -> None:
    for i in range(len(out)):
        row, source = out[i], tokens[i]
        at = start = used = 0
        for span, size in enumerate(sizes[i]):
            if replaced[i, span]:
                row[at], at, used = sentinels[used], at + 1, used + 1
            else:
                for j in range(size):
                    row[np.uint64(at + j)] = source[np.uint64(start + j)]
                at += size
            start += size
        row[at], row[at + 1 :] = end_id, IGNORE_INDEX
