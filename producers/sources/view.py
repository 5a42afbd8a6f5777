"""A corpus's splits as a view of its table of shards: which documents each has, and where they lie.

The splits follow each other, train first. Document `d` starts at `documents[d]` in the view, and at
`places[d] // 2` in the table. If `places[d]` is odd, its last token is a separator that the table lacks.
"""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...common.filesystem import cache_root
from ...common.kernels import kernel
from .cache import Store, StoreWriter, open_store, writing_cache
from .contents import File
from .shards import TRAINABLE_BIT
from .table import Numbers, Table
from .text import Excerpt, Parts, Text, Vocabulary

CHUNK_DOCUMENTS = 1 << 20
CHUNK_TOKENS = 1 << 22
MEMORY_BYTES = 64 << 20
"""A split up to this size is kept in memory, once as much as it holds has been read from it."""
ALL_MEMORY_BYTES = 256 << 20
"""For all such splits of a process, since a mixture may have many."""

_kept_bytes: "weakref.WeakKeyDictionary[StoredText, int]" = weakref.WeakKeyDictionary()


def chunks(documents: range) -> Iterator[range]:
    """Divide a range of documents, so that work on them takes bounded memory."""
    return (documents[n : n + CHUNK_DOCUMENTS] for n in range(0, len(documents), CHUNK_DOCUMENTS))


class View:
    def __init__(self, store: Store, table: Table, files: Sequence[File]) -> None:
        self.store, self.table, self.files = store, table, files
        self.name, self.facts = store.name, store.facts
        self.parts = {split: range(*own) for split, own in self.facts["parts"].items()}
        """The numbers of each split's documents."""
        self.documents, self._places = store["documents"], store["places"]
        self.separator, self.has_flags = self.facts["separator"], self.facts["has_flags"]
        self.dtype = Vocabulary(**self.facts["vocabulary"]).stored_dtype
        self._hashes: dict[tuple[int, int], int] = {}

    def read(self, starts: Any, lengths: Any) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """Return these stretches one after another, and for chats which of their tokens carry a loss."""
        starts, lengths = np.array(starts, np.int64), np.array(lengths, np.int64)
        out = np.empty(lengths.sum(), np.uint32 if self.has_flags else self.dtype)
        self.table.read(
            out, _locate(out, starts, lengths, self.documents, self._places, self.separator or 0)
        )
        flags = out >> TRAINABLE_BIT > 0 if self.has_flags else None
        tokens = (out & (1 << TRAINABLE_BIT) - 1).astype(self.dtype) if self.has_flags else out
        for array in (tokens, flags):
            if array is not None:
                array.setflags(write=False)
        return tokens, flags

    def blocks(self, start: int, stop: int) -> Iterator[tuple[NDArray[Any], NDArray[np.bool_] | None]]:
        return (self.read([at], [min(CHUNK_TOKENS, stop - at)]) for at in range(start, stop, CHUNK_TOKENS))

    def in_place(self, start: int, stop: int) -> NDArray[Any] | None:
        """Map a stretch from the user's token file, if it lies there just as it is."""
        first, last = np.searchsorted(self.documents, [start, stop - 1], "right") - 1
        shifts = self._places[[first, last]] // 2 - self.documents[[first, last]]
        if shifts[0] != shifts[1] or np.bitwise_or.reduce(self._places[first : last + 1]) & 1:
            return None
        return self.table.in_place(int(start + shifts[0]), int(stop + shifts[0]), self.dtype)

    def for_now(self, start: int, stop: int) -> NDArray[Any]:
        """Return a stretch of any length as one array, and leave no copy of it behind."""
        if (stop - start) * self.dtype.itemsize <= MEMORY_BYTES:
            return self.read([start], [stop - start])[0]
        if (mapped := self.in_place(start, stop)) is not None:
            return mapped
        with writing_cache(), tempfile.TemporaryFile(dir=cache_root()) as file:
            file.writelines(tokens.data for tokens, _ in self.blocks(start, stop))
            file.flush()
            return np.asarray(np.memmap(file, self.dtype, "r"))

    def hashes(self, documents: range) -> NDArray[np.uint64]:
        """Return each document's hash, which is the same with and without a separator at its end."""
        found = np.array(self.store["hashes"][documents.start : documents.stop])
        for n in np.flatnonzero(found == 0):  # A corpus of one document is not hashed until it has to be.
            found[n] = self.hash_of(*self.documents[documents[n] : documents[n] + 2])
        return found

    def hash_of(self, start: int, stop: int) -> int:
        if (start, stop) not in self._hashes:
            hasher, has_end = xxhash.xxh3_64(), self.read([stop - 1], [1])[0][0] == self.separator
            for tokens, _ in self.blocks(start, stop - int(has_end)):
                hasher.update(tokens.data)
            self._hashes[start, stop] = hasher.intdigest()
        return self._hashes[start, stop]

    def origins(self, start: int, stop: int) -> list[dict[str, Any]]:
        """Return the file and the record of each document that a stretch has part of."""
        first, last = np.searchsorted(self.documents, [start, stop - 1], "right")
        files, records = (self.store[name][first - 1 : last].tolist() for name in ("files", "records"))
        return [{"file": str(self.files[f]), "record": r} for f, r in zip(files, records, strict=True)]


@kernel
def _locate(
    out: NDArray[Any],
    starts: Numbers,
    lengths: Numbers,
    documents: Numbers,
    places: Numbers,
    separator: int,
) -> Numbers:
    """Write the separators into `out`, and return the pieces that `Table.read` is to fill the rest from."""
    firsts, count = np.searchsorted(documents, starts, "right") - 1, 0
    for i, d in enumerate(firsts):
        while lengths[i] and documents[d] < starts[i] + lengths[i]:
            d, count = d + 1, count + 1
    pieces, n, at = np.empty((count, 3), np.int64), 0, 0
    for i, d in enumerate(firsts):
        start, stop = starts[i], starts[i] + lengths[i]
        while start < stop:
            end = min(stop, documents[d + 1])
            is_added = int(end == documents[d + 1]) & places[d]
            pieces[n] = (places[d] >> 1) + start - documents[d], end - start - is_added, at
            at += end - start
            if is_added:
                out[at - 1] = separator
            start, d, n = end, d + 1, n + 1
    return pieces


class StoredText(Text):
    """One split of a view. The steps read only the stretches that they need.

    `tokens` is made when it is first asked for: in memory if it is small, mapped from the user's token file
    if it lies there as it is, and otherwise as a copy in the cache.
    """

    def __init__(self, view: View, split: str, vocabulary: Vocabulary) -> None:
        self._view, self._part, self.vocabulary = view, view.parts[split], vocabulary
        self._start, self._stop = (int(view.documents[d]) for d in (self._part.start, self._part.stop))
        self._bytes = len(self) * view.dtype.itemsize
        self._until_kept = len(self) if self._bytes <= MEMORY_BYTES else np.inf
        self._copy: Store | None = None
        self._derived: list[Store] = []
        """Each is watched for damage as long as it is held."""
        self.trace: list[tuple[Numbers, Numbers, Numbers | None]] | None = None
        """If it is a list, the arguments of each `excerpt` are added to it."""

    def __len__(self) -> int:
        return self._stop - self._start

    def _own(self, offsets: Numbers) -> Numbers:
        own = offsets - self._start if self._start else offsets
        own.setflags(write=False)
        return own

    @cached_property
    def documents(self) -> Numbers:  # type: ignore[override]
        return self._own(self._view.documents[self._part.start : self._part.stop + 1])

    @cached_property
    def lines(self) -> Numbers | None:  # type: ignore[override]
        if not len(lines := self._view.store["lines"]):
            return None
        first, last = np.searchsorted(lines, [self._start, self._stop])
        return self._own(lines[first : last + 1])

    @property
    def tokens(self) -> NDArray[Any]:  # type: ignore[override]
        return self._whole[0]

    @property
    def trainable(self) -> NDArray[np.bool_] | None:  # type: ignore[override]
        return self._whole[1] if self._view.has_flags else None

    @cached_property
    def _whole(self) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        view, span = self._view, (self._start, self._stop)
        if self._bytes <= MEMORY_BYTES:
            return view.read([self._start], [len(self)])
        if (mapped := view.in_place(*span)) is not None:
            return mapped, None

        def build(out: StoreWriter) -> dict[str, Any]:
            for tokens, flags in view.blocks(*span):
                out.append("tokens", tokens, view.dtype)
                out.append("trainable", () if flags is None else flags, np.bool_)
            return {}

        self._copy = open_store("tokens", [view.name, *span], build)
        return self._copy["tokens"], self._copy["trainable"] if view.has_flags else None

    def excerpt(self, starts: Numbers, lengths: Numbers, rows: Numbers | None = None) -> Excerpt:
        if self.trace is not None:
            self.trace.append((starts.copy(), lengths.copy(), rows))
        if self._until_kept > 0:
            self._until_kept -= int(lengths.sum())
            if self._until_kept <= 0 and sum(_kept_bytes.values()) + self._bytes > ALL_MEMORY_BYTES:
                self._until_kept = np.inf
        if self._until_kept <= 0:
            _kept_bytes[self] = self._bytes
            return Excerpt(*self._whole, starts)
        return Excerpt(*self._view.read(starts + self._start, lengths), lengths.cumsum() - lengths)

    def derived(self, key: Any, parts: Parts) -> Store:
        def build(out: StoreWriter) -> dict[str, Any]:
            for part in parts():
                for name, values in part.items():
                    out.append(name, values, np.int64)
            return {}

        self._derived.append(open_store("rows", [self._view.name, self._start, self._stop, key], build))
        return self._derived[-1]

    def blocks(self) -> Iterator[NDArray[Any]]:
        """Yield all the tokens, a few million at a time."""
        return (tokens for tokens, _ in self._view.blocks(self._start, self._stop))

    def origins(self, start: int, length: int) -> list[dict[str, Any]]:
        return self._view.origins(self._start + start, self._start + start + length) if length else []
