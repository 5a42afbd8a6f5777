"""Try a provider before it touches a queue, and describe its stream."""

import time
from dataclasses import dataclass
from typing import Any

from ...common.errors import ProviderError
from ...common.extras import versions
from ...common.format import records
from ...common.format.files import Contents
from ...common.format.memory import check_file_size
from ...common.format.meta import WITHIN_ROUNDING, Meta
from ...common.format.stream import digest
from ...common.protocol.directory import check_split
from ..base import DataProviderBase, size_of
from ..registry import wrap_provider_errors
from ..teacher.provider import Taught
from . import sizing
from .purity import check_purity, exact_hashes, first_rows

OVERHEAD_BYTES = 4096
COSTLY_BATCHES = 2
"""In the files on which a provider is checked, if it is exact only within rounding."""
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
        """Put another number of batches into each file than were tried."""
        meta, ratio = self.meta, batches / self.meta.batches_per_file
        if ratio != 1:
            self.provider.file_batches = meta.batches_per_file = batches
            check_file_size(content_bytes := int((meta.file_bytes - OVERHEAD_BYTES) * ratio))
            meta.file_bytes, self.build_s = content_bytes + OVERHEAD_BYTES, self.build_s * ratio
            meta.max_backlog_bytes = self.provider.backlog_bytes(meta.file_bytes)
            self.firsts.clear()


def run_preflight(provider: DataProviderBase) -> Preflight:
    """Build the first files, and raise `ProviderError` if anything is amiss.

    Where a model makes the files, little of its time goes on this. A teacher is left out of the checks, and
    a provider that is exact within rounding is checked on files of a few batches.
    """
    config, checked = provider.config, provider.untaught if isinstance(provider, Taught) else provider
    size_independent = provider.is_size_independent(config)
    is_open = size_independent and config.leaves_file_size_open
    with wrap_provider_errors(type(checked), "on its first files"):
        own = _checked_meta(provider)
        batches = provider.file_batches if is_open or not size_independent else config.batches_per_file
        drawn_batches = checked.file_batches
        firsts, build_s, hashes = _check_first_files(checked)
        if checked is not provider:
            checked.file_batches = drawn_batches
        file_bytes = max(map(size_of, firsts.values()))
        if is_open and provider.is_known_pure:
            batches, file_bytes = sizing.choose_by_samples(provider, file_bytes)
        elif is_open and (checked is not provider or provider.reproducible == WITHIN_ROUNDING):
            batches, first, build_s = sizing.choose_by_trial(provider)
            firsts, file_bytes = {"train": first}, size_of(first)
        elif is_open and build_s > sizing.FILE_S:
            batches = sizing.choose_by_time(provider)
        file_bytes += 8 * len(provider.fields) * provider.file_batches
        stream = provider.loaded_stream()  # Last, since a provider may read its data only when it builds.
        former = dict(provider.format_1_settings(config))
    if provider.collated:
        own["first_batches"] = {split: digest(hashed) for split, hashed in hashes.items()}
        hashes["rows_per_epoch"] = own.get("rows_per_epoch", {})  # A dataset may grow at its end.
    made_with = {"code": stream.code, "tokenizer": own.get("tokenizer_hash"), **versions(*LIBRARIES)}
    made_with |= {"mended": own["mended"]} if "mended" in own else {}
    made_with |= {"hashed": "exact values"} if checked.reproducible == WITHIN_ROUNDING else {}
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
    preflight = Preflight(provider, meta, firsts, build_s)
    preflight.refile(batches)
    return preflight


def _check_first_files(provider: DataProviderBase) -> tuple[dict[str, Contents], float, dict[str, Any]]:
    """Return each split's first file, the seconds that one took, and the hashes for saved states."""
    if list(map(check_split, provider.split_names))[:1] != ["train"]:
        raise ProviderError(f'split_names must begin with "train", and it is {provider.split_names!r}')
    if provider.reproducible not in (True, False, WITHIN_ROUNDING):
        raise ProviderError(
            f'reproducible is True, False or "within_rounding", not {provider.reproducible!r}'
        )
    batches = provider.file_batches
    if provider.reproducible == WITHIN_ROUNDING:
        provider.file_batches = min(batches, COSTLY_BATCHES)
    started = time.monotonic()
    firsts = {split: sizing.first_file(provider, split) for split in provider.split_names}
    build_s = (time.monotonic() - started) / len(firsts)
    check_purity(provider, firsts)
    is_free = provider.is_size_independent(provider.config)
    samples = {split: first_rows(provider, split, own) if is_free else own for split, own in firsts.items()}
    return firsts, build_s, {split: exact_hashes(provider, own) for split, own in samples.items()}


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
