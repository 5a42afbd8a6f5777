"""`DataProviderBase`: a provider says what a batch is; seeding, checking and narrowing happen here."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import ByteSize, Field, ValidationInfo, field_validator

from ..common.config import Settings, folder_of, locate_all, validate
from ..common.errors import ConfigError, CorpusError, NoOriginsError, ProviderError
from ..common.format import schema as schemas
from ..common.format.collated import PackedBatches
from ..common.format.files import Contents, Tensors
from ..common.format.memory import MAX_FILE_BYTES, check_file_size
from ..common.format.meta import ROLES, Reproducible, usual_roles
from ..common.format.stream import SIZES, Stream, differences
from ..common.protocol.directory import SPLITS, check_split
from . import worker
from .collating import conform, cut_batches, refuse_other_size
from .columns import Columns, NotRows, Value, as_values, complete_schema
from .fingerprint import NOT_CONTENT, code_hash, content_of, name_of
from .randomness import global_generators_kept, seed_all
from .sources.cache import from_sound_cache

Origins = list[dict[str, Any]]
"""Where a row came from, as a `file` and a `record` for each of its documents."""

BACKLOG_BYTES = 2**31
USUAL_BATCHES = 100
USUAL_FILE_BYTES = 16 << 20
"""A file whose size is left to us holds at most these, or else one batch."""
REMEDY = (
    "Draw from the `rng` that you are given, and keep no iterator, counter or generator between calls. To "
    "go through data in order, define sample_file and take the rows from request.first_row on."
)


@dataclass(frozen=True)
class FileRequest:
    """Everything that a file's contents may depend on, besides the provider's settings."""

    split: str
    file_idx: int
    rows: int
    """`batches_per_file * batch_size`, or fewer for a source in a mixture."""
    first_row: int
    """The number of the first of them within the split, for going through data in order."""
    rng: np.random.Generator
    controls: Mapping[str, Any]
    """What the trainer has set with `steer`. Raise `ValueError` to reject them."""
    seed: int = 0
    """The provider's own, for what must not depend on the file, such as an epoch's order."""

    def accept_controls(self, *known: str) -> None:
        """Reject controls with any other key."""
        if unknown := sorted(self.controls.keys() - set(known)):
            raise ValueError(f"unknown controls {unknown}; this stream takes {list(known) or 'none'}")


def schema(**fields: tuple[Any, ...]) -> list[dict[str, Any]]:
    """Return a `batch_schema` from `name=(dtype, *row_shape)`, as in `schema(x=("int64", 1024))`."""
    return [{"name": key, "dtype": spec[0], "shape": list(spec[1:])} for key, spec in fields.items()]


class DataProviderBase:
    """Subclass this and define `sample_batch`, or `sample_file` to build a whole file at once.

    A file must depend only on the settings and on its request. Keep no state between calls.
    """

    class Config(Settings):
        """Subclass this, as a nested `Config`, to add settings."""

        seed: int = Field(0, ge=0, description="Another seed gives another stream.")
        batch_size: int = Field(16, ge=1, description="Rows in a batch, for each rank.")
        block_size: int = Field(1024, ge=1, description="Tokens in a row.")
        batches_per_file: int = Field(
            USUAL_BATCHES,
            ge=1,
            le=1_000_000,
            description="Batches in a queue file. Unless you set it, large or slow batches get fewer.",
        )
        max_backlog_files: Annotated[int, NOT_CONTENT] = Field(
            8, ge=1, le=10_000, description="Files kept ready for each trainer and split."
        )
        max_backlog_bytes: Annotated[ByteSize | None, NOT_CONTENT] = Field(
            None,
            ge=1,
            description='For the whole queue, as in `"500 MB"`. By default 2 GiB, or three files if more.',
        )
        max_build_s: Annotated[float | None, NOT_CONTENT] = Field(
            None,
            gt=0,
            description="A worker that takes longer over a file is replaced. By default, five minutes "
            "plus 20 times its slowest file.",
        )

        @property
        def rows_per_file(self) -> int:
            return self.batches_per_file * self.batch_size

        @property
        def leaves_file_size_open(self) -> bool:
            is_given = "batches_per_file" in self.model_fields_set
            return not is_given and self.batches_per_file == USUAL_BATCHES

        @field_validator("*")
        @classmethod
        def _locate_paths(cls, value: Any, info: ValidationInfo) -> Any:
            return locate_all(value, folder_of(info))

    reproducible: Reproducible = True
    """Set it to "within_rounding" if floating-point values may round otherwise, as those of a model do, and
    all else is exact. Set it to False if files cannot be exact. They must still follow their address."""

    rounded_fields: Sequence[str] = ()
    """With "within_rounding": the integer fields that rounding can tip, such as a model's likeliest ids."""

    size_independent: ClassVar[bool] = False
    """Set it if `sample_file` makes each row from its number alone, as with `steps.epoch_order`. A run then
    resumes exactly after `batch_size` or `batches_per_file` has changed. Subclasses do not inherit it."""

    collated: bool = False
    """Whether batches are stored whole, so that consumers cannot cut others. It is found out from the first
    file. Set it if lists are to stay lists, or if a field's type or presence varies."""

    is_known_pure: ClassVar[bool] = False
    """For a built-in whose files follow their address by design, and cost too much for further checks."""

    config: Config
    _has_built = False
    _first_keys: list[Any] | None = None
    _content_at_start: dict[str, Any] | None = None
    _last_file: tuple[tuple[str, int, str], Contents] | None = None

    def __init__(self, config: Config | None = None, /, **settings: Any) -> None:
        if config is not None and settings:
            raise ConfigError("give a provider either a Config or keyword settings, not both")
        self.config = config or validate(self.Config, settings)
        # Now, since the source and the data may be edited during a long `setup`.
        code_hash(type(self), self.config)
        with suppress(ConfigError):  # A `Path` setting may name a file that `setup` is to make.
            self._content_at_start = self.content_settings(self.config)
        with global_generators_kept():
            seed_all(self.config.seed, "setup", 0)
            self.setup()

    @cached_property
    def split_names(self) -> Sequence[str]:
        """The splits that requests may name, "train" first. For others, set it on the class."""
        return SPLITS

    @cached_property
    def device(self) -> Any:
        """The `torch.device` for a model: this worker's from `--devices`, or else CUDA if there is any."""
        return torch.device(worker.place.device or worker.default_device())

    def setup(self) -> None:
        """Load data or a model. This runs once in each worker."""

    def build_meta(self) -> dict[str, Any]:
        """Return builtin values for `meta.pkl`. `batch_schema` is inferred if it is absent."""
        return {}

    def sample_batch(self, split: str, rng: np.random.Generator) -> Any:
        """Return one batch, drawing only from `rng`.

        A flat dict of arrays or tensors with `batch_size` rows of one shape is stored narrow, and consumers
        can cut other batches from it. Any other nesting of tensors, arrays, strings, numbers and None is
        stored whole.
        """
        raise ProviderError(f"{type(self).__name__} must define sample_batch or sample_file")

    def sample_file(self, request: FileRequest) -> Any:
        """Return a dict whose fields have `request.rows` rows, or else a list or an iterator of batches.

        By default, the rows of batches from `sample_batch`.
        """
        batches = [
            {name: _copy(value) for name, value in batch.items()} for batch in self._batches(request)
        ]
        return {name: _join([batch[name] for batch in batches])[: request.rows] for name in batches[0]}

    @classmethod
    def content_settings(cls, config: Any) -> dict[str, Any]:
        """Return what the fingerprint covers, as JSON-able values. A `Path` counts by its content."""
        always = {"seed", "batch_size", "block_size", "batches_per_file"}
        settings = {"provider": name_of(cls), **config.model_dump(include=always), **content_of(config)}
        left_out = SIZES if cls.is_size_independent(config) else ()
        return {key: value for key, value in settings.items() if key not in left_out}

    @classmethod
    def is_size_independent(cls, config: Any) -> bool:
        """A subclass may draw from the file's generator, so it has to say so for itself."""
        return (
            bool(vars(cls).get("size_independent")) and cls.sample_file is not DataProviderBase.sample_file
        )

    @classmethod
    def stream(cls, config: Config) -> Stream:
        return Stream(cls.content_settings(config), code_hash(cls, config), config.batch_size)

    @classmethod
    def format_1_settings(cls, config: Any) -> Mapping[str, Any]:
        """Return the content settings that a state of format 1 has another value for. None matches any."""
        return {}

    @classmethod
    def teacher_keeps(cls, config: Any) -> str:
        """Return what a `[teacher]` keeps, unless its table says."""
        return "top_k"

    def why_not_reproducible(self, differing: list[str]) -> str:
        """Return the message for a first file that gave other values when it was built again."""
        return (
            f"{type(self).__name__} is not reproducible: building the same file twice gave different "
            f"values in {differing}, so a resumed run would see other data. {REMEDY} If only rounding "
            'differs, as with a model on a GPU, set `reproducible = "within_rounding"` on the class. For '
            "fresh draws each time, set `reproducible = False`."
        )

    def backlog_bytes(self, file_bytes: int) -> int:
        """Return `max_backlog_bytes`, or its default for files of this size."""
        return int(self.config.max_backlog_bytes or max(BACKLOG_BYTES, 3 * file_bytes))

    def loaded_stream(self) -> Stream:
        """Name the stream that this provider has loaded, or raise if its files have changed since."""
        stream, before = self.stream(self.config), self._content_at_start
        if before and (
            found := differences(stream.settings, before, "the files now", "those at the start")
        ):
            raise CorpusError(f"the data changed while the provider was starting: {found}. Start again.")
        return stream

    @cached_property
    def own_meta(self) -> dict[str, Any]:
        meta = self.build_meta()
        if not isinstance(meta, dict):
            raise ProviderError(f"build_meta must return a dict, not {type(meta).__name__}")
        return meta

    @cached_property
    def fields(self) -> list[schemas.Field]:
        """The batch schema. Fields that `build_meta` does not declare are added by the first build."""
        return self._declared_fields

    @cached_property
    def _declared_fields(self) -> list[schemas.Field]:
        entries = self.own_meta.get("batch_schema", [])
        try:
            return schemas.parse_schema(entries)
        except (KeyError, TypeError, ValueError) as error:
            raise ProviderError(
                f"batch_schema must be a list of dicts with a name, a dtype and the shape of one row, "
                f"not {entries!r} ({error})"
            ) from None

    @property
    def field_roles(self) -> dict[str, str]:
        """What each field is for: as `build_meta` says, or else by the usual names."""
        names = self._first_keys or [] if self.collated else [field.name for field in self.fields]
        roles = self.own_meta.get("field_roles", usual_roles(names))
        is_sound = isinstance(roles, dict) and roles.keys() <= {*names}
        if not is_sound or len(ROLES.keys() & map(str, roles.values())) < len(roles):
            raise ProviderError(
                f"field_roles must give some of the fields {names} a role of their own, from "
                f"{', '.join(ROLES)}. It is {roles!r}."
            )
        return dict(roles)

    @cached_property
    def file_batches(self) -> int:
        """The batches in each file: the config's `batches_per_file`, or fewer if that was left open.

        Rows that depend on the file keep the usual number wherever it fits a file, since saved states rely
        on it. Otherwise only bytes count here, so that every process finds the same number.
        """
        config, usual = self.config, self.config.batches_per_file
        is_open, is_free = config.leaves_file_size_open, self.is_size_independent(config)
        widest = config.rows_per_file * sum(math.prod(f.shape) * f.dtype.itemsize for f in self.fields)
        if 0 < widest <= (USUAL_FILE_BYTES if is_open and is_free else MAX_FILE_BYTES):
            return usual
        if self._is_batchwise and not is_open:
            return usual
        try:
            first = self._build("train", 0, {}, 1)
        except Exception:  # It may take only whole files. A real fault shows when one is built.
            if self._is_batchwise:
                raise
            return usual
        size = first.payload_bytes if isinstance(first, PackedBatches) else size_of(first)
        if is_open and (is_free or self.collated or usual * size > MAX_FILE_BYTES):
            return batches_within(USUAL_FILE_BYTES / max(size, 1))
        check_file_size(usual * size)  # Before memory is asked for it all.
        return usual

    def build_file(self, split: str, file_idx: int, controls: Mapping[str, Any] | None = None) -> Contents:
        """Return a file's tensors as stored, or its batches. This reseeds the global generators."""
        count, is_first = self.file_batches, (split, file_idx, controls or {}) == ("train", 0, {})
        if not (self._has_built or is_first or self.collated or self._declared_fields):
            self.build_file("train", 0)  # It decides the fields, and whether batches are stored whole.
        contents = from_sound_cache(lambda: self._build(split, file_idx, controls or {}, count))
        self._has_built = True
        return contents

    def _build(self, split: str, file_idx: int, controls: Mapping[str, Any], count: int) -> Contents:
        """Try rows first. Whatever does not fit them is built again, and stored as whole batches."""
        address, self._last_file = (split, file_idx, controls, count), None
        if self.collated:
            return self.build_batches(self._request(*address))
        with suppress(NotRows):
            return self.build_rows(self._request(*address))
        if self._has_built:
            return self.build_batches(self._request(*address))
        if self._is_batchwise:
            sampled = self._sampled(self._request(split, file_idx, controls, USUAL_BATCHES))
            refuse_other_size(sampled, self.config.batch_size)
        self.fields = self._declared_fields
        packed, self.collated = self.build_batches(self._request(*address)), True
        return packed

    def build_batches(self, request: FileRequest) -> PackedBatches:
        """Return the batches of a request, each stored whole."""
        packed = PackedBatches(self._whole_batches(request), request.rows // self.config.batch_size)
        if self._first_keys is None:
            first = packed[0].unpack()
            self._first_keys = list(first) if isinstance(first, dict) else []
        return packed

    def build_rows(self, request: FileRequest) -> Tensors:
        """Return the rows of a request, checked and in their stored types."""
        self._last_file = None  # A provider may build every file in the same buffers.
        if self._is_batchwise:
            method, parts = "sample_batch", self._batches(request)
        else:
            method = "sample_file"
            parts = iter([as_values(self.sample_file(request), request.rows, method)])
        first = next(parts)
        # A subclass may add fields to those that its base has declared.
        fields = self.fields if self._has_built else complete_schema(self._declared_fields, first)
        columns = Columns(fields, request.rows, method)
        for part in itertools.chain([first], parts):
            columns.add(part)
        self.fields = fields
        return columns.tensors()

    def contents_of(self, split: str, file_idx: int, controls: Mapping[str, Any]) -> Contents:
        """The same as `build_file`, but the last file is kept. Do not change it."""
        address = _address(split, file_idx, controls)
        if self._last_file is None or self._last_file[0] != address:
            self._last_file = (address, self.build_file(split, file_idx, controls))
        return self._last_file[1]

    def batch(self, split: str, index: int, controls: Mapping[str, Any] | None = None) -> Any:
        """Return one batch as a consumer would receive it, with no queue."""
        if index < 0:
            raise ConfigError(f"a batch index is at least 0, not {index}")
        last = self._last_file and self._last_file[0]  # Saving the generators costs more than a batch does.
        is_kept = last and last == _address(split, index // self.file_batches, controls or {})
        with nullcontext() if is_kept else global_generators_kept():
            file_idx, within = divmod(index, self.file_batches)
            contents = self.contents_of(split, file_idx, controls or {})
        if isinstance(contents, PackedBatches):
            return contents[within].unpack()
        rows = slice(within * self.config.batch_size, (within + 1) * self.config.batch_size)
        return {f.name: contents[f.name][rows].to(f.dtype, copy=True) for f in self.fields}

    def origins(self, split: str, index: int, controls: Mapping[str, Any] | None = None) -> list[Origins]:
        """Return, for each row of `batch(split, index)`, the `file` and the `record` of its documents.

        Records count from 1, by line in JSON Lines and by row, item or document elsewhere.

        Raises:
            NoOriginsError: If the provider does not read a corpus through the steps.
        """
        if index < 0:
            raise ConfigError(f"a batch index is at least 0, not {index}")
        with global_generators_kept():
            (file_idx, within), size = divmod(index, self.file_batches), self.config.batch_size
            rows = range(within * size, (within + 1) * size)
            return from_sound_cache(
                lambda: self.row_origins(self._request(split, file_idx, controls or {}), rows)
            )

    def row_origins(self, request: FileRequest, rows: Sequence[int]) -> list[Origins]:
        """Return the origins of these rows of a request. Override it if the steps cannot tell."""
        raise NoOriginsError(
            f"{type(self).__name__} cannot say where its rows come from. That needs a corpus, and a "
            "`sample_file` that cuts or packs all its rows at once with the steps, or else `row_origins`."
        )

    def _request(
        self, split: str, file_idx: int, controls: Mapping[str, Any], batches: int | None = None
    ) -> FileRequest:
        rows = (batches or self.file_batches) * self.config.batch_size
        rng = seed_all(self.config.seed, check_split(split, self.split_names), file_idx)
        return FileRequest(split, file_idx, rows, file_idx * rows, rng, controls, self.config.seed)

    @property
    def _is_batchwise(self) -> bool:
        return type(self).sample_file is DataProviderBase.sample_file

    def _whole_batches(self, request: FileRequest) -> Iterator[Any]:
        size = self.config.batch_size
        if self._is_batchwise:
            method, batches = "sample_batch", self._sampled(request)
        else:
            method, batches = "sample_file", cut_batches(self.sample_file(request), request.rows, size)
        return (conform(batch, self._declared_fields, self.fields, size, method) for batch in batches)

    def _sampled(self, request: FileRequest) -> Iterator[Any]:
        if self._is_batchwise:
            request.accept_controls()
        for _ in range(0, request.rows, self.config.batch_size):
            yield self.sample_batch(request.split, request.rng)

    def _batches(self, request: FileRequest) -> Iterator[dict[str, Value]]:
        return (
            as_values(batch, self.config.batch_size, "sample_batch") for batch in self._sampled(request)
        )


def batches_within(limit: float) -> int:
    """Return the usual number if that is within the limit, or else a power of two, which seldom wavers."""
    return USUAL_BATCHES if limit >= USUAL_BATCHES else 1 << max(int(limit).bit_length() - 1, 0)


def size_of(contents: Contents) -> int:
    """Return the bytes that a file's contents take."""
    return (
        contents.nbytes if isinstance(contents, PackedBatches) else sum(t.nbytes for t in contents.values())
    )


def _address(split: str, file_idx: int, controls: Mapping[str, Any]) -> tuple[str, int, str]:
    return split, file_idx, json.dumps(dict(controls))


def _copy(value: Value) -> Value:
    return value.clone() if isinstance(value, torch.Tensor) else value.copy()


def _join(values: list[Any]) -> Value:
    return torch.cat(values) if isinstance(values[0], torch.Tensor) else np.concatenate(values)
