"""Find validation text in train, by content: within one corpus, or among the sources of a mixture.

Documents are compared as tokens. One of any length leaks if it equals a document on the other side. So does
a stretch that both sides have, if it is all of a document on either, or is very long, as when a validation
file was cut from the training file. Shorter passages that documents share, such as a licence, are no leak.
The search reads each split once, and its result is cached.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...common.errors import CorpusError
from ...common.kernels import kernel
from ...common.protocol.directory import SPLITS
from .cache import StoreWriter, open_store

Spans = NDArray[np.int64]
"""(count, 2): where each starts and stops in the tokens."""

LONG = 128
"""A document of this many tokens does not lie inside another by chance."""
EDGE = 8
"""Tokens at each end of it that need not match, since they merge with their neighbours."""
VERY_LONG = 2048
"""A stretch of this many tokens is more than boilerplate."""
ANCHOR = (LONG - 2 * EDGE) // 2
"""Validation is indexed in pieces of this size, so that every stretch that counts holds a whole one."""
_BASE = np.uint64(0x9E3779B97F4A7C15)
_NO_SPANS: Spans = np.zeros((0, 2), np.int64)


class Documents(NamedTuple):
    """A prepared corpus, as far as leaks are concerned."""

    name: str
    """Of its cache entry."""
    tokens: NDArray[Any]
    spans: Mapping[str, Spans]
    """Each split's documents, in order."""
    separator: int | None = None
    has_val_corpus: bool = False
    is_cut: bool = False
    """It is one document, whose end is for validation."""
    divisible: bool = True
    """Part of a document can be left out, which a chat does not allow."""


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
        for number, (corpus, spans) in enumerate(zip(corpora, _search(corpora), strict=True)):
            lost = {split: np.diff(covered_before(spans, corpus.spans[split])) for split in SPLITS}
            for split in SPLITS:
                if 0 < lost[split].sum() == np.diff(corpus.spans[split]).sum():
                    other = "validation" if split == "train" else "training"
                    raise CorpusError(
                        f"all the {split} text of {names[number]} is also {other} text, so none is left. "
                        "Name other text in val_corpus or splits, or leave them out."
                    )
            out.append(str(number), spans, np.int64)
            counts.append({"documents": int((lost["train"] > 0).sum()), "tokens": int(lost["train"].sum())})
        return {"counts": counts}

    store = open_store("leaks", [corpus.name for corpus in corpora], [], build)
    return [Leak(store.arrays[str(n)].reshape(-1, 2), c) for n, c in enumerate(store.facts["counts"])]


def covered_before(spans: Spans, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each offset, how many tokens before it lie in `spans`."""
    totals = np.concatenate([[0], np.diff(spans)[:, 0].cumsum()])
    begun = np.searchsorted(spans[:, 0], offsets)
    beyond = np.maximum(np.concatenate([[0], spans[:, 1]])[begun] - offsets, 0)
    return np.asarray(totals[begun] - beyond)


def _search(corpora: Sequence[Documents]) -> list[Spans]:
    found: list[list[Spans]] = [[_NO_SPANS] for _ in corpora]
    spans = [dict(corpus.spans) for corpus in corpora]
    hashes = [{split: _hashes(corpus, corpus.spans[split]) for split in SPLITS} for corpus in corpora]

    # A corpus of one document divides it between the splits. So does every other corpus that has it.
    wholes = {
        n: _hashes(c, np.array([[0, c.spans["val"][0, 1]]]))[0] for n, c in enumerate(corpora) if c.is_cut
    }
    for whole in set(wholes.values()):
        cut = min(corpora[n].spans["val"][0, 0] for n in wholes if wholes[n] == whole)
        for n, corpus in enumerate(corpora):
            if wholes.get(n) == whole:
                found[n].append(np.array([[cut, corpus.spans["val"][0, 0]]]))
                continue
            train, val = (np.flatnonzero(hashes[n][split] == whole) for split in SPLITS)
            found[n].append(spans[n]["train"][train] + [cut, 0])
            found[n].append(spans[n]["val"][val, :1] + [0, cut])
            spans[n]["val"] = spans[n]["val"].copy()
            spans[n]["val"][val, 0] += cut
            hashes[n]["val"][val] = _hashes(corpus, spans[n]["val"][val])

    held_out = np.concatenate([own["val"] for own in hashes])
    for n, corpus in enumerate(corpora):
        train = spans[n]["train"]
        found[n].append(train[np.isin(hashes[n]["train"], held_out)])
        for m, other in enumerate(corpora):
            # A split that `val_fraction` made has whole documents, and is taken as it is.
            if corpus.divisible and (other.name != corpus.name or corpus.has_val_corpus):
                found[n].append(_shared(other.tokens, spans[m]["val"], corpus.tokens, train))
    return [_sparing_ends(_merged(np.concatenate(own)), c) for own, c in zip(found, corpora, strict=True)]


def hashes_of(
    tokens: NDArray[Any], starts: NDArray[np.int64], stops: NDArray[np.int64]
) -> NDArray[np.uint64]:
    """Hash each `tokens[starts[i]:stops[i]]`."""
    data = tokens.data
    hashes = (xxhash.xxh3_64_intdigest(data[a:b]) for a, b in zip(starts.data, stops.data, strict=True))
    return np.fromiter(hashes, np.uint64, len(starts))


def _hashes(corpus: Documents, spans: Spans) -> NDArray[np.uint64]:
    """A document is the same with and without a separator at its end."""
    stops = spans[:, 1] - (corpus.tokens[spans[:, 1] - 1] == corpus.separator)
    return hashes_of(corpus.tokens, spans[:, 0], stops)


def _merged(spans: Spans) -> Spans:
    spans = spans[spans[:, 0] < spans[:, 1]]
    starts, stops = np.sort(spans, axis=0).T
    apart = starts[1:] > stops[:-1]
    return np.stack([np.append(starts[:1], starts[1:][apart]), np.append(stops[:-1][apart], stops[-1:])], 1)


def _sparing_ends(spans: Spans, corpus: Documents) -> Spans:
    """A document that loses its end keeps its separator."""
    starts = np.concatenate([corpus.spans[split][:, 0] for split in SPLITS])
    spans[:, 1] -= ~np.isin(spans[:, 0], starts) & (corpus.tokens[spans[:, 1] - 1] == corpus.separator)
    return spans


def _shared(val_tokens: NDArray[Any], val: Spans, tokens: NDArray[Any], train: Spans) -> Spans:
    """Return the stretches of the `train` documents that leak a stretch of the `val` ones."""
    anchors, places = _anchors(val_tokens, np.array(val))
    order = np.argsort(anchors, kind="stable")
    # Two places are enough for a piece that recurs. All of them would make boilerplate cost its square.
    order = np.concatenate([order[:2], order[2:][anchors[order[2:]] != anchors[order[:-2]]]])
    found = _scan(val_tokens, anchors[order], places[order], tokens, np.array(train)) if len(order) else []
    return np.array(found, np.int64).reshape(-1, 2)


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
    tokens: NDArray[Any],
    train: Spans,
) -> list[tuple[int, int]]:
    """Roll a hash over each document (Rabin-Karp), and follow each match as far as it goes both ways."""
    bits = 16
    while 1 << bits < 16 * len(anchors):
        bits += 1
    shift, is_anchor = np.uint64(64 - bits), np.zeros(1 << bits, np.bool_)
    for anchor in anchors:
        is_anchor[anchor >> shift] = True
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
