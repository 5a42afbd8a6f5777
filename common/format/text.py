"""Between text and token ids, from nothing but a stream's `meta`."""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from ..errors import ConfigError
from ..extras import require


class TextCodec:
    """Ids that stand for no text are shown by name, as `[MASK]`, or by number, as `<517>`."""

    def __init__(self, meta: Mapping[str, Any]) -> None:
        itos = meta.get("itos") or {}
        self._itos: dict[int, str] = dict(itos) if isinstance(itos, Mapping) else dict(enumerate(itos))
        self._is_bytes = meta.get("tokenizer") == "bytes"
        self._subwords = None
        if "tokenizer_json" in meta:
            self._subwords = require("tokenizers", "hf").Tokenizer.from_str(meta["tokenizer_json"])
        self._names = {
            token: f"[{key.removesuffix('_token_id').upper()}]"
            for key, token in meta.items()
            if str(key).endswith("_token_id") and isinstance(token, int)
        }
        for letter, (first, count) in meta.get("header_tokens", {}).items():
            self._names |= {first + number: f"[{letter}{number}]" for number in range(count)}

    def encode(self, text: str, *, control_tokens: bool = False) -> list[int]:
        """Text that spells a special token stays text, unless `control_tokens` is set."""
        if self._subwords:
            self._subwords.encode_special_tokens = not control_tokens
            return list(self._subwords.encode(text, add_special_tokens=False).ids)
        if self._is_bytes:
            return list(text.encode(errors="surrogateescape"))
        stoi = {character: token for token, character in self._itos.items()}
        if unknown := sorted(set(text) - stoi.keys()):
            raise ConfigError(f"the vocabulary has no {', '.join(map(repr, unknown[:10]))}")
        return [stoi[character] for character in text]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of token ids, with special tokens shown by name."""
        parts = []
        for is_text, run in groupby(ids, self._is_text):
            if not is_text:
                parts += [self._names.get(token, f"<{token}>") for token in run]
            elif self._subwords:
                parts.append(self._subwords.decode(list(run), skip_special_tokens=False))
            elif self._is_bytes:
                parts.append(bytes(run).decode(errors="replace"))
            else:
                parts += [str(self._itos[token]) for token in run]
        return "".join(parts)

    def _is_text(self, token: int) -> bool:
        if self._subwords:
            return 0 <= token < 2**32 and self._subwords.id_to_token(token) is not None
        return 0 <= token < 256 if self._is_bytes else token in self._itos


def tokens_of(meta: Mapping[str, Any]) -> dict[int, str]:
    """Return a stream's tokens by id, as far as it names them."""
    if "tokenizer_json" in meta:
        described = json.loads(meta["tokenizer_json"])
        own = described["model"]["vocab"]
        tokens = (
            {n: t for t, n in own.items()} if isinstance(own, dict) else dict(enumerate(t for t, _ in own))
        )
        return tokens | {added["id"]: added["content"] for added in described["added_tokens"]}
    if meta.get("tokenizer") == "bytes":
        return {byte: chr(byte) for byte in range(128)}
    return TextCodec(meta)._itos


def without_prefix_space(tokenizer_json: str) -> str:
    """Return a tokenizer that puts no space before a text, and so can encode a part of one."""

    def changed(step: Any) -> Any:
        if isinstance(step, list):
            return list(map(changed, step))
        if not isinstance(step, dict):
            return step
        if step.get("type") == "Prepend":
            return {"type": "Sequence", "normalizers": []}
        off = {"add_prefix_space": False, "prepend_scheme": "never"}
        return {key: off.get(key, changed(value)) for key, value in step.items()}

    described = json.loads(tokenizer_json)
    return json.dumps(described | {key: changed(described[key]) for key in ("normalizer", "pre_tokenizer")})


def check_vocabulary(
    model: str, theirs: Mapping[int, str], head_size: int, meta: Mapping[str, Any]
) -> None:
    """Raise `ConfigError` unless each of a stream's ids means the same to a model.

    If either side does not name its tokens, only the sizes are compared. Heads are padded, but by little.
    """
    size, ours = meta["vocab_size"], tokens_of(meta)
    cause = None
    if ours and theirs:
        ours = {n: ours.get(n, "an added token") for n in (*ours, *range(max(ours), size))}
        if (first := next((n for n in sorted(ours) if ours[n] != theirs.get(n)), None)) is not None:
            other = repr(theirs[first]) if first in theirs else "unknown"
            cause = f"id {first:,} is {ours[first]!r} in the stream, and {other} to it"
    if cause or size > head_size or (not (ours and theirs) and head_size - size > max(64, size / 40)):
        cause = cause or f"the stream has {size:,} ids, and it has {head_size:,}"
        raise ConfigError(
            f"{model} does not share the stream's vocabulary: {cause}. Set `tokenizer` to the teacher's, "
            "and use a student of the same family."
        )
