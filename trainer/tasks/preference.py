"""Train a Hugging Face causal model on preference pairs, with DPO."""

import math

import torch
from torch import Tensor

from ...consumer import Batch, call_model, loss_divisor, preference_loss, router_loss
from .base import Sums, total
from .chat import ChatTask


class PreferenceTask(ChatTask):
    teacher_keeps = ("log_probs",)
    needs_teacher = True

    def forward(self, batch: Batch) -> Tensor:
        output = call_model(self.model, batch, loss=False)
        loss = preference_loss(output.logits, batch, beta=self.settings.beta, divisor=loss_divisor([batch]))
        return loss + router_loss(self.model, output)

    def measure(self, batch: Batch) -> Sums:
        logits = call_model(self.model, batch, loss=False).logits
        losses = preference_loss(logits, batch, beta=self.settings.beta, reduction="none")
        each = torch.ones_like(losses, dtype=torch.bool)
        return {"val_loss": total(losses, each), "val_accuracy": total(losses < math.log(2), each)}
