"""A split's tokens, and what their ids mean."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.format.schema import narrowest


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
