"""Render, tokenize and mask chats once, into a cache entry.

The entry holds `tokens`, `scored` (1 where a token carries a loss), each chat's `offsets` into both,
and the numbers of the chats in `train` and in `val`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....common.errors import ConfigError, CorpusError
from ..blocks import in_parallel
from ..cache import StoreWriter
from ..hub import load_tokenizer
from ..readers import Reader, kind_of, showing_progress
from ..splits import hashes_of, hold_out
from ..tokenizers import vocabulary_of
from .conversations import parse_record
from .fields import FieldError, Fields, without_filler
from .offsets import ChatTokenizer
from .rendering import Renderer
from .settings import ChatSettings
from .template import Rendered

CHATS_AT_ONCE = 256


class Chats(NamedTuple):
    """Chats one after another."""

    tokens: NDArray[Any]
    scored: NDArray[np.bool_]
    lengths: list[int]
    counts: Counter[str]


class Preparation:
    def __init__(self, settings: ChatSettings) -> None:
        self._settings, self._reader = settings, Reader(settings.encoding, lenient=True)
        tokenizer = load_tokenizer(settings.tokenizer_path)
        self._backend, self._vocabulary = tokenizer.backend_tokenizer, vocabulary_of(tokenizer)
        self._tokenizer = ChatTokenizer(self._backend)
        self._counts: Counter[str] = Counter()
        self._renderer = Renderer(tokenizer, settings, self._counts)
        self._fields = Fields(settings.columns, self._renderer.attributes)
        self._first_skipped: str | None = None

    def write(self, out: StoreWriter, files: dict[str, list[Path]]) -> dict[str, Any]:
        """Write the entry's arrays, and return its facts."""
        lengths: list[int] = []
        with showing_progress("Tokenizing", [*files["train"], *files["val"]], self._reader) as advance:
            for split in ("train", "val") if files["val"] else ("train",):
                first = len(lengths)
                for chats in in_parallel(self._encode, _groups(self._render(files[split]))):
                    out.append("tokens", chats.tokens, self._vocabulary.stored_dtype)
                    out.append("scored", chats.scored, np.bool_)
                    lengths += chats.lengths
                    self._counts.update(chats.counts)
                    advance()
                if len(lengths) == first:
                    raise self._nothing_left(files[split])
        offsets = np.cumsum([0, *lengths])
        if files["val"]:
            held_out = np.arange(len(lengths)) >= first
        else:
            hashes = hashes_of(out.read("tokens"), offsets[:-1], offsets[1:])
            held_out = hold_out(hashes, np.diff(offsets), self._settings.val_fraction)
        out.append("offsets", offsets, np.int64)
        out.append("train", np.flatnonzero(~held_out), np.int64)
        out.append("val", np.flatnonzero(held_out), np.int64)
        source, prompt_format, stops = self._renderer.prompting()
        return {
            "vocabulary": asdict(self._vocabulary),
            "counts": {"kept": len(lengths), "tokens": int(offsets[-1]), **self._counts},
            "metadata_fields": sorted(self._fields.metadata),
            "first_skipped": self._first_skipped,
            "tokenizer_options": self._renderer.special | {"chat_template": source},
            "prompt_format": prompt_format,
            "stop_token_ids": list(map(self._backend.token_to_id, stops)),
        }

    def _render(self, files: list[Path]) -> Iterator[tuple[str, Rendered]]:
        """Yield each chat that has a reply to learn, with where it was found."""
        for file in files:
            kind = kind_of(file)
            for unit, number, record in self._reader.records(file, kind):
                place = f"{file}, {unit} {number}"
                if isinstance(record, CorpusError):
                    self._skip(str(record))
                    continue
                if kind == "parquet":
                    record = {key: without_filler(value) for key, value in record.items()}
                try:
                    chat = parse_record(record, self._fields)
                    if self._settings.train_on == "last":
                        chat = chat.only_last_reply()
                    if chat.is_bad or not any(turn.trained for turn in chat.turns):
                        self._counts["marked_bad" if chat.is_bad else "no_reply"] += 1
                    else:
                        yield place, self._renderer.render(chat)
                except (FieldError, ConfigError) as error:
                    raise CorpusError(f"{place}: {error}") from None
                except ValueError as error:
                    advice = ". Set chat_template to a Jinja file that handles this chat"
                    self._skip(f"{place}: {error}{advice * ('chat template' in str(error))}")

    def _skip(self, trouble: str) -> None:
        trouble = trouble.removesuffix(".")
        if self._settings.bad_records == "error":
            raise CorpusError(
                f'{trouble}. To leave out such records and count them, set bad_records = "skip".'
            )
        self._counts["skipped"] += 1
        self._first_skipped = self._first_skipped or trouble

    def _encode(self, group: list[tuple[str, Rendered]]) -> Chats:
        size, policy = self._settings.block_size, self._settings.too_long
        encoded = self._tokenizer.encode([chat for _, chat in group])
        scored = np.zeros(sum(min(len(ids), size) for ids, _ in encoded), np.bool_)
        rows, start = [np.zeros(0, np.uint32)], 0
        counts: Counter[str] = Counter()
        for (place, _), (ids, replies) in zip(group, encoded, strict=True):
            too_long = len(ids) > size
            if too_long and policy == "error":
                raise CorpusError(
                    f"{place}: this chat has {len(ids):,} tokens, and block_size is {size:,}. "
                    'Raise it, or set too_long to "truncate" or "drop".'
                )
            # A model predicts each token from those before it, so a chat's first has no loss.
            kept = [span for first, stop in replies if (span := range(max(first, 1), min(stop, size)))]
            if not kept or (too_long and policy == "drop"):
                counts["too_long" if too_long else "no_reply"] += 1
                continue
            for span in kept:
                scored[start + span.start : start + span.stop] = True
            rows.append(ids[:size])
            counts["truncated"] += too_long
            start += len(rows[-1])
        counts["scored_tokens"] = int(scored.sum())
        return Chats(np.concatenate(rows), scored[:start], list(map(len, rows[1:])), counts)

    def _nothing_left(self, files: list[Path]) -> CorpusError:
        return CorpusError(
            f"no chat in {files[0]}{' or the other files' * (len(files) > 1)} has a reply to train on: "
            f"{self._counts['no_reply']:,} have none, {self._counts['marked_bad']:,} are marked bad, "
            f"{self._counts['too_long']:,} are too long for block_size = {self._settings.block_size:,}, "
            f"and {self._counts['skipped']:,} were skipped. {self._first_skipped or ''}".rstrip()
        )


def _groups(chats: Iterator[tuple[str, Rendered]]) -> Iterator[list[tuple[str, Rendered]]]:
    return iter(lambda: list(islice(chats, CHATS_AT_ONCE)), [])
