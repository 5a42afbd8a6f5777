"""Try a provider before it touches a queue, and describe its stream."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import xxhash

from ...common import records
from ...common.errors import ProviderError
from ...common.extras import versions
from ...common.files import FileFormat
from ...common.layout import SPLITS, FileId
from ...common.schema import INTEGERS, Field
from ...common.stream import FORMAT_VERSION, digest
from ..base import DataProviderBase
from ..loading import blame
from .purity import check_purity

Tensors = dict[str, torch.Tensor]

BACKLOG_BYTES = 2**31
LIBRARIES = ("numpy", "torch", "tokenizers", "transformers", "jinja2")
"""Their versions are recorded, to name a likely cause if the batches ever change."""


class Trial(NamedTuple):
    provider: DataProviderBase
    meta: dict[str, Any]
    firsts: dict[str, Tensors]
    """Each split's first file."""
    build_s: float


def try_out(provider: DataProviderBase) -> Trial:
    """Build the first files, and raise `ProviderError` if anything is amiss."""
    config = provider.config
    with blame(type(provider), "on its first files"):
        own = _checked_meta(provider)
        started = time.monotonic()
        # Cloned, since a provider may build every file in the same buffers.
        firsts = {
            split: {name: tensor.clone() for name, tensor in provider.build_file(split, 0).items()}
            for split in SPLITS
        }
        build_s = (time.monotonic() - started) / len(SPLITS)
        check_purity(provider, firsts)
        stream = provider.loaded_stream()  # Last, since a provider may read its data only when it builds.
        former = dict(provider.format_1_settings(config))
    hashes = {split: _hashes(tensors, provider.fields) for split, tensors in firsts.items()}
    made_with = {"code": stream.code, "tokenizer": own.get("tokenizer_hash"), **versions(*LIBRARIES)}
    schema = [field.describe() for field in provider.fields]
    vocabulary = {
        key: repr(value)
        for key, value in own.items()
        if key in ("vocab_size", "stoi", "itos") or str(key).endswith("_token_id")
    }
    overhead = 4096 + 8 * len(schema) * config.batches_per_file
    file_bytes = overhead + max(sum(t.nbytes for t in tensors.values()) for tensors in firsts.values())
    meta = {
        **own,
        "format_version": FORMAT_VERSION,
        "provider": stream.settings["provider"],
        "batch_size": config.batch_size,
        "block_size": own.get("block_size", config.block_size),
        "batches_per_file": config.batches_per_file,
        "max_backlog_files": config.max_backlog_files,
        "max_backlog_bytes": int(config.max_backlog_bytes or max(BACKLOG_BYTES, 3 * file_bytes)),
        "file_bytes": file_bytes,
        "batch_schema": schema,
        "reproducible": provider.reproducible,
        "stream": stream.settings,
        "fingerprint": stream.fingerprint,
        "contract": digest([schema, vocabulary]),
        "code": stream.code,
        "first_files": digest([hashes, made_with["tokenizer"]]) if provider.reproducible else None,
        "made_with": made_with,
        "format_1_stream": former,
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
        layout.read(draft.name, file, range(layout.num_batches))
