"""What a stream is: a typed `Meta` inside batchspool, and a plain dict in `meta.pkl` and `data.meta`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Final, Literal, Self

from ..protocol.directory import QueueDir
from . import records
from .migrations import META_VERSION, migrate_meta
from .stream import SIZES, changed_batches, differences, digest

META = "meta.pkl"
IGNORE_INDEX = -100
WITHIN_ROUNDING: Final = "within_rounding"
Reproducible = bool | Literal["within_rounding"]
"""Exact, inexact, or exact apart from the rounding of floating-point values."""
ROLES = {
    "inputs": ("x", "input_ids"),
    "labels": ("y", "labels"),
    **{
        role: (role,)
        for role in ("length", "attention_mask", "position_ids", "t", "causal", "stage", "source")
    },
    **{role: (role,) for role in ("maskable", "reply_length")},
    **{role: (role,) for role in ("words", "lengths", "word_slots", "packed_rows")},
}
"""What a field can be for, and the names that have each role unless `build_meta` gives `field_roles`."""


def usual_roles(names: Iterable[str]) -> dict[str, str]:
    """Return `field_roles` for a provider that gives none."""
    given = set(names)
    return {
        min(given.intersection(own), key=own.index): role for role, own in ROLES.items() if given & {*own}
    }


def by_role[T](batch: Mapping[str, T], field_roles: Mapping[str, str]) -> dict[str, T]:
    """Return the fields that have a role, under its name."""
    return {role: batch[name] for name, role in field_roles.items()}


@dataclass
class Meta:
    """A stream, and how a queue holds it."""

    provider: str
    stream: dict[str, Any]
    """The settings that decide its rows, with data given by its hash."""
    fingerprint: str
    """A hash of `stream`."""
    size_independent: bool
    """Whether the rows are the same for any of the two `SIZES`, which `stream` then lacks."""
    split_names: list[str]
    batch_size: int
    """Of the batches that a file is checked in. A consumer may cut others."""
    block_size: int
    batches_per_file: int
    batch_schema: list[dict[str, Any]]
    """Each field's name, delivered type, and shape in one row."""
    field_roles: dict[str, str]
    """What each field is for, by name. See `ROLES`."""
    contract: str
    """A hash of the schema and the vocabulary, which a running trainer relies on."""
    code: str | None
    """A hash of the source that makes the rows."""
    reproducible: Reproducible
    first_files: str | None
    """A hash of each split's first rows and of the tokenizer's behaviour, if they are reproducible."""
    made_with: dict[str, Any] | None
    """The code and the libraries behind those rows."""
    format_1_stream: dict[str, Any]
    """The settings that a state of format 1 has another value for. None matches any."""
    max_backlog_files: int
    max_backlog_bytes: int
    file_bytes: int
    """The size of the largest first file."""
    collated: bool = False
    """Whether its batches cannot be cut into rows. Each then counts as `batch_size` rows."""
    name: str = ""
    train: dict[str, Any] = field(default_factory=dict)
    """The name and the `[train]` table of the producer's config."""
    own: dict[str, Any] = field(default_factory=dict)
    """The rest of the provider's `build_meta`. It can be large, so members do not show it to each other."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        """Read what `as_dict` has given, in this release or an earlier one."""
        own = migrate_meta(record)
        own.setdefault("field_roles", usual_roles(entry["name"] for entry in own["batch_schema"]))
        own.setdefault("collated", False)
        return cls(**{key.name: own.pop(key.name) for key in fields(cls)[:-1]}, own=own)

    def as_dict(self, *, brief: bool = False) -> dict[str, Any]:
        ours = {key.name: getattr(self, key.name) for key in fields(self)[:-1]}
        return ({} if brief else self.own) | ours | {"format_version": META_VERSION}

    @property
    def rows_per_file(self) -> int:
        return self.batch_size * self.batches_per_file

    @property
    def is_costly(self) -> bool:
        """Whether a model makes its files, so that it is worth disk and patience to make each only once."""
        return self.reproducible == WITHIN_ROUNDING or "teacher.model" in self.stream

    @property
    def filing(self) -> dict[str, Any]:
        """The settings that decide what is in each file."""
        sizes = (key for key in SIZES if self.size_independent or key in self.stream)
        return self.stream | {key: getattr(self, key) for key in sizes}

    def epoch_sizes(self, split: str) -> list[int]:
        """Return the rows in each epoch of a cycle that repeats, or nothing if the split has no epochs."""
        for key in ("epoch_cycle", "rows_per_epoch"):
            if isinstance(table := self.own.get(key), dict) and (sizes := table.get(split)):
                sizes = sizes if isinstance(sizes, list) else [sizes]
                return sizes if all(type(rows) is int and rows > 0 for rows in sizes) else []
        return []

    def validation_rows(self, batches: int) -> int:
        """Return the rows in so many batches of `val`, but no more than an epoch, so none comes twice."""
        return min([batches * self.batch_size, *self.epoch_sizes("val")[:1]])

    def tag(self, controls: Mapping[str, Any]) -> str:
        """Return the part of a file's name that ties it to this stream and to controls."""
        return digest([digest(self.filing), controls])[:12]

    def same_build(self, other: "Meta") -> bool:
        """Say whether both describe the same files, made by the same code."""
        ours, theirs = ((m.tag({}), m.contract, m.code, m.first_files) for m in (self, other))
        return ours == theirs

    def mismatch(self, other: "Meta", here: str, there: str) -> str | None:
        """Return why a reader of this stream cannot take the files of `other`, if it cannot."""
        if found := differences(self.filing, other.filing, here, there):
            return found
        if self.contract != other.contract:
            return "the batch schema or the vocabulary has changed"
        cause = changed_batches(self, other, here, there)
        return cause and f"the same settings gave other batches: {cause}"


def read_meta(queue: QueueDir) -> Meta | None:
    """Return the queue's description, or None if it is missing, damaged or someone else's."""
    try:
        record = records.read(queue.path(META)) if META in queue.names() else None
    except OSError:
        return None
    return None if record is None else Meta.of(record)


def write_meta(queue: QueueDir, meta: Meta, owner: str) -> None:
    """Publish `meta`. A `meta.pkl` that batchspool did not write is kept under another name."""
    path = queue.path(META)
    if META in queue.names():
        try:
            with open(path, "rb") as file:
                old = file.read()
        except OSError:
            old = b"?"
        if old and records.MARK not in old:
            os.rename(path, f"{path}.{digest(old.hex())[:8]}.kept")
    # The mark comes first so that a truncated copy is still recognised as ours.
    record = {"format": records.MARK.decode(), **meta.as_dict()}
    queue.publish(records.encode(record), path, owner)
