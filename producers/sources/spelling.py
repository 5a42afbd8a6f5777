"""What each token id spells, as tables that kernels can read.

A tokenizer's own `decode` works on one list of ids at a time, and hides where words and characters begin.
These tables are made once, in under a second, from the vocabulary alone.
"""

import json
import re
import unicodedata
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.errors import ConfigError
from ...common.format.text import tokens_of
from ...common.kernels import kernel

LETTER, SIGN, BLANK, SPACE, APART = (1 << n for n in range(5))
"""What a token ends in. A token goes on with a word if that is among the kinds that it may follow."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + n: byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTED}))}
"""Byte-level BPE writes the bytes that cannot be printed as the characters from U+0100 on."""


class Spelling:
    """Args:
    meta: From `Vocabulary.meta`.

    Raises:
        ConfigError: If the ids have no known text.
    """

    def __init__(self, meta: Mapping[str, Any]) -> None:
        if meta.get("tokenizer", "ids") == "ids":
            raise ConfigError(
                "this objective needs the text of each token. Set `tokenizer`, not vocab_size."
            )
        self._family = meta["tokenizer"]
        if "tokenizer_json" in meta:
            spelled = self._subwords(meta)
        elif self._family == "bytes":
            spelled = {byte: bytes([byte]) for byte in range(256)}
        else:
            spelled = {token: text.encode() for token, text in meta["itos"].items()}
        special = set(meta["special_token_ids"])
        self._texts = [b"" if n in special else spelled.get(n, b"") for n in range(meta["vocab_size"])]
        """A special token spells nothing."""
        self._bytes = np.frombuffer(b"".join(self._texts), np.uint8)
        self._offsets = np.cumsum([0, *map(len, self._texts)])
        self.starts_character = np.array([not text or text[0] >> 6 != 2 for text in self._texts])

    def _subwords(self, meta: Mapping[str, Any]) -> dict[int, bytes]:
        described = json.loads(meta["tokenizer_json"])
        model, steps = described["model"], str([described["pre_tokenizer"], described["decoder"]])
        prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        is_marked = prefix or suffix or model["type"] == "WordLevel"
        self._family = "marked" if is_marked else "byte_level" if "ByteLevel" in steps else "spaced"

        def spelled(token: str) -> bytes:
            if suffix:
                return token.replace(suffix, " ").encode()
            if is_marked:
                goes_on = prefix and token.startswith(prefix) and token != prefix
                return (token.removeprefix(prefix) if goes_on else f" {token}").encode()
            if self._family == "byte_level":
                return token.translate(_BYTE_OF).encode("latin-1", "replace")
            byte = _BYTE_TOKEN.fullmatch(token)
            return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()

        added = {own["id"]: own["content"].encode() for own in described["added_tokens"]}
        return {number: spelled(token) for number, token in tokens_of(meta).items()} | added

    def spell(
        self, tokens: NDArray[Any], starts: NDArray[np.int64], lengths: NDArray[np.int64]
    ) -> list[bytes | None]:
        """Return the UTF-8 of each stretch of `tokens`, or None if it has a special token."""
        data, ends, is_text = _spell(tokens, starts, lengths, self._bytes, self._offsets)
        whole, edges = data.tobytes(), ends.tolist()
        return [
            whole[a:b] if ok else None
            for a, b, ok in zip([0, *edges], edges, is_text.tolist(), strict=False)
        ]

    @cached_property
    def word_rules(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """For each id: the kind that it ends in, and the kinds after which it goes on with a word."""
        if self._family == "spaced" and not any(b" " in text for text in self._texts):
            raise ConfigError("whole words cannot be found, since no token of this tokenizer marks a space")
        rules = np.array([self._word_rule(text) for text in self._texts], np.uint8)
        return rules[:, 0].copy(), rules[:, 1].copy()

    def _word_rule(self, spelled: bytes) -> tuple[int, int]:
        if not spelled:
            return APART, 0
        if self._family == "marked":
            return APART if spelled.endswith(b" ") else LETTER, 0 if spelled.startswith(b" ") else LETTER
        text = spelled.decode(errors="replace")
        first, last = self._kind(text[0]), self._kind(text[-1])
        if spelled[0] >> 6 == 2:  # It begins inside a character.
            return last, LETTER | SIGN
        if first in (SPACE, BLANK):
            return last, (SPACE | BLANK) * text.isspace()
        # Chinese and Japanese have no spaces, so each of their characters may begin a word, as in BERT.
        return last, first * (not 0xE3 <= spelled[0] <= 0xE9) | SPACE

    def _kind(self, character: str) -> int:
        if character.isspace():
            return SPACE if character == " " and self._family not in ("chars", "bytes") else BLANK
        is_letter = character == "\ufffd" or unicodedata.category(character)[0] in "LMN"
        return LETTER if is_letter or self._family == "spaced" else SIGN


@kernel
def _spell(
    tokens: NDArray[Any],
    starts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    table: NDArray[np.uint8],
    offsets: NDArray[np.int64],
) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.bool_]]:
    ends, is_text, size = np.empty(len(starts), np.int64), np.ones(len(starts), np.bool_), 0
    for i, start in enumerate(starts):
        for token in tokens[start : start + lengths[i]]:
            own = offsets[token + 1] - offsets[token]
            size, is_text[i] = size + own, is_text[i] and own > 0
        ends[i] = size
    data, at = np.empty(size, np.uint8), 0
    for i, start in enumerate(starts):
        for token in tokens[start : start + lengths[i]]:
            for place in range(offsets[token], offsets[token + 1]):
                data[at] = table[place]
                at += 1
    return data, ends, is_text
