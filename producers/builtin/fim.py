"""Fill in the middle: predict a span of text after its two sides, or a gap of one token from both."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ...common.errors import ConfigError
from ...common.format.schema import narrowest
from .. import steps
from ..base import FileRequest, schema
from ..randomness import keys
from ..sources.corpus import Corpus, CorpusProvider, open_corpus
from ..sources.documents import Shape
from ..steps import infilling
from ..steps.order import order_key
from ..steps.spans import SENTINELS

VARIANTS = {
    "single_gap": infilling.SINGLE_GAP,
    "multi_gap": infilling.MULTI_GAP,
    "variable": infilling.VARIABLE,
}
WINDOW_TOKEN_STEP = 32
_USED_WITH = {
    **dict.fromkeys(("fim_rate", "spm_rate"), ("span",)),
    **dict.fromkeys(("offset_stride", "max_window_token"), tuple(VARIANTS)),
    "geometric_p": ("multi_gap",),
}


class _Epochs:
    """One split's cycle of epochs."""

    def __init__(self, documents: infilling.Numbers, variant: int, size: int, stride: int):
        self._documents, self._variant, self._size = documents, variant, size
        self._offsets = np.arange(size // math.gcd(stride, size)) * (stride % size) % size
        self.sizes = infilling.epoch_sizes(documents, variant, size, self._offsets)
        if sum(self.sizes.tolist()) >= 2**63:
            raise ConfigError("a cycle of epochs has over 2**63 rows. Set offset_stride = 0.")
        self._starts = np.concatenate([[0], self.sizes.cumsum()])
        self._prefix = np.full(len(documents), -1, np.int64)

    def locate(self, request: FileRequest) -> infilling.Numbers:
        cycle = (self._variant, self._size, self._offsets, self._starts, self._prefix)
        key = order_key(request.seed, request.split)
        return infilling.locate(request.first_row, request.rows, key, self._documents, *cycle)


class FillInTheMiddle(CorpusProvider):
    """`span` gives ordinary causal rows. In the other variants, query `q` may see key `k` when
    `k < length and (not causal or k <= q)`.
    """

    type_name = "fim"
    size_independent = True

    class Config(CorpusProvider.Config):
        block_size: int = Field(1024, ge=2, le=32_768, description="Tokens in a window.")
        tokenizer: str = Field("bytes", description="As for any corpus.")
        variant: Literal["single_gap", "multi_gap", "variable", "span"] = Field(
            "single_gap", description="`span` is what code models use. The others hide single tokens."
        )
        fim_rate: float = Field(
            0.5, ge=0, le=1, description="`span`: the chance that a piece is rearranged."
        )
        spm_rate: float = Field(
            0.5, ge=0, le=1, description="`span`: the share of those with the suffix first."
        )
        offset_stride: int = Field(97, ge=0, description="How far the windows move with each epoch.")
        geometric_p: float = Field(0.5, ge=0.001, le=1, description="`multi_gap`: the chance of no gap.")
        max_window_token: int = Field(127, ge=0, le=2**20, description="Where the window token is capped.")

        @model_validator(mode="after")
        def _check_variant(self) -> Self:
            for key, variants in _USED_WITH.items():
                if self.variant not in variants and key in self.model_fields_set:
                    names = " or ".join(f'"{name}"' for name in variants)
                    raise ValueError(f"{key} has an effect only with variant = {names}")
            return self

    config: Config

    @classmethod
    def is_size_independent(cls, config: Any) -> bool:
        """`multi_gap` draws its gaps from the file's generator."""
        return super().is_size_independent(config) and config.variant != "multi_gap"

    @cached_property
    def corpus(self) -> Corpus:
        if self.config.variant == "span":
            shape = Shape(joined=True, control_tokens=sum(SENTINELS, tuple[str, ...]()))
            return open_corpus(self.config, shape, self.needs_tokens)
        return open_corpus(self.config, Shape(joined=False), ("mask", "pad", *self.needs_tokens))

    def setup(self) -> None:
        config, self._spans = self.config, None
        if config.variant == "span":
            rates = (config.fim_rate, config.spm_rate)
            self._spans = steps.SpanInfilling(self.corpus.vocabulary, config.block_size, *rates)
            self._spans.check(self.text_of("train"))
            return
        self._variant = VARIANTS[config.variant]
        self._header = 1 if config.variant == "multi_gap" else 2
        self._width = config.block_size + self._header - 1
        self._first_w = self.corpus.vocabulary.size
        self._first_g = self._first_w + config.max_window_token + 1
        self._vocab_size = self._first_g + config.block_size + 1
        self._epochs = {}
        for split in self.corpus.splits:
            stride = config.offset_stride if split == "train" else 0
            self._epochs[split] = _Epochs(
                self.text_of(split).documents, self._variant, config.block_size, stride
            )

    def rows_in_epoch(self, split: str, epoch: int) -> int:
        if self._spans:
            return self._spans.count_rows(self.text_of(split))
        sizes = self._epochs[split].sizes
        return int(sizes[epoch % len(sizes)])

    def build_meta(self) -> dict[str, Any]:
        config, sizes = self.config, {split: self.rows_in_epoch(split, 0) for split in self.corpus.splits}
        meta = super().build_meta() | {"variant": config.variant, "rows_per_epoch": sizes}
        if self._spans:
            row = ("int64", config.block_size)
            own = {
                "training_type": "CLM",
                "fim_tokens": self._spans.sentinels,
                "batch_schema": schema(x=row, y=row),
            }
            return meta | self._spans.vocabulary.meta() | own
        row = ("int64", self._width)
        return meta | {
            "training_type": "FIM",
            "vocab_size": self._vocab_size,
            "header_tokens": {
                "W": [self._first_w, config.max_window_token + 1],
                "G": [self._first_g, config.block_size + 1],
            },
            "epoch_cycle": {split: epochs.sizes.tolist() for split, epochs in self._epochs.items()},
            "batch_schema": schema(x=row, y=row, causal=("bool",), length=("int64",)),
        }

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        request.accept_controls()
        if self._spans:
            return dict(zip("xy", self._spans.build(self.text_of(request.split), request), strict=True))
        config, ids, header = self.config, self.corpus.vocabulary.ids, self._header
        found = self._epochs[request.split].locate(request)
        starts, starts_in_document, lengths, gaps = found
        tokens, _, starts[:] = self.text_of(request.split).excerpt(starts, lengths)
        x = np.empty((request.rows, self._width), narrowest(0, self._vocab_size - 1))
        y = np.empty(x.shape, self.corpus.vocabulary.dtype)
        infilling.write_inputs(x, header, tokens, starts, lengths, ids["pad"])
        x[:, 0] = self._first_w + np.minimum(
            starts_in_document // WINDOW_TOKEN_STEP, config.max_window_token
        )
        if header == 2:
            x[:, 1] = self._first_g + np.where(gaps == infilling.NO_GAP, config.block_size, gaps)
        else:
            row_keys = keys(request.rng, request.rows)
            infilling.scatter_gaps(x[:, 1:], gaps, lengths, row_keys, config.geometric_p, ids["mask"])
        infilling.mask_and_label(x, y, header, tokens, found, ids["mask"])
        return {"x": x, "y": y, "causal": gaps == infilling.NO_GAP, "length": lengths + header - 1}
