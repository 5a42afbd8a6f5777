"""Describe one batch and the file around it, from a queue file or from a config with no queue."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...common.config import Config
from ...common.errors import ConfigError, DamagedFileError, NoOriginsError
from ...common.format.collated import PackedBatches
from ...common.format.files import FileFormat
from ...common.format.meta import by_role, read_meta, usual_roles
from ...common.format.text import TextCodec
from ...common.format.trees import CLASS
from ...common.protocol.directory import FileId, QueueDir
from ...producers.base import Origins
from ...producers.registry import build, load_provider, wrap_provider_errors
from .marks import Arrays, Kind, mark

MAX_TOKENS = 1 << 23
"""Statistics cover the file up to this many slots."""
PICTURE_ROWS = 32
MAX_PARTS = 100
_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = 32
_SHORT.maxstring = _SHORT.maxother = 200


@dataclass(frozen=True)
class Group:
    """The rows of one stage or source."""

    name: str
    rows: int
    statistics: dict[str, str]
    kinds: NDArray[np.int8]
    """Of its first rows."""


@dataclass(frozen=True)
class Inspection:
    title: str
    facts: dict[str, str]
    rows: dict[str, list[tuple[Kind, str]]]
    """By caption."""
    groups: list[Group]


def inspect_config(
    config: Config, split: str, index: int, controls: Mapping[str, Any], shown_rows: int
) -> Inspection:
    provider = load_provider(config)
    with wrap_provider_errors(type(provider), "on its first batch"):
        file_idx = index // provider.file_batches
    contents = build(provider, split, file_idx, controls)
    metadata = {
        "fingerprint": provider.loaded_stream().fingerprint,
        "controls": dict(controls),
        "split": split,
        "file_idx": file_idx,
        "num_batches": provider.file_batches,
        "batch_size": provider.config.batch_size,
    }
    meta = provider.own_meta | {"batch_schema": [field.describe() for field in provider.fields]}
    meta["field_roles"] = provider.field_roles
    if isinstance(contents, PackedBatches):
        stored = contents[index % len(contents)]
        batch = stored.unpack(record=lambda label, fields: {CLASS: label, **fields})
        return _inspect_whole(config.name, batch, metadata | stored.note, meta, index, shown_rows)
    origins = []
    with wrap_provider_errors(type(provider), "on its origins"), suppress(NoOriginsError):
        origins = provider.origins(split, index, controls)
    return _inspect(config.name, contents, metadata, meta, index, shown_rows, origins)


def inspect_file(path: Path, index: int | None, shown_rows: int) -> Inspection:
    """Text and checksums need the `meta.pkl` of the queue that the file is in."""
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
        batches, metadata = loaded.get("batches"), dict(loaded["metadata"])
        tensors = {} if batches else dict(loaded["tensors"])
        notes = metadata.pop("notes", [])
        del metadata["checksums"]
        split, file_idx, controls = (metadata[key] for key in ("split", "file_idx", "controls"))
    except Exception as error:  # A damaged file can raise nearly anything.
        cause = str(error).partition("\n")[0][:200]
        raise ConfigError(f"cannot read {path} as a queue file: {cause}") from None
    meta = read_meta(QueueDir(path.absolute().parent.parent))
    if meta is None or (meta.fingerprint, meta.batch_size, meta.batches_per_file) != tuple(
        metadata[key] for key in ("fingerprint", "batch_size", "num_batches")
    ):
        known = {"field_roles": usual_roles(tensors)}
        metadata["checksums"] = "not checked, and no text: its queue's meta.pkl is not above it"
    else:
        known, file = meta.as_dict(), FileId(split, file_idx, meta.tag(controls))
        try:
            FileFormat.of(meta).read(str(path), file, range(meta.rows_per_file))
            metadata["checksums"] = "sound"
        except (DamagedFileError, OSError) as error:
            metadata["checksums"] = f"FAILED: {error}"
    first, count = file_idx * metadata["num_batches"], metadata["num_batches"]
    if index is not None and not first <= index < first + count:
        raise ConfigError(f"{path} holds batches {first:,} to {first + count - 1:,}, not {index:,}")
    index = first if index is None else index
    if batches:
        metadata |= notes[index - first]
        return _inspect_whole(path.name, batches[index - first], metadata, known, index, shown_rows)
    return _inspect(path.name, tensors, metadata, known, index, shown_rows)


def _inspect_whole(
    name: str, batch: Any, metadata: Mapping[str, Any], meta: Mapping[str, Any], index: int, shown_rows: int
) -> Inspection:
    """List every part of a batch that is stored whole. Any rows of tokens are also shown as usual."""
    parts = dict(_parts(batch, "batch"))
    found = Inspection(f"{name}: {metadata['split']} batch {index:,}", {}, {}, [])
    roles = {key: role for key, role in meta["field_roles"].items() if f"batch[{key!r}]" in parts}
    tokens = {key: batch[key] for key in roles if isinstance(batch[key], torch.Tensor) and batch[key].ndim}
    if "training_type" in meta and tokens.keys() == roles.keys() and len({*map(len, tokens.values())}) == 1:
        own = {"split": metadata["split"], "num_batches": 1, "batch_size": len(next(iter(tokens.values())))}
        found = _inspect(name, tokens, own, {**meta, "field_roles": roles}, index, shown_rows)
    rows = {}
    for path, part in islice(parts.items(), MAX_PARTS):
        if isinstance(part, torch.Tensor):
            path += f": {tuple(part.shape)} {str(part.dtype).removeprefix('torch.')}"
            text = np.array2string(
                (part.float() if part.is_floating_point() else part).numpy(), threshold=64
            )
        else:
            text = _SHORT.repr(part)
        rows[path] = [(Kind.CONTEXT, text)]
    facts = {key: str(value) for key, value in metadata.items()} | {"parts": f"{len(parts):,}"}
    return Inspection(found.title, facts, found.rows | rows, found.groups)


def _parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield a batch's tensors and plain values, each with the way to it."""
    if isinstance(value, dict) and value:
        kind = value.get(CLASS, ("",))[0]
        if kind:
            yield f"type({path})", value[CLASS][2]
        for key, item in value.items():
            step = f".{key}" if kind in ("namedtuple", "dataclass") else f"[{key!r}]"
            yield from () if key == CLASS else _parts(item, path + step)
    elif isinstance(value, list | tuple) and any(
        isinstance(item, torch.Tensor | dict | list) for item in value
    ):
        for number, item in enumerate(value):
            yield from _parts(item, f"{path}[{number}]")
    else:
        yield path, value


def _inspect(
    name: str,
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, Any],
    meta: Mapping[str, Any],
    index: int,
    shown_rows: int,
    origins: Sequence[Origins] = (),
) -> Inspection:
    size, codec = metadata["batch_size"], TextCodec(meta)
    facts = {key: str(value) for key, value in metadata.items()}
    facts |= {key: str(meta[key]) for key in ("training_type", "vocab_size", "preparation") if key in meta}
    delivered = {field["name"]: field["dtype"] for field in meta.get("batch_schema", [])}
    for key, tensor in tensors.items():
        stored = str(tensor.dtype).removeprefix("torch.")
        facts[f"field {key}"] = (
            f"{(size, *tensor.shape[1:])} {delivered.get(key, stored)}, stored as {stored}"
        )
    arrays = {key: (t.float() if t.is_floating_point() else t).numpy() for key, t in tensors.items()}
    first = index % metadata["num_batches"] * size
    batch = {key: array[first : first + min(size, shown_rows)] for key, array in arrays.items()}
    marks, rows = mark(by_role(batch, meta["field_roles"]), meta), {}
    for row in range(min(size, shown_rows)):
        scalars = [f"{key} {_label(key, a[row], meta)}" for key, a in batch.items() if a.ndim == 1]
        values = (f"{key} = {_shown(key, a[row], meta, codec)}" for key, a in batch.items() if a.ndim > 1)
        pieces = marks.pieces(row, codec) if marks else [(Kind.CONTEXT, "\n".join(values))]
        scalars += [_describe(origins[row])] if origins else []
        rows[", ".join([f"row {row}", *scalars])] = list(pieces)
    limit = max(1, MAX_TOKENS // max(array[0].size for array in arrays.values()))
    arrays = {role: array[:limit] for role, array in by_role(arrays, meta["field_roles"]).items()}
    groups = _groups(arrays, metadata["split"], meta)
    return Inspection(f"{name}: {metadata['split']} batch {index:,}", facts, rows, groups)


def _shown(field: str, row: NDArray[Any], meta: Mapping[str, Any], codec: TextCodec) -> str:
    """Inputs and labels of different lengths, as an encoder-decoder's, are shown as text."""
    is_text = "tokenizer" in meta and meta["field_roles"].get(field) in ("inputs", "labels")
    if is_text and row.ndim == 1 and row.dtype.kind in "iu":
        return codec.decode(row[row >= 0].tolist())
    return np.array2string(row, threshold=64)


def _describe(origins: Origins) -> str:
    by_file: dict[str, list[str]] = {}
    for own in origins:
        by_file.setdefault(own["file"], []).append(str(own["record"]))
    parts = (f"{file} record{'s' * (len(own) > 1)} {', '.join(own)}" for file, own in by_file.items())
    return f"from {'; '.join(parts)}"


def _label(field: str, value: Any, meta: Mapping[str, Any]) -> str:
    return str(meta["sources"][value] if field == "source" and "sources" in meta else value)


def _groups(arrays: Arrays, split: str, meta: Mapping[str, Any]) -> list[Group]:
    if (marks := mark(arrays, meta)) is None:
        return []
    stages = meta.get("unmasking_stages" if split == "train" else "validation_stages")
    chosen = {}
    for field in ("stage", "source", "causal"):
        for value in np.unique(arrays[field]) if field in arrays and arrays[field].ndim == 1 else []:
            name = f"{field} {_label(field, value, meta)}"
            if field == "stage" and stages:
                own = (v for key, v in stages[value].items() if key != "val_loss_stale_count")
                name += ": " + " ".join(json.dumps(v).strip('"') for v in own)
            chosen[name] = np.flatnonzero(arrays[field] == value)
    groups = []
    for name, rows in (chosen or {"all": np.arange(len(marks.kinds))}).items():
        figures = marks.statistics(rows)
        shown = {
            key: f"{value:.2f}" if key == "mean run" else f"{value:.1%}" for key, value in figures.items()
        }
        groups.append(Group(name, len(rows), shown, marks.kinds[rows[:PICTURE_ROWS]]))
    return groups
