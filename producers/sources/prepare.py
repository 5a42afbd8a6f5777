"""Stream a corpus of text or of token ids as blocks of tokens, tokenizing on several threads."""

import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic_core import from_json

from ...common.config import suggest
from ...common.errors import CorpusError
from .cache import StoreWriter
from .readers import Kind, Reader, kind_of, showing_progress
from .settings import CorpusSettings
from .splits import BLOCK_TOKENS, ENDS_DOCUMENT, ENDS_LINE, GOES_ON, Block, write_splits
from .tokenizers import PIECE_CHARS, Bytes, Chars, Ids, Subwords, Tokenizer

T = TypeVar("T")
R = TypeVar("R")
BATCH_CHARS = min(os.cpu_count() or 1, 8) << 19
_LINE = re.compile(r"[^\n]*\n+|[^\n]+")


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


@dataclass(frozen=True)
class Shape:
    """What a provider needs of its corpus, beyond the user's settings."""

    joined: bool
    """Rows may run across documents, so each must end in a separator."""
    by_line: bool = False


def choose_tokenizer(files: list[Path], settings: CorpusSettings, shape: Shape) -> Tokenizer:
    tokenized = [file for file in files if is_tokenized(file, settings)]
    if tokenized and shape.by_line:
        raise CorpusError(f"{tokenized[0]} holds token ids, so align_to_lines cannot find its lines")
    if settings.vocab_size:
        if len(tokenized) < len(files):
            raise CorpusError("vocab_size is for .npy and .bin files only; text needs a tokenizer")
        return Ids(settings.vocab_size)
    if settings.tokenizer == "bytes":
        return Bytes()
    if settings.tokenizer != "chars":
        return Subwords(settings.tokenizer_path)
    if tokenized:
        raise CorpusError(
            f"{tokenized[0]} holds token ids. Set `tokenizer` to the one that made them, or set "
            "`vocab_size`."
        )
    reader = Reader(settings.encoding)
    with showing_progress("Finding the characters", files, reader) as advance:
        newline = ["\n"] if shape.joined and not _is_one_text(files, settings) else []
        return Chars(
            itertools.chain(
                _runs(documents(files, reader, settings), advance), newline, [settings.alphabet]
            )
        )


def _runs(texts: Iterable[str | Iterator[str]], advance: Callable[[], None]) -> Iterator[str]:
    """Join short documents, so that each call on the result has enough to do."""
    run, size = [], 0
    for document in texts:
        for text in [document] if isinstance(document, str) else document:
            run.append(text)
            if (size := size + len(text) + 16) > 1 << 18:
                yield "".join(run)
                advance()
                run, size = [], 0
    yield "".join(run)


def _is_one_text(files: list[Path], settings: CorpusSettings) -> bool:
    return len(files) == 1 and kind_of(files[0], settings.corpus_format) not in ("json", "parquet")


def prepare(
    out: StoreWriter, files: dict[str, list[Path]], settings: CorpusSettings, shape: Shape
) -> dict[str, Any]:
    """Write the entry's arrays, and return its facts."""
    tokenizer = choose_tokenizer([file for own in files.values() for file in own], settings, shape)
    reader, vocabulary = Reader(settings.encoding), tokenizer.vocabulary

    def blocks_of(own: list[Path]) -> Iterator[Block]:
        blocks = _blocks(own, reader, tokenizer, settings, shape)
        if shape.joined and not _is_one_text(own, settings) and tokenizer.separator is not None:
            return _separated(blocks, tokenizer.separator)
        return blocks

    facts = write_splits(
        out,
        files,
        reader,
        blocks_of,
        vocabulary.stored_dtype,
        settings.held_out_share,
        by_line=shape.by_line,
    )
    return facts | {"separator": tokenizer.separator, "vocabulary": asdict(vocabulary)}


def _blocks(
    files: list[Path], reader: Reader, tokenizer: Tokenizer, settings: CorpusSettings, shape: Shape
) -> Iterator[Block]:
    for tokenized, group in itertools.groupby(files, lambda file: is_tokenized(file, settings)):
        if tokenized:
            for file in group:
                yield from token_blocks(file, reader, tokenizer, settings)
        else:
            yield from text_blocks(documents(group, reader, settings), tokenizer, by_line=shape.by_line)


def _separated(blocks: Iterable[Block], separator: int) -> Iterator[Block]:
    """End each document with `separator`, unless it already does or is empty."""
    last = separator
    for tokens, lengths, ends, _ in blocks:
        pieces = np.flatnonzero(ends == ENDS_DOCUMENT)
        stops, first = np.unique(np.cumsum(lengths)[pieces], return_index=True)
        before = np.full(len(stops), last, np.int64)
        before[stops > 0] = tokens[stops[stops > 0] - 1]
        lacking = before != separator
        lengths[pieces[first[lacking]]] += 1
        if lacking.any():
            tokens = np.insert(tokens, stops[lacking], separator)
        last = int(tokens[-1]) if len(tokens) else last
        yield Block(tokens, lengths, ends)
