"""A model over words that spells each one with a small byte decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...consumer import Batch, TextCodec
from ...packing.words import WordPacking
from ..model import Transformer
from ..settings import TrainSettings
from .base import Sampling, Sums, Task, mean, total

DECODER_LAYERS = 2
SPACE = 32


class ByteDecoder(nn.Module):
    """Predicts each byte of a word from the word's latent vector and its earlier bytes."""

    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.body = Transformer(layers, width, heads)

    def padded(self, words: Tensor, latents: Tensor) -> Tensor:
        """Return (B, L, T, 256) logits for (B, L, T) bytes, giving each word a row of its own."""
        inputs = torch.cat([latents[:, :, None], self.embed(words[..., :-1].long())], 2)
        logits: Tensor = self.head(self.body(inputs.flatten(0, 1), causal=True))
        return logits.view(*words.shape, 256)

    def packed(self, words: Tensor, latents: Tensor, packing: WordPacking) -> Tensor:
        """Return logits for each packed slot. `packing.unpack` gives them the shape of `padded`."""
        inputs = packing.pack(words, latents, self.embed)
        logits: Tensor = self.head(self.body(inputs, mask=packing.mask, positions=packing.positions))
        return logits

    def losses(
        self, words: Tensor, lengths: Tensor, latents: Tensor, packing: WordPacking | None
    ) -> Tensor:
        """Return (B, L, T) cross-entropies, with 0 past the end of each word."""
        if packing is None:
            logits, labels = (
                self.padded(words, latents),
                words.long().masked_fill(~spelled(words, lengths), -100),
            )
        else:
            logits, labels = self.packed(words, latents, packing), packing.targets(words)
        losses = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none")
        return losses.view_as(labels) if packing is None else packing.unpack(losses.view_as(labels))


def spelled(words: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(words.shape[-1], device=words.device) < lengths[..., None]


class WordTask(Task):
    """The loss is in nats a byte, like that of a byte-level `causal_lm`."""

    needs_meta = ("word_size", "max_packed_length")
    needs_fields = ("lengths", "words")

    def __init__(self, meta: Mapping[str, Any], settings: TrainSettings) -> None:
        super().__init__(meta, settings)
        self.letters = nn.EmbeddingBag(
            1 + 256 * meta["word_size"], settings.width, mode="sum", padding_idx=0
        )
        self.body = Transformer(settings.layers, settings.width, settings.heads)
        self.decoder = ByteDecoder(DECODER_LAYERS, settings.width, settings.heads)
        nn.init.normal_(self.letters.weight[1:], std=0.15)

    def latents(self, words: Tensor, lengths: Tensor) -> Tensor:
        """Return a vector for each word, made from the words before it."""
        ids = 1 + words + 256 * torch.arange(words.shape[-1], device=words.device)
        earlier = F.pad((ids * spelled(words, lengths))[:, :-1], (0, 0, 1, 0))
        latents: Tensor = self.body(
            self.letters(earlier.flatten(0, 1)).view(*lengths.shape, -1), causal=True
        )
        return latents

    def forward(self, batch: Batch) -> Tensor:
        return mean(*self._losses(batch))

    def measure(self, batch: Batch) -> Sums:
        losses, scored = self._losses(batch)
        return {"val_loss": total(losses, scored)} | self.by_group(batch, losses, scored)

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        words, lengths = batch["words"], batch["lengths"]
        packing = WordPacking.for_batch(batch, self.meta) if "word_slots" in batch else None
        losses = self.decoder.losses(words, lengths, self.latents(words, lengths), packing)
        return losses.flatten(1), spelled(words, lengths).flatten(1)

    def write(self, codec: TextCodec, sampling: Sampling, rng: torch.Generator) -> str:
        size, given = self.meta["word_size"], codec.encode(sampling.prompt)
        text: list[list[int]] = [[]]
        for place in range(len(given) + sampling.length):
            if place < len(given):
                byte = given[place]
            else:
                recent = text[-self.meta["block_size"] :]
                words = torch.tensor(
                    [[word + [0] * (size - len(word)) for word in recent]], device=self.device
                )
                latents = self.latents(words, torch.tensor([list(map(len, recent))], device=self.device))
                logits = self.decoder.padded(words[:, -1:], latents[:, -1:])[0, :, len(text[-1])]
                byte = int(self.draw(logits, sampling.temperature, rng))
            text[-1].append(byte)
            if byte <= SPACE or len(text[-1]) == size:
                text.append([])
        return codec.decode(byte for word in text for byte in word)
