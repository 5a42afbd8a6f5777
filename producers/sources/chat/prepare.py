"""Render and tokenize chats, and mark the tokens that carry a loss."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....common.errors import ConfigError, CorpusError
from ..contents import File
from ..hub import load_tokenizer, vocabulary_of
from ..readers import Part, Records, Rows, record_parts
from ..shards import Recipe, Tokenized
from ..sharing import in_parallel
from ..token_files import TOKEN_KINDS
from ..tokenizers import ids_of
from .conversations import Conversation, parse_record
from .fields import FieldError, Fields, without_filler
from .messages import Span
from .settings import ChatSettings

if TYPE_CHECKING:
    from .template import Rendered


class Encoded(NamedTuple):
    ids: NDArray[np.uint32]
    replies: list[Span]
    """In tokens."""

    def cut_to(self, size: int) -> Encoded:
        """A model predicts each token from those before it, so a chat's first has no loss."""
        spans = ((max(first, 1), min(stop, size)) for first, stop in self.replies)
        return Encoded(self.ids[:size], [(first, stop) for first, stop in spans if first < stop])


class ChatTokenizer:
    """Asking for offsets makes tokenizing 40% slower. Byte-level tokens that spell the text exactly
    have no need of them: their lengths add up to their places.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        backend.encode_special_tokens = False
        self._byte_counts = _byte_counts(backend)

    def encode(self, chats: list[Rendered]) -> list[Encoded]:
        found: list[Encoded | None] = [None] * len(chats)
        if self._byte_counts is not None:
            encodings = self._backend.encode_batch_fast([c.text for c in chats], add_special_tokens=False)
            found = list(map(self._by_lengths, chats, encodings))
        rest = [chat for chat, done in zip(chats, found, strict=True) if done is None]
        encodings = self._backend.encode_batch([chat.text for chat in rest], add_special_tokens=False)
        others = map(_by_offsets, rest, encodings)
        return [done or next(others) for done in found]

    def _by_lengths(self, chat: Rendered, encoding: Any) -> Encoded | None:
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
        return Encoded(ids, [(a, b + 1) for a, b in zip(tokens[::2], tokens[1::2], strict=True)])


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


def _by_offsets(chat: Rendered, encoding: Any) -> Encoded:
    return Encoded(ids_of(encoding), [_tokens_over(encoding, *reply) for reply in chat.replies])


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


class ChatRecipe(Recipe):
    """Rendering keeps counts, and is bound to one core by Python, so parts are taken one at a time."""

    is_threadsafe = False
    has_sides = False
    """Whether a record's conversations must share a row. Each is stored as a line of its document."""

    def __init__(self, settings: ChatSettings, key: str) -> None:
        self._settings, self.key = ChatSettings.plain_copy(settings), key

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._settings, self.key)

    def load(self) -> None:
        if hasattr(self, "vocabulary"):
            return
        tokenizer = load_tokenizer(self._settings.tokenizer_path)
        from .rendering import Renderer  # It imports transformers, which a warm start does without.

        self._backend, vocabulary = tokenizer.backend_tokenizer, vocabulary_of(tokenizer)
        self._tokenizer = ChatTokenizer(self._backend)
        self._counts: Counter[str] = Counter()
        self._renderer = Renderer(tokenizer, self._settings, self._counts)
        self.vocabulary = vocabulary

    def parts(self, file: File) -> Iterator[Part]:
        if file.kind == "text" or file.kind in TOKEN_KINDS:
            raise CorpusError(
                f"{file} is not a .json, .jsonl, .parquet, .arrow or .csv file. Rename it, or name only "
                'the chats with a glob such as "data/*.jsonl".'
            )
        yield from record_parts(file, self._settings.reading)

    def tokenize(self, file: File, loaded: Records) -> Tokenized:
        self._counts.clear()
        self._fields = Fields(self._settings.columns, self._renderer.attributes)
        self._first_skipped: tuple[str, int, str] | None = None
        chats = self._render(loaded)
        groups = iter(lambda: list(islice(chats, CHATS_AT_ONCE)), [])
        done = [self._encode(loaded, []), *in_parallel(partial(self._encode, loaded), groups)]
        *arrays, counts = zip(*done, strict=True)
        tokens, trainable, lengths, is_last, numbers = map(np.concatenate, arrays)
        ends = lengths.cumsum()
        facts = {
            "counts": dict(sum(counts, self._counts)),
            "metadata_fields": sorted(self._fields.metadata),
            "first_skipped": self._first_skipped,
        }
        return Tokenized(
            tokens, ends[is_last], numbers, len(loaded), ends[~is_last], trainable, facts=facts
        )

    def facts(self, shards: Sequence[tuple[File, int, Any]]) -> dict[str, Any]:
        source, prompt_format, stops = self._renderer.prompting()
        skipped: Iterator[Any] = (
            (file, before, *own["first_skipped"]) for file, before, own in shards if own["first_skipped"]
        )
        causes = (
            f"{file}, {unit} {before + number}: {cause}" for file, before, unit, number, cause in skipped
        )
        return {
            "counts": dict(sum((Counter(own["counts"]) for _, _, own in shards), Counter())),
            "metadata_fields": sorted({name for _, _, own in shards for name in own["metadata_fields"]}),
            "first_skipped": next(causes, None),
            "tokenizer_options": self._renderer.special | {"chat_template": source},
            "prompt_format": prompt_format,
            "stop_token_ids": list(map(self._backend.token_to_id, stops)),
        }

    def why_empty(self, files: list[File], facts: dict[str, Any]) -> str:
        counts = Counter(facts["counts"])
        return (
            f"no chat in {files[0]}{' or the other files' * (len(files) > 1)} has a reply to train on: "
            f"{counts['no_reply']:,} have none, {counts['marked_bad']:,} are marked bad, "
            f"{counts['too_long']:,} are too long for block_size = {self._settings.block_size:,}, "
            f"and {counts['skipped']:,} were skipped. {facts['first_skipped'] or ''}".rstrip()
        )

    def _conversations(self, record: Any) -> tuple[Conversation, ...]:
        chat = parse_record(record, self._fields)
        if self._settings.train_on == "each":
            return chat.one_for_each_reply()
        return (chat.only_last_reply() if self._settings.train_on == "last" else chat,)

    def _fitted(self, sides: list[Encoded], size: int) -> list[Encoded]:
        """Cut a record's conversations to `size` tokens in all. Return none if that spoils them."""
        return [sides[0].cut_to(size)]

    def _render(self, records: Records) -> Iterator[tuple[int, list[Rendered]]]:
        """Yield the conversations of each record that has a reply to learn, with its number."""
        for number, record in records:
            if isinstance(records, Rows):
                record = {key: without_filler(value) for key, value in record.items()}
            try:
                if isinstance(record, ValueError):
                    raise record
                chats = self._conversations(record)
                if any(chat.is_bad for chat in chats):
                    self._counts["marked_bad"] += 1
                elif not all(any(turn.trained for turn in chat.turns) for chat in chats):
                    self._counts["no_reply"] += 1
                elif chats:
                    yield number, list(map(self._renderer.render, chats))
            except (FieldError, ConfigError) as error:
                raise records.error(number, error) from None
            except ValueError as error:
                advice = ". Set chat_template to a Jinja file that handles this chat"
                cause = f"{error}{advice * ('chat template' in str(error))}".removesuffix(".")
                if self._settings.bad_records == "error":
                    advice = 'To leave out such records and count them, set bad_records = "skip".'
                    raise records.error(number, f"{cause}. {advice}") from None
                self._counts["skipped"] += 1
                self._first_skipped = self._first_skipped or (records.unit, number, cause)

    def _encode(self, records: Records, group: list[tuple[int, list[Rendered]]]) -> tuple[Any, ...]:
        """Return the tokens, which of them carry a loss, each conversation's length and whether it ends its
        record, the records' numbers, and the counts.
        """
        size, policy = self._settings.block_size, self._settings.too_long
        encoded = self._tokenizer.encode([chat for _, chats in group for chat in chats])
        scored = np.zeros(sum(min(len(ids), size) for ids, _ in encoded), np.bool_)
        rows, is_last, numbers, start, left = [np.zeros(0, np.uint32)], [], [], 0, iter(encoded)
        counts: Counter[str] = Counter()
        for number, chats in group:
            own, kept = list(islice(left, len(chats))), []
            for sides in [own] if self.has_sides else [[side] for side in own]:
                too_long = (length := sum(len(ids) for ids, _ in sides)) > size
                if too_long and policy == "error":
                    raise records.error(
                        number,
                        f"this {'pair' if self.has_sides else 'chat'} has {length:,} tokens, and "
                        f'block_size is {size:,}. Raise it, or set too_long to "truncate" or "drop".',
                    )
                fitted = [] if too_long and policy == "drop" else self._fitted(sides, size)
                if fitted and all(replies for _, replies in fitted):
                    kept += fitted
                    counts.update(kept=1, truncated=int(too_long))
                else:
                    counts["too_long" if too_long else "no_reply"] += 1
            for ids, replies in kept:
                for first, stop in replies:
                    scored[start + first : start + stop] = True
                rows.append(ids)
                is_last.append(False)
                start += len(ids)
            if kept:
                is_last[-1] = True
                numbers.append(number)
        counts.update(tokens=start, scored_tokens=int(scored.sum()))
        lengths = np.array(list(map(len, rows[1:])), np.int64)
        ends = np.array(is_last, np.bool_)
        return np.concatenate(rows), scored[:start], lengths, ends, np.array(numbers, np.int64), counts
