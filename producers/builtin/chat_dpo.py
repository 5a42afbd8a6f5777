"""Rows of preference pairs, for DPO."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field

from .. import steps
from ..base import FileRequest, schema
from ..sources.chat.fields import PAIR_FIELDS
from ..sources.chat.pairs import PairRecipe
from .chat_sft import ChatSFT


class ChatDPO(ChatSFT):
    """A row holds whole pairs. Each is two items: the chosen conversation, and then the rejected one.

    `labels` equal `input_ids` in the two final replies, and `pairs` counts a row's pairs.
    """

    type_name = "chat_dpo"
    size_independent = True
    recipe = PairRecipe

    class Config(ChatSFT.Config):
        more_columns = tuple(PAIR_FIELDS)

        block_size: int = Field(2048, ge=4, description="Tokens in a row, and so in both sides of a pair.")
        train_on: Literal["last"] = Field("last", description="Only the final replies carry a loss.")

    @classmethod
    def teacher_keeps(cls, config: Any) -> str:
        return "log_probs"

    def build_meta(self) -> dict[str, Any]:
        row = ("int64", self.config.block_size)
        fields = schema(input_ids=row, labels=row, position_ids=row, pairs=("int64",))
        return super().build_meta() | {"training_type": "DPO", "batch_schema": fields}

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        request.accept_controls()
        text, (plan, numbers) = self.text_of(request.split), self.choose_rows(request)
        rows = steps.pack(text, plan, numbers, self._pad_id, by_line=True)
        pairs = np.asarray(plan.firsts[numbers + 1] - plan.firsts[numbers])
        return {
            "input_ids": rows.tokens,
            "labels": steps.label(rows),
            "position_ids": rows.positions,
            "pairs": pairs,
        }
