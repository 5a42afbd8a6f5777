"""Write tokenized documents into a cache entry, one split after another. Text and chats both end here.

The entry holds `tokens`, and for chats `trainable`. For each split, `<split>.documents` and `<split>.lines`
hold where those start within the split, closed by its length.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.errors import CorpusError
from .cache import StoreWriter
from .leaks import hashes_of
from .readers import Reader, showing_progress

log = logging.getLogger("batchspool")

GOES_ON, ENDS_LINE, ENDS_DOCUMENT = 0, 1, 2
BLOCK_TOKENS = 1 << 22


class Block(NamedTuple):
    """Pieces of documents, one after another."""

    tokens: NDArray[Any]
    lengths: NDArray[np.int64]
    ends: NDArray[np.uint8]
    """What ends with each piece: `GOES_ON`, `ENDS_LINE` or `ENDS_DOCUMENT`."""
    trainable: NDArray[np.bool_] | None = None
    """For each token, if only some may carry a loss."""


Offsets = NDArray[np.int64]
Layout = dict[str, tuple[Offsets, Offsets]]
"""Each split's documents and lines, in the order in which the splits are stored."""


def write_splits(
    out: StoreWriter,
    files: Mapping[str, list[Path]],
    reader: Reader,
    blocks_of: Callable[[list[Path]], Iterable[Block]],
    dtype: np.dtype[Any],
    val_fraction: float,
    *,
    by_line: bool = False,
    divisible: bool = True,
) -> dict[str, Any]:
    """Write the entry's arrays in bounded memory, and return its facts.

    Args:
        files: Those of each split that has its own, `train` first.
        blocks_of: Tokenizes one split's files, through `reader`.
        val_fraction: The share of `train` that becomes `val`.
        divisible: Whether a corpus of one document may be cut in two for that.
    """
    layout: Layout = {}
    is_cut = False
    with showing_progress(
        "Tokenizing", [file for own in files.values() for file in own], reader
    ) as advance:
        for split, own in files.items():
            start = out.length("tokens")
            for block in blocks_of(own):
                stops = out.length("tokens") - start + np.cumsum(block.lengths)
                out.append("tokens", block.tokens, dtype)
                out.append("document_stops", stops[block.ends == ENDS_DOCUMENT], np.int64)
                out.append("line_stops", stops[(block.ends != GOES_ON) & by_line], np.int64)
                if block.trainable is not None:
                    out.append("trainable", block.trainable, np.bool_)
                advance()
            if out.length("tokens") == start:
                others = f", like the {len(own) - 1} other files," * (len(own) > 1)
                raise CorpusError(f"{own[0]}{others} is empty: it holds no text")
            layout[split] = _starts(out.take("document_stops")), _starts(out.take("line_stops"))
            if split == "train" and val_fraction:
                is_cut = divisible and len(layout[split][0]) == 2
                layout = (_cut if is_cut else _move_held_out_last)(out, *layout[split], val_fraction)
    for split, (documents, lines) in layout.items():
        out.append(f"{split}.documents", documents, np.int64)
        out.append(f"{split}.lines", lines, np.int64)
    return {"splits": list(layout), "is_cut": is_cut}


def _starts(stops: Offsets) -> Offsets:
    """Return 0 and the sorted `stops`, without the repeats that empty pieces leave."""
    offsets = np.concatenate([[0], stops])
    return np.compress(np.concatenate([[True], offsets[1:] != offsets[:-1]]), offsets)


def _divided(documents: Offsets, lines: Offsets, val_start: int) -> Layout:
    def before(offsets: Offsets) -> Offsets:
        return np.append(offsets[offsets < val_start], val_start)

    def after(offsets: Offsets) -> Offsets:
        return np.append(0, offsets[offsets > val_start] - val_start)

    return {"train": (before(documents), before(lines)), "val": (after(documents), after(lines))}


def _cut(out: StoreWriter, starts: Offsets, lines: Offsets, fraction: float) -> Layout:
    return _divided(starts, lines, int(out.length("tokens") * (1 - fraction)))


def _move_held_out_last(out: StoreWriter, starts: Offsets, lines: Offsets, fraction: float) -> Layout:
    arrays = {name: out.take(name) for name in ("tokens", "trainable") if out.length(name)}
    held_out = hold_out(hashes_of(arrays["tokens"], starts[:-1], starts[1:]), np.diff(starts), fraction)
    for wanted in (~held_out, held_out):
        for start in range(0, starts[-1], BLOCK_TOKENS):
            stop = min(start + BLOCK_TOKENS, starts[-1])
            first, last = np.searchsorted(starts, [start, stop - 1], "right") - 1
            inside: Any = np.diff(np.clip(starts[first : last + 2], start, stop))
            kept = np.repeat(wanted[first : last + 1], inside)
            for name, array in arrays.items():
                out.append(name, array[start:stop][kept], array.dtype)

    def regroup(offsets: Offsets, last: NDArray[np.bool_]) -> Offsets:
        lengths = np.diff(offsets)
        return np.concatenate([[0], lengths[~last], lengths[last]]).cumsum()

    lines_held_out = np.repeat(held_out, np.diff(np.searchsorted(lines, starts)))[: len(lines) - 1]
    val_start = int(np.diff(starts)[~held_out].sum())
    if not fraction / 2 < (share := 1 - val_start / starts[-1]) < fraction * 2:
        log.warning(
            "Whole documents give validation %.2g%% of the corpus, though val_fraction is %g. To choose "
            "for yourself, name a val_corpus%s.",
            100 * share,
            fraction,
            ", or join the files into one" * ("trainable" not in arrays),
        )
    return _divided(regroup(starts, held_out), regroup(lines, lines_held_out), val_start)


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
