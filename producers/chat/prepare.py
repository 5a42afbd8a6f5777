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

from ...common.errors import ConfigError, CorpusError
from ..corpus.blocks import in_parallel
from ..corpus.holdout import hashes_of, hold_out
from ..corpus.hub import load_tokenizer
from ..corpus.readers import Reader, kind_of
from ..corpus.store import StoreWriter, showing_progress
from ..corpus.tokenizers import vocabulary_of
from .conversations import parse_record, without_filler
from .offsets import ChatTokenizer
from .settings import ChatSettings
from .template import ChatTemplate, Rendered

CHATS_AT_ONCE = 256
PLACEHOLDER = "Qz0"


class Chats(NamedTuple):
    """Chats one after another."""

    tokens: NDArray[Any]
    scored: NDArray[np.bool_]
    lengths: list[int]
    counts: Counter[str]


class Preparation:
    def __init__(self, settings: ChatSettings) -> None:
        self._settings, self._reader = settings, Reader(settings.encoding)
        tokenizer = load_tokenizer(settings.tokenizer)
        self._backend, self._vocabulary = tokenizer.backend_tokenizer, vocabulary_of(tokenizer)
        self._tokenizer = ChatTokenizer(self._backend)
        self._sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
        self._special = {key: str(token) for key, token in tokenizer.special_tokens_map.items()}
        self._templates = _load_templates(tokenizer, settings)
        self._counts: Counter[str] = Counter()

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
            hashes = hashes_of(out.read("tokens"), offsets)
            held_out = hold_out(hashes, np.diff(offsets), self._settings.val_fraction)
        out.append("offsets", offsets, np.int64)
        out.append("train", np.flatnonzero(~held_out), np.int64)
        out.append("val", np.flatnonzero(held_out), np.int64)
        template = self._templates["default"]
        stops = dict.fromkeys(
            [*template.control.findall(template.stop_text), self._special.get("eos_token")]
        )
        return {
            "vocabulary": asdict(self._vocabulary),
            "counts": {"kept": len(lengths), "tokens": int(offsets[-1]), **self._counts},
            "tokenizer_options": self._special | {"chat_template": template.source},
            "prompt_format": template.prompt_around(PLACEHOLDER).split(PLACEHOLDER),
            "stop_token_ids": [self._backend.token_to_id(stop) for stop in stops if stop],
        }

    def _render(self, files: list[Path]) -> Iterator[tuple[str, Rendered]]:
        """Yield each chat that has a reply to learn, with where it was found."""
        for file in files:
            kind = kind_of(file)
            for unit, number, record in self._reader.records(file, kind):
                place = f"{file}, {unit} {number}"
                try:
                    chat = parse_record(without_filler(record) if kind == "parquet" else record)
                    if self._settings.train_on == "last":
                        chat = chat.only_last_reply()
                    if not any(chat.trained):
                        self._counts["no_reply"] += 1
                        continue
                    template = self._templates.get("tool_use") if chat.tools else None
                    template = template or self._templates["default"]
                    rendered = template.render(chat)
                    self._counts["partly_printed"] += template.omits(chat, rendered.text)
                except ValueError as error:
                    advice = ". Set chat_template to a Jinja file that handles this chat, or remove it."
                    advice = advice if "chat template" in str(error) else ""
                    raise CorpusError(f"{place}: {error}{advice}") from None
                if any(template.control.search(message["content"]) for message in chat.messages):
                    self._counts["typed_control_tokens"] += 1
                    if self._sanitizes:
                        raise CorpusError(
                            f"{place}: this chat spells a control token, which this "
                            "tokenizer would encode as text (sanitize_control_tokens). Remove the chat."
                        )
                yield place, rendered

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
            f"{self._counts['no_reply']:,} have none, and {self._counts['too_long']:,} are too long for "
            f"block_size = {self._settings.block_size:,}."
        )


def _groups(chats: Iterator[tuple[str, Rendered]]) -> Iterator[list[tuple[str, Rendered]]]:
    return iter(lambda: list(islice(chats, CHATS_AT_ONCE)), [])


def _load_templates(tokenizer: Any, settings: ChatSettings) -> dict[str, ChatTemplate]:
    path, sources = settings.chat_template, tokenizer.chat_template
    name = path or f"of {settings.tokenizer}"
    try:
        sources = path.read_text(encoding="utf-8-sig") if path else sources
        sources = sources if isinstance(sources, dict) else {"default": sources}
        if not sources.get("default"):
            raise ValueError("it is empty" if path else "there is none")
        control = [token.content for token in tokenizer.added_tokens_decoder.values()]
        return {
            key: ChatTemplate(source, tokenizer.special_tokens_map, control)
            for key, source in sources.items()
            if key in ("default", "tool_use")
        }
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"cannot use the chat template {name}: {error}. Set chat_template to a UTF-8 Jinja file, "
            "or use the tokenizer of an instruction-tuned model."
        ) from None
