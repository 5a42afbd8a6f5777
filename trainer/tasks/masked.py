"""Masked tokens, with bidirectional attention: BERT and masked diffusion."""

from itertools import takewhile

import torch
from torch import Tensor

from ...common.errors import ConfigError
from ...consumer import Batch, TextCodec, count_losses, in_blocks, weighted_by_t
from .base import QUESTION, Sampling, Sums, TokenTask, total

UNMASKING_STEPS = 32
POLISHING_STEPS = 200
POLISHED_SHARE = 0.12


class MaskedTask(TokenTask):
    def forward(self, batch: Batch) -> Tensor:
        losses = self._losses(batch)
        return weighted_by_t(losses, batch) if "t" in batch else self.mean_loss(losses, batch["labels"])

    def measure(self, batch: Batch) -> Sums:
        losses, scored = self._losses(batch), batch["labels"] != self.ignore_index
        masked = scored & (batch["inputs"] == self.meta.get("mask_token_id", -1))
        sums = {"val_loss": total(losses, scored), "val_mask_loss": total(losses, masked)}
        if "t" in batch:
            sums["val_diffusion_loss"] = float(weighted_by_t(losses, batch, 1)), float(count_losses(batch))
        return sums | self.by_group(batch, losses, scored)

    def _losses(self, batch: Batch) -> Tensor:
        lengths, mask = batch.get("length"), None
        if size := self.meta.get("block_length"):
            ids, positions, mask = in_blocks(batch["inputs"], batch["labels"], lengths, size)
            return self.token_losses(batch, ids, mask=mask, positions=positions)
        if lengths is not None:
            mask = torch.arange(self.context, device=self.device) < lengths[:, None, None, None]
        return self.token_losses(batch, mask=mask)

    def write(self, codec: TextCodec, sampling: Sampling, rng: torch.Generator) -> str:
        """Fill the prompt's blanks or, if it has none, go on from it, one window or block at a time."""
        if "reply_length" in self.shapes:
            return self._answer(codec, sampling, rng)
        row, mask_id = torch.tensor(self.with_blanks(codec, sampling)), self.meta["mask_token_id"]
        before, after = (torch.tensor(ids, dtype=row.dtype) for ids in self.meta.get("wrapping", ([], [])))
        width, size = self.context - len(before) - len(after), self.meta.get("block_length")
        while (row == mask_id).any():
            blank = int((row == mask_id).nonzero()[0])
            start = max(0, min(blank - width // 2, len(row) - width))
            stop = start + width
            if size:
                start = max(0, blank - width // 2)
                stop = start + min(((blank - start + len(before)) // size + 1) * size - len(before), width)
            window = torch.cat([before, row[start:stop], after[: len(after) * (not size)]])
            self._unmask(window, sampling.temperature, rng)
            row[start:stop] = window[len(before) :][: len(row[start:stop])]
        return codec.decode(row.tolist())

    def _answer(self, codec: TextCodec, sampling: Sampling, rng: torch.Generator) -> str:
        question, stops = sampling.prompt or QUESTION, self.meta["stop_token_ids"]
        ids = codec.encode(question.join(self.meta["prompt_format"]), control_tokens=True)
        if len(ids) >= self.context:
            raise ConfigError(f"the prompt has {len(ids):,} tokens, and the model reads {self.context:,}")
        row = torch.tensor(ids + [self.meta["mask_token_id"]] * (self.context - len(ids)))
        self._unmask(row, sampling.temperature, rng, *stops)
        reply = takewhile(lambda token: token not in stops, row[len(ids) :][: sampling.length].tolist())
        return f"{question}\n{codec.decode(reply)}"

    def _unmask(self, row: Tensor, temperature: float, rng: torch.Generator, *stops: int) -> None:
        """Reveal the blanks in random order, then mask and redraw a few of them at a time.

        The second part matters to a model that was only ever shown lightly masked text.
        """
        mask_id, size, mask = self.meta["mask_token_id"], self.meta.get("block_length"), None
        blanks = (row == mask_id).nonzero()[:, 0]
        few = max(1, round(POLISHED_SHARE * len(blanks)))
        steps = list(blanks[torch.randperm(len(blanks), generator=rng)].chunk(UNMASKING_STEPS))
        if size:
            blocks = torch.arange(len(row), device=self.device) // size
            mask = blocks[:, None] >= blocks
        else:
            steps += [
                blanks[torch.randperm(len(blanks), generator=rng)[:few]] for _ in range(POLISHING_STEPS)
            ]
        for positions in steps:
            row[positions] = mask_id
            hidden = self.model(row[None].to(self.device), mask=mask)[0, positions]
            row[positions] = self.draw(self.model.head(hidden), temperature, rng, stops)
