"""Check that a provider's files follow from their address.

One whose files do not would repeat or skip rows. Spot checks on the first files catch the usual mistakes
at the cost of a few builds.
"""

import inspect
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ...common.errors import ProviderError
from ...common.format.collated import PackedBatches
from ...common.format.files import Contents
from ...common.format.meta import WITHIN_ROUNDING
from ...common.format.schema import INTEGERS, Field
from ..base import REMEDY, DataProviderBase
from ..fingerprint import classes_of
from ..plugins import users_classes
from ..registry import start

Arrays = dict[str, NDArray[Any]]

SAMPLED_ROWS, COSTLY_ROWS = 256, 8
"""Saved states hold a hash of this many rows, if the size of the first file may change. The second is for a
provider that is exact within rounding, and so probably runs a model."""
ROUNDING, TIPPED_SHARE = 0.05, 0.1
"""How far two builds may be apart, as a share of the values' size, or of a rounded field's integers."""


def first_rows(provider: DataProviderBase, split: str, first_file: Contents) -> Contents:
    """Return a fixed number of rows, asked for as no file would be, which must match the first file.

    Of a stream of whole batches, return the first one.
    """
    if isinstance(first_file, PackedBatches) and len(first_file) == 1 and provider.is_known_pure:
        return first_file
    sample: Contents
    request = replace(provider._request(split, 1, {}, 1), first_row=0)
    if isinstance(first_file, PackedBatches):
        sample = provider.build_batches(request).detached()
    else:
        rows = COSTLY_ROWS if provider.reproducible == WITHIN_ROUNDING else SAMPLED_ROWS
        sample = {k: t.clone() for k, t in provider.build_rows(replace(request, rows=rows)).items()}
    if provider.reproducible and _differing(provider, sample, first_file):
        raise ProviderError(
            f"{type(provider).__name__} sets size_independent, but its rows change with the file that they "
            "are in. Each must follow from its number alone, and not from request.rng or request.file_idx."
        )
    return sample


def exact_hashes(provider: DataProviderBase, contents: Contents) -> dict[str, str]:
    """Hash those of a file's values that the provider promises to be exact."""
    if provider.reproducible != WITHIN_ROUNDING:
        return hashes_of(contents, provider.fields)
    if not isinstance(contents, PackedBatches):
        exact = [f for f in provider.fields if not _is_rounded(provider, f.name, contents[f.name])]
        return hashes_of(contents, exact)

    def summary(name: str, value: Any) -> Any:
        if _is_rounded(provider, name, value):
            return tuple(torch.as_tensor(value).shape)
        return (value.shape, value.numpy().tobytes()) if isinstance(value, torch.Tensor) else value

    batches = ([summary(*leaf) for leaf in _leaves(contents[n].unpack())] for n in range(len(contents)))
    return {f"batch {n}": xxhash.xxh3_128_hexdigest(ascii(own).encode()) for n, own in enumerate(batches)}


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the tensors and plain values of a batch, each with the nearest key above it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield "", key
            yield from _leaves(item, str(key))
    elif isinstance(value, list | tuple):
        yield "", len(value)
        for item in value:
            yield from _leaves(item, name)
    else:
        yield name, value


def _is_rounded(provider: DataProviderBase, name: str, value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex() or name in provider.rounded_fields
    return isinstance(value, float)


def _is_near(one: Any, other: Any) -> bool:
    one, other = torch.as_tensor(one), torch.as_tensor(other)
    if not (one.is_floating_point() or one.is_complex()):
        return bool((one != other).sum() <= TIPPED_SHARE * one.numel())
    one, other = (own.to(torch.complex128).nan_to_num(0, 0, 0) for own in (one, other))
    return bool((one - other).norm() <= ROUNDING * one.norm() + 1e-6)


def hashes_of(contents: Contents, fields: Sequence[Field]) -> dict[str, str]:
    """Hash the values that a trainer receives. Saved states hold this, so it must not depend on storage."""
    if isinstance(contents, PackedBatches):
        return {f"batch {number}": contents[number].digest() for number in range(len(contents))}
    hashes = {}
    for field in fields:
        hasher, values = xxhash.xxh3_128(), contents[field.name].view(-1)
        for part in values.split(1 << 16):
            wide = part.numpy().astype("<i8") if field.dtype in INTEGERS else part.view(torch.uint8).numpy()
            hasher.update(wide.data)
        hashes[field.name] = hasher.hexdigest()
    return hashes


def check_purity(provider: DataProviderBase, firsts: Mapping[str, Contents]) -> None:
    """Raise `ProviderError` unless the provider follows its address. It has built only `firsts` so far."""
    if not provider.reproducible and not provider.is_known_pure:
        _check_stateless(provider, _arrays(firsts["train"]))
    for split, first in firsts.items() if provider.reproducible else ():
        if differing := _differing(provider, first, provider.build_file(split, 0)):
            raise ProviderError(provider.why_not_reproducible(differing[:8]))
    if not provider.is_known_pure:
        _check_moves_on(provider, firsts["train"])


def _differing(provider: DataProviderBase, one: Contents, other: Contents) -> list[str]:
    """Return the fields that differ, in the rows that both have, or else the batches."""
    if not isinstance(one, PackedBatches) and not isinstance(other, PackedBatches):
        rows = min(len(tensor) for tensor in (*one.values(), *other.values()))
        one, other = ({name: tensor[:rows] for name, tensor in own.items()} for own in (one, other))
    ours, theirs = (exact_hashes(provider, own) for own in (one, other))
    differing = [name for name in ours if ours[name] != theirs.get(name)]
    if differing or provider.reproducible != WITHIN_ROUNDING:
        return differing
    leaves = (
        _leaves([own[n].unpack() for n in range(len(ours))] if isinstance(own, PackedBatches) else own)
        for own in (one, other)
    )
    pairs = zip(*leaves, strict=True)
    far = (name for (name, a), (_, b) in pairs if _is_rounded(provider, name, a) and not _is_near(a, b))
    return [f"{name} (by more than rounding)".strip() for name in dict.fromkeys(far)]


def _check_moves_on(provider: DataProviderBase, first: Contents) -> None:
    """A provider that starts afresh for each file would serve its first batches for ever."""
    if _differing(provider, first, provider.build_file("train", 1)):
        return
    if isinstance(first, PackedBatches):
        is_one_batch = len({*hashes_of(first, []).values()}) == 1
    else:
        batches = [rows.reshape(provider.file_batches, -1) for rows in _arrays(first).values()]
        is_one_batch = all((field == field[0]).all() for field in batches)
    if is_one_batch:
        return  # That is deliberate, as in a test that a model can overfit.

    def from_row(row: int) -> Arrays:
        request = replace(provider._request("train", 0, {}), first_row=row)
        is_whole = isinstance(first, PackedBatches)
        return _arrays(provider.build_batches(request) if is_whole else provider.build_rows(request))

    # Files are also alike if each holds whole epochs in order. Such a provider heeds `first_row`.
    shifted = (_changes(from_row(0), from_row(row)) for row in (1, provider.config.batch_size))
    if not any(changed.any() for changes in shifted for changed in changes.values()):
        raise ProviderError(
            f"{type(provider).__name__} gave the same rows for train files 0 and 1, so it would repeat its "
            f"first {provider.file_batches:,} batches for ever. {REMEDY}"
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
            f"does not allow that. {REMEDY}"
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


def _arrays(contents: Contents) -> Arrays:
    """Return copies, since a provider may build every file in the same buffers. Of batches, hashes."""
    if isinstance(contents, PackedBatches):
        return {"batches": np.array([*hashes_of(contents, []).values()])}
    return {
        name: (t.float() if t.is_floating_point() else t).numpy().copy() for name, t in contents.items()
    }


def _changes(one: Arrays, other: Arrays) -> dict[str, NDArray[np.bool_]]:
    """Say where two builds differ by more than rounding."""
    return {
        name: np.ones(values.shape, bool)
        if name not in other
        else ~np.isclose(values, other[name], rtol=0.02, atol=1e-6, equal_nan=True)
        if values.dtype.kind in "fc"
        else values != other[name]
        for name, values in one.items()
    }
