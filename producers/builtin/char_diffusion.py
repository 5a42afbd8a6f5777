"""Masked-token rows for BERT-style and masked diffusion models: window, select, corrupt, label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationInfo, field_validator, model_validator

from ...common.config import folder_of
from ...common.errors import ConfigError
from ...common.format.schema import narrowest
from ...common.kernels import Ints
from .. import steps
from ..base import FileRequest, schema
from ..randomness import shuffled
from ..sources.corpus import Corpus, CorpusProvider, open_corpus
from ..sources.documents import Shape
from ..steps import Fixed, Rows
from ..steps.selection import BUILT_IN, Selector, parse_stage

FEW_ROWS_A_STAGE = 10
MASK_TOKEN = "A token to use as the mask, as text or an id. By default the tokenizer's, or else a new id."


def check_mask(vocabulary: steps.Vocabulary) -> None:
    """Refuse a mask that a model could not tell from the end of a text, which it has to learn to write."""
    if vocabulary.ids["mask"] == vocabulary.ids.get("eos"):
        raise ConfigError(
            "mask_token is the token that ends a text, so the model could never learn to end one. Name "
            "another, or leave mask_token out to get a new id."
        )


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
        order: Literal["random", "epochs"] = Field(
            "random", description="Rows start anywhere, or else each token is in one row an epoch."
        )
        add_special_tokens: bool = Field(
            False, description="Wrap each row as the tokenizer would, as in `[CLS]` and `[SEP]`."
        )
        mask_token: str | int | None = Field(None, description=MASK_TOKEN)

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
            if stages > self.rows_per_file and self.order == "random":
                raise ValueError(
                    f"a file of {self.rows_per_file} rows cannot hold all {stages} stages; "
                    "raise batches_per_file or batch_size"
                )
            return self

    config: Config

    @classmethod
    def is_size_independent(cls, config: Any) -> bool:
        """Random windows and users' selectors draw from the file's generator, and so may a subclass."""
        stages = {type(stage) for stage in (*config.unmasking_stages, *config.validation_stages)}
        is_free = config.order == "epochs" and stages <= {*BUILT_IN.values()}
        return is_free if cls is CharDiffusion else super().is_size_independent(config)

    @cached_property
    def corpus(self) -> Corpus:
        by_line = self.config.align_to_lines
        roles = ("mask", "pad") if by_line and self.config.mask_token is None else ("mask",)
        return open_corpus(self.config, Shape(joined=True, by_line=by_line), roles + self.needs_tokens)

    def setup(self) -> None:
        config = self.config
        train = config.unmasking_stages or (Fixed(mask_probability=config.mask_probability),)
        self.stages = dict.fromkeys(["val", *self.split_names], config.validation_stages or train) | {
            "train": train
        }
        self._has_stage = bool(config.unmasking_stages or config.validation_stages)
        selectors = [stage for stages in self.stages.values() for stage in stages]
        vocabulary, row = self.corpus.vocabulary, ("int64", config.block_size)
        if config.mask_token is not None and not all(stage.spares_special_tokens for stage in selectors):
            check_mask(vocabulary)
        self._pad_id = vocabulary.ids.get("pad", 0)
        self._wrappers = sum(map(len, vocabulary.wrapping)) if config.add_special_tokens else 0
        if (width := config.block_size - self._wrappers) < 1:
            raise ConfigError(
                f"block_size leaves no room beside the {self._wrappers} special tokens of a row"
            )
        is_padded = config.align_to_lines or config.order == "epochs"
        is_spared = config.align_to_lines and all(stage.spares_special_tokens for stage in selectors)
        self._closer = vocabulary.wrapping[1][:1] if self._wrappers and is_spared else ()
        self._lines, self._rows = {}, {}
        for split in self.corpus.splits:
            text = self.text_of(split, 1 if is_padded else width)
            if config.align_to_lines and config.order == "epochs":
                self._lines[split] = steps.epoch_windows(text, width)
                self._rows[split] = len(self._lines[split]) - 1
            elif config.order == "epochs":
                self._rows[split] = -(-len(text) // width)
            elif config.align_to_lines and text.lines is not None:
                self._lines[split] = steps.short_lines(text.lines, width)
        has_t = any(stage.gives_t for stage in selectors)
        t = ("float32", *row[1:] * any(stage.t_per_token for stage in selectors))
        optional = [
            ("stage", ("int64",), self._has_stage),
            ("t", t, has_t),
            ("length", ("int64",), is_padded),
            ("maskable", ("int64",), has_t and self._wrappers),
        ]
        self._schema: dict[str, Any] = {"x": row, "y": row} | {
            name: spec for name, spec, is_wanted in optional if is_wanted
        }
        blocks = {
            stage.block_length if isinstance(stage, steps.BlockDiffusion) else 0 for stage in selectors
        }
        self._block_length = blocks.pop() if len(blocks) == 1 else 0

    def build_meta(self) -> dict[str, Any]:
        meta = super().build_meta() | {"training_type": "MLM", "batch_schema": schema(**self._schema)}
        wrapping = self._wrappers and list(self.corpus.vocabulary.wrapping)
        own = {"rows_per_epoch": self._rows, "block_length": self._block_length, "wrapping": wrapping}
        meta |= {key: value for key, value in own.items() if value}
        if not self.config.unmasking_stages:
            meta["mask_probability"] = self.config.mask_probability
        if self._has_stage:
            meta["use_all_stages_for_training"] = self.config.use_all_stages_for_training
            meta["unmasking_stages"] = [stage.describe() for stage in self.stages["train"]]
            meta["validation_stages"] = [stage.describe() for stage in self.stages["val"]]
        return meta

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        if self.config.order == "epochs" and self.is_size_independent(self.config):
            request = replace(request, rng=steps.row_rng(request))
        stages, stage = self.stages[request.split], self.choose_stages(request)
        windows = self.choose_windows(request)
        numbers = request.first_row + np.arange(request.rows)
        if self.config.order == "epochs" and self._mixes_stages(request):
            numbers //= len(stages)  # Each stage counts its own rows, or it would miss some strata.
        picked, t = self.select(windows._replace(numbers=numbers), stages, stage, request.rng)
        bert = np.array([not selector.always_mask for selector in stages])[stage]
        if len(self._schema.get("t", ())) > t.ndim:  # Only another split has a rate for each token.
            t = t[:, None].repeat(self.config.block_size, 1)
        fields: dict[str, Any] = {
            "x": self.corrupt(windows, picked, bert, request),
            "y": self.label(windows, picked),
        }
        fields |= {"stage": stage, "t": t, "length": windows.lengths}
        fields["maskable"] = windows.lengths - self._wrappers
        return {name: fields[name] for name in self._schema}

    def _mixes_stages(self, request: FileRequest) -> bool:
        return request.split != "train" or self.config.use_all_stages_for_training

    def choose_stages(self, request: FileRequest) -> Ints:
        """Return each row's stage: an even, shuffled mix, or the curriculum's one stage."""
        count = len(self.stages[request.split])
        dtype = narrowest(0, count)
        curriculum = not self._mixes_stages(request)
        request.accept_controls(*["stage"] * curriculum)
        stage = request.controls.get("stage", 0)
        if type(stage) is not int or not 0 <= stage < count:
            raise ValueError(f"stage must be a whole number from 0 to {count - 1}, not {stage!r}")
        if curriculum or count == 1:
            return np.full(request.rows, stage, dtype)
        if self.config.order == "epochs":  # The windows are shuffled already.
            return ((request.first_row + np.arange(request.rows)) % count).astype(dtype)
        # A source with few rows in a mixture's file goes on through the stages where it left off. To start
        # afresh in each file would slight the later ones, or never reach them.
        few = request.rows < min(self.config.rows_per_file, FEW_ROWS_A_STAGE * count)
        first = request.first_row % count if few else 0
        return ((first + shuffled(request.rng, request.rows)) % count).astype(dtype)

    def choose_windows(self, request: FileRequest) -> Rows:
        """Return the uncorrupted rows. A subclass may override this, or any of the next three."""
        text, width = self.text_of(request.split), self.config.block_size - self._wrappers
        lines = self._lines.get(request.split)
        if self.config.order == "epochs":
            numbers = steps.epoch_order(request, self._rows[request.split])
            starts = width * numbers if lines is None else lines[numbers]
            lengths = None if lines is None else lines[numbers + 1] - starts
            rows = steps.cut_windows(text, starts, width, lengths, self._pad_id)
        elif lines is None:
            rows = steps.random_windows(text, request, width)
        else:
            rows = steps.line_windows(text, request, width, lines, self._pad_id)
        if self._closer:  # A document's separator at a row's end would stand twice.
            lasts = rows.tokens[np.arange(request.rows), rows.lengths - 1]
            rows = rows._replace(lengths=rows.lengths - (lasts == self._closer[0]))
        return steps.wrap(rows, text.vocabulary, self._pad_id) if self._wrappers else rows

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
