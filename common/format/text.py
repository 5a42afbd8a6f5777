"""Between text and token ids, from nothing but a stream's `meta`."""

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
