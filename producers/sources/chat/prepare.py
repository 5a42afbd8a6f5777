"""Render and tokenize chats, and mark the tokens that carry a loss."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ....common.errors import ConfigError, CorpusError
from ..blocks import ENDS_DOCUMENT, Block, in_parallel
from ..cache import StoreWriter
from ..hub import load_tokenizer
from ..readers import Reader, kind_of
from ..splits import write_splits
from ..tokenizers import vocabulary_of
from .conversations import parse_record
from .fields import FieldError, Fields, without_filler
from .offsets import ChatTokenizer
from .rendering import Renderer
from .settings import ChatSettings
from .template import Rendered

CHATS_AT_ONCE = 256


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
        dtype, share = self._vocabulary.stored_dtype, self._settings.held_out_share
        facts = write_splits(out, files, self._reader, self._blocks, dtype, share, divisible=False)
        source, prompt_format, stops = self._renderer.prompting()
        return facts | {
            "separator": None,
            "vocabulary": asdict(self._vocabulary),
            "counts": dict(self._counts),
            "metadata_fields": sorted(self._fields.metadata),
            "first_skipped": self._first_skipped,
            "tokenizer_options": self._renderer.special | {"chat_template": source},
            "prompt_format": prompt_format,
            "stop_token_ids": list(map(self._backend.token_to_id, stops)),
        }

    def _blocks(self, files: list[Path]) -> Iterator[Block]:
        kept, chats = self._counts["kept"], self._render(files)
        for block, counts in in_parallel(
            self._encode, iter(lambda: list(islice(chats, CHATS_AT_ONCE)), [])
        ):
            self._counts.update(counts)
            yield block
        if self._counts["kept"] == kept:
            raise self._nothing_left(files)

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

    def _encode(self, group: list[tuple[str, Rendered]]) -> tuple[Block, Counter[str]]:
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
        lengths = np.array(list(map(len, rows[1:])), np.int64)
        counts.update(kept=len(lengths), tokens=start, scored_tokens=int(scored.sum()))
        ends = np.full(len(lengths), ENDS_DOCUMENT, np.uint8)
        return Block(np.concatenate(rows), lengths, ends, scored[:start]), counts

    def _nothing_left(self, files: list[Path]) -> CorpusError:
        return CorpusError(
            f"no chat in {files[0]}{' or the other files' * (len(files) > 1)} has a reply to train on: "
            f"{self._counts['no_reply']:,} have none, {self._counts['marked_bad']:,} are marked bad, "
            f"{self._counts['too_long']:,} are too long for block_size = {self._settings.block_size:,}, "
            f"and {self._counts['skipped']:,} were skipped. {self._first_skipped or ''}".rstrip()
        )
