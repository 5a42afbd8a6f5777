"""Next-token rows in exact shuffled epochs: the baseline for every other objective."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from .. import steps
from ..base import FileRequest, schema
from ..sources.corpus import CorpusProvider


class CausalLM(CorpusProvider):
    """`y` is `x` one token on. Every token but a split's first is a target once an epoch, so the row
    at the split's end is short. It is padded with id 0 and the label -100, or left out with `drop_last`.
    """

    type_name = "causal_lm"
    size_independent = True

    class Config(CorpusProvider.Config):
        drop_last: bool = Field(
            False, description="Leave out each split's short last row, so that no label is ever -100."
        )

    config: Config

    def setup(self) -> None:
        width, self._rows = self.config.block_size, {}
        for split in self.corpus.splits:
            full, rest = divmod(len(self.text_of(split, width + 1)) - 1, width)
            self._rows[split] = full + (rest > 0 and not self.config.drop_last)

    def build_meta(self) -> dict[str, Any]:
        row = ("int64", self.config.block_size)
        own = {"training_type": "CLM", "batch_schema": schema(x=row, y=row), "rows_per_epoch": self._rows}
        return super().build_meta() | own

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        request.accept_controls()
        text, width = self.text_of(request.split), self.config.block_size
        starts = width * steps.epoch_order(request, self._rows[request.split])
        rows, labels = steps.causal_windows(text, starts, width)
        return {"x": rows.tokens, "y": labels}
