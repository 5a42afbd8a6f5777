"""Several streams mixed row by row, with weights that a schedule or the trainer can change."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, TypeAdapter, ValidationInfo, field_validator, model_validator

from ...common.config import Config as RawConfig
from ...common.config import Settings, folder_of, suggest
from ...common.errors import ConfigError
from ...common.format.meta import WITHIN_ROUNDING
from ...common.format.schema import narrowest
from ..base import DataProviderBase, FileRequest, Origins, schema
from ..columns import as_array, as_values
from ..fingerprint import NOT_CONTENT
from ..randomness import seed_sequence
from ..registry import resolve
from ..sources.corpus import FileProvider
from ..sources.leaks import find_leaks
from ..sources.settings import CorpusSettings
from ..steps.order import permuted_bits
from ..teacher.provider import Taught

SHARED = ("seed", "batch_size", "block_size", "batches_per_file")
WEIGHT_STEPS = 10**6
"""Shares are kept as whole millionths, so that counting rows is exact."""


class Source(Settings):
    name: str = Field(pattern=r"^[\w.-]+$")
    weight: NonNegativeFloat
    provider: type[DataProviderBase]
    settings: DataProviderBase.Config


class Change(Settings):
    at_batch: int | None = Field(
        None, ge=0, description="The first batch with these weights, at the config's size."
    )
    at_row: int | None = Field(None, ge=0, description="Or the first row.")
    weights: dict[str, NonNegativeFloat] = Field(description="By name. A source that is left out gets 0.")

    def first_row(self, batch_size: int) -> int:
        if (self.at_batch is None) == (self.at_row is None):
            raise ValueError("each entry of a schedule needs either at_batch or at_row")
        return (self.at_batch or 0) * batch_size + (self.at_row or 0)

    def shares(self, names: Sequence[str]) -> list[int]:
        if unknown := sorted(self.weights.keys() - set(names)):
            raise ValueError(f"there is no source {unknown[0]!r}. {suggest(unknown[0], list(names))}")
        weights = [Fraction(self.weights.get(name, 0)) for name in names]
        if not any(weights):
            raise ValueError("at least one weight must be above 0")
        return [max(round(weight * WEIGHT_STEPS / sum(weights)), weight > 0) for weight in weights]


_CHANGES = TypeAdapter(list[Change])


def deal(shares: Sequence[int], start: int, rows: int) -> tuple[list[int], NDArray[np.int64]]:
    """Return how many of the first `start` rows each source gave, and the sources of the next `rows`.

    Each source takes its share, evenly spaced, of the rows that the sources before it left.
    """
    before, sources, left = [], np.empty(rows, np.int64), np.arange(rows)
    for number, share in enumerate(shares):
        total = sum(shares[number:]) or 1
        taken, carry = divmod(start * share, total)
        own = np.diff((carry + np.arange(len(left) + 1) * share) // total) > 0
        sources[left[own]] = number
        before.append(taken)
        start, left = start - taken, left[~own]
    return before, sources


class Mixture(DataProviderBase):
    """Each source goes through its own stream in order, in exact epochs. Other splits mix evenly."""

    type_name = "mixture"

    class Config(DataProviderBase.Config):
        each: Annotated[dict[str, Any], NOT_CONTENT] = Field({}, description="Settings for every source.")
        sources: Annotated[tuple[Source, ...], NOT_CONTENT] = Field(
            min_length=1, description="Tables with a `name`, a `weight` (1) and a stream's settings."
        )
        schedule: tuple[Change, ...] = Field(
            (), description="Tables with `at_batch` or `at_row`, and `weights`."
        )

        @field_validator("sources", mode="before")
        @classmethod
        def _resolve_sources(cls, tables: Any, info: ValidationInfo) -> Any:
            if not isinstance(tables, list | tuple) or not info.data.keys() >= {*SHARED, "each"}:
                return tables
            return [_source(table, number, info) for number, table in enumerate(tables)]

        @model_validator(mode="after")
        def _check_weights(self) -> Self:
            if len({source.name for source in self.sources}) < len(self.sources):
                raise ValueError("each source needs a name of its own")
            if self.rows_per_file < len(self.sources):
                raise ValueError("a file needs a row for each source; raise batches_per_file")
            self.phases([])
            return self

        def phases(self, steered: Sequence[Change]) -> list[tuple[int, list[int]]]:
            """Return the first row and the shares of each stretch of `train`."""
            weights = {source.name: source.weight for source in self.sources}
            own, given = (
                [(change.first_row(self.batch_size), change.shares(list(weights))) for change in changes]
                for changes in (self.schedule, steered)
            )
            if any(a >= b for phases in (own, given) for (a, _), (b, _) in pairwise(phases)):
                raise ValueError("a schedule's at_batch or at_row values must rise")
            own = [(0, Change(weights=weights).shares(list(weights))), *own]
            return [phase for phase in own if not given or phase[0] < given[0][0]] + given

    config: Config

    @classmethod
    def content_settings(cls, config: Any) -> dict[str, Any]:
        settings = super().content_settings(config)
        settings["sources"] = [[source.name, source.weight] for source in config.sources]
        for source in config.sources:
            own = source.provider.content_settings(source.settings)
            settings |= {f"{source.name}.{key}": own[key] for key in own if key not in SHARED}
        return settings

    @classmethod
    def format_1_settings(cls, config: Any) -> Mapping[str, Any]:
        return {
            f"{source.name}.{key}": value
            for source in config.sources
            for key, value in source.provider.format_1_settings(source.settings).items()
        }

    @classmethod
    def teacher_keeps(cls, config: Any) -> str:
        return str(config.sources[0].provider.teacher_keeps(config.sources[0].settings))

    def setup(self) -> None:
        self._parts = [source.provider(source.settings) for source in self.config.sources]
        if all(isinstance(part.config, CorpusSettings) and "stoi" in part.own_meta for part in self._parts):
            known = {text for part in self._parts for text in part.own_meta["stoi"] if len(text) == 1}
            alphabet = {"alphabet": "".join(sorted(known))}
            self._parts = [type(part)(part.config.model_copy(update=alphabet)) for part in self._parts]
        for part in self._parts:
            if not part.fields or "type_name" not in vars(type(part)):
                part.build_file("train", 0)  # Which finds the fields that it has not declared.
        if whole := [
            s.name for s, part in zip(self.config.sources, self._parts, strict=True) if part.collated
        ]:
            raise ConfigError(
                f"a mixture is made row by row, and the batches of {whole[0]!r} cannot be cut into "
                "rows. Mix datasets with torch's ConcatDataset and a WeightedRandomSampler instead."
            )
        self._check_alike()
        self._keep_validation_out()
        self._give_each_its_own_order()
        levels = [part.reproducible for part in self._parts]
        self.reproducible = all(levels) and (WITHIN_ROUNDING if WITHIN_ROUNDING in levels else True)
        self.rounded_fields = [name for part in self._parts for name in part.rounded_fields]

    @cached_property
    def split_names(self) -> Sequence[str]:
        return list(dict.fromkeys(name for part in self._parts for name in part.split_names))

    def _replace(self, number: int, config: DataProviderBase.Config) -> None:
        old = self._parts[number]
        self._parts[number] = type(old)(config)
        self._parts[number].fields = old.fields

    def _keep_validation_out(self) -> None:
        """Let no source train on text that another validates on."""
        readers = {n: part for n, part in enumerate(self._parts) if isinstance(part, FileProvider)}
        if len(readers) > 1:
            names = [f"the source {self.config.sources[number].name!r}" for number in readers]
            leaks = find_leaks([part.corpus.documents for part in readers.values()], names)
            for (number, part), leak in zip(readers.items(), leaks, strict=True):
                if len(leak.spans):
                    self._replace(number, part.config.without(leak))

    def _give_each_its_own_order(self) -> None:
        """Epochs of about one length would be shuffled alike under one seed, and visit the same places."""
        taken = set()
        for number, part in enumerate(self._parts):
            sizes = part.own_meta.get("rows_per_epoch")
            if rows := isinstance(sizes, dict) and sizes.get("train"):
                if permuted_bits(rows) in taken:
                    seed = int(seed_sequence(self.config.seed, "source", number).generate_state(1)[0])
                    self._replace(number, part.config.model_copy(update={"seed": seed}))
                taken.add(permuted_bits(rows))

    def _check_alike(self) -> None:
        names, first = [source.name for source in self.config.sources], self._parts[0]
        for name, part in zip(names, self._parts, strict=True):
            keys = (
                "training_type",
                "vocab_size",
                "itos",
                "tokenizer_json",
                "header_tokens",
                "block_length",
                "mask_token_id",
            )
            differing = [key for key in keys if part.own_meta.get(key) != first.own_meta.get(key)]
            if differing or part.fields != first.fields:
                raise ConfigError(
                    f"the sources {names[0]!r} and {name!r} differ in "
                    f"{', '.join(differing) or 'their fields'}. "
                    "Give all sources one provider and one tokenizer, in [each]."
                )

    def build_meta(self) -> dict[str, Any]:
        names, first = [source.name for source in self.config.sources], self._parts[0]
        fields = [*(field.describe() for field in first.fields), *schema(source=("int64",))]
        if any(field.name == "source" for field in first.fields):
            raise ConfigError("a source cannot have a field called `source`, so mixtures cannot be nested")
        metas = [part.own_meta for part in self._parts]
        shared = {key: value for key, value in metas[0].items() if all(m.get(key) == value for m in metas)}
        for key in ("rows_per_epoch", "epoch_cycle"):  # Each source has epochs, but the mixture has none.
            shared.pop(key, None)
        shared |= next(({"mended": meta["mended"]} for meta in metas if "mended" in meta), {})
        for name in ("left_out_of_train", "corpus_tokens"):
            if counts := [meta[name] for meta in metas if name in meta]:
                keys = dict.fromkeys(key for own in counts for key in own)
                shared[name] = {key: sum(own.get(key, 0) for own in counts) for key in keys}
        return shared | {
            "sources": names,
            "batch_schema": fields,
            "field_roles": first.field_roles | {"source": "source"},
        }

    def _deal(self, request: FileRequest) -> Iterator[tuple[int, NDArray[np.int64], FileRequest]]:
        """Yield each source that has rows in a file, with those rows and the request for them."""
        controls = dict(request.controls)
        firsts, sources = self._sources_of(request, _steered(controls))
        for number, (part, first_row) in enumerate(zip(self._parts, firsts, strict=True)):
            if len(rows := np.flatnonzero(sources == number)):
                own = {"first_row": first_row, "controls": controls, "seed": part.config.seed}
                yield number, rows, replace(request, rows=len(rows), **own)  # type: ignore[arg-type]

    def row_origins(self, request: FileRequest, rows: Sequence[int]) -> list[Origins]:
        found: dict[int, Origins] = {}
        for number, own_rows, own in self._deal(request):  # All of them, since they share one generator.
            wanted = np.flatnonzero(np.isin(own_rows, rows))
            origins = self._parts[number].row_origins(own, wanted.tolist())
            found |= zip(own_rows[wanted].tolist(), origins, strict=True)
        return [found[row] for row in rows]

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        built, sources = [], np.empty(request.rows, narrowest(0, len(self._parts)))
        for number, rows, own in self._deal(request):
            built.append((rows, as_values(self._parts[number].sample_file(own), len(rows), "sample_file")))
            sources[rows] = number
        fields = {}
        for field in self._parts[0].fields:
            pieces = [(rows, as_array(values[field.name])) for rows, values in built]
            array = np.empty((request.rows, *field.shape), np.result_type(*(piece for _, piece in pieces)))
            for rows, piece in pieces:
                array[rows] = piece
            fields[field.name] = array
        return fields | {"source": sources}

    def _sources_of(
        self, request: FileRequest, steered: list[Change]
    ) -> tuple[list[int], NDArray[np.int64]]:
        """Return how many rows each source gave before this file, and the source of each of its rows."""
        count, start = len(self._parts), request.first_row
        even = [int(request.split in part.split_names) for part in self._parts]
        phases = self.config.phases(steered) if request.split == "train" else [(0, even)]
        firsts, pieces, stop = [0] * count, [], start + request.rows
        for (begin, shares), (end, _) in pairwise([*phases, (stop, [])]):
            past = max(min(start, end) - begin, 0)
            before, sources = deal(shares, past, max(min(stop, end) - max(start, begin), 0))
            firsts = [a + b for a, b in zip(firsts, before, strict=True)]
            pieces.append(sources)
        return firsts, np.concatenate(pieces)


def _steered(controls: dict[str, Any]) -> list[Change]:
    """Take the mixture's own controls out, leaving those for the sources."""
    changes = [{"at_batch": 0, "weights": controls.pop("weights")}] if "weights" in controls else []
    return _CHANGES.validate_python(changes + controls.pop("schedule", []))


def _source(table: Any, number: int, info: ValidationInfo) -> Any:
    if not isinstance(table, dict):
        return table
    values = {**info.data["each"], **table}
    name, weight = values.pop("name", str(number)), values.pop("weight", 1)
    if clash := [key for key in SHARED if key in values]:
        raise ValueError(f"source {name}: {clash[0]} belongs at the top, since all sources share it")
    folder = folder_of(info) or (info.context or {}).get("each")
    values |= {key: info.data[key] for key in SHARED}
    try:
        provider, settings = resolve(
            RawConfig("it", values, {}, dict.fromkeys(values, folder) if folder else {})
        )
    except ConfigError as error:
        raise ValueError(f"source {name}: {str(error).removeprefix('bad config: ')}") from None
    if provider is Taught:
        raise ValueError(f"source {name}: [teacher] belongs at the top, since all sources share it")
    return {"name": name, "weight": weight, "provider": provider, "settings": settings}
