"""A split's tokens, and what their ids mean."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.errors import ConfigError
from ...common.extras import require
from ...common.format.schema import narrowest
from ...common.format.text import TextCodec, tokens_of
from .spelling import Spelling

Parts = Callable[[], Iterable[Mapping[str, Any]]]
"""Yields named arrays of whole numbers, a piece of each at a time."""


@dataclass(frozen=True)
class Vocabulary:
    size: int
    """Ids run from 0 to `size - 1`."""
    ids: dict[str, int] = field(default_factory=dict)
    """The special tokens that have a role: "mask", "pad", "eos"."""
    special: list[int] = field(default_factory=list)
    """Every id that is not ordinary text, sorted."""
    codec: dict[str, Any] = field(default_factory=dict)
    """What `meta.pkl` needs to turn ids into text."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return narrowest(0, self.size - 1)

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(max(self.size - 1, 0))

    @cached_property
    def special_runs(self) -> NDArray[np.int64]:
        """(first, count) of each run of consecutive special ids."""
        return _runs(self.special)

    @cached_property
    def filler_runs(self) -> NDArray[np.int64]:
        """The same for the mask and the padding, which stand for no part of a text."""
        return _runs(sorted({token for role, token in self.ids.items() if role != "eos"}))

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.meta())

    @cached_property
    def ids_by_text(self) -> dict[str, int]:
        """Each token's id, by the name that the tokenizer's files give it."""
        return {text: token for token, text in tokens_of(self.meta()).items()}

    @cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before a text and after it, such as `[CLS]` and `[SEP]`."""
        if "tokenizer_json" not in self.codec:
            return [], []
        backend = require("tokenizers", "hf").Tokenizer.from_str(self.codec["tokenizer_json"])
        wrapped = backend.encode(backend.id_to_token(self.size // 2) or "a")
        own = [place for place, sequence in enumerate(wrapped.sequence_ids) if sequence is not None]
        return wrapped.ids[: own[0]], wrapped.ids[own[-1] + 1 :]

    def id_of(self, token: str | int, setting: str = "a token") -> int:
        """Return the id of one token, given as text or as an id. Raises `ConfigError` if there is none."""
        if isinstance(token, int):
            ids = [token] * (0 <= token < self.size)
        elif token in self.ids_by_text:
            ids = [self.ids_by_text[token]]
        else:
            is_subword = "tokenizer_json" in self.codec
            ids = TextCodec(self.codec).encode(token) if is_subword else []
            ids = [] if {*ids} & {*self.special} else ids  # The unknown token.
        if len(ids) != 1:
            names = {number: text for text, number in self.ids_by_text.items()}
            special = ", ".join(repr(names[number]) for number in self.special[:12] if number in names)
            raise ConfigError(
                f"{setting} is {token!r}, which is not one token of this vocabulary of {self.size:,} ids."
                + f" Its special tokens include {special}." * bool(special)
                + " To add a character, list it in `alphabet`." * ("stoi" in self.codec)
            )
        return ids[0]

    def with_role(self, role: str, token: int) -> "Vocabulary":
        """Return this vocabulary with a role for an id that it has."""
        ids = self.ids | {role: token}
        if ids.get("pad", -1) == ids.get("eos"):  # Padding must not be mistaken for a document's end.
            del ids["pad"]
        return Vocabulary(self.size, ids, sorted({*self.special, token}), self.codec)

    def with_roles(self, roles: tuple[str, ...]) -> "Vocabulary":
        """Return this vocabulary with a new id, after the others, for each role that it lacks."""
        added = {
            role: self.size + n
            for n, role in enumerate(r for r in dict.fromkeys(roles) if r not in self.ids)
        }
        special = [*self.special, *added.values()]
        return Vocabulary(self.size + len(added), self.ids | added, special, self.codec)

    def meta(self) -> dict[str, Any]:
        meta = {"vocab_size": self.size, "special_token_ids": self.special, **self.codec}
        meta |= {f"{role}_token_id": token for role, token in self.ids.items()}
        if "characters" in meta:
            itos = dict(enumerate(meta.pop("characters")))
            itos |= {token: f"[{role.upper()}]" for role, token in self.ids.items()}
            meta |= {"itos": itos, "stoi": {text: token for token, text in itos.items()}}
        return meta


def _runs(ids: list[int]) -> NDArray[np.int64]:
    array = np.array(ids, np.int64)
    runs = np.split(array, np.flatnonzero(np.diff(array) > 1) + 1)
    return np.array([(run[0], len(run)) for run in runs if len(run)], np.int64).reshape(-1, 2)


class Excerpt(NamedTuple):
    """Arrays that hold some stretches of a text."""

    tokens: NDArray[Any]
    trainable: NDArray[np.bool_] | None
    starts: NDArray[np.int64]
    """Where each stretch is in them."""


class Text:
    """One split of a corpus, or any other run of ids. `len(text)` counts its tokens.

    Args:
        tokens: All its ids as one run.
        documents: Where each document starts in `tokens`, and then where the last one ends.
        lines: The same for lines, if the provider aligns to them.
        trainable: For each token, whether it may carry a loss, as replies in chats do. By default all may.
    """

    def __init__(
        self,
        tokens: NDArray[Any],
        documents: NDArray[np.int64],
        vocabulary: Vocabulary,
        lines: NDArray[np.int64] | None = None,
        trainable: NDArray[np.bool_] | None = None,
    ) -> None:
        self.tokens, self.documents, self.vocabulary = tokens, documents, vocabulary
        self.lines, self.trainable = lines, trainable

    def __len__(self) -> int:
        return len(self.tokens)

    def excerpt(
        self, starts: NDArray[np.int64], lengths: NDArray[np.int64], rows: NDArray[np.int64] | None = None
    ) -> Excerpt:
        """Return arrays that hold these stretches. This is how the steps read a text.

        Args:
            rows: The row that each stretch is for, in rising order. By default, one each.
        """
        return Excerpt(self.tokens, self.trainable, starts)

    def derived(self, key: Any, parts: Parts) -> Any:
        """Return int64 arrays by name, which follow from this text and `key`. A corpus caches them."""
        found = list(parts())
        names = {name for part in found for name in part}
        return {
            name: np.concatenate([np.asarray(p.get(name, ()), np.int64) for p in found]) for name in names
        }
