"""Work out, from a stream's rows alone, what each token is to the model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.format.text import TextCodec

Arrays = Mapping[str, NDArray[Any]]
_HIDDEN = -1


class Kind(IntEnum):
    CONTEXT = 0
    LABELLED = 1  # It carries a loss, and is shown as it is.
    MASKED = 2
    REPLACED = 3
    PADDING = 4
    BOUNDARY = 5  # Between packed items, or between words.
    ABSENT = 6  # Past the end of the row.


BRACKETS = {Kind.LABELLED: "⟨⟩", Kind.MASKED: "⟦⟧", Kind.REPLACED: "⟪⟫"}
LEGEND = [
    (Kind.MASKED, "⟦masked⟧"),
    (Kind.REPLACED, "⟪replaced→original⟫"),
    (Kind.LABELLED, "⟨labelled⟩"),
    (Kind.CONTEXT, "no loss"),
    (Kind.BOUNDARY, "│ next item"),
]


@dataclass(frozen=True)
class Marks:
    """Arrays of shape (rows, slots)."""

    seen: NDArray[np.int64]
    truth: NDArray[np.int64]
    kinds: NDArray[np.int8]
    starts: NDArray[np.bool_]

    def pieces(self, row: int, codec: TextCodec) -> Iterator[tuple[Kind, str]]:
        """Yield a row as text. Brackets tell the kinds apart without colour."""
        kept = self.kinds[row] < Kind.PADDING
        seen, truth, kinds, starts = (
            a[row, kept] for a in (self.seen, self.truth, self.kinds, self.starts)
        )
        cuts = np.flatnonzero((np.diff(kinds, prepend=-1) != 0) | starts).tolist()
        for start, stop in zip(cuts, [*cuts[1:], len(kinds)], strict=False):
            kind, before = Kind(kinds[start]), truth[max(start - 1, 0) : start].tolist()
            text = _decode(codec, before, truth[start:stop].tolist())
            if kind == Kind.REPLACED:
                text = _decode(codec, before, seen[start:stop].tolist()).replace("\n", "↵") + "→" + text
            if start and starts[start]:
                yield Kind.BOUNDARY, "│"
            yield kind, text.join(BRACKETS[kind]) if kind in BRACKETS else text
        if padding := int((self.kinds[row] == Kind.PADDING).sum()):
            yield Kind.PADDING, f" [{padding:,} padding]"

    def statistics(self, rows: NDArray[np.int64]) -> dict[str, float]:
        """`masked` and `replaced` are shares of the labelled tokens."""
        kinds = self.kinds[rows]
        counts = np.bincount(kinds.ravel(), minlength=len(Kind))
        scored = np.isin(kinds, list(BRACKETS))
        runs = int((np.diff(scored.astype(np.int8), prepend=0) == 1).sum())
        labelled = max(int(scored.sum()), 1)
        return {
            "labelled": scored.sum() / max(int(counts[: Kind.PADDING].sum()), 1),
            "masked": counts[Kind.MASKED] / labelled,
            "replaced": counts[Kind.REPLACED] / labelled,
            "padding": counts[Kind.PADDING] / kinds.size,
            "mean run": scored.sum() / max(runs, 1),
        }


def _decode(codec: TextCodec, before: list[int], ids: list[int]) -> str:
    """A subword's spacing depends on the token before it."""
    head, whole = codec.decode(before), codec.decode(before + ids)
    return whole[len(head) :] if whole.startswith(head) else codec.decode(ids)


def mark(rows: Arrays, meta: Mapping[str, Any]) -> Marks | None:
    """Return None unless the rows, given by role, are tokens in one of the known arrangements."""
    kinds: Any
    kind, ignore = meta.get("training_type"), meta.get("ignore_index", -100)
    names = ("inputs", "labels")
    if {"words", "lengths"} <= rows.keys():
        words: Any = rows["words"].astype(np.int64)
        slots = np.broadcast_to(np.arange(words.shape[-1]), words.shape)
        kinds = np.where(slots < rows["lengths"][..., None], Kind.LABELLED, Kind.PADDING).astype(np.int8)
        return Marks(*(array.reshape(len(words), -1) for array in (words, words, kinds, slots == 0)))
    if not all(name in rows and rows[name].dtype.kind in "iu" and rows[name].ndim == 2 for name in names):
        return None
    seen, labels = (rows[name].astype(np.int64) for name in names)
    if seen.shape != labels.shape:
        return None
    lengths = rows.get("length", np.full(len(seen), seen.shape[1])).astype(np.int64)
    starts = rows.get("position_ids", np.ones_like(seen)) == 0
    if "attention_mask" in rows:
        lengths = rows["attention_mask"].sum(1)
    elif "position_ids" in rows:  # The last item is padding if nothing in it has a label.
        last = seen.shape[1] - 1 - rows["position_ids"][:, -1].astype(np.int64)
        lengths = np.where(_last_label(labels, ignore) < last, last, lengths)
    if kind in ("CLM", "FIM"):  # Labels are one slot ahead, and the last token appears only there.
        lengths = _last_label(labels, ignore) + 1 if kind == "CLM" else lengths
        seen, starts = np.pad(seen, ((0, 0), (0, 1))), np.pad(starts, ((0, 0), (0, 1)))
        labels, each = np.pad(labels, ((0, 0), (1, 0)), constant_values=ignore), np.arange(len(seen))
        final = labels[each, lengths]
        seen[each, lengths] = np.where(rows.get("causal", True), final, _HIDDEN)
        lengths = lengths + (final != ignore)
    hidden = np.isin(seen, [_HIDDEN, meta.get("mask_token_id", _HIDDEN)])
    cases = [np.arange(seen.shape[1]) >= lengths[:, None], labels == ignore, seen == labels, hidden]
    kinds = np.select(cases, [Kind.PADDING, Kind.CONTEXT, Kind.LABELLED, Kind.MASKED], Kind.REPLACED)
    added = kinds[:, rows[names[0]].shape[1] :]
    added[added == Kind.PADDING] = Kind.ABSENT
    return Marks(seen, np.where(labels == ignore, seen, labels), kinds.astype(np.int8), starts)


def _last_label(labels: NDArray[np.int64], ignore: int) -> NDArray[np.int64]:
    return np.asarray(np.where(labels != ignore, np.arange(labels.shape[1]), -1).max(1))
