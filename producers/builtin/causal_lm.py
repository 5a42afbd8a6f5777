"""Next-token rows in exact shuffled epochs: the baseline for every other objective."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field

from ...common.protocol.directory import SPLITS
from ..base import FileRequest, schema
from ..sources.corpus import CorpusProvider
from ..steps.masking import IGNORE_INDEX
from ..steps.order import epoch_order, order_key
from ..steps.windows import gather


class CausalLM(CorpusProvider):
    """`y` is `x` one token on. Every token but a split's first is a target once an epoch, so the row
    at the split's end is short. It is padded with id 0 and the label -100, or left out with `drop_last`.
    """

    type_name = "causal_lm"

    class Config(CorpusProvider.Config):
        drop_last: bool = Field(
            False, description="Leave out each split's short last row, so that no label is ever -100."
        )

    config: Config

    def setup(self) -> None:
        self._tokens = {split: self.tokens_of(split, self.config.block_size + 1) for split in SPLITS}
        self._keys = {split: order_key(self.config.seed, split) for split in SPLITS}

    def rows_per_epoch(self, split: str) -> int:
        full, rest = divmod(len(self._tokens[split]) - 1, self.config.block_size)
        return full + (rest > 0 and not self.config.drop_last)

    def build_meta(self) -> dict[str, Any]:
        row = ("int64", self.config.block_size)
        return super().build_meta() | {
            "training_type": "CLM",
            "batch_schema": schema(x=row, y=row),
            "rows_per_epoch": {split: self.rows_per_epoch(split) for split in SPLITS},
        }

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        request.accept_controls()
        split, width = request.split, self.config.block_size
        tokens, count = self._tokens[split], self.rows_per_epoch(split)
        starts = width * epoch_order(request.first_row, request.rows, count, self._keys[split])
        lengths = np.minimum(width, len(tokens) - 1 - starts)
        x = np.empty((request.rows, width), self.corpus.vocabulary.dtype)
        y = np.empty_like(x)
        gather(x, tokens, starts, lengths, 0)
        gather(y, tokens, starts + 1, lengths, IGNORE_INDEX)
        return {"x": x, "y": y}
