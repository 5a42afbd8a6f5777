"""A shard: one part of one file, tokenized, and cached by the file's content and the recipe.

Its file holds the tokens, then a checksummed record of its documents, then that record's length. It has no
separators and knows of no splits, so that neither can make it stale. A shard of a local token file holds
only the record.
"""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...common.errors import CorpusError
from ...common.filesystem import SHARDS, cache_root, replacing
from ...common.format import records
from ...common.format.stream import digest
from . import readers
from .cache import VERSION, this_host, writing_cache
from .checksums import checksums
from .contents import File, check_unchanged
from .opening import extension_of
from .readers import Part
from .text import Vocabulary

DOCUMENT = np.dtype([("stop", "i8"), ("record", "i8"), ("bare", "u8"), ("ended", "u8"), ("has_end", "?")])
"""`bare` and `ended` hash its tokens without and with a separator, and `has_end` says which it has."""
TRAINABLE_BIT = 31
"""In a chat's shard, this bit of a token says that it carries a loss."""


class Tokenized(NamedTuple):
    """What a recipe makes of one part."""

    tokens: NDArray[Any]
    stops: NDArray[Any]
    """Where each document ends. The first may begin in an earlier part, and any may be empty."""
    numbers: Any
    """The record of each within the part, from 1."""
    records: int
    """The records that end in this part, with those that gave no document."""
    lines: Any = ()
    """Where lines end, other than with their document."""
    trainable: NDArray[np.bool_] | None = None
    offset_bytes: int | None = None
    """Where `tokens` lie in the user's file, if they are to be read from there."""
    facts: dict[str, Any] | None = None


class Recipe:
    """How a provider turns files into tokens. It is pickled for workers, without what `load` has loaded."""

    key: str
    """Covers all that a shard depends on, besides its file."""
    vocabulary: Vocabulary
    separator: int | None = None
    is_threadsafe: ClassVar[bool] = True
    """Whether several parts may be tokenized at once."""

    def load(self) -> None:
        """Load the tokenizer, and set `vocabulary` and `separator`. Only the first call does anything."""
        raise NotImplementedError

    def parts(self, file: File) -> Iterator[Part]:
        raise NotImplementedError

    def tokenize(self, file: File, loaded: Any) -> Tokenized:
        raise NotImplementedError

    def facts(self, shards: Sequence[tuple[File, int, Any]]) -> dict[str, Any]:
        """Return the corpus's facts, from each shard's file, the records before it, and its facts."""
        return {}

    def why_empty(self, files: list[File], facts: dict[str, Any]) -> str:
        """Return the message for a split whose files gave no tokens."""
        others = f", like the {len(files) - 1} other files," * (len(files) > 1)
        return f"{files[0]}{others} is empty: it holds no text"


def identity_of(file: File) -> str:
    """Return all that a file's shards depend on, besides the recipe."""
    index = file.idx.content if file.idx else ""
    return f"{file.kind} {extension_of(file.name)[1]} {file.content} {index} {readers.PART_BYTES}"


def shard_path(recipe_key: str, file: File, number: int) -> str:
    name = digest([VERSION, recipe_key, identity_of(file), number])
    return f"{cache_root()}/{SHARDS}/{name[:2]}/{name}"


def read_shard(path: str) -> dict[str, Any] | None:
    """Return a shard's record, or None if that is missing or damaged. Its tokens are not read."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        size = file.seek(-8, os.SEEK_END)
        length = int.from_bytes(file.read(8), "little")
        if length <= size and (record := records.decode(os.pread(file.fileno(), length, size - length))):
            return record if record["stored_bytes"] == size - length else None
    return None


def numbered_parts(recipe: Recipe, file: File) -> Iterator[tuple[int, Part, bool]]:
    """Yield each part of a file with its number, and whether it is the last."""
    parts: Any = recipe.parts(file)
    with closing(parts):
        part, number = next(parts), 0
        for following in parts:
            yield number, part, False
            part, number = following, number + 1
        yield number, part, True


def write_shard(path: str, recipe: Recipe, file: File, part: Part, is_last: bool) -> None:
    """Tokenize a part, and make its shard appear whole."""
    made = recipe.tokenize(file, part.load())
    check_unchanged(file)
    tokens = stored = np.ascontiguousarray(made.tokens, recipe.vocabulary.stored_dtype)
    if made.offset_bytes is not None:
        stored = made.tokens
    elif made.trainable is not None:
        stored = made.trainable.astype(np.uint32) << TRAINABLE_BIT | tokens
    body = stored.view(np.uint8).data if made.offset_bytes is None else memoryview(b"")
    record = records.encode(
        {
            "stored_bytes": len(body),
            "offset_bytes": made.offset_bytes,
            "tokens": len(stored),
            "width": stored.itemsize,
            "has_flags": made.trainable is not None,
            "checksums": checksums(stored).tobytes(),
            "documents": _documents(tokens, made.stops, made.numbers, recipe.separator).tobytes(),
            "lines": np.asarray(made.lines, np.int64).tobytes(),
            "count": made.records,
            "facts": made.facts,
            "is_last": is_last,
            "through_bytes": part.through_bytes,
        }
    )
    with writing_cache():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with replacing(path, f"{path}.{this_host()}{secrets.token_hex(4)}.draft") as draft:  # noqa: SIM117
            with open(draft, "wb") as out:
                out.writelines([body, record, len(record).to_bytes(8, "little")])


def remove_drafts(path: str) -> None:
    """Remove what a killed writer of this shard left. Call it with the shard's lock held."""
    for draft in Path(path).parent.glob(f"{Path(path).name}.{this_host()}*.draft"):
        draft.unlink(missing_ok=True)


def _documents(tokens: NDArray[Any], stops: Any, numbers: Any, separator: int | None) -> NDArray[Any]:
    documents = np.zeros(len(stops), DOCUMENT)
    documents["stop"], documents["record"] = stops, numbers
    if separator is not None and len(tokens):
        documents["has_end"] = tokens[documents["stop"] - 1] == separator
    end, data, hashes = separator_bytes(separator, tokens.dtype), tokens.data, []
    spans = pairwise([0, *documents["stop"].tolist()])
    for (start, stop), has_end in zip(spans, documents["has_end"].tolist(), strict=True):
        hasher = xxhash.xxh3_64(data[start : stop - has_end])
        hashes.append(hasher.intdigest())
        hasher.update(end)
        hashes.append(hasher.intdigest())
    documents["bare"], documents["ended"] = np.array(hashes, np.uint64).reshape(-1, 2).T
    return documents


def separator_bytes(separator: int | None, dtype: np.dtype[Any]) -> bytes:
    return b"" if separator is None else np.array(separator, dtype).tobytes()


def rebuild_shard(recipe: Recipe, file: File, number: int) -> None:
    """Make one shard again, in this process, since it is missing or damaged."""
    path = shard_path(recipe.key, file, number)
    recipe.load()
    try:
        check_unchanged(file)
        for _, part, is_last in islice(numbered_parts(recipe, file), number, number + 1):
            write_shard(path, recipe, file, part, is_last)
    except CorpusError as error:
        raise CorpusError(f"{path} is damaged or missing, and cannot be made again: {error}") from None
