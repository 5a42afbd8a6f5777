"""Next-token rows in exact shuffled epochs: the baseline for every other objective."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from .. import steps
from ..base import FileRequest, schema
from ..sources.corpus import CorpusProvider


class CausalLM(CorpusProvider):
    """`y` is `x` one token on. Every token but a split's first is a target once an epoch, so the row
    at the split's end is short. It is padded with id 0 and the label -100, or left out with `drop_last`.

    With `packing`, rows hold whole documents, and every token but a document's first is a target.
    """

    type_name = "causal_lm"
    size_independent = True

    class Config(CorpusProvider.Config):
        packing: Literal["none", "best_fit"] = Field(
            "none", description="`best_fit` cuts no document that fits a row, and adds `position_ids`."
        )
        drop_last: bool = Field(
            False, description="Leave out each split's short last row, so that no label is ever -100."
        )

        @model_validator(mode="after")
        def _check_packing(self) -> Self:
            if self.drop_last and self.packing != "none":
                raise ValueError(
                    "drop_last has no effect with packing, where any row may have labels of -100"
                )
            return self

    config: Config

    def setup(self) -> None:
        width, self._rows, self._plans = self.config.block_size, {}, {}
        for split in self.corpus.splits:
            if self.config.packing == "none":
                full, rest = divmod(len(self.text_of(split, width + 1)) - 1, width)
                self._rows[split] = full + (rest > 0 and not self.config.drop_last)
            else:
                self._plans[split] = steps.plan_pieces(self.text_of(split), width)
                self._rows[split] = self._plans[split].rows

    def build_meta(self) -> dict[str, Any]:
        names = ["x", "y", *["position_ids"] * bool(self._plans)]
        fields = schema(**dict.fromkeys(names, ("int64", self.config.block_size)))
        own = {"training_type": "CLM", "batch_schema": fields, "rows_per_epoch": self._rows}
        return super().build_meta() | own

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        request.accept_controls()
        text, width = self.text_of(request.split), self.config.block_size
        numbers = steps.epoch_order(request, self._rows[request.split])
        if self._plans:
            rows, labels = steps.causal_pack(text, self._plans[request.split], numbers)
            return {"x": rows.tokens, "y": labels, "position_ids": rows.positions}
        rows, labels = steps.causal_windows(text, width * numbers, width)
        return {"x": rows.tokens, "y": labels}
