"""Any stream of tokens with a `[teacher]`: its own rows, and the teacher's fields beside them.

The rows are cut from the files that the stream would have had without a teacher. So they are the same rows,
and the files in the queue can be as small as a slow teacher needs.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from ...common.config import validate
from ...common.errors import ConfigError
from ...common.format.collated import PackedBatches
from ...common.format.files import Tensors, join_rows
from ...common.format.meta import IGNORE_INDEX, WITHIN_ROUNDING, by_role
from ...common.format.text import check_vocabulary
from ..base import DataProviderBase, FileRequest, Origins, schema
from ..fingerprint import content_of
from .model import FrozenModel, text_config, tokens_in
from .settings import TeacherSettings, located
from .targets import Teacher, fields_of

SHIFTED = ("SFT", "DPO")
"""The `training_type`s whose labels are those of the next position's output."""
KINDS = ("CLM", "MLM", *SHIFTED)


class Taught(DataProviderBase):
    """What `load_provider` returns for a config with a `[teacher]`. `untaught` makes the rows."""

    size_independent = True

    class Config(DataProviderBase.Config):
        provider: type[DataProviderBase]
        settings: DataProviderBase.Config
        teacher: TeacherSettings

        @property
        def leaves_file_size_open(self) -> bool:
            return True

    config: Config

    @classmethod
    def around(
        cls, provider: type[DataProviderBase], settings: Any, table: Any, folder: Path | None
    ) -> Config:
        """Return the settings for a provider with this `[teacher]` table, from a config in `folder`."""
        if not isinstance(table, dict):
            raise ConfigError(f'bad config: teacher must be a table with model = "...", not {table!r}')
        usual = {"keep": provider.teacher_keeps(settings)}
        teacher = validate(TeacherSettings, usual | located(table, folder), table="teacher")
        shared = {key: getattr(settings, key) for key in DataProviderBase.Config.model_fields}
        return cls.Config.model_construct(**shared, provider=provider, settings=settings, teacher=teacher)

    @classmethod
    def content_settings(cls, config: Any) -> dict[str, Any]:
        own = config.provider.content_settings(config.settings)
        if "batches_per_file" in own:  # It no longer says what is in a file, but still decides the rows.
            own["batches_per_draw"] = own.pop("batches_per_file")
        teacher = {"model": config.teacher.content(), **content_of(config.teacher)}
        return dict(own) | {f"teacher.{key}": value for key, value in teacher.items()}

    def setup(self) -> None:
        settings = self.config.teacher
        self.untaught = untaught = self.config.provider(self.config.settings)
        untaught.contents_of("train", 0, {})  # Which finds the fields that it has not declared.
        self.file_batches = 1  # A producer chooses another number once it has timed the teacher.
        self.reproducible = untaught.reproducible and WITHIN_ROUNDING
        meta, length = untaught.own_meta, _row_length(untaught)
        self._kind, self._folder = meta["training_type"], settings.folder()
        model = text_config(self._folder)
        check_vocabulary(f"the teacher {settings.model}", tokens_in(self._folder), model.vocab_size, meta)
        _check_fits(settings, model, length, meta["vocab_size"])
        self._added = fields_of(settings, length, _width(model, settings))
        # The losses look for `y`, and then `labels`. For any other arrangement they get the labels again.
        names = [field.name for field in untaught.fields]
        usual = "labels" if self._kind in SHIFTED else "y"
        is_usual = untaught.field_roles.get(usual) == "labels" and (usual == "y" or "y" not in names)
        self._labels = {} if is_usual else {"teacher_labels": ("int64", length)}
        if taken := {*self._added, *self._labels}.intersection(names):
            raise ConfigError(f"a teacher adds the field {min(taken)!r}, but the stream has one already")

    @cached_property
    def teacher(self) -> Teacher:
        """The model is loaded on first use, since preparing a corpus does not need it."""
        settings, is_causal = self.config.teacher, self._kind != "MLM"
        model = FrozenModel(settings, self._folder, is_causal=is_causal)
        return Teacher(model, settings, self.untaught.own_meta["vocab_size"], is_causal=is_causal)

    @cached_property
    def split_names(self) -> Sequence[str]:
        return self.untaught.split_names

    def build_meta(self) -> dict[str, Any]:
        own = [field.describe() for field in self.untaught.fields]
        return self.untaught.own_meta | {
            "batch_schema": own + schema(**self._added, **self._labels),
            "field_roles": self.untaught.field_roles,
            "teacher": self.config.teacher.model_dump(mode="json", include={"model", "keep"}),
        }

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        pieces = [self._piece(request, *stretch) for stretch in self._stretches(request)]
        fields = {f.name: join_rows([piece[f.name] for piece in pieces], f) for f in self.untaught.fields}
        rows = by_role(fields, self.untaught.field_roles)
        labels = rows["labels"].long()
        if self._kind in SHIFTED:
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        added = {
            name: torch.zeros(
                request.rows, *shape, dtype=torch.int32 if kind == "int64" else getattr(torch, kind)
            )
            for name, (kind, *shape) in self._added.items()
        }
        self.teacher.fill(added, rows, labels, request)
        return fields | added | dict.fromkeys(self._labels, labels)

    def _stretches(self, request: FileRequest) -> list[tuple[int, range]]:
        """Return each of the untaught stream's files that a request has rows of, and those rows."""
        size = self.untaught.file_batches * self.config.batch_size
        start, stop = request.first_row, request.first_row + request.rows
        files = range(start // size, (stop - 1) // size + 1)
        return [(n, range(max(start - n * size, 0), min(stop - n * size, size))) for n in files]

    def _piece(self, request: FileRequest, file_idx: int, rows: range) -> Tensors:
        contents = self.untaught.contents_of(request.split, file_idx, request.controls)
        if isinstance(contents, PackedBatches):
            raise ConfigError(f"a teacher needs rows of one shape, and {request.split} has others later on")
        return {name: tensor[rows.start : rows.stop].clone() for name, tensor in contents.items()}

    def row_origins(self, request: FileRequest, rows: Sequence[int]) -> list[Origins]:
        found = []
        for file_idx, own in self._stretches(request):
            within = self.untaught._request(request.split, file_idx, request.controls)
            found += self.untaught.row_origins(within, own)
        return [found[row] for row in rows]


def _row_length(provider: DataProviderBase) -> int:
    """Return the tokens in a row, or raise `ConfigError` if a teacher cannot read this stream."""
    meta, roles = provider.own_meta, {} if provider.collated else provider.field_roles
    shapes = by_role({field.name: field.shape for field in provider.fields}, roles)
    shape, kind = shapes.get("inputs", ()), meta.get("training_type")
    if kind not in KINDS or "vocab_size" not in meta or len(shape) != 1 or shapes.get("labels") != shape:
        raise ConfigError(
            "a teacher needs rows of token ids with their labels, a vocab_size, and a training_type of "
            f"{', '.join(KINDS)}. {type(provider).__name__} has {kind!r}, and the fields "
            f"{[field.name for field in provider.fields]}."
        )
    if "block_length" in meta:
        raise ConfigError(
            "a teacher cannot teach block diffusion: it would read the whole masked row, while the student "
            "reads each block after the clean ones. Use a `diffusion` stage, or leave [teacher] out."
        )
    return shape[0]


def _check_fits(settings: TeacherSettings, model: Any, length: int, vocab_size: int) -> None:
    name = f"the teacher {settings.model}"
    if 0 < (longest := getattr(model, "max_position_embeddings", None) or 0) < length:
        raise ConfigError(f"{name} takes up to {longest:,} tokens. Lower block_size to that.")
    if settings.keep == "top_k" and settings.k > vocab_size:
        raise ConfigError(f"teacher.k is {settings.k:,}, and the vocabulary has only {vocab_size:,} ids")
    depth = getattr(model, "num_hidden_layers", 0)
    if settings.keep == "hidden_states" and not all(-depth - 1 <= n <= depth for n in settings.layers):
        raise ConfigError(f"teacher.layers is {list(settings.layers)}, and {name} has layers 0 to {depth}")


def _width(model: Any, settings: TeacherSettings) -> int:
    """Return the size of the hidden states that are kept. OPT projects its last ones."""
    inner = getattr(model, "hidden_size", 0)
    last = (-1, getattr(model, "num_hidden_layers", 0))
    widths = {getattr(model, "word_embed_proj_dim", inner) if n in last else inner for n in settings.layers}
    if len(widths) > 1:
        raise ConfigError(f"the layers {list(settings.layers)} of {settings.model} differ in width")
    return int(widths.pop())
