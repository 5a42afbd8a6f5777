"""Masked-token rows for BERT-style and masked diffusion models: window, select, corrupt, label."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationInfo, field_validator, model_validator

from ...common.config import folder_of
from ...common.errors import ProviderError
from ...common.format.schema import narrowest
from ...common.kernels import Ints
from ...common.protocol.directory import SPLITS
from ..base import FileRequest, schema
from ..randomness import keys, shuffled
from ..sources.corpus import Corpus, CorpusProvider, open_corpus
from ..sources.prepare import Shape
from ..sources.vocabulary import Vocabulary
from ..steps import masking
from ..steps.selection import Fixed, Selection, Selector, parse_stage
from ..steps.windows import LineWindows, UniformWindows, Windows

FEW_ROWS_A_STAGE = 10


class CharDiffusion(CorpusProvider):
    """`x` is a window corrupted at the picked positions; `y` holds the original tokens there."""

    type_name = "char_diffusion"

    class Config(CorpusProvider.Config):
        mask_probability: float = Field(
            0.15, gt=0, le=1, description="Chance that a position is picked, if there are no stages."
        )
        unmasking_stages: tuple[Selector, ...] = Field((), description="Selectors for train.")
        validation_stages: tuple[Selector, ...] = Field(
            (), description="Selectors for val. By default, the same as for train."
        )
        use_all_stages_for_training: bool = Field(
            True, description="Mix all stages in every file, or else follow the `stage` control."
        )
        align_to_lines: bool = Field(
            False, description="Start each row at a line, keep whole lines, and pad the rest."
        )

        @field_validator("unmasking_stages", "validation_stages", mode="before")
        @classmethod
        def _parse_stages(cls, stages: Any, info: ValidationInfo) -> Any:
            if not isinstance(stages, list | tuple):
                return stages
            return [parse_stage(stage, n, folder_of(info)) for n, stage in enumerate(stages)]

        @model_validator(mode="after")
        def _check_stages(self) -> Self:
            if self.unmasking_stages and "mask_probability" in self.model_fields_set:
                raise ValueError("mask_probability has no effect beside unmasking_stages; remove one")
            if not self.unmasking_stages and not self.use_all_stages_for_training:
                raise ValueError("use_all_stages_for_training = false needs unmasking_stages")
            mixed = self.unmasking_stages if self.use_all_stages_for_training else ()
            stages = max(len(mixed), len(self.validation_stages or self.unmasking_stages))
            if stages > self.rows_per_file:
                raise ValueError(
                    f"a file of {self.rows_per_file} rows cannot hold all {stages} stages; "
                    "raise batches_per_file or batch_size"
                )
            return self

    config: Config

    @cached_property
    def corpus(self) -> Corpus:
        padded = self.config.align_to_lines
        roles = ("mask", "pad") if padded else ("mask",)
        return open_corpus(self.config, Shape(joined=True, by_line=padded), roles)

    def setup(self) -> None:
        config = self.config
        train = config.unmasking_stages or (Fixed(mask_probability=config.mask_probability),)
        self.stages = {"train": train, "val": config.validation_stages or train}
        self._has_stage = bool(config.unmasking_stages or config.validation_stages)
        self._has_t = any(stage.gives_t for stages in self.stages.values() for stage in stages)
        self._windows = {split: self._windows_of(split) for split in SPLITS}

    def _windows_of(self, split: str) -> UniformWindows | LineWindows:
        width, vocabulary = self.config.block_size, self.corpus.vocabulary
        if not self.config.align_to_lines:
            return UniformWindows(self.tokens_of(split, width), width, vocabulary.dtype)
        self.tokens_of(split)
        text = self.corpus.splits[split]
        return LineWindows(text.tokens, text.lines, width, vocabulary.dtype, vocabulary.ids["pad"])

    def build_meta(self) -> dict[str, Any]:
        row = ("int64", self.config.block_size)
        fields: dict[str, Any] = {"x": row, "y": row}
        fields |= {"stage": ("int64",)} if self._has_stage else {}
        fields |= {"t": ("float32",)} if self._has_t else {}
        fields |= {"length": ("int64",)} if self.config.align_to_lines else {}
        meta = super().build_meta() | {"training_type": "MLM", "batch_schema": schema(**fields)}
        if not self.config.unmasking_stages:
            meta["mask_probability"] = self.config.mask_probability
        if self._has_stage:
            meta["use_all_stages_for_training"] = self.config.use_all_stages_for_training
            meta["unmasking_stages"] = [stage.describe() for stage in self.stages["train"]]
            meta["validation_stages"] = [stage.describe() for stage in self.stages["val"]]
        return meta

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        stages, rng = self.stages[request.split], request.rng
        stage = self.choose_stages(request)
        windows = self.choose_windows(request)
        picked, t = self.select(windows, stages, stage, rng)
        bert = np.array([not selector.always_mask for selector in stages])[stage]
        fields: dict[str, Any] = {
            "x": self.corrupt(windows, picked, bert, request),
            "y": self.label(windows, picked),
        }
        fields |= {"stage": stage} if self._has_stage else {}
        fields |= {"t": t} if self._has_t else {}
        fields |= {"length": windows.lengths} if self.config.align_to_lines else {}
        return fields

    def choose_stages(self, request: FileRequest) -> Ints:
        """Return each row's stage: an even, shuffled mix, or the curriculum's one stage."""
        count = len(self.stages[request.split])
        dtype = narrowest(0, count)
        curriculum = request.split == "train" and not self.config.use_all_stages_for_training
        request.accept_controls(*["stage"] * curriculum)
        stage = request.controls.get("stage", 0)
        if type(stage) is not int or not 0 <= stage < count:
            raise ValueError(f"stage must be a whole number from 0 to {count - 1}, not {stage!r}")
        if curriculum or count == 1:
            return np.full(request.rows, stage, dtype)
        # A source with few rows in a mixture's file goes on through the stages where it left off. To start
        # afresh in each file would slight the later ones, or never reach them.
        few = request.rows < min(self.config.rows_per_file, FEW_ROWS_A_STAGE * count)
        first = request.first_row % count if few else 0
        return ((first + shuffled(request.rng, request.rows)) % count).astype(dtype)

    def choose_windows(self, request: FileRequest) -> Windows:
        return self._windows[request.split].draw(request.rng, request.rows)

    def select(
        self, windows: Windows, stages: Sequence[Selector], stage: Ints, rng: np.random.Generator
    ) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        """Return the picked positions, and `t`, which is 1 in rows whose selector gives none."""
        t = np.ones(len(stage), np.float32)
        picked, vocabulary = np.empty(windows.tokens.shape, np.bool_), self.corpus.vocabulary
        for number, selector in enumerate(stages):
            rows = np.flatnonzero(stage == number)
            if len(rows) == len(stage):  # Nothing to gather or scatter.
                picked, t[:] = _picks(selector, windows, rng, vocabulary)
            elif len(rows):
                part = Windows(windows.tokens[rows], windows.lengths[rows])
                picked[rows], t[rows] = _picks(selector, part, rng, vocabulary)
        return picked, t

    def corrupt(
        self, windows: Windows, picked: NDArray[np.bool_], bert: NDArray[np.bool_], request: FileRequest
    ) -> Ints:
        vocabulary, x = self.corpus.vocabulary, np.empty_like(windows.tokens)
        masking.corrupt(
            x,
            windows.tokens,
            picked.view(np.uint8),
            keys(request.rng, len(x)),
            bert,
            vocabulary.ids["mask"],
            vocabulary.size,
            vocabulary.special_runs,
        )
        return x

    def label(self, windows: Windows, picked: NDArray[np.bool_]) -> Ints:
        y = np.empty_like(windows.tokens)
        masking.label(y, windows.tokens, picked.view(np.uint8))
        return y


def _picks(
    selector: Selector, windows: Windows, rng: np.random.Generator, vocabulary: Vocabulary
) -> tuple[NDArray[np.bool_], NDArray[np.float32] | float]:
    """Run a selector, which may be a user's: the kernels after it check no bounds."""
    result, name = selector.select(windows, rng), type(selector).__name__
    picked, t = result if isinstance(result, Selection) else (result, None)
    picked = np.require(picked, requirements=["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])
    if picked.dtype != np.bool_ or picked.shape != windows.tokens.shape:
        raise ProviderError(
            f"{name}.select must pick with a bool array of shape {windows.tokens.shape}, "
            f"not {picked.dtype} of shape {picked.shape}"
        )
    if (t is not None) != selector.gives_t:
        raise ProviderError(f"{name}.select must return `t` exactly when its class sets gives_t = True")
    spared = vocabulary.special_runs if selector.spares_special_tokens else vocabulary.filler_runs
    masking.spare(picked.view(np.uint8), windows.tokens, windows.lengths, spared)
    return picked, 1.0 if t is None else t
