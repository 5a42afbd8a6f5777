"""Stream a corpus's files as blocks of tokens, in order, tokenizing on several threads."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from ...common.config import suggest
from ...common.errors import CorpusError
from .readers import Kind, Reader, kind_of
from .settings import CorpusSettings
from .tokenizers import PIECE_CHARS, Tokenizer

T = TypeVar("T")
R = TypeVar("R")

GOES_ON, ENDS_LINE, ENDS_DOCUMENT = 0, 1, 2
BATCH_CHARS = min(os.cpu_count() or 1, 8) << 19
BLOCK_TOKENS = 1 << 22
_LINE = re.compile(r"[^\n]*\n+|[^\n]+")


class Block(NamedTuple):
    """Pieces of documents, one after another."""

    tokens: NDArray[Any]
    lengths: NDArray[np.int64]
    ends: NDArray[np.uint8]
    """What ends with each piece: `GOES_ON`, `ENDS_LINE` or `ENDS_DOCUMENT`."""
    trainable: NDArray[np.bool_] | None = None
    """For each token, if only some may carry a loss."""


def in_parallel(function: Callable[[T], R], items: Iterable[T], ahead: int = 3) -> Iterator[R]:
    """Like `map`, on threads, and never more than `ahead` items in front of the caller."""
    pool = ThreadPoolExecutor(ahead)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def is_tokenized(file: Path, settings: CorpusSettings) -> bool:
    return kind_of(file, settings.corpus_format) in ("npy", "bin")


def documents(
    files: Iterable[Path], reader: Reader, settings: CorpusSettings
) -> Iterator[str | Iterator[str]]:
    """Yield each document: a record's text, or the chunks of a plain file."""
    field = settings.text_field
    for file in files:
        kind: Kind = kind_of(file, settings.corpus_format)
        if kind == "text":
            yield _unless_records(file, reader.text(file), settings)
            continue
        for unit, number, record in reader.records(file, kind, [field]):
            text = record.get(field) if isinstance(record, dict) else None
            if not isinstance(text, str):
                raise CorpusError(f"{file}, {unit} {number}: {_explain(record, field)}")
            yield text


def _unless_records(file: Path, chunks: Iterator[str], settings: CorpusSettings) -> Iterator[str]:
    """Refuse JSON Lines under a name that does not say so, whose braces and escapes would be trained on."""
    first = next(chunks, "")
    if settings.corpus_format == "auto" and first.lstrip().startswith("{"):
        line, record = first.lstrip().partition("\n")[0], None
        with suppress(ValueError):
            record = from_json(line, allow_partial="trailing-strings" if len(line) > 1000 else False)
        if isinstance(record, dict) and isinstance(record.get(settings.text_field), str):
            raise CorpusError(
                f"{file} is named like a text file, but starts with a JSON record. Rename it to end in "
                '.jsonl or set corpus_format = "jsonl". To train on its raw text, set "text" there.'
            )
    yield first
    yield from chunks


def _explain(record: Any, field: str) -> str:
    if not isinstance(record, dict):
        return f"expected an object with a {field!r} field, not {type(record).__name__}"
    if field in record:
        found = "null" if record[field] is None else type(record[field]).__name__
        return f"the field {field!r} holds {found}, not text"
    return (
        f"there is no field {field!r} (text_field). {suggest(field, list(record))} "
        'To train on the file\'s raw text, set corpus_format = "text".'
    )


def text_blocks(
    texts: Iterable[str | Iterator[str]], tokenizer: Tokenizer, *, by_line: bool
) -> Iterator[Block]:
    def encode(batch: list[tuple[str, int, int]]) -> Block:
        pieces, skips, ends = zip(*batch, strict=True)
        return Block(*tokenizer.encode(pieces, skips), np.array(ends, np.uint8))

    def batches() -> Iterator[list[tuple[str, int, int]]]:
        batch, size = [], 0
        for piece in _pieces(texts, tokenizer, by_line):
            batch.append(piece)
            size += len(piece[0]) + 16
            if size >= BATCH_CHARS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    return in_parallel(encode, batches())


def _pieces(
    texts: Iterable[str | Iterator[str]], tokenizer: Tokenizer, by_line: bool
) -> Iterator[tuple[str, int, int]]:
    for document in texts:
        if isinstance(document, str) and len(document) <= PIECE_CHARS and not by_line:
            yield document, 0, ENDS_DOCUMENT
            continue
        chunks = [document] if isinstance(document, str) else document
        if by_line:
            for line, end in _lines(chunks):
                yield line, 0, end
        else:
            for piece, skip in tokenizer.divide(chunks):
                yield piece, skip, GOES_ON
        yield "", 0, ENDS_DOCUMENT


def _lines(chunks: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Yield each line together with the blank ones after it. Only a very long line is divided."""
    rest = ""
    for chunk in chunks:
        *lines, rest = _LINE.findall(rest + chunk) or [""]
        for line in lines:
            yield line, ENDS_LINE
        if len(rest) > BLOCK_TOKENS:
            yield rest[:-1], GOES_ON
            rest = rest[-1]
    yield rest, GOES_ON


def token_blocks(
    file: Path, reader: Reader, tokenizer: Tokenizer, settings: CorpusSettings
) -> Iterator[Block]:
    """Read ids. A document ends with each row of a 2-D array, and at each end-of-text token."""
    size, eos = tokenizer.vocabulary.size, tokenizer.vocabulary.ids.get("eos")
    array = reader.tokens(
        file, kind_of(file), settings.token_dtype or ("uint32" if size > 2**16 else "uint16")
    )
    width = array.shape[1] if array.ndim == 2 else 1
    step = max(1, BLOCK_TOKENS // max(width, 1))
    for start in range(0, len(array) if array.size else 0, step):
        tokens = np.asarray(array[start : start + step]).reshape(-1)
        if tokens.min() < 0 or tokens.max() >= size:
            place = int(np.argmax((tokens < 0) | (tokens >= size)))
            raise CorpusError(
                f"{file}, token {start * width + place:,}: id {tokens[place]} is outside the "
                f"vocabulary of {size:,}. Check tokenizer or vocab_size, and token_dtype."
            )
        if array.ndim == 2:
            stops = np.arange(width, len(tokens) + 1, width)
        else:
            stops = np.flatnonzero(tokens == eos) + 1 if eos is not None else np.zeros(0, np.int64)
        ends = np.full(len(stops) + 1, ENDS_DOCUMENT, np.uint8)
        ends[-1] = GOES_ON if start + step < len(array) else ENDS_DOCUMENT
        lengths = np.diff(stops, prepend=0, append=len(tokens))
        yield Block(tokens.astype(tokenizer.vocabulary.stored_dtype, copy=False), lengths, ends)
