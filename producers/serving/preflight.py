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
from ..base import USUAL_FILE_BYTES, DataProviderBase, batches_within, size_of
from ..registry import wrap_provider_errors
from .purity import check_purity, first_rows, hashes_of

OVERHEAD_BYTES = 4096
FILE_S, DATASET_FILE_S = 1.0, 0.1
"""How long a file may take to build, if its size is left open. A dataset gains little from long ones."""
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
            check_file_size(content_bytes := int((meta.file_bytes - OVERHEAD_BYTES) * ratio))
            meta.file_bytes, self.build_s = content_bytes + OVERHEAD_BYTES, self.build_s * ratio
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
        checked_batches, started = provider.file_batches, time.monotonic()
        firsts = {split: _first_file(provider, split) for split in provider.split_names}
        build_s = (time.monotonic() - started) / len(firsts)
        check_purity(provider, firsts)
        samples = {s: first_rows(provider, s, t) if size_independent else t for s, t in firsts.items()}
        file_bytes = max(map(size_of, firsts.values())) + 8 * len(provider.fields) * checked_batches
        batches = config.batches_per_file if size_independent else checked_batches
        if is_open and provider.is_known_pure:
            batches, file_bytes = _choose_by_samples(provider, file_bytes)
        elif is_open:
            batches = _choose_by_time(provider) if build_s > FILE_S else checked_batches
        stream = provider.loaded_stream()  # Last, since a provider may read its data only when it builds.
        former = dict(provider.format_1_settings(config))
    hashes = {split: hashes_of(contents, provider.fields) for split, contents in samples.items()}
    if provider.collated:
        own["first_batches"] = {split: digest(hashed) for split, hashed in hashes.items()}
        hashes["rows_per_epoch"] = own.get("rows_per_epoch", {})  # A dataset may grow at its end.
    made_with = {"code": stream.code, "tokenizer": own.get("tokenizer_hash"), **versions(*LIBRARIES)}
    made_with |= {"mended": own["mended"]} if "mended" in own else {}
    schema = [field.describe() for field in provider.fields]
    vocabulary = {
        key: repr(value)
        for key, value in own.items()
        if key in ("vocab_size", "stoi", "itos") or str(key).endswith("_token_id")
    }
    file_bytes += OVERHEAD_BYTES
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
    return preflight


def _first_file(provider: DataProviderBase, split: str) -> Contents:
    """Return a copy, since a provider may build every file in the same buffers."""
    contents = provider.build_file(split, 0)
    if not isinstance(contents, PackedBatches):
        return {name: tensor.clone() for name, tensor in contents.items()}
    if failure := contents.failure():
        raise ExampleError(failure)
    return contents.detached()


def _choose_by_time(provider: DataProviderBase) -> int:
    """Return how many batches keep a file quick, unless most of its time goes on what any file costs."""
    most, seconds = provider.file_batches, []
    for count in (1, most):  # Again, since the first file may have paid for compiling.
        provider.file_batches = count
        seconds.append(_timed_build(provider, 2)[0])
    batch_s = max(seconds[1] - seconds[0], 1e-9) / max(most - 1, 1)
    return min(most, batches_within(max(FILE_S, 10 * (seconds[0] - batch_s)) / batch_s))


def _choose_by_samples(provider: DataProviderBase, first_bytes: int) -> tuple[int, int]:
    """Return how many batches of a dataset keep a file small and quick, and the bytes of a large one.

    They are sampled from all over the epoch, which may be sorted by length.
    """
    rows = provider.own_meta["rows_per_epoch"].get("train", 0)
    last = max(rows // provider.config.batch_size - 2, 5)
    seconds, most_bytes = list[float](), first_bytes
    for index in (last, last // 2, 1, last // 4, 3 * last // 4):
        if most_bytes < USUAL_FILE_BYTES / 2 and sum(seconds) < DATASET_FILE_S / 2:
            spent_s, size = _timed_build(provider, index)
            seconds, most_bytes = [*seconds, spent_s], max(most_bytes, size)
    quick = DATASET_FILE_S / statistics.median_low(seconds or [DATASET_FILE_S])
    return batches_within(min(quick, USUAL_FILE_BYTES / most_bytes)), most_bytes


def _timed_build(provider: DataProviderBase, file_idx: int) -> tuple[float, int]:
    started = time.perf_counter()
    size = size_of(provider.build_file("train", file_idx))
    return time.perf_counter() - started, size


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
