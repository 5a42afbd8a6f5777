"""Next tokens, with causal attention."""

import torch
from torch import Tensor

from ...consumer import Batch, TextCodec
from .base import Sampling, Sums, TokenTask, total


class CausalTask(TokenTask):
    def forward(self, batch: Batch) -> Tensor:
        return self.mean_loss(self.token_losses(batch, causal=True), batch["labels"])

    def measure(self, batch: Batch) -> Sums:
        losses, scored = self.token_losses(batch, causal=True), batch["labels"] != self.ignore_index
        return {"val_loss": total(losses, scored)} | self.by_group(batch, losses, scored)

    def write(self, codec: TextCodec, sampling: Sampling, rng: torch.Generator) -> str:
        ids = codec.encode(sampling.prompt)
        start = [] if ids else [self.meta.get("eos_token_id", 0)]
        for _ in range(sampling.length):
            row = torch.tensor([(start + ids)[-self.context :]], device=self.device)
            logits = self.model.head(self.model(row, causal=True)[:, -1])
            ids.append(int(self.draw(logits, sampling.temperature, rng)))
        return codec.decode(ids)
