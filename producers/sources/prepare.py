"""Tokenize a corpus once, in bounded memory, into a cache entry.

The entry holds `tokens` (train, then val), and the offsets at which `documents` and `lines` start,
each closed by the number of tokens.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.errors import CorpusError
from .blocks import (
    BLOCK_TOKENS,
    ENDS_DOCUMENT,
    GOES_ON,
    Block,
    documents,
    is_tokenized,
    text_blocks,
    token_blocks,
)
from .cache import StoreWriter
from .readers import Reader, kind_of, showing_progress
from .settings import CorpusSettings
from .splits import hashes_of, hold_out
from .tokenizers import Bytes, Chars, Ids, Subwords, Tokenizer

log = logging.getLogger("batchspool")

Offsets = NDArray[np.int64]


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
    out: StoreWriter,
    files: dict[str, list[Path]],
    settings: CorpusSettings,
    shape: Shape,
    tokenizer: Tokenizer,
) -> dict[str, Any]:
    """Write the entry's arrays, and return its facts."""
    reader, dtype = Reader(settings.encoding), tokenizer.vocabulary.stored_dtype
    ends = {}
    with showing_progress("Tokenizing", [*files["train"], *files["val"]], reader) as advance:
        for split in ("train", "val") if files["val"] else ("train",):
            blocks = _blocks(files[split], reader, tokenizer, settings, shape)
            separate = shape.joined and not _is_one_text(files[split], settings)
            if separate and tokenizer.separator is not None:
                blocks = _separated(blocks, tokenizer.separator)
            start = out.length("tokens")
            for block in blocks:
                stops = out.length("tokens") + np.cumsum(block.lengths)
                out.append("tokens", block.tokens, dtype)
                out.append("document_stops", stops[block.ends == ENDS_DOCUMENT], np.int64)
                out.append("line_stops", stops[(block.ends != GOES_ON) & shape.by_line], np.int64)
                advance()
            ends[split] = out.length("tokens")
            if ends[split] == start:
                raise CorpusError(f"{_name(files[split])} is empty: it holds no text")
    starts, lines = _starts(out.take("document_stops")), _starts(out.take("line_stops"))
    is_cut = not files["val"] and len(starts) == 2
    if files["val"]:
        val_start = ends["train"]
    elif is_cut:
        val_start = int(ends["train"] * (1 - settings.val_fraction))
    else:
        val_start, starts, lines = _move_held_out_last(out, starts, lines, settings.val_fraction)
    for name, offsets in (("documents", starts), ("lines", lines)):
        cut = int(np.searchsorted(offsets, val_start))
        out.append(name, offsets[:cut], np.int64)
        out.append(name, [val_start], np.int64)
        out.append(name, offsets[int(np.searchsorted(offsets, val_start, "right")) :], np.int64)
    facts = {"val_start": val_start, "is_cut": is_cut, "separator": tokenizer.separator}
    return facts | {"vocabulary": asdict(tokenizer.vocabulary)}


def _name(files: list[Path]) -> str:
    return str(files[0]) if len(files) == 1 else f"{files[0]}, like the {len(files) - 1} other files,"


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
    for tokens, lengths, ends in blocks:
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


def _starts(stops: Offsets) -> Offsets:
    """Return 0 and the sorted `stops`, without the repeats that empty pieces leave."""
    offsets = np.concatenate([[0], stops])
    return np.compress(np.concatenate([[True], offsets[1:] != offsets[:-1]]), offsets)


def _move_held_out_last(
    out: StoreWriter, starts: Offsets, lines: Offsets, fraction: float
) -> tuple[int, Offsets, Offsets]:
    tokens = out.take("tokens")
    held_out = hold_out(hashes_of(tokens, starts[:-1], starts[1:]), np.diff(starts), fraction)
    for wanted in (~held_out, held_out):
        for start in range(0, len(tokens), BLOCK_TOKENS):
            block = tokens[start : start + BLOCK_TOKENS]
            first, last = np.searchsorted(starts, [start, start + len(block) - 1], "right") - 1
            inside: Any = np.diff(np.clip(starts[first : last + 2], start, start + len(block)))
            out.append("tokens", block[np.repeat(wanted[first : last + 1], inside)], tokens.dtype)

    def regroup(offsets: Offsets, last: NDArray[np.bool_]) -> Offsets:
        lengths = np.diff(offsets)
        return np.concatenate([[0], lengths[~last], lengths[last]]).cumsum()

    lines_held_out = np.repeat(held_out, np.diff(np.searchsorted(lines, starts)))[: len(lines) - 1]
    val_start = int(np.diff(starts)[~held_out].sum())
    if not fraction / 2 < (share := 1 - val_start / len(tokens)) < fraction * 2:
        log.warning(
            "Whole documents give validation %.2g%% of the corpus, though val_fraction is %g. To choose "
            "for yourself, name a val_corpus, or join the files into one.",
            100 * share,
            fraction,
        )
    return val_start, regroup(starts, held_out), regroup(lines, lines_held_out)
