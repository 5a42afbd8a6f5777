"""Packing inside a model: run a decoder once over many short words, each behind its latent vector."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..common.errors import ConfigError
from .plan import Plan, Strategy, TooLong, plan_packing


class WordPacking:
    """Where each of (B, L) words lies in rows of `max_packed_length` slots.

    A word of n tokens takes n + 1 slots: its latent vector, then its tokens. The output at its slot j
    predicts its token j. Everything is differentiable, and happens on the device of `starts`.
    """

    plan: Plan | None = None
    """With the counts of truncated and dropped words, if `for_lengths` made it."""

    @classmethod
    def for_lengths(
        cls,
        lengths: Tensor,
        word_size: int,
        max_packed_length: int | None = None,
        strategy: Strategy = "greedy",
        *,
        too_long: TooLong = "error",
    ) -> "WordPacking":
        """Plan for words padded to `word_size`. Only their lengths visit the host."""
        row_length = 2 * word_size if max_packed_length is None else max_packed_length
        flat = lengths.flatten().numpy(force=True)
        if flat.size and flat.max() > word_size:
            raise ConfigError(f"a word has length {flat.max()}, but words are padded to {word_size}")
        plan = plan_packing(flat, row_length, strategy, extra=1, too_long=too_long)
        starts, kept = (
            torch.from_numpy(values).to(lengths.device).view(lengths.shape)
            for values in (plan.starts, (plan.slots - 1).clip(min=0))
        )
        packing = cls(starts, kept, word_size, plan.rows, row_length)
        packing.plan = plan
        return packing

    @classmethod
    def for_batch(cls, batch: Mapping[str, Tensor], meta: Mapping[str, Any]) -> "WordPacking":
        """Use the plan that `byte_words` made. Only the number of rows visits the host."""
        rows, row_length = batch["packed_rows"], meta["max_packed_length"]
        starts = batch["word_slots"] + (rows.cumsum(0) - rows)[:, None] * row_length
        return cls(starts, batch["lengths"], meta["word_size"], int(rows.sum()), row_length)

    def __init__(self, starts: Tensor, lengths: Tensor, word_size: int, rows: int, row_length: int) -> None:
        """Use a plan made elsewhere: each word's first slot, counted through all rows."""
        self._shape, self._word_size = lengths.shape, word_size
        starts, lengths, size = starts.flatten(), lengths.flatten().long(), rows * row_length
        slot = torch.arange(size, device=starts.device)
        # Mark each word's first slot, and carry the latest mark forward. Empty words mark a spare slot.
        marks = starts.new_full((size + 1,), -1)
        marks[torch.where(lengths > 0, starts, size)] = torch.arange(len(starts), device=starts.device)
        first = torch.where(marks[:size] >= 0, slot, 0).view(rows, row_length).cummax(1).values
        self._word, positions = marks[first], slot.view(rows, row_length) - first
        self._length = lengths[self._word]
        in_word = positions <= self._length

        self.positions: Tensor = positions * in_word
        """(rows, max_packed_length): 0 at each latent vector, and in padding."""
        self.segments: Tensor = torch.where(in_word, self._word, -1)
        """(rows, max_packed_length): each slot's word, counted through the batch, or -1 for padding."""
        self._predicts = positions < self._length

    @property
    def mask(self) -> Tensor:
        """(rows, 1, P, P), true where a query may see a key: block-diagonal and causal."""
        return (self.segments[:, None, :, None] == self.segments[:, None, None, :]).tril()

    def pack(
        self, words: Tensor, latents: Tensor, embed: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Return the decoder's input, (rows, max_packed_length, D), with zeros in padding.

        `latents` is (B, L, D). `words` is (B, L, T, D), or (B, L, T) ids for `embed`, which is then
        spared the padding.
        """
        if words.shape[: len(self._shape) + 1] != (*self._shape, self._word_size) or (
            latents.shape[:-1] != self._shape
        ):
            raise ConfigError(
                f"planned for {(*self._shape, self._word_size)} tokens, but words has shape "
                f"{tuple(words.shape)} and latents {tuple(latents.shape)}"
            )
        tokens = self._tokens(words, (self.positions - 1).clamp(min=0))
        vectors = embed(tokens.long()) if embed else tokens
        heads = _rows(latents.flatten(0, -2), self._word)
        inputs = torch.where((self.positions == 0)[..., None], heads, vectors)
        return inputs.masked_fill((self.segments < 0)[..., None], 0)

    def targets(self, words: Tensor, ignore_index: int = -100) -> Tensor:
        """Return the id that each slot predicts. A loss on these saves unpacking the logits."""
        ids = self._tokens(words, self.positions * self._predicts).long()
        return torch.where(self._predicts, ids, ignore_index)

    def unpack(self, outputs: Tensor) -> Tensor:
        """Return (rows, max_packed_length, ...) outputs as (B, L, T, ...), with zeros past each word."""
        size = self._shape.numel() * self._word_size
        places = torch.where(self._predicts, self._word * self._word_size + self.positions, size)
        spread = outputs.new_zeros(size + 1, *outputs.shape[2:])
        spread = spread.index_copy_(0, places.flatten(), outputs.flatten(0, 1))
        return spread[:size].view(*self._shape, self._word_size, *outputs.shape[2:])

    def _tokens(self, words: Tensor, within: Tensor) -> Tensor:
        return _rows(words.flatten(0, len(self._shape)), self._word * self._word_size + within)


def _rows(table: Tensor, index: Tensor) -> Tensor:
    # index_select, unlike indexing, sums its gradients in a fixed order on the CPU.
    return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])
