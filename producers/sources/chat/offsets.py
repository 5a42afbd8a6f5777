"""Tokenize rendered chats whole, and find the tokens that overlap each reply."""

import json
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..tokenizers import ids_of
from .messages import Span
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
