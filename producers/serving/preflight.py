"""Try a provider before it touches a queue, choose the size of its files, and describe its stream."""

import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from typing import Any

from ...common.errors import ExampleError, ProviderError
from ...common.extras import versions
from ...common.format import records
from ...common.format.collated import PackedBatches
from ...common.format.files import Contents, FileFormat
from ...common.format.memory import check_file_size
from ...common.format.meta import Meta
from ...common.format.stream import digest
from ...common.protocol.directory import FileId, check_split
from ..base import USUAL_BATCHES, USUAL_FILE_BYTES, DataProviderBase, size_of
from ..registry import wrap_provider_errors
from .purity import check_purity, first_rows, hashes_of

ROWS_FILE_S, COLLATED_FILE_S = 1.0, 0.1
"""How long a file may take to build, if its size is left open. Only rows gain from being built together."""
LIBRARIES = ("numpy", "torch", "tokenizers", "transformers", "jinja2")
"""Their versions are recorded, to name a likely cause if the batches ever change."""


@dataclass
class Preflight:
    provider: DataProviderBase
    meta: Meta
    firsts: dict[str, Contents]
    """Each split's first file, if it has been built."""
    build_s: float

    def refile(self, batches: int) -> None:
        """Put another number of batches into each file. The provider must be size independent."""
        meta, ratio = self.meta, batches / self.meta.batches_per_file
        if ratio != 1:
            self.provider.file_batches = meta.batches_per_file = batches
            meta.file_bytes, self.build_s = int(meta.file_bytes * ratio) + 1, self.build_s * ratio
            meta.max_backlog_bytes = self.provider.backlog_bytes(meta.file_bytes)
            self.firsts.clear()


def run_preflight(provider: DataProviderBase) -> Preflight:
    """Build the first files, and raise `ProviderError` if anything is amiss."""
    config = provider.config
    size_independent = provider.is_size_independent(config)
    is_open = size_independent and config.leaves_file_size_open
    with wrap_provider_errors(type(provider), "on its first files"):
        own = _checked_meta(provider)
        if list(map(check_split, provider.split_names))[:1] != ["train"]:
            raise ProviderError(f'split_names must begin with "train", and it is {provider.split_names!r}')
        if is_open or (size_independent and provider.collated):
            provider.file_batches = 1  # Enough to check it on, and to choose by.
        started = time.monotonic()
        firsts = {split: _first_file(provider, split) for split in provider.split_names}
        build_s = (time.monotonic() - started) / len(firsts)
        check_purity(provider, firsts)
        samples = {s: first_rows(provider, s, t) if size_independent else t for s, t in firsts.items()}
        file_bytes, batches = max(map(size_of, firsts.values())), provider.file_batches
        if is_open:
            batches = _choose_batches(provider, file_bytes)
        elif size_independent:
            batches = config.batches_per_file
        stream = provider.loaded_stream()  # Last, since a provider may read its data only when it builds.
        former = dict(provider.format_1_settings(config))
    hashes = {split: hashes_of(contents, provider.fields) for split, contents in samples.items()}
    if provider.collated:
        own["first_batches"] = {split: digest(hashed) for split, hashed in hashes.items()}
        hashes["rows_per_epoch"] = own.get(
            "rows_per_epoch", {}
        )  # They may not show that a dataset has grown.
    made_with = {"code": stream.code, "tokenizer": own.get("tokenizer_hash"), **versions(*LIBRARIES)}
    schema = [field.describe() for field in provider.fields]
    vocabulary = {
        key: repr(value)
        for key, value in own.items()
        if key in ("vocab_size", "stoi", "itos") or str(key).endswith("_token_id")
    }
    file_bytes += (4096 + 8 * len(schema) * batches) * provider.file_batches // batches
    meta = Meta(
        provider=stream.settings["provider"],
        stream=stream.settings,
        fingerprint=stream.fingerprint,
        size_independent=size_independent,
        split_names=list(provider.split_names),
        batch_size=config.batch_size,
        block_size=own.get("block_size", config.block_size),
        batches_per_file=provider.file_batches,
        batch_schema=schema,
        field_roles=provider.field_roles,
        contract=digest([schema, vocabulary]),
        code=stream.code,
        reproducible=provider.reproducible,
        first_files=digest([hashes, made_with["tokenizer"]]) if provider.reproducible else None,
        made_with=made_with,
        format_1_stream=former,
        max_backlog_files=config.max_backlog_files,
        max_backlog_bytes=provider.backlog_bytes(file_bytes),
        file_bytes=file_bytes,
        collated=provider.collated,
        own=own,
    )
    _check_round_trip(FileFormat.of(meta), firsts["train"])
    preflight = Preflight(provider, meta, firsts, build_s)
    preflight.refile(batches)
    check_file_size(meta.file_bytes - 4096 - 8 * len(schema) * batches)
    return preflight


def _first_file(provider: DataProviderBase, split: str) -> Contents:
    """Return a copy, since a provider may build every file in the same buffers."""
    contents = provider.build_file(split, 0)
    if not isinstance(contents, PackedBatches):
        return {name: tensor.clone() for name, tensor in contents.items()}
    if failure := contents.failure():
        raise ExampleError(failure)
    return contents.detached()


def _choose_batches(provider: DataProviderBase, batch_bytes: int) -> int:
    """Return how many batches keep a file small and quick. `provider` still builds files of one.

    Later batches are timed than the first, which may have paid for imports, or by now be in a cache.
    """
    most, limit_s = (
        USUAL_FILE_BYTES // max(batch_bytes, 1),
        COLLATED_FILE_S if provider.collated else ROWS_FILE_S,
    )
    seconds: list[float] = []
    while most > 1 and len(seconds) < 5 and sum(seconds) < limit_s / 2:
        started = time.perf_counter()
        provider.build_file("train", 1 + len(seconds))
        seconds.append(time.perf_counter() - started)
    fits = int(min(most, limit_s / statistics.median_low(seconds or [limit_s])))
    return USUAL_BATCHES if fits >= USUAL_BATCHES else 1 << max(fits.bit_length() - 1, 0)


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


def _check_round_trip(layout: FileFormat, contents: Contents) -> None:
    """Prove that this release of torch saves these types the way that consumers read them."""
    if isinstance(contents, PackedBatches):  # It is written without torch.
        return
    file, layout = FileId("train", 0, ""), replace(layout, batch_size=1, num_batches=1)
    with tempfile.NamedTemporaryFile() as draft:
        layout.write(draft.file, file, {name: tensor[:1].clone() for name, tensor in contents.items()}, {})
        layout.read(draft.name, file, range(1))
