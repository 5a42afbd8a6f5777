"""Try a provider before it touches a queue, and describe its stream."""

import tempfile
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import xxhash

from ...common import records
from ...common.errors import ProviderError
from ...common.files import FileFormat
from ...common.layout import SPLITS, FileId
from ...common.stream import FORMAT_VERSION, digest
from ..base import DataProviderBase
from ..loading import blame

Tensors = dict[str, torch.Tensor]


class Trial(NamedTuple):
    provider: DataProviderBase
    meta: dict[str, Any]
    firsts: dict[str, Tensors]
    """Each split's first file."""
    build_s: float


def try_out(provider: DataProviderBase) -> Trial:
    """Build each split's first file twice, and raise `ProviderError` if anything is amiss."""
    config = provider.config
    with blame(type(provider), "on its first files"):
        stream = provider.stream(config)
        own = _checked_meta(provider)
        started = time.monotonic()
        # Cloned, since a provider may build every file in the same buffers.
        firsts = {
            split: {name: tensor.clone() for name, tensor in provider.build_file(split, 0).items()}
            for split in SPLITS
        }
        build_s = (time.monotonic() - started) / len(SPLITS)
        hashes = {split: _hashes(tensors) for split, tensors in firsts.items()}
        if provider.reproducible:
            for split in SPLITS:
                _check_repeats(provider, hashes[split], _hashes(provider.build_file(split, 0)))
    schema = [field.describe() for field in provider.fields]
    vocabulary = {
        key: repr(value)
        for key, value in own.items()
        if key in ("vocab_size", "stoi", "itos") or str(key).endswith("_token_id")
    }
    meta = {
        **own,
        "format_version": FORMAT_VERSION,
        "provider": stream.settings["provider"],
        "batch_size": config.batch_size,
        "block_size": own.get("block_size", config.block_size),
        "batches_per_file": config.batches_per_file,
        "max_backlog_files": config.max_backlog_files,
        "batch_schema": schema,
        "reproducible": provider.reproducible,
        "stream": stream.settings,
        "fingerprint": stream.fingerprint,
        "contract": digest([schema, vocabulary]),
        "code": stream.code,
        "first_files": digest(hashes) if provider.reproducible else None,
    }
    _check_round_trip(FileFormat.of(meta), firsts["train"])
    return Trial(provider, meta, firsts, build_s)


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


def _hashes(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    return {
        name: xxhash.xxh3_128_hexdigest(tensor.view(-1).view(torch.uint8).numpy().data)
        for name, tensor in tensors.items()
    }


def _check_repeats(provider: DataProviderBase, one: dict[str, str], other: dict[str, str]) -> None:
    if differing := [name for name in one if one[name] != other[name]]:
        raise ProviderError(
            f"{type(provider).__name__} is not reproducible: building the same file twice gave "
            f"different values in {differing}, so a resumed run would see other data. Draw from the "
            "`rng` that you are given, and keep no iterator, counter or generator between calls (to go "
            "through data in order, use request.first_row in sample_file). If it cannot be exact, "
            "set `reproducible = False` on the class."
        )


def _check_round_trip(layout: FileFormat, tensors: Tensors) -> None:
    """Prove that this release of torch saves these types the way that consumers read them."""
    file = FileId("train", 0, "")
    with tempfile.NamedTemporaryFile() as draft:
        layout.write(draft.file, file, tensors, {})
        layout.read(draft.name, file, range(layout.num_batches))
