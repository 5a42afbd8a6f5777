"""Whole documents, several to a row: plan the rows once, and then lay out any of them."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...common.errors import ProviderError
from ...common.format.meta import IGNORE_INDEX
from ...common.format.schema import narrowest
from ...common.kernels import Ints, kernel, word
from ...packing.plan import Numbers, plan_packing
from ...packing.sequences import write_item, write_padding
from ..base import FileRequest
from ..sources.text import Excerpt, Text
from . import windows
from .order import epoch_order, order_key
from .windows import Rows

Packing = Literal["none", "greedy", "best_fit"]
SWAP_ROUNDS = 4


class RowPlan(NamedTuple):
    """Row `r` holds the items `documents[firsts[r]:firsts[r + 1]]`."""

    firsts: Numbers
    documents: Numbers
    width: int
    offsets: Numbers | None = None
    """Where each item starts in the text, and then where the last ends, unless items are its documents."""

    @property
    def rows(self) -> int:
        return len(self.firsts) - 1

    def items_in(self, numbers: Numbers) -> tuple[Numbers, Numbers]:
        """Return how many items each of these rows has, and those items one after another."""
        counts = self.firsts[numbers + 1] - self.firsts[numbers]
        shifts = (self.firsts[numbers] - counts.cumsum() + counts).repeat(counts)
        return counts, self.documents[shifts + np.arange(len(shifts))]


def plan_rows(text: Text, width: int, packing: Packing = "best_fit", *, by_line: bool = False) -> RowPlan:
    """Decide which documents share a row. Call it in `setup`: it looks at every document's length.

    Args:
        by_line: Place each of the text's `lines` by itself.

    Raises:
        ConfigError: If a document is longer than `width`.
    """
    offsets: Any = text.lines if by_line else text.documents
    plan = text.derived([packing, width, by_line], lambda: _planned(iter([offsets]), width, packing))
    return RowPlan(plan["firsts"], plan["items"], width, offsets)


def plan_pieces(text: Text, width: int) -> RowPlan:
    """The same by best fit, for documents of any length and number (Ding et al., arXiv 2404.10830).

    One that is longer than a row is cut into full pieces and a remainder. About a million pieces are placed
    at a time, and a corpus keeps the plan in its cache, so memory is bounded.
    """

    def parts() -> Iterator[dict[str, Any]]:
        yield {"offsets": [0]}
        yield from _planned(
            windows.short_pieces(text.documents, width), width, "best_fit", with_offsets=True
        )

    plan = text.derived(["pieces", width, windows.PIECES_AT_ONCE], parts)
    return RowPlan(plan["firsts"], plan["items"], width, plan["offsets"])


def _planned(
    runs: Iterator[Numbers], width: int, packing: Packing, *, with_offsets: bool = False
) -> Iterator[dict[str, Any]]:
    yield {"firsts": [0]}
    before = 0
    for offsets in runs:
        lengths = np.diff(offsets)
        if packing == "none":
            plan = plan_packing(np.maximum(lengths, width), width, "greedy")
        else:
            plan = plan_packing(lengths, width, packing)
        order = np.argsort(plan.starts)
        ends = np.searchsorted(plan.starts[order], np.arange(1, plan.rows + 1) * width)
        yield {"firsts": before + ends, "items": before + order} | (
            {"offsets": offsets[1:]} if with_offsets else {}
        )
        before += len(lengths)


class Repacking:
    """Gives the items of a plan other neighbours in each epoch.

    Items of about one length change places at random, wherever both still fit. So every epoch has as many
    rows as the plan, and as little padding. An epoch costs one pass over the items' lengths.
    """

    def __init__(self, text: Text, plan: RowPlan) -> None:
        self._offsets = text.documents if plan.offsets is None else plan.offsets
        self._plan, self._epoch = plan, lru_cache(2)(self._shuffled)

    def _shuffled(self, key: np.uint64, epoch: int) -> RowPlan:
        plan, items = self._plan, np.array(self._plan.documents)
        lengths = np.diff(self._offsets)[items]
        _swap_items(items, lengths, np.argsort(lengths, kind="stable"), plan.firsts, plan.width, key, epoch)
        return plan._replace(documents=items)

    def plan_for(self, request: FileRequest) -> RowPlan:
        """Return a plan whose rows are those of the request, in their shuffled order."""
        plan, key = self._plan, order_key(request.seed, f"{request.split} packing")
        first, skipped = divmod(request.first_row, plan.rows)
        epochs = np.split(
            epoch_order(request, plan.rows), range(plan.rows - skipped, request.rows, plan.rows)
        )
        found = [self._epoch(key, epoch).items_in(numbers) for epoch, numbers in enumerate(epochs, first)]
        counts, items = map(np.concatenate, zip(*found, strict=True))
        return plan._replace(firsts=np.append(0, counts.cumsum()), documents=items)


def pack(text: Text, plan: RowPlan, numbers: ArrayLike, pad_id: int = 0, *, by_line: bool = False) -> Rows:
    """Return the rows of a plan that have these numbers, as `epoch_order(request, plan.rows)` gives them.

    They have `positions`. What is `trainable` is what the text says, or else all but the padding.

    Args:
        by_line: Positions restart with each of the text's `lines`, and not only with each document.
    """
    counts, starts, stops = _stretches(text, plan, numbers)
    rows = np.arange(len(counts)).repeat(counts)
    if by_line and text.lines is not None:
        first, last = np.searchsorted(text.lines, starts), np.searchsorted(text.lines, stops)
        lines = (last - (last - first).cumsum()).repeat(last - first) + np.arange((last - first).sum())
        starts, stops, rows = text.lines[lines], text.lines[lines + 1], rows.repeat(last - first)
        counts = np.bincount(rows, minlength=len(counts))
    sizes = np.minimum(stops - starts, plan.width)
    return _laid_out(text, plan.width, counts, sizes, text.excerpt(starts, sizes, rows), pad_id)


def causal_pack(text: Text, plan: RowPlan, numbers: ArrayLike, pad_id: int = 0) -> tuple[Rows, Ints]:
    """Return what `pack` does, and as labels each token's successor in its document, or else -100."""
    counts, starts, stops = _stretches(text, plan, numbers)
    sizes, goes_on = stops - starts, text.documents[np.searchsorted(text.documents, stops)] > stops
    excerpt = text.excerpt(starts, sizes + goes_on, np.arange(len(counts)).repeat(counts))
    rows = _laid_out(text, plan.width, counts, sizes, excerpt, pad_id)
    _successors(
        labels := np.empty_like(rows.tokens), counts, sizes, goes_on, excerpt.tokens, excerpt.starts
    )
    return rows, labels


def _stretches(text: Text, plan: RowPlan, numbers: ArrayLike) -> tuple[Numbers, Numbers, Numbers]:
    """Return how many items each row has, and where each item starts and stops in the text."""
    chosen = np.asarray(numbers, np.int64)
    if chosen.ndim != 1 or (chosen < 0).any() or (chosen >= plan.rows).any():
        raise ProviderError(f"pack needs a list of row numbers below {plan.rows:,}")
    (counts, items), offsets = (
        plan.items_in(chosen),
        text.documents if plan.offsets is None else plan.offsets,
    )
    return counts, offsets[items], offsets[items + 1]


def _laid_out(
    text: Text, width: int, counts: Numbers, sizes: Numbers, excerpt: Excerpt, pad_id: int
) -> Rows:
    shape, (source, flags, places) = (len(counts), width), excerpt
    tokens, positions = np.empty(shape, text.vocabulary.dtype), np.empty(shape, narrowest(0, width - 1))
    lengths, trainable = np.empty(len(counts), np.int64), np.empty(shape, np.bool_)
    _lay_out(tokens, lengths, trainable, positions, counts, sizes, source, flags, places, pad_id)
    return Rows(tokens, lengths, trainable, positions)


@kernel
def _lay_out(
    ids: Ints,
    lengths: Numbers,
    trainable: NDArray[np.bool_],
    positions: Ints,
    counts: Numbers,
    sizes: Numbers,
    tokens: NDArray[Any],
    may_train: NDArray[np.bool_] | None,
    starts: Numbers,
    pad_id: int,
) -> None:
    done = 0
    for i, count in enumerate(counts):
        start, done = 0, done + count
        for document in range(done - count, done):
            first = starts[document]
            source = tokens[first : first + min(sizes[document], ids.shape[1] - start)]
            write_item(ids[i, start:], positions[i, start:], source)
            out = trainable[i, start : start + len(source)]
            if may_train is None:
                out[:] = True
            else:
                given = may_train[first:]
                for j in range(len(out)):
                    out[j] = given[j]
            start += len(source)
        write_padding(ids[i, start:], positions[i, start:], pad_id)
        trainable[i, start:], lengths[i] = False, start


@kernel
def _successors(
    labels: Ints,
    counts: Numbers,
    sizes: Numbers,
    goes_on: NDArray[np.bool_],
    tokens: NDArray[Any],
    starts: Numbers,
) -> None:
    done = 0
    for i, count in enumerate(counts):
        row, done = labels[i], done + count
        row[:] = IGNORE_INDEX
        for item in range(done - count, done):
            source = tokens[starts[item] + 1 : starts[item] + sizes[item] + goes_on[item]]
            for j in range(min(len(source), len(row))):
                row[j] = source[j]
            row = row[sizes[item] :]


@kernel
def _swap_items(
    items: Numbers,
    lengths: Numbers,
    by_length: Numbers,
    firsts: Numbers,
    width: int,
    key: np.uint64,
    epoch: int,
) -> None:
    """Shuffle `items` among their slots. `lengths` follows them, and `by_length` sorts the slots."""
    rows, room = np.empty(len(items), np.int64), np.empty(len(firsts) - 1, np.int64)
    for row in range(len(room)):
        rows[firsts[row] : firsts[row + 1]] = row
        room[row] = width - lengths[firsts[row] : firsts[row + 1]].sum()
    key, reaches = word(key, epoch), np.uint64(np.log2(len(items)) + 2)
    for turn in range(SWAP_ROUNDS * max(len(items), 1000)):
        # Any slot, and one that is near it in length, at a distance of any order of magnitude.
        rank, draw = turn % len(items), word(key, turn)
        step = 1 + np.int64(
            (draw >> np.uint64(16)) % (np.uint64(1) << (draw & np.uint64(0xFFFF)) % reaches)
        )
        a, b = by_length[rank], by_length[(rank + step) % len(items)]
        gain = lengths[b] - lengths[a]
        if rows[a] == rows[b] or -room[rows[b]] <= gain <= room[rows[a]]:
            items[a], items[b], lengths[a], lengths[b] = items[b], items[a], lengths[b], lengths[a]
            room[rows[a]] -= gain
            room[rows[b]] += gain
