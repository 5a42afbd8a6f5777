"""A provider of your own: rows of sorted numbers with some hidden. Run it with

make run CONFIG=examples/sorting.toml
"""

import numpy as np
from pydantic import Field

from batchspool.producers import DataProviderBase


class SortedNumbers(DataProviderBase):
    class Config(DataProviderBase.Config):
        numbers: int = Field(50, ge=2)
        hidden_share: float = Field(0.2, gt=0, lt=1)

    def build_meta(self):
        numbers = self.config.numbers
        return {"training_type": "MLM", "vocab_size": numbers + 1, "mask_token_id": numbers}

    def sample_batch(self, split, rng):
        shape = (self.config.batch_size, self.config.block_size)
        rows = np.sort(rng.integers(self.config.numbers, size=shape))
        hidden = rng.random(shape) < self.config.hidden_share
        return {"x": np.where(hidden, self.config.numbers, rows), "y": np.where(hidden, rows, -100)}
