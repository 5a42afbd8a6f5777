"""A small transformer: pre-norm blocks, rotary positions and `scaled_dot_product_attention`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def rotation(positions: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines for (..., T) positions, shaped to broadcast over heads."""
    steps = torch.arange(0, head_size, 2, device=positions.device) / head_size
    angles = (positions[..., None] * 10_000.0**-steps).unsqueeze(-3)
    return torch.cat([angles, angles], -1).cos(), torch.cat([-angles, angles], -1).sin()


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width, bias=False), nn.GELU(), nn.Linear(4 * width, width, bias=False)
        )
        # A [MASK] says nothing, so it can only learn from its neighbours. Equal biases on queries
        # and keys, once rotated, make attention start out local, which saves hundreds of steps.
        with torch.no_grad():
            self.qkv.bias[: 2 * width] = 1.0

    def forward(self, x: Tensor, turn: tuple[Tensor, Tensor], mask: Tensor | None, causal: bool) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        cos, sin = turn
        q, k = ((t * cos + t.roll(t.shape[-1] // 2, -1) * sin).to(v.dtype) for t in (q, k))
        seen = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal)
        x = x + self.attention_out(seen.transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(self.mlp_norm(x))
        return out


class Transformer(nn.Module):
    """Maps (rows, T, width) to the same shape. Every position sees every other, unless told otherwise."""

    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.head_size = width // heads
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
        positions: Tensor | None = None,
    ) -> Tensor:
        """`mask` is (rows, 1, T or 1, T), and true where a query may see a key."""
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)
        turn = rotation(positions, self.head_size)
        for block in self.blocks:
            x = block(x, turn, mask, causal)
        out: Tensor = self.norm(x)
        return out


class LanguageModel(nn.Module):
    def __init__(self, vocab_size: int, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.body = Transformer(layers, width, heads)
        self.head = nn.Linear(width, vocab_size)
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, ids: Tensor, **attention: Any) -> Tensor:
        """Return a vector for each position. `head` turns those that are needed into logits."""
        out: Tensor = self.body(self.embed(ids), **attention)
        return out

    def losses(
        self, hidden: Tensor, labels: Tensor, ignore_index: int, scored: Tensor | None = None
    ) -> Tensor:
        """Return each position's cross-entropy, and 0 where there is no label.

        Given `scored`, the flat indexes of the labels, logits are computed only there.
        """
        hidden, flat = hidden.flatten(0, -2), labels.flatten()
        if scored is None:
            logits = self.head(hidden).float()
            return F.cross_entropy(logits, flat, ignore_index=ignore_index, reduction="none").view_as(
                labels
            )
        losses = F.cross_entropy(
            self.head(hidden.index_select(0, scored)).float(), flat[scored], reduction="none"
        )
        return losses.new_zeros(flat.shape).scatter(0, scored, losses).view_as(labels)
