"""Find validation text in train, by content: within one corpus, or among the sources of a mixture.

Documents are compared as tokens. One of any length leaks if it equals a document on the other side. So does
a stretch that both sides have, if it is all of a document on either, or is very long, as when a validation
file was cut from the training file. Shorter passages that documents share, such as a licence, are no leak.
The search reads each split once, and its result is cached.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...common.errors import CorpusError
from ...common.kernels import kernel
from .cache import StoreWriter, open_store
from .view import View, chunks

Spans = NDArray[np.int64]
"""(count, 2): where each starts and stops in the tokens."""

LONG = 128
"""A document of this many tokens does not lie inside another by chance."""
EDGE = 8
"""Tokens at each end of it that need not match, since they merge with their neighbours."""
VERY_LONG = 2048
"""A stretch of this many tokens is more than boilerplate."""
SCANNED_TOKENS = 1 << 24
"""Train is searched this much at a time, or else one document."""
ANCHOR = (LONG - 2 * EDGE) // 2
"""Validation is indexed in pieces of this size, so that every stretch that counts holds a whole one."""
_BASE = np.uint64(0x9E3779B97F4A7C15)
_NO_SPANS: Spans = np.zeros((0, 2), np.int64)


class Documents(NamedTuple):
    """A prepared corpus, as far as leaks are concerned. Every split but train counts as validation."""

    view: View
    has_val_corpus: bool


class Leak(NamedTuple):
    """The tokens that a corpus must leave out."""

    spans: Spans
    """In order, and apart from each other."""
    counts: dict[str, int]
    """The `documents` of train that lose some or all of their text, and the `tokens` that they lose."""

    @classmethod
    def none(cls) -> "Leak":
        return cls(_NO_SPANS, {"documents": 0, "tokens": 0})

    @property
    def key(self) -> str:
        """For a cache entry that depends on what was left out."""
        return xxhash.xxh3_128_hexdigest(self.spans.tobytes())

    def describe(self) -> str:
        return (
            f"Left out of train, because validation has the same text: {self.counts['tokens']:,} tokens "
            f"of {self.counts['documents']:,} document{'s' * (self.counts['documents'] != 1)}."
        )


def find_leaks(corpora: Sequence[Documents], names: Sequence[str] = ("the corpus",)) -> list[Leak]:
    """Return what each corpus must leave out, so that none trains on what any of them validates on.

    Raises `CorpusError`, with the corpus's entry in `names`, if that is all of a split.
    """

    def build(out: StoreWriter) -> dict[str, Any]:
        counts = []
        for number, ((view, _), spans) in enumerate(zip(corpora, _search(corpora), strict=True)):
            train = view.parts["train"]
            edges = np.array([0, view.documents[train.stop], view.documents[-1]])
            lost = np.diff(covered_before(spans, edges))
            for n, (split, other) in enumerate([("train", "validation"), ("val", "training")]):
                if 0 < lost[n] == edges[n + 1] - edges[n]:
                    raise CorpusError(
                        f"all the {split} text of {names[number]} is also {other} text, so none is left. "
                        "Name other text in val_corpus or splits, or leave them out."
                    )
            out.append(str(number), spans, np.int64)
            shares = (np.diff(covered_before(spans, _spans(view, own))) for own in chunks(train))
            touched = sum(int(np.count_nonzero(share)) for share in shares) if len(spans) else 0
            counts.append({"documents": touched, "tokens": int(lost[0])})
        return {"counts": counts}

    store = open_store("leaks", [corpus.view.name for corpus in corpora], build)
    return [Leak(np.array(store[str(n)]).reshape(-1, 2), c) for n, c in enumerate(store.facts["counts"])]


def covered_before(spans: Spans, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each offset, how many tokens before it lie in `spans`."""
    totals = np.concatenate([[0], np.diff(spans)[:, 0].cumsum()])
    begun = np.searchsorted(spans[:, 0], offsets)
    beyond = np.maximum(np.concatenate([[0], spans[:, 1]])[begun] - offsets, 0)
    return np.asarray(totals[begun] - beyond)


def _spans(view: View, documents: range) -> Spans:
    offsets = view.documents[documents.start : documents.stop + 1]
    return np.stack([offsets[:-1], offsets[1:]], 1)


def _train_with(view: View, wanted: NDArray[np.uint64]) -> Spans:
    """Return the documents of train that have one of these sorted hashes."""
    found = [_NO_SPANS]
    for own in chunks(view.parts["train"]) if len(wanted) else ():
        hashes = view.hashes(own)
        found.append(_spans(view, own)[wanted[np.searchsorted(wanted[:-1], hashes)] == hashes])
    return np.concatenate(found)


def _search(corpora: Sequence[Documents]) -> list[Spans]:
    views = [corpus.view for corpus in corpora]
    found: list[list[Spans]] = [[_NO_SPANS] for _ in views]
    others = [range(view.parts["train"].stop, len(view.documents) - 1) for view in views]
    val = [_spans(view, own) for view, own in zip(views, others, strict=True)]
    hashes = [view.hashes(own) for view, own in zip(views, others, strict=True)]

    # A corpus of one document divides it between the splits. So does every other corpus that has it.
    wholes = {n: view.hash_of(0, val[n][0, 1]) for n, view in enumerate(views) if view.facts["is_cut"]}
    for whole in set(wholes.values()):
        cut = min(val[n][0, 0] for n in wholes if wholes[n] == whole)
        for n, view in enumerate(views):
            if wholes.get(n) == whole:
                found[n].append(np.array([[cut, val[n][0, 0]]]))
                continue
            found[n].append(np.add(_train_with(view, np.array([whole], np.uint64)), [cut, 0]))
            for same in np.flatnonzero(hashes[n] == whole):
                found[n].append(np.array([[val[n][same, 0], val[n][same, 0] + cut]]))
                val[n][same, 0] += cut
                hashes[n][same] = view.hash_of(*val[n][same])

    held_out = np.sort(np.concatenate(hashes))
    for n, view in enumerate(views):
        found[n].append(_train_with(view, held_out))
    for other, spans in zip(views, val, strict=True):
        # A split that `val_fraction` made has whole documents, and is taken as it is. A chat is never cut.
        searched = [
            n
            for n, (view, has_val_corpus) in enumerate(corpora)
            if not view.has_flags and (other.name != view.name or has_val_corpus)
        ]
        if searched and len(spans) and (scan := _scanner(other, spans)):
            for n in searched:
                found[n] += _shared(scan, views[n])
    return [_sparing_ends(_merged(np.concatenate(own)), v) for own, v in zip(found, views, strict=True)]


def _merged(spans: Spans) -> Spans:
    spans = spans[spans[:, 0] < spans[:, 1]]
    starts, stops = np.sort(spans, axis=0).T
    apart = starts[1:] > stops[:-1]
    return np.stack([np.append(starts[:1], starts[1:][apart]), np.append(stops[:-1][apart], stops[-1:])], 1)


def _sparing_ends(spans: Spans, view: View) -> Spans:
    """A document that loses its end keeps its separator."""
    is_start = view.documents[np.searchsorted(view.documents, spans[:, 0])] == spans[:, 0]
    lasts = view.read(spans[:, 1] - 1, np.ones(len(spans), np.int64))[0]
    spans[:, 1] -= ~is_start & (lasts == view.separator)
    return spans


Scan = Callable[[NDArray[Any], Spans], list[tuple[int, int]]]


def _scanner(view: View, val: Spans) -> Scan | None:
    """Index the `val` documents, for finding them in any tokens. None if all are too short to count."""
    if (np.diff(val) < ANCHOR).all():
        return None
    tokens = view.for_now(val[0, 0], val[-1, 1])
    anchors, places = _anchors(tokens, val - val[0, 0])
    order = np.argsort(anchors, kind="stable")
    # Two places are enough for a piece that recurs. All of them would make boilerplate cost its square.
    order = np.concatenate([order[:2], order[2:][anchors[order[2:]] != anchors[order[:-2]]]])
    bits = max(16, (16 * len(order) - 1).bit_length())
    is_anchor = np.zeros(1 << bits, np.bool_)
    is_anchor[anchors >> np.uint64(64 - bits)] = True
    return partial(_scan, tokens, anchors[order], places[order], is_anchor, np.uint64(64 - bits))


def _shared(scan: Scan, view: View) -> Iterator[Spans]:
    """Yield the stretches of train's documents that leak a stretch of the indexed ones."""
    first, end = 0, view.parts["train"].stop
    while first < end:
        start = view.documents[first]
        last = int(np.searchsorted(view.documents, start + SCANNED_TOKENS, "right")) - 1
        own = range(first, first := min(max(last, first + 1), end))
        found = scan(view.for_now(start, view.documents[first]), _spans(view, own) - start)
        yield np.array(found, np.int64).reshape(-1, 2) + start


@kernel
def _anchors(tokens: NDArray[Any], spans: Spans) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """Return the hash of each piece of each document, and (its start, the document's start and stop)."""
    count, n = ((spans[:, 1] - spans[:, 0]) // ANCHOR).sum(), 0
    hashes, places = np.zeros(count, np.uint64), np.empty((count, 3), np.int64)
    for first, last in spans:
        for start in range(first, last - ANCHOR + 1, ANCHOR):
            for token in tokens[start : start + ANCHOR]:
                hashes[n] = (hashes[n] + np.uint64(token)) * _BASE
            places[n] = start, first, last
            n += 1
    return hashes, places


@kernel
def _scan(
    val_tokens: NDArray[Any],
    anchors: NDArray[np.uint64],
    places: NDArray[np.int64],
    is_anchor: NDArray[np.bool_],
    shift: np.uint64,
    tokens: NDArray[Any],
    train: Spans,
) -> list[tuple[int, int]]:
    """Roll a hash over each document (Rabin-Karp), and follow each match as far as it goes both ways."""
    leaving = np.uint64(1)
    for _ in range(ANCHOR):
        leaving *= _BASE
    found, done = [(0, 0) for _ in range(0)], 0
    for first, last in train:
        rolled = np.uint64(0)
        for end in range(first, last):
            if end - first >= ANCHOR:
                rolled -= np.uint64(tokens[end - ANCHOR]) * leaving
            rolled = (rolled + np.uint64(tokens[end])) * _BASE
            if end < max(done, first + ANCHOR - 1) or not is_anchor[rolled >> shift]:
                continue
            for i in range(np.searchsorted(anchors, rolled), np.searchsorted(anchors, rolled, "right")):
                start = stop = end + 1 - ANCHOR
                step = places[i, 0] - start  # From a place in train to the same one in validation.
                own_first, own_last = places[i, 1] - step, places[i, 2] - step
                while start > max(first, own_first) and tokens[start - 1] == val_tokens[start - 1 + step]:
                    start -= 1
                while stop < min(last, own_last) and tokens[stop] == val_tokens[stop + step]:
                    stop += 1
                leaks = stop - start >= VERY_LONG
                for a, b in ((own_first, own_last), (first, last)):
                    if b - a >= LONG and start <= a + EDGE and stop >= b - EDGE:
                        leaks, start, stop = True, max(min(start, a), first), min(max(stop, b), last)
                if leaks:
                    found.append((start, stop))
                    done = max(done, stop)
    return found
