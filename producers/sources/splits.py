"""Write a `View`: list the documents of a corpus's shards, and deal them to the splits.

Only the shards' records are read, in bounded memory, so a new split or one more file costs no tokenizing.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...common.errors import CorpusError
from .cache import StoreWriter
from .contents import File
from .holding_out import hold_out
from .leaks import Spans, covered_before
from .shards import DOCUMENT, Recipe, read_shard, rebuild_shard, separator_bytes, shard_path
from .table import Numbers, Table
from .view import CHUNK_TOKENS, View, chunks

log = logging.getLogger("batchspool")


def write_view(
    out: StoreWriter,
    recipe: Recipe,
    files: Mapping[str, list[File]],
    separated: Mapping[str, bool],
    val_fraction: float,
    *,
    by_line: bool,
) -> dict[str, Any]:
    """Write the arrays of a table and of its view, and return the facts.

    Args:
        files: Those of each split that has its own, `train` first.
        separated: Whether a split's documents are to end in the separator.
        val_fraction: The share of `train` that becomes `val`.
    """
    recipe.load()
    listed, flat = _Listed(out, recipe), [file for own in files.values() for file in own]
    ranges = {split: listed.add(own) for split, own in files.items()}
    listed.finish(flat)
    parts: dict[str, tuple[int, int]] = {}
    out.append("documents", [0], np.int64)
    out.append("lines", [0] * by_line, np.int64)
    is_cut = bool(val_fraction) and len(ranges["train"]) == 1 and not listed.has_flags
    for split, own in ranges.items():
        has_ends = separated[split] and recipe.separator is not None
        dealer = _Dealer(out, listed, own, has_ends, by_line)
        if split != "train" or not val_fraction:
            parts[split] = dealer.deal(lambda hashes: np.ones(len(hashes), np.bool_))
        elif is_cut:
            parts["train"], parts["val"] = dealer.cut(val_fraction)
        else:
            is_held_out = hold_out(dealer.hashes_and_lengths, len(own), val_fraction)
            parts["train"] = dealer.deal(lambda hashes: ~is_held_out(hashes))  # noqa: B023
            parts["val"] = dealer.deal(is_held_out)
            _check_share(out["documents"], parts["train"][1], val_fraction, listed.has_flags)
    return recipe.facts(listed.facts) | {
        "parts": parts,
        "is_cut": is_cut,
        "has_flags": listed.has_flags,
        "separator": recipe.separator,
        "vocabulary": asdict(recipe.vocabulary),
    }


def _check_share(documents: Numbers, first_val: int, fraction: float, are_chats: bool) -> None:
    if not fraction / 2 < (share := 1 - documents[first_val] / documents[-1]) < fraction * 2:
        log.warning(
            "Whole documents give validation %.2g%% of the corpus, though val_fraction is %g. To choose "
            "for yourself, name a val_corpus%s.",
            100 * share,
            fraction,
            ", or join the files into one" * (not are_chats),
        )


class _Listed:
    """Writes the table, and lists every document that has tokens, with its place there."""

    def __init__(self, out: StoreWriter, recipe: Recipe) -> None:
        self._out, self._recipe = out, recipe
        self._files = self._tokens = self._stop = 0
        self._divided: list[int] = []
        """Documents that lie in several shards, none of which could hash them."""
        self.facts: list[tuple[File, int, Any]] = []
        self.has_flags = False
        out.append("starts", [0], np.int64)

    def add(self, files: list[File]) -> range:
        """List one split's files, and return the numbers of their documents."""
        first, first_facts = self._out.length("listed"), len(self.facts)
        for file in files:
            number = before = 0
            while True:
                path = shard_path(self._recipe.key, file, number)
                while (shard := read_shard(path)) is None:
                    rebuild_shard(self._recipe, file, number)
                self._add_shard(shard, number, before)
                self.facts += [(file, before, shard["facts"])] if shard["facts"] else []
                number, before = number + 1, before + shard["count"]
                if shard["is_last"]:
                    break
            self._files += 1
        if self._out.length("listed") == first:
            raise CorpusError(self._recipe.why_empty(files, self._recipe.facts(self.facts[first_facts:])))
        return range(first, self._out.length("listed"))

    def _add_shard(self, shard: dict[str, Any], number: int, records_before: int) -> None:
        out, offset = self._out, shard["offset_bytes"]
        documents = np.frombuffer(shard["documents"], DOCUMENT)
        stops = documents["stop"] + self._tokens
        has_tokens = stops > np.concatenate([[self._stop], stops[:-1]])
        documents = documents[has_tokens]
        documents["stop"] = stops[has_tokens]
        documents["record"] += records_before
        if len(documents):
            self._divided += [out.length("listed")] * (self._stop < self._tokens)
            self._stop = int(documents["stop"][-1])
        out.append("listed", documents, DOCUMENT)
        out.append("listed_files", np.full(len(documents), self._files), np.int32)
        out.append("listed_lines", np.frombuffer(shard["lines"], np.int64) + self._tokens, np.int64)
        self._tokens += shard["tokens"]
        self.has_flags |= shard["has_flags"]
        row = [
            self._files,
            number,
            shard["width"],
            -1 if offset is None else offset,
            out.length("checksums"),
        ]
        out.append("shards", row, np.int64)
        out.append("starts", [self._tokens], np.int64)
        out.append("checksums", np.frombuffer(shard["checksums"], np.uint32), np.uint32)

    def finish(self, files: Sequence[File]) -> None:
        out, recipe, dtype = self._out, self._recipe, self._recipe.vocabulary.stored_dtype
        self.documents, self.files = out.take("listed"), out.take("listed_files")
        self.lines = out.take("listed_lines")
        table = Table(recipe, files, out["starts"], out["shards"], out["checksums"])

        def read(start: int, stop: int) -> NDArray[Any]:
            table.read(tokens := np.empty(stop - start, dtype), np.array([[start, stop - start, 0]]))
            return tokens

        for number in self._divided:
            document = self.documents[number]
            start, stop = self.start_of(number), int(document["stop"])
            document["has_end"] = has_end = bool(read(stop - 1, stop)[0] == recipe.separator)
            document["bare"] = document["ended"] = 0
            if len(self.documents) > 1:
                hasher = xxhash.xxh3_64()
                for at in range(start, stop - has_end, CHUNK_TOKENS):
                    hasher.update(read(at, min(at + CHUNK_TOKENS, stop - has_end)).data)
                document["bare"] = hasher.intdigest()
                hasher.update(separator_bytes(recipe.separator, dtype))
                document["ended"] = hasher.intdigest()

    def start_of(self, number: int) -> int:
        return int(self.documents[number - 1]["stop"]) if number else 0


class _Dealer:
    """Adds listed documents to the view. With `has_ends`, each that lacks the separator gains it."""

    def __init__(
        self, out: StoreWriter, listed: _Listed, own: range, has_ends: bool, by_line: bool
    ) -> None:
        self._out, self._listed, self._own = out, listed, own
        self._has_ends, self._by_line = has_ends, by_line

    def _chunks(self) -> Iterator[dict[str, NDArray[Any]]]:
        for own in chunks(self._own):
            documents = self._listed.documents[own.start : own.stop]
            starts = np.concatenate([[self._listed.start_of(own.start)], documents["stop"][:-1]])
            is_added = ~documents["has_end"] & self._has_ends
            yield {
                "places": 2 * starts + is_added,
                "lengths": documents["stop"] - starts + is_added,
                "as_dealt": np.where(
                    documents["has_end"] | is_added, documents["ended"], documents["bare"]
                ),
                "hashes": documents["bare"],
                "records": documents["record"],
                "files": self._listed.files[own.start : own.stop],
            }

    def hashes_and_lengths(self) -> Iterator[tuple[NDArray[np.uint64], Numbers]]:
        return ((chunk["as_dealt"], chunk["lengths"]) for chunk in self._chunks())

    def deal(self, is_wanted: Any) -> tuple[int, int]:
        """Add the documents whose hashes are wanted, and return the range of their numbers in the view."""
        first = self._out.length("places")
        for chunk in self._chunks():
            wanted = is_wanted(chunk["as_dealt"])
            self._add({name: values[wanted] for name, values in chunk.items()})
        return first, self._out.length("places")

    def cut(self, fraction: float) -> list[tuple[int, int]]:
        """Add the only document as two, and return their ranges."""
        (chunk,) = self._chunks()
        place, length = int(chunk["places"][0]), int(chunk["lengths"][0])
        kept = min(int(length * (1 - fraction)), length - 1)
        halves = {
            "places": np.array([place & ~1, place + 2 * kept]),
            "lengths": np.array([kept, length - kept]),
        }
        halves |= {name: chunk[name].repeat(2) for name in ("records", "files")}
        halves["hashes"] = np.zeros(2, np.uint64)
        self._add({name: values[not kept :] for name, values in halves.items()})
        return [(0, min(kept, 1)), (min(kept, 1), self._out.length("places"))]

    def _add(self, chunk: dict[str, NDArray[Any]]) -> None:
        out, lengths, starts = self._out, chunk["lengths"], chunk["places"] >> 1
        stops = out["documents"][-1] + lengths.cumsum()
        out.append("documents", stops, np.int64)
        for name in ("places", "hashes", "records", "files"):
            out.append(name, chunk[name], chunk[name].dtype)
        if self._by_line and len(stops):
            ends, lines = starts + lengths - (chunk["places"] & 1), self._listed.lines
            lines = lines[
                np.searchsorted(lines, starts[0], "right") : np.searchsorted(lines, ends[-1], "right")
            ]
            owners = np.searchsorted(ends, lines)
            moved = (lines + (stops - lengths - starts)[owners])[lines > starts[owners]]
            out.append("lines", _union(moved, stops), np.int64)


def _union(*offsets: Numbers) -> Numbers:
    """Merge sorted arrays. `np.union1d` is many times slower, since it does not know that they are."""
    merged = np.sort(np.concatenate(offsets), kind="stable")
    return np.compress(np.diff(merged, prepend=-1) > 0, merged)


def write_without(out: StoreWriter, view: View, spans: Spans) -> dict[str, Any]:
    """Write a view that lacks stretches of another. What is left on each side of a gap is a document."""
    parts, places, edges = {}, view.store["places"], spans.ravel()
    out.append("documents", [0], np.int64)
    for split, part in view.parts.items():
        first = out.length("places")
        for own in chunks(part):
            offsets = view.documents[own.start : own.stop + 1]
            cuts = _union(offsets, edges[(edges > offsets[0]) & (edges < offsets[-1])])
            moved = cuts - covered_before(spans, cuts)
            kept = np.flatnonzero(np.diff(moved))
            owners = np.searchsorted(view.documents, cuts[kept], "right") - 1
            is_added = places[owners] & (cuts[kept + 1] == view.documents[owners + 1])
            starts = (places[owners] >> 1) + cuts[kept] - view.documents[owners]
            out.append("documents", moved[kept + 1], np.int64)
            out.append("places", 2 * starts + is_added, np.int64)
            for name in ("records", "files"):
                out.append(name, view.store[name][owners], view.store[name].dtype)
        parts[split] = first, out.length("places")
    lines = view.store["lines"]
    lines = _union(lines, spans[:, 0]) if len(lines) else lines
    out.append("lines", _union(lines - covered_before(spans, lines)), np.int64)
    return view.facts | {"parts": parts}
