"""Try a provider before it touches a queue, and describe its stream.

A provider whose files are not a function of their address would repeat or skip rows. Spot checks on the
first files catch the usual mistakes at the cost of a few builds.
"""

import inspect
import io
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ...common.errors import ProviderError
from ...common.extras import versions
from ...common.format import records
from ...common.format.files import FileFormat
from ...common.format.meta import Meta
from ...common.format.schema import INTEGERS, Field
from ...common.format.stream import digest
from ...common.protocol.directory import FileId, check_split
from ..base import DataProviderBase
from ..fingerprint import classes_of
from ..plugins import users_classes
from ..registry import start, wrap_provider_errors

Tensors = dict[str, torch.Tensor]
Arrays = dict[str, NDArray[Any]]

BACKLOG_BYTES = 2**31
SAMPLED_ROWS = 256
"""Saved states hold a hash of this many rows, if the size of the first file may change."""
LIBRARIES = ("numpy", "torch", "tokenizers", "transformers", "jinja2")
"""Their versions are recorded, to name a likely cause if the batches ever change."""


class Preflight(NamedTuple):
    provider: DataProviderBase
    meta: Meta
    firsts: dict[str, Tensors]
    """Each split's first file."""
    build_s: float


def run_preflight(provider: DataProviderBase) -> Preflight:
    """Build the first files, and raise `ProviderError` if anything is amiss."""
    config = provider.config
    with wrap_provider_errors(type(provider), "on its first files"):
        own = _checked_meta(provider)
        if list(map(check_split, provider.split_names))[:1] != ["train"]:
            raise ProviderError(f'split_names must begin with "train", and it is {provider.split_names!r}')
        started = time.monotonic()
        # Cloned, since a provider may build every file in the same buffers.
        firsts = {
            split: {name: tensor.clone() for name, tensor in provider.build_file(split, 0).items()}
            for split in provider.split_names
        }
        build_s = (time.monotonic() - started) / len(firsts)
        check_purity(provider, firsts)
        size_independent = provider.is_size_independent(config)
        samples = {s: _first_rows(provider, s, t) if size_independent else t for s, t in firsts.items()}
        stream = provider.loaded_stream()  # Last, since a provider may read its data only when it builds.
        former = dict(provider.format_1_settings(config))
    hashes = {split: _hashes(tensors, provider.fields) for split, tensors in samples.items()}
    made_with = {"code": stream.code, "tokenizer": own.get("tokenizer_hash"), **versions(*LIBRARIES)}
    schema = [field.describe() for field in provider.fields]
    vocabulary = {
        key: repr(value)
        for key, value in own.items()
        if key in ("vocab_size", "stoi", "itos") or str(key).endswith("_token_id")
    }
    overhead = 4096 + 8 * len(schema) * config.batches_per_file
    file_bytes = overhead + max(sum(t.nbytes for t in tensors.values()) for tensors in firsts.values())
    meta = Meta(
        provider=stream.settings["provider"],
        stream=stream.settings,
        fingerprint=stream.fingerprint,
        size_independent=size_independent,
        split_names=list(provider.split_names),
        batch_size=config.batch_size,
        block_size=own.get("block_size", config.block_size),
        batches_per_file=config.batches_per_file,
        batch_schema=schema,
        field_roles=provider.field_roles,
        contract=digest([schema, vocabulary]),
        code=stream.code,
        reproducible=provider.reproducible,
        first_files=digest([hashes, made_with["tokenizer"]]) if provider.reproducible else None,
        made_with=made_with,
        format_1_stream=former,
        max_backlog_files=config.max_backlog_files,
        max_backlog_bytes=int(config.max_backlog_bytes or max(BACKLOG_BYTES, 3 * file_bytes)),
        file_bytes=file_bytes,
        own=own,
    )
    _check_round_trip(FileFormat.of(meta), firsts["train"])
    return Preflight(provider, meta, firsts, build_s)


def _checked_meta(provider: DataProviderBase) -> dict[str, Any]:
    meta = {key: value for key, value in provider.own_meta.items() if key != "batch_schema"}
    for key, value in meta.items():
        try:
            sound = records.decode(records.encode({key: value})) is not None
        except Exception:  # Whatever an object's own pickling raises.
            sound = False
        if not sound:
            raise ProviderError(
                f"build_meta returned a {type(value).__name__} under {key!r} that holds more than "
                "builtin values. Use int, float, str, bytes, list and dict; .tolist() converts arrays."
            )
    return meta


def _first_rows(provider: DataProviderBase, split: str, first_file: Tensors) -> Tensors:
    """Return a fixed number of rows, asked for as no file would be, which must match the first file."""
    request = replace(provider._request(split, 1, {}), rows=SAMPLED_ROWS, first_row=0)
    sample = provider.build_rows(request)
    if provider.reproducible and _differing(provider, sample, first_file):
        raise ProviderError(
            f"{type(provider).__name__} sets size_independent, but its rows change with the file that they "
            "are in. Each must follow from its number alone, and not from request.rng or request.file_idx."
        )
    return {name: tensor.clone() for name, tensor in sample.items()}


def _hashes(tensors: Mapping[str, torch.Tensor], fields: Sequence[Field]) -> dict[str, str]:
    """Hash the values that a trainer receives. Saved states hold this, so it must not depend on storage."""
    hashes = {}
    for field in fields:
        hasher, values = xxhash.xxh3_128(), tensors[field.name].view(-1)
        for part in values.split(1 << 16):
            wide = part.numpy().astype("<i8") if field.dtype in INTEGERS else part.view(torch.uint8).numpy()
            hasher.update(wide.data)
        hashes[field.name] = hasher.hexdigest()
    return hashes


def _check_round_trip(layout: FileFormat, tensors: Tensors) -> None:
    """Prove that this release of torch saves these types the way that consumers read them."""
    file, layout = FileId("train", 0, ""), replace(layout, batch_size=1, num_batches=1)
    with tempfile.NamedTemporaryFile() as draft:
        layout.write(draft.file, file, {name: tensor[:1].clone() for name, tensor in tensors.items()}, {})
        layout.read(draft.name, file, range(1))


_REMEDY = (
    "Draw from the `rng` that you are given, and keep no iterator, counter or generator between calls. To "
    "go through data in order, define sample_file and take the rows from request.first_row on."
)


def check_purity(provider: DataProviderBase, firsts: Mapping[str, Tensors]) -> None:
    """Raise `ProviderError` unless the provider follows its address. It has built only `firsts` so far."""
    if not provider.reproducible:
        _check_stateless(provider, _arrays(firsts["train"]))
    for split, first in firsts.items() if provider.reproducible else ():
        if differing := _differing(provider, first, provider.build_file(split, 0)):
            raise ProviderError(
                f"{type(provider).__name__} is not reproducible: building the same file twice gave "
                f"different values in {differing}, so a resumed run would see other data. {_REMEDY} If "
                "only rounding differs, as with a model on a GPU, set `reproducible = False` on the class."
            )
    _check_moves_on(provider, firsts["train"])


def _differing(provider: DataProviderBase, one: Tensors, other: Tensors) -> list[str]:
    """Return the fields that differ, in the rows that both have."""
    rows = min(len(tensor) for tensor in (*one.values(), *other.values()))
    ours, theirs = (_hashes({k: t[:rows] for k, t in own.items()}, provider.fields) for own in (one, other))
    return [name for name in ours if ours[name] != theirs[name]]


def _check_moves_on(provider: DataProviderBase, first: Tensors) -> None:
    """A provider that starts afresh for each file would serve its first batches for ever."""
    if _differing(provider, first, provider.build_file("train", 1)):
        return
    batches = [rows.reshape(provider.config.batches_per_file, -1) for rows in _arrays(first).values()]
    if all((field == field[0]).all() for field in batches):
        return  # One batch again and again is deliberate, as in a test that a model can overfit.

    def from_row(row: int) -> Arrays:
        request = replace(provider._request("train", 0, {}), first_row=row)
        return _arrays(provider.build_rows(request))

    # Files are also alike if each holds whole epochs in order. Such a provider heeds `first_row`.
    shifted = (_changes(from_row(0), from_row(row)) for row in (1, provider.config.batch_size))
    if not any(changed.any() for changes in shifted for changed in changes.values()):
        raise ProviderError(
            f"{type(provider).__name__} gave the same rows for train files 0 and 1, so it would repeat its "
            f"first {provider.config.batches_per_file:,} batches for ever. {_REMEDY}"
        )


def _check_stateless(provider: DataProviderBase, first: Arrays) -> None:
    """An inexact provider may give fresh draws, but not the next rows of an iterator.

    A second instance tells these apart: it gives new draws, but replays an iterator.
    """
    counters = [value for value in _shared_values(provider) if type(value) is int]
    again = _arrays(provider.build_file("train", 0))
    # A few changes are near-ties that rounding has tipped.
    changes = _changes(first, again).items()
    changed = {name: found for name, found in changes if found.sum() >= max(4, found.size / 20)}
    if not changed:
        return
    held = [*_contents(vars(provider)), *_shared_values(provider)]
    stateful = any(isinstance(value, Iterator) and not isinstance(value, io.IOBase) for value in held)
    stateful |= counters != [value for value in _shared_values(provider) if type(value) is int]
    if not stateful:
        twin = start(type(provider), provider.config)
        twin_first, *_, twin_again = (_arrays(twin.build_file(s, 0)) for s in (*twin.split_names, "train"))
        one, other = _changes(first, twin_first), _changes(again, twin_again)
        # Chance replays at most a quarter of the changes, unless a field is one draw among few.
        replays = {name: (~one[name] & ~other[name])[found].mean() > 0.5 for name, found in changed.items()}
        stateful = all(replays.values()) or any(
            replayed and len(np.unique(first[name])) > 4 for name, replayed in replays.items()
        )
    if stateful:
        raise ProviderError(
            f"{type(provider).__name__} gives the next rows of its own, whichever file it is asked for. "
            "Each worker, and each restart, would deliver the same rows again, and `reproducible = False` "
            f"does not allow that. {_REMEDY}"
        )


def _shared_values(provider: DataProviderBase) -> Iterator[Any]:
    """Yield what a second instance would share with the first: its classes' and their modules' values."""
    for cls in sorted(users_classes(classes_of(type(provider), provider.config)), key=id):
        for scope in (vars(cls), getattr(inspect.getmodule(cls), "__dict__", {})):
            yield from _contents(
                {name: value for name, value in scope.items() if not name.startswith("__")}
            )


def _contents(value: Any, depth: int = 3) -> Iterator[Any]:
    """Yield a value, or what it holds if it is a small dict, list or tuple."""
    if isinstance(value, dict | list | tuple) and depth and len(value) <= 1000:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _contents(item, depth - 1)
    else:
        yield value


def _arrays(tensors: Tensors) -> Arrays:
    """Return copies, since a provider may build every file in the same buffers."""
    return {name: (t.float() if t.is_floating_point() else t).numpy().copy() for name, t in tensors.items()}


def _changes(one: Arrays, other: Arrays) -> dict[str, NDArray[np.bool_]]:
    """Say where two builds differ by more than rounding."""
    return {
        name: ~np.isclose(values, other[name], rtol=0.02, atol=1e-6, equal_nan=True)
        if values.dtype.kind in "fc"
        else values != other[name]
        for name, values in one.items()
    }
