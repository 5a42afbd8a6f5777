"""Train a Hugging Face causal model on preference pairs, with DPO."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from ...consumer import Batch, call_model, loss_divisor, preference_loss
from ..settings import TrainSettings
from .base import Sums, total
from .chat import ChatTask


class PreferenceTask(ChatTask):
    teacher_keeps = ("log_probs",)
    needs_teacher = True

    def __init__(self, meta: Mapping[str, Any], settings: TrainSettings) -> None:
        super().__init__(meta, settings)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off, as the reference model's is."""
        return super().train(False)

    def forward(self, batch: Batch) -> Tensor:
        logits = call_model(self.model, batch, loss=False).logits
        return preference_loss(logits, batch, beta=self.settings.beta, divisor=loss_divisor([batch]))

    def measure(self, batch: Batch) -> Sums:
        logits = call_model(self.model, batch, loss=False).logits
        losses = preference_loss(logits, batch, beta=self.settings.beta, reduction="none")
        each = torch.ones_like(losses, dtype=torch.bool)
        return {"val_loss": total(losses, each), "val_accuracy": total(losses < math.log(2), each)}
