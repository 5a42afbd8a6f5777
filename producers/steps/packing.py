"""Whole documents, several to a row: plan the rows once, and then lay out any of them."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...common.errors import ProviderError
from ...common.format.schema import narrowest
from ...common.kernels import Ints, kernel
from ...packing.plan import Numbers, plan_packing
from ...packing.sequences import write_item, write_padding
from ..sources.text import Text
from .windows import Rows


class RowPlan(NamedTuple):
    """Row `r` holds the documents `documents[firsts[r]:firsts[r + 1]]`."""

    firsts: Numbers
    documents: Numbers
    width: int

    @property
    def rows(self) -> int:
        return len(self.firsts) - 1


def plan_rows(
    text: Text, width: int, packing: Literal["none", "greedy", "best_fit"] = "best_fit"
) -> RowPlan:
    """Decide which documents share a row. Call it in `setup`: it looks at every document's length.

    Raises:
        ConfigError: If a document is longer than `width`.
    """
    lengths = np.diff(text.documents)
    if packing == "none":
        lengths, packing = np.maximum(lengths, width), "greedy"
    plan = plan_packing(lengths, width, packing)
    order = np.argsort(plan.starts)
    return RowPlan(np.searchsorted(plan.starts[order], np.arange(plan.rows + 1) * width), order, width)


def pack(text: Text, plan: RowPlan, numbers: ArrayLike, pad_id: int = 0, *, by_line: bool = False) -> Rows:
    """Return the rows of a plan that have these numbers, as `epoch_order(request, plan.rows)` gives them.

    They have `positions`. What is `trainable` is what the text says, or else all but the padding.

    Args:
        by_line: Positions restart with each of the text's `lines`, and not only with each document.
    """
    chosen = np.asarray(numbers, np.int64)
    if chosen.ndim != 1 or (chosen < 0).any() or (chosen >= plan.rows).any():
        raise ProviderError(f"pack needs a list of row numbers below {plan.rows:,}")
    shape = (len(chosen), plan.width)
    tokens, positions = (
        np.empty(shape, text.vocabulary.dtype),
        np.empty(shape, narrowest(0, plan.width - 1)),
    )
    lengths, trainable = np.empty(len(chosen), np.int64), np.empty(shape, np.bool_)
    counts = plan.firsts[chosen + 1] - plan.firsts[chosen]
    rows = np.arange(len(chosen)).repeat(counts)
    documents = plan.documents[
        (plan.firsts[chosen] - counts.cumsum() + counts)[rows] + np.arange(len(rows))
    ]
    starts, stops = text.documents[documents], text.documents[documents + 1]
    if by_line and text.lines is not None:
        first, last = np.searchsorted(text.lines, starts), np.searchsorted(text.lines, stops)
        lines = (last - (last - first).cumsum()).repeat(last - first) + np.arange((last - first).sum())
        starts, stops, rows = text.lines[lines], text.lines[lines + 1], rows.repeat(last - first)
        counts = np.bincount(rows, minlength=len(chosen))
    sizes = np.minimum(stops - starts, plan.width)
    _lay_out(
        tokens, lengths, trainable, positions, counts, sizes, *text.excerpt(starts, sizes, rows), pad_id
    )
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
