"""Masked tokens, with bidirectional attention: BERT and masked diffusion."""

import torch
from torch import Tensor

from ...consumer import Batch, TextCodec
from .base import Sampling, Sums, TokenTask, total

UNMASKING_STEPS = 32
POLISHING_STEPS = 200
POLISHED_SHARE = 0.12


class MaskedTask(TokenTask):
    def forward(self, batch: Batch) -> Tensor:
        losses = self._losses(batch)
        if "t" in batch:  # Masked diffusion's bound on the loss per token.
            tokens = batch["length"].sum() if "length" in batch else losses.numel()
            return (losses / batch["t"][:, None]).sum() / tokens
        return self.mean_loss(losses, batch["labels"])

    def measure(self, batch: Batch) -> Sums:
        losses, scored = self._losses(batch), batch["labels"] != self.ignore_index
        masked = scored & (batch["inputs"] == self.meta.get("mask_token_id", -1))
        sums = {"val_loss": total(losses, scored), "val_mask_loss": total(losses, masked)}
        return sums | self.by_group(batch, losses, scored)

    def _losses(self, batch: Batch) -> Tensor:
        mask = None
        if "length" in batch:
            keys = torch.arange(self.context, device=self.device)
            mask = keys < batch["length"][:, None, None, None]
        return self.token_losses(batch, mask=mask)

    def write(self, codec: TextCodec, sampling: Sampling, rng: torch.Generator) -> str:
        """Fill the prompt's blanks or, if it has none, go on from it, one window at a time."""
        row, mask_id = torch.tensor(self.with_blanks(codec, sampling)), self.meta["mask_token_id"]
        while (row == mask_id).any():
            blank = int((row == mask_id).nonzero()[0])
            start = max(0, min(blank - self.context // 2, len(row) - self.context))
            self._unmask(row[start : start + self.context], mask_id, sampling.temperature, rng)
        return codec.decode(row.tolist())

    def _unmask(self, row: Tensor, mask_id: int, temperature: float, rng: torch.Generator) -> None:
        """Reveal the blanks in random order, then mask and redraw a few of them at a time.

        The second part matters to a model that was only ever shown lightly masked text.
        """
        blanks = (row == mask_id).nonzero()[:, 0]
        few = max(1, round(POLISHED_SHARE * len(blanks)))
        steps = list(blanks[torch.randperm(len(blanks), generator=rng)].chunk(UNMASKING_STEPS))
        steps += [blanks[torch.randperm(len(blanks), generator=rng)[:few]] for _ in range(POLISHING_STEPS)]
        for positions in steps:
            row[positions] = mask_id
            hidden = self.model(row[None].to(self.device))[0, positions]
            row[positions] = self.draw(self.model.head(hidden), temperature, rng)
