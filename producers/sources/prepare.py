"""Tokenize a corpus of text or of token ids: choose the tokenizer, and separate the documents."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import CorpusError
from .blocks import (
    ENDS_DOCUMENT,
    Block,
    documents,
    is_tokenized,
    text_blocks,
    token_blocks,
)
from .cache import StoreWriter
from .readers import Reader, kind_of, showing_progress
from .settings import CorpusSettings
from .splits import write_splits
from .tokenizers import Bytes, Chars, Ids, Subwords, Tokenizer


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
