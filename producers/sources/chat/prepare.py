"""Render and tokenize chats, and mark the tokens that carry a loss."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....common.errors import ConfigError, CorpusError
from ..cache import StoreWriter
from ..hub import load_tokenizer
from ..prepare import in_parallel
from ..readers import Reader, kind_of
from ..splits import ENDS_DOCUMENT, Block, write_splits
from ..tokenizers import ids_of, vocabulary_of
from .conversations import parse_record
from .fields import FieldError, Fields, without_filler
from .messages import Span
from .rendering import Renderer
from .settings import ChatSettings
from .template import Rendered


class Tokenized(NamedTuple):
    ids: NDArray[np.uint32]
    replies: list[Span]
    """In tokens."""


class ChatTokenizer:
    """Asking for offsets makes tokenizing 40% slower. Byte-level tokens that spell the text exactly
    have no need of them: their lengths add up to their places.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        backend.encode_special_tokens = False
        self._byte_counts = _byte_counts(backend)

    def encode(self, chats: list[Rendered]) -> list[Tokenized]:
        found: list[Tokenized | None] = [None] * len(chats)
        if self._byte_counts is not None:
            encodings = self._backend.encode_batch_fast([c.text for c in chats], add_special_tokens=False)
            found = list(map(self._by_lengths, chats, encodings))
        rest = [chat for chat, done in zip(chats, found, strict=True) if done is None]
        encodings = self._backend.encode_batch([chat.text for chat in rest], add_special_tokens=False)
        others = map(_by_offsets, rest, encodings)
        return [done or next(others) for done in found]

    def _by_lengths(self, chat: Rendered, encoding: Any) -> Tokenized | None:
        assert self._byte_counts is not None
        ids, text, normalizer = ids_of(encoding), chat.text, self._backend.normalizer
        ends = self._byte_counts.take(ids).cumsum()
        edges = [edge for start, stop in chat.replies for edge in (start + 1, stop)]
        if not text.isascii():
            if normalizer and normalizer.normalize_str(text) != text:
                return None
            edges = [
                n for a, b in chat.replies for n in (len(text[:a].encode()) + 1, len(text[:b].encode()))
            ]
        if not len(ids) or ends[-1] != len(text.encode()):
            return None
        tokens = ends.searchsorted(edges).tolist()
        return Tokenized(ids, [(a, b + 1) for a, b in zip(tokens[::2], tokens[1::2], strict=True)])


def _byte_counts(backend: Any) -> NDArray[np.int64] | None:
    """Return the bytes in each token, if the tokenizer is byte-level and adds nothing to ASCII text."""

    def steps(part: Any) -> list[dict[str, Any]]:
        step = json.loads(part.__getstate__()) if part else {"normalizers": []}
        return list(step.get("pretokenizers", step.get("normalizers", [step])))

    splitters, normalizers = steps(backend.pre_tokenizer), steps(backend.normalizer)
    kinds = [step["type"] for step in splitters + normalizers if not step.get("add_prefix_space")]
    if kinds.count("ByteLevel") != 1 or not set(kinds) <= {"ByteLevel", "Split", "Digits", "NFC"}:
        return None
    sizes = {token: len(text) for text, token in backend.get_vocab(with_added_tokens=False).items()}
    sizes |= {
        token: len(added.content.encode()) for token, added in backend.get_added_tokens_decoder().items()
    }
    counts = np.zeros(max(sizes) + 1, np.int64)
    counts[list(sizes)] = list(sizes.values())
    return counts


def _by_offsets(chat: Rendered, encoding: Any) -> Tokenized:
    return Tokenized(ids_of(encoding), [_tokens_over(encoding, *reply) for reply in chat.replies])


def _tokens_over(encoding: Any, start: int, stop: int) -> tuple[int, int]:
    """Return the tokens that overlap a span of characters. Some, such as spaces, may belong to none."""
    found = (token for at in range(start, stop) if (token := encoding.char_to_token(at)) is not None)
    if (first := next(found, None)) is None:
        return 0, 0
    while (last := encoding.char_to_token(stop - 1)) is None:
        stop -= 1
    while (after := encoding.token_to_chars(last + 1)) and after[0] < stop:  # One character, many tokens.
        last += 1
    return first, last + 1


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
