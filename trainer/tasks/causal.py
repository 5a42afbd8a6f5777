"""Next tokens, with causal attention: plain rows, packed documents, and span fill in the middle."""

import re

import torch
from torch import Tensor

from ...common.errors import ConfigError
from ...common.format.text import without_prefix_space
from ...consumer import Batch, TextCodec, within_items
from .base import Sampling, Sums, TokenTask, total


class CausalTask(TokenTask):
    def forward(self, batch: Batch) -> Tensor:
        return self.mean_loss(self._losses(batch), batch["labels"])

    def measure(self, batch: Batch) -> Sums:
        losses, scored = self._losses(batch), batch["labels"] != self.ignore_index
        return {"val_loss": total(losses, scored)} | self.by_group(batch, losses, scored)

    def _losses(self, batch: Batch) -> Tensor:
        if (positions := batch.get("position_ids")) is None:
            return self.token_losses(batch, causal=True)
        return self.token_losses(batch, mask=within_items(positions, causal=True), positions=positions)

    def write(self, codec: TextCodec, sampling: Sampling, rng: torch.Generator) -> str:
        """Go on from the prompt or, for a model with sentinels, fill its blank."""
        if "fim_tokens" in self.meta and sampling.blank in sampling.prompt:
            return self._fill(codec, sampling, rng)
        ids = codec.encode(sampling.prompt)
        return codec.decode(ids + self._go_on(ids or [self.meta.get("eos_token_id", 0)], sampling, rng))

    def _fill(self, codec: TextCodec, sampling: Sampling, rng: torch.Generator) -> str:
        before, after, *more = re.split(f"(?:{re.escape(sampling.blank)})+", sampling.prompt)
        if more:
            raise ConfigError(
                f"this model fills one span, and the prompt has {sampling.blank!r} in {len(more) + 1} "
                "places. Choose another mark for the span with --blank."
            )
        parts, marks = codec, self.meta["fim_tokens"]
        if "tokenizer_json" in self.meta:
            parts = TextCodec({"tokenizer_json": without_prefix_space(self.meta["tokenizer_json"])})
        prefix, suffix = codec.encode(before), parts.encode(after)
        row = [marks["prefix"], *prefix, marks["suffix"], *suffix, marks["middle"]]
        if self.meta["stream"].get("spm_rate") == 1:
            row = [marks["prefix"], marks["suffix"], *suffix, marks["middle"], *prefix]
        if len(row) > self.context:
            raise ConfigError(f"the prompt has {len(row):,} tokens, and the model reads {self.context:,}")
        return codec.decode(prefix + self._go_on(row, sampling, rng, marks["end"]) + suffix)

    def _go_on(self, start: list[int], sampling: Sampling, rng: torch.Generator, *stops: int) -> list[int]:
        ids: list[int] = []
        for _ in range(min(sampling.length, self.context + 1 - len(start)) if stops else sampling.length):
            row = torch.tensor([(start + ids)[-self.context :]], device=self.device)
            logits = self.model.head(self.model(row, causal=True)[:, -1])
            if (token := int(self.draw(logits, sampling.temperature, rng, stops))) in stops:
                break
            ids.append(token)
        return ids
