"""Turn text into token ids: by character, by byte, or with a Hugging Face tokenizer."""

import json
import re
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.errors import CorpusError
from ...common.extras import require
from ...common.format.text import without_prefix_space
from .accelerator import Accelerator
from .readers import MAX_RECORD_CHARS
from .text import Vocabulary

PIECE_CHARS = 1 << 15
CONTEXT_CHARS = 64


class Encoded(NamedTuple):
    tokens: NDArray[Any]
    lengths: NDArray[np.int64]
    """How many of the tokens each text gave."""


class Tokenizer:
    vocabulary: Vocabulary
    separator: int | None = None
    """What goes between documents that are joined into one run."""
    accelerator: Accelerator | None = None
    """It becomes None if it is ever found to be wrong."""

    def divide(self, chunks: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Yield a long text as (piece, skip), such that the pieces' tokens, each without its first
        `skip`, are the tokens of the whole.
        """
        return ((chunk, 0) for chunk in chunks)

    def encode(self, texts: Sequence[str], skips: Sequence[int]) -> Encoded:
        raise NotImplementedError


def _lengths(items: Sequence[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(len, items), np.int64, len(items))


def code_points(text: str) -> NDArray[Any]:
    if text.isascii():
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class Chars(Tokenizer):
    """The vocabulary is the corpus's sorted distinct characters."""

    def __init__(self, characters: str) -> None:
        seen = np.zeros(sys.maxunicode + 1, np.bool_)
        seen[code_points(characters)] = True
        characters = "".join(map(chr, np.flatnonzero(seen).tolist()))
        codec = {"tokenizer": "chars", "characters": characters}
        self.vocabulary = Vocabulary(len(characters), {}, [], codec)
        self.separator = characters.find("\n") if "\n" in characters else None
        self._ids = (np.cumsum(seen) - 1).astype(self.vocabulary.stored_dtype)

    def encode(self, texts: Sequence[str], skips: Sequence[int]) -> Encoded:
        return Encoded(self._ids.take(code_points("".join(texts))), _lengths(texts))


class Bytes(Tokenizer):
    """The 256 values of UTF-8's bytes."""

    vocabulary = Vocabulary(256, {}, [], {"tokenizer": "bytes"})
    separator = ord("\n")

    def encode(self, texts: Sequence[str], skips: Sequence[int]) -> Encoded:
        encoded = [text.encode() for text in texts]
        return Encoded(np.frombuffer(b"".join(encoded), np.uint8), _lengths(encoded))


def ids_of(encoding: Any) -> NDArray[np.uint32]:
    ids = encoding.ids
    return np.frombuffer(struct.pack(f"{len(ids)}I", *ids), np.uint32)  # Faster than np.array.


class Subwords(Tokenizer):
    """A Hugging Face tokenizer. Text that spells a special token is tokenized as ordinary text."""

    _WORD_END = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=\s)")

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.separator = vocabulary, vocabulary.ids.get("eos")
        source = vocabulary.codec["tokenizer_json"]
        self._backend = require("tokenizers", "hf").Tokenizer.from_str(source)
        self._backend.encode_special_tokens = True
        self.accelerator = Accelerator.load(source, self._reference)

    def divide(self, chunks: Iterable[str]) -> Iterator[tuple[str, int]]:
        # Each piece repeats the end of the one before as context, so that a tokenizer that treats the
        # start of a text specially does so only in tokens that are skipped.
        text, skip, search_from = "", 0, PIECE_CHARS
        for chunk in chunks:
            text += chunk
            start = 0
            while len(text) > search_from + PIECE_CHARS:
                if cut := self._find_cut(text, search_from):
                    yield text[start : cut[0]], skip
                    start, skip, search_from = cut[0] - CONTEXT_CHARS, cut[1], cut[0]
                search_from += PIECE_CHARS
                if search_from - start > MAX_RECORD_CHARS:
                    raise CorpusError(
                        f"a document has over {MAX_RECORD_CHARS:,} characters without a break between "
                        f"words, which is the limit. They start with {text[start : start + 20]!r}."
                    )
            text, search_from = text[start:], search_from - start
        yield text, skip

    def _find_cut(self, text: str, start: int) -> tuple[int, int] | None:
        """Return a place where the tokens before it do not depend on the text after it."""
        for _, match in zip(range(32), self._WORD_END.finditer(text, start, start + 4096), strict=False):
            cut = match.start()
            left = self._ids(text[cut - CONTEXT_CHARS : cut])
            if self._ids(text[cut - CONTEXT_CHARS : cut + CONTEXT_CHARS])[: len(left)] == left:
                return cut, len(left)
        return None

    def _ids(self, text: str) -> list[int]:
        return list(self._rows([text], is_checked=False)[0].tolist())

    def _reference(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise CorpusError(f"the tokenizer cannot encode this corpus: {error}") from None
        return list(map(ids_of, encodings))

    def _rows(self, texts: Sequence[str], *, is_checked: bool = True) -> list[NDArray[np.uint32]]:
        if (accelerator := self.accelerator) and (not is_checked or accelerator.agrees_on(texts)):
            return accelerator.encode(texts)
        self.accelerator = None
        return self._reference(texts)

    def encode(self, texts: Sequence[str], skips: Sequence[int]) -> Encoded:
        rows = [row[skip:] if skip else row for row, skip in zip(self._rows(texts), skips, strict=True)]
        return Encoded(np.concatenate(rows, dtype=self.vocabulary.stored_dtype), _lengths(rows))


class Ids(Tokenizer):
    """For a corpus that is already tokenized, by a tokenizer of which only the size is known."""

    def __init__(self, size: int) -> None:
        self.vocabulary = Vocabulary(size, {}, [], {"tokenizer": "ids"})


def with_special(vocabulary: Vocabulary, names: Sequence[str]) -> Vocabulary:
    """Make these added tokens special, so that text which spells one stays text."""
    described = json.loads(vocabulary.codec["tokenizer_json"])
    plain = [own for own in described["added_tokens"] if own["content"] in names and not own["special"]]
    for own in plain:
        own["special"] = True
    special = sorted({*vocabulary.special, *(own["id"] for own in plain)})
    codec = vocabulary.codec | {"tokenizer_json": json.dumps(described)}
    return replace(vocabulary, special=special, codec=codec) if plain else vocabulary


def part_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """Return a tokenizer for parts of a text, which does not treat their starts as those of a text."""
    codec = vocabulary.codec
    if "tokenizer_json" in codec:
        source = without_prefix_space(codec["tokenizer_json"])
        return Subwords(replace(vocabulary, codec=codec | {"tokenizer_json": source}))
    return Bytes() if codec["tokenizer"] == "bytes" else Chars(codec["characters"])
