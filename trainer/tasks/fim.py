"""Fill in the middle: one model, bidirectional in rows with a gap and causal in the others."""

import torch
from torch import Tensor

from ...consumer import Batch, TextCodec
from .base import Sampling, Sums, TokenTask, mean, total


class FimTask(TokenTask):
    needs_meta = ("vocab_size", "header_tokens", "variant", "mask_token_id")
    needs_fields = ("inputs", "labels", "causal", "length")

    def forward(self, batch: Batch) -> Tensor:
        # One mean over all tokens would give a gap as little weight as one token of a causal row.
        losses, gap, causal = self._losses(batch)
        weight = self.settings.causal_weight
        return (1 - weight) * mean(losses, gap) + weight * mean(losses, causal)

    def measure(self, batch: Batch) -> Sums:
        losses, gap, causal = self._losses(batch)
        sums = {"val_gap_loss": total(losses, gap), "val_causal_loss": total(losses, causal)}
        return sums | self.by_group(batch, losses, gap)

    def summarize(self, measured: list[Sums]) -> dict[str, float]:
        means, weight = super().summarize(measured), self.settings.causal_weight
        gap, causal = means.get("val_gap_loss"), means.get("val_causal_loss")
        if gap is None or causal is None:  # A small validation set may have rows of only one kind.
            return {"val_loss": gap or causal or 0.0, **means}
        return {"val_loss": (1 - weight) * gap + weight * causal, **means}

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cross-entropies, and which of them are those of gaps and of causal rows."""
        slots, causal = torch.arange(self.context, device=self.device), batch["causal"][:, None]
        visible = slots < batch["length"][:, None, None]
        visible = visible & (~causal[..., None] | (slots <= slots[:, None]))
        scored = batch["labels"] != self.ignore_index
        return self.token_losses(batch, mask=visible[:, None]), scored & ~causal, scored & causal

    def write(self, codec: TextCodec, sampling: Sampling, rng: torch.Generator) -> str:
        """Fill the prompt's blanks from left to right or, if it has none, go on from it."""
        size, mask_id = self.meta["block_size"], self.meta["mask_token_id"]
        ids = self.with_blanks(codec, sampling)
        fills_gaps = sampling.blank in sampling.prompt
        for blank in [place for place, token in enumerate(ids) if token == mask_id]:
            if fills_gaps:
                start = max(0, min(blank - size // 2, len(ids) - size + 1))
                shown, gap = ids[start : start + size - 1], blank - start
            else:
                start = max(0, blank - size + 1)
                shown, gap = ids[start:blank], size
            header = [self.meta["header_tokens"]["W"][0], self.meta["header_tokens"]["G"][0] + gap]
            header = header[: 1 if self.meta["variant"] == "multi_gap" else 2]
            hidden = self.model(torch.tensor([header + shown], device=self.device), causal=not fills_gaps)
            logits = self.model.head(hidden[:, len(header) - 1 + blank - start])
            ids[blank] = int(self.draw(logits[:, : header[0]], sampling.temperature, rng))
        return codec.decode(ids)
