"""Next-token rows in exact shuffled epochs: the baseline for every other objective."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..common.layout import SPLITS
from .base import FileRequest, schema
from .corpus import CorpusProvider
from .epochs import epoch_order, order_key
from .masking import IGNORE_INDEX
from .windows import gather


class CausalLM(CorpusProvider):
    """`y` is `x` one token on. Every token but a split's first is a target once an epoch, so the row
    at the split's end is short: the rest of it has id 0 and no loss.
    """

    type_name = "causal_lm"

    def setup(self) -> None:
        self._tokens = {split: self.tokens_of(split, self.config.block_size + 1) for split in SPLITS}
        self._keys = {split: order_key(self.config.seed, split) for split in SPLITS}

    def rows_per_epoch(self, split: str) -> int:
        return -(-(len(self._tokens[split]) - 1) // self.config.block_size)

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
