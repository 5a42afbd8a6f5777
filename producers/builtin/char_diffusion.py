"""Masked-token rows for BERT-style and masked diffusion models: window, select, corrupt, label."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationInfo, field_validator, model_validator

from ...common.config import folder_of
from ...common.format.schema import narrowest
from ...common.kernels import Ints
from .. import steps
from ..base import FileRequest, schema
from ..randomness import shuffled
from ..sources.corpus import Corpus, CorpusProvider, open_corpus
from ..sources.documents import Shape
from ..steps import Fixed, Rows
from ..steps.selection import Selector, parse_stage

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
        return open_corpus(self.config, Shape(joined=True, by_line=padded), roles + self.needs_tokens)

    def setup(self) -> None:
        config = self.config
        train = config.unmasking_stages or (Fixed(mask_probability=config.mask_probability),)
        self.stages = dict.fromkeys(["val", *self.split_names], config.validation_stages or train) | {
            "train": train
        }
        self._has_stage = bool(config.unmasking_stages or config.validation_stages)
        self._has_t = any(stage.gives_t for stages in self.stages.values() for stage in stages)
        self._lines = {}
        for split in self.corpus.splits:
            text = self.text_of(split, 1 if config.align_to_lines else config.block_size)
            if config.align_to_lines and text.lines is not None:
                self._lines[split] = steps.short_lines(text.lines, config.block_size)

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

    def choose_windows(self, request: FileRequest) -> Rows:
        """Return the uncorrupted rows. A subclass may override this, or any of the next three."""
        text, width = self.text_of(request.split), self.config.block_size
        if not self.config.align_to_lines:
            return steps.random_windows(text, request, width)
        return steps.line_windows(
            text, request, width, self._lines[request.split], text.vocabulary.ids["pad"]
        )

    def select(
        self, windows: Rows, stages: Sequence[Selector], stage: Ints, rng: np.random.Generator
    ) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        """Return the picked positions, and `t`, which is 1 in rows whose selector gives none."""
        rows: Any = steps.select(windows, stages, rng, self.corpus.vocabulary, stage)
        return rows.trainable, rows.t

    def corrupt(
        self, windows: Rows, picked: NDArray[np.bool_], bert: NDArray[np.bool_], request: FileRequest
    ) -> Ints:
        return steps.corrupt(windows._replace(trainable=picked), request.rng, self.corpus.vocabulary, bert)

    def label(self, windows: Rows, picked: NDArray[np.bool_]) -> Ints:
        return steps.label(windows._replace(trainable=picked))
