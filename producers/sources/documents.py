"""The recipe for text and token ids: what a document is in each kind of file, and how it is tokenized."""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from ...common.config import suggest
from ...common.errors import CorpusError
from ...common.format.stream import digest
from .contents import File, recalled
from .hub import as_loaded
from .opening import KINDS, chunks_of, extension_of, opened_as_text
from .readers import IDS, MASK, Part, Reading, Records, grouped, ready, record_parts
from .settings import OWN_TOKENIZERS, CorpusSettings
from .shards import Recipe, Tokenized
from .sharing import raise_for
from .token_files import TOKEN_KINDS, first_outside, outside, token_parts
from .tokenizers import PIECE_CHARS, Bytes, Chars, Ids, Subwords, Tokenizer, code_points, with_special

GOES_ON, ENDS_LINE, ENDS_DOCUMENT = 0, 1, 2
BATCH_CHARS = 1 << 20
LONG_LINE_CHARS = 1 << 22
_LINE = re.compile(r"[^\n]*\n+|[^\n]+")
_READING = {"encoding", "csv_quotes", "text_field", "token_dtype", "vocab_size", "separator"}
_NAME_THE_TOKENIZER = "holds token ids. Set `tokenizer` to the one that made them, or set `vocab_size`."

Piece = tuple[str, int, int]
"""Some text, how many of its tokens the piece before it has given already, and what ends with it."""


@dataclass(frozen=True)
class Shape:
    """What a provider needs of its corpus, beyond the user's settings."""

    joined: bool
    """Rows may run across documents, so each must end in a separator."""
    by_line: bool = False
    control_tokens: tuple[str, ...] = ()
    """Added tokens that no text may turn into, even if the tokenizer does not call them special."""


def is_one_text(files: list[File]) -> bool:
    """Such a split is taken as it is, with no separator."""
    return len(files) == 1 and files[0].kind in ("text", "npy", "bin") and not files[0].idx


def characters_of(files: list[File], settings: CorpusSettings, shape: Shape) -> str:
    """Return the vocabulary of `chars`. Each file's share is remembered, so only new ones are read."""
    if settings.tokenizer != "chars" or settings.vocab_size:
        return ""
    reading, errors = settings.reading, []
    separator = settings.separator if isinstance(settings.separator, str) else "\n"
    found = [settings.alphabet, separator * (shape.joined and not is_one_text(files))]
    for kind in dict.fromkeys(file.kind for file in files):
        own, read = [file for file in files if file.kind == kind], partial(_characters_in, reading)
        try:
            found += recalled(f"characters {kind} {reading}", own, read, "Finding the characters")
        except CorpusError as error:
            errors.append(error)
    raise_for(errors)
    return "".join(sorted(set().union(*found)))


def _characters_in(reading: Reading, file: File) -> str:
    if file.kind in TOKEN_KINDS:
        raise CorpusError(f"{file} {_NAME_THE_TOKENIZER}")
    seen = np.zeros(sys.maxunicode + 1, np.bool_)
    if file.kind == "text":
        with opened_as_text(file, reading.encoding) as (text, _):
            for chunk in _chunks(text, file, reading):
                seen[code_points(chunk)] = True
    else:
        for part in record_parts(file, reading):
            if not isinstance(texts := _documents_in(part.load(), str(reading.field))[1], list):
                raise CorpusError(f"{file} {_NAME_THE_TOKENIZER}")
            for run in grouped(texts, len, BATCH_CHARS):
                seen[code_points("".join(run))] = True
    return "".join(map(chr, np.flatnonzero(seen).tolist()))


class TextRecipe(Recipe):
    """Args:
    characters: The vocabulary of `chars`, which is another tokenizer for each set of them.
    base: What `key_of` gives for the settings.
    """

    def __init__(self, settings: CorpusSettings, shape: Shape, characters: str, base: str) -> None:
        self._settings, self._shape, self._by_line = (
            CorpusSettings.plain_copy(settings),
            shape,
            shape.by_line,
        )
        self._characters, self._reading = characters, settings.reading
        self._tokenizer: Tokenizer = Tokenizer()
        self._base, self.key = base, digest([base, shape.by_line, characters])

    def __reduce__(self) -> tuple[Any, ...]:
        return TextRecipe, (self._settings, self._shape, self._characters, self._base)

    def load(self) -> None:
        if hasattr(self, "vocabulary"):
            return
        settings = self._settings
        if settings.vocab_size:
            self._tokenizer = Ids(settings.vocab_size)
        elif settings.tokenizer in ("chars", "bytes"):
            self._tokenizer = Chars(self._characters) if settings.tokenizer == "chars" else Bytes()
        else:
            vocabulary, names = as_loaded(settings.tokenizer_path)[1], self._shape.control_tokens
            self._tokenizer = Subwords(with_special(vocabulary, names) if names else vocabulary)
        self.separator, vocabulary = self._tokenizer.separator, self._tokenizer.vocabulary
        if settings.separator == "":
            self.separator = None
        elif settings.separator is not None:
            self.separator = vocabulary.id_of(settings.separator, "separator")
            if self.separator in vocabulary.special or settings.vocab_size:
                vocabulary = vocabulary.with_role("eos", self.separator)
        self.vocabulary = vocabulary

    def parts(self, file: File) -> Iterator[Part]:
        if file.kind in TOKEN_KINDS:
            self._check_takes_ids(file)
            size = self.vocabulary.size
            dtype = self._settings.token_dtype or ("uint32" if size > 2**16 else "uint16")
            yield from token_parts(file, size, self.vocabulary.ids.get("eos"), dtype)
        elif file.kind != "text":
            yield from record_parts(file, self._reading)
        else:
            self._check_takes_text(file)
            with opened_as_text(file, self._reading.encoding) as (text, raw):
                for group in grouped(self._pieces(_chunks(text, file, self._reading)), _size):
                    yield ready(group, raw.tell())

    def tokenize(self, file: File, loaded: Any) -> Tokenized:
        if file.kind in TOKEN_KINDS:
            tokens, stops, offset_bytes = loaded
            return Tokenized(
                tokens, stops, np.arange(len(stops)) + 1, len(stops), offset_bytes=offset_bytes
            )
        if file.kind == "text":
            tokens, stops, lines = self._encode(loaded)
            return Tokenized(tokens, stops, 1, 0, lines)
        numbers, found = _documents_in(loaded, self._settings.text_field)
        if isinstance(found, list):
            if found:
                self._check_takes_text(file)
            tokens, stops, lines = self._encode([piece for text in found for piece in self._pieces(text)])
            return Tokenized(tokens, stops, numbers, len(loaded), lines)
        self._check_takes_ids(file)
        tokens, stops = found[0], found[1].cumsum()
        if (place := first_outside(tokens, self.vocabulary.size)) is not None:
            number = numbers[np.searchsorted(stops, place, "right")]
            raise loaded.error(number, outside(tokens[place], self.vocabulary.size))
        return Tokenized(tokens, stops, numbers, len(loaded))

    def _check_takes_text(self, file: File) -> None:
        if self._settings.vocab_size:
            raise CorpusError(
                f"{file} holds text, which needs a tokenizer. vocab_size is for token ids only"
            )

    def _check_takes_ids(self, file: File) -> None:
        if self._by_line:
            raise CorpusError(f"{file} holds token ids, so align_to_lines cannot find its lines")

    def _pieces(self, document: str | Iterator[str]) -> Iterable[Piece]:
        if isinstance(document, str) and len(document) <= PIECE_CHARS and not self._by_line:
            return [(document, 0, ENDS_DOCUMENT)]
        chunks = [document] if isinstance(document, str) else document
        if self._by_line:
            pieces = _lines(chunks)
        else:
            pieces = ((piece, skip, GOES_ON) for piece, skip in self._tokenizer.divide(chunks))
        return itertools.chain(pieces, [("", 0, ENDS_DOCUMENT)])

    def _encode(self, pieces: list[Piece]) -> tuple[NDArray[Any], NDArray[np.int64], NDArray[np.int64]]:
        """Return the tokens, and where documents and lines end in them."""
        if not pieces:
            return np.zeros(0, self.vocabulary.stored_dtype), np.zeros(0, np.int64), np.zeros(0, np.int64)
        accelerator = self._tokenizer.accelerator
        batches = (list(zip(*batch, strict=True))[:2] for batch in grouped(pieces, _size, BATCH_CHARS))
        tokens, lengths = map(
            np.concatenate, zip(*itertools.starmap(self._tokenizer.encode, batches), strict=True)
        )
        if accelerator is not self._tokenizer.accelerator:  # It was caught out, so none of its work counts.
            return self._encode(pieces)
        offsets, ends = lengths.cumsum(), np.fromiter((piece[2] for piece in pieces), np.uint8, len(pieces))
        starts = np.maximum.accumulate(np.where(ends == ENDS_DOCUMENT, offsets, 0))
        return tokens, offsets[ends == ENDS_DOCUMENT], offsets[(ends == ENDS_LINE) & (offsets > starts)]


def key_of(settings: CorpusSettings, shape: Shape) -> str:
    """Hash the settings that decide how a file is tokenized."""
    special = None
    if shape.control_tokens and settings.tokenizer not in OWN_TOKENIZERS:
        vocabulary = as_loaded(settings.tokenizer_path)[1]
        special = sorted({*with_special(vocabulary, shape.control_tokens).special} - {*vocabulary.special})
    return digest([settings.model_dump(include=_READING), settings.tokenizer_as_loaded(), special or None])


def _size(piece: Piece) -> int:
    return len(piece[0]) + 64


def _chunks(text: Any, file: File, reading: Reading) -> Iterator[str]:
    """Refuse JSON Lines under a name that does not say so, whose braces and escapes would be trained on."""
    chunks = chunks_of(text, file, reading.encoding)
    first = next(chunks, "")
    is_misnamed = reading.chosen_format == "auto" and extension_of(file.name)[0] not in KINDS
    if is_misnamed and first.lstrip().startswith("{"):
        line, record = first.lstrip().partition("\n")[0], None
        with suppress(ValueError):
            record = from_json(line, allow_partial="trailing-strings" if len(line) > 1000 else False)
        if isinstance(record, dict) and isinstance(record.get(reading.field), str):
            raise CorpusError(
                f"{file} is named like a text file, but starts with a JSON record. Rename it to end in "
                '.jsonl or set corpus_format = "jsonl". To train on its raw text, set "text" there.'
            )
    yield first
    yield from chunks


def _lines(chunks: Iterable[str]) -> Iterator[Piece]:
    """Yield each line together with the blank ones after it. Only a very long line is divided."""
    rest = ""
    for chunk in chunks:
        *lines, rest = _LINE.findall(rest + chunk) or [""]
        for line in lines:
            yield line, 0, ENDS_LINE
        if len(rest) > LONG_LINE_CHARS:
            yield rest[:-1], 0, GOES_ON
            rest = rest[-1]
    yield rest, 0, GOES_ON


IdLists = tuple[NDArray[Any], NDArray[Any]]
"""All the ids, and how many each record has."""


def _documents_in(records: Records, field: str) -> tuple[Any, list[str] | IdLists]:
    """Return the numbers of the records, and their texts or their ids. Padding is left out."""
    if (texts := records.texts(field)) is not None:
        return np.arange(len(texts)) + 1, texts
    if ids := records.lists(field) or (field not in records.columns and records.lists(IDS)):
        mask = records.lists(MASK)
        if MASK not in records.columns:
            return np.arange(len(records)) + 1, ids
        if mask and np.array_equal(ids[1], mask[1]):
            kept = np.concatenate([[0], np.cumsum(mask[0] != 0)])
            lengths = np.diff(kept[ids[1].cumsum()], prepend=0)
            return np.arange(len(records)) + 1, (ids[0][mask[0] != 0], lengths)
    numbers, values = [], list[Any]()
    for number, record in records:
        try:
            value = _document_of(record, field)
            if values and isinstance(value, str) != isinstance(values[0], str):
                raise ValueError("some records hold text, and others token ids. Put them in separate files")
        except ValueError as error:
            raise records.error(number, error) from None
        numbers.append(number)
        values.append(value)
    if not values or isinstance(values[0], str):
        return numbers, values
    return numbers, (np.concatenate(values), np.array(list(map(len, values))))


def _document_of(record: Any, field: str) -> str | NDArray[np.int64]:
    if isinstance(record, ValueError):
        raise record
    if not isinstance(record, dict):
        raise ValueError(f"expected an object with a {field!r} field, not {type(record).__name__}")
    if field not in record and IDS not in record:
        raise ValueError(
            f"there is no field {field!r} (text_field). {suggest(field, list(record))} "
            'To train on the file\'s raw text, set corpus_format = "text".'
        )
    name = field if field in record else IDS
    if isinstance(value := record[name], str) and name != IDS:
        return value
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        mask = record.get(MASK)
        if mask is not None and (not isinstance(mask, list) or len(mask) != len(value)):
            raise ValueError(f"{MASK} is not a list of the length of {name}")
        with suppress(OverflowError):
            return np.array(value if mask is None else list(itertools.compress(value, mask)), np.int64)
    found = "null" if value is None else type(value).__name__
    raise ValueError(
        f"the field {name!r} holds {found}, not {'a list of token ids' if name == IDS else 'text'}"
    )
