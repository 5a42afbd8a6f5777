"""What makes two streams the same, and how to say where they differ."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

SIZES = ("batch_size", "batches_per_file")
"""The settings that say how rows are filed. They count in a stream only if its rows depend on them."""


class Sampled(Protocol):
    """A meta or a saved state."""

    @property
    def first_files(self) -> str | None: ...
    @property
    def made_with(self) -> Mapping[str, Any] | None: ...


def digest(value: Any) -> str:
    """Return 32 hex digits that depend only on a JSON-able value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Stream:
    """Names a stream, so that a consumer can insist on it."""

    settings: dict[str, Any]
    """The provider, the seed and the content settings, with data given by its hash."""
    code: str | None = None
    """A hash of the provider's source, if known. It is no part of the fingerprint."""
    batch_size: int | None = None
    """The config's, which a consumer of this stream takes by default."""

    @property
    def fingerprint(self) -> str:
        return digest(self.settings)


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], here: str, there: str) -> str:
    """Return, for instance, `seed is 1 in this config but 0 in the queue`."""

    def show(settings: Mapping[str, Any], key: str) -> str:
        text = json.dumps(settings[key]) if key in settings else "the default"
        return text if len(text) <= 80 else f"{text[:60]}... (hash {digest(settings[key])[:6]})"

    return "; ".join(
        f"{key} is {show(ours, key)} in {here} but {show(theirs, key)} in {there}"
        for key in {**ours, **theirs}
        if key not in ours or key not in theirs or digest(ours[key]) != digest(theirs[key])
    )


def size_advice(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """Return a sentence on how to get another batch size, if two streams differ in their sizes."""
    return (
        " This provider's rows depend on the config's sizes. For another batch size, leave those as they "
        "were, and use DatasetConsumer(batch_size=...), or --set train.batch_size=... for the reference "
        "trainer."
    ) * any(ours.get(key) != theirs.get(key) for key in SIZES if key in ours and key in theirs)


def changed_batches(ours: Sampled, theirs: Sampled, here: str, there: str) -> str | None:
    """Return the likely cause if the same settings have given other first files.

    There is nothing to compare if either side is inexact, or lacks `made_with`, as those of format 1 do.
    Nor is there if only one is from after its stream was `mended`, or has hashed only its exact values.
    """
    if not (ours.first_files and ours.made_with and theirs.first_files and theirs.made_with):
        return None
    if ours.first_files == theirs.first_files:
        return None
    mine, other = dict(ours.made_with), dict(theirs.made_with)
    if any(mine.get(key) != other.get(key) for key in ("mended", "hashed")):
        return None
    causes = {
        "code": "the provider's code, a default that is written in it, or batchspool has changed",
        "tokenizer": "the same tokenizer files load as another tokenizer",
    }
    found = [cause for key, cause in causes.items() if mine.pop(key, None) != other.pop(key, None)]
    return "; ".join(filter(None, [*found, differences(mine, other, here, there)])) or (
        "the code is the same, so the provider depends on something else: an unseeded generator, the order "
        "of a set, a library's version, or a file that is not a Path setting"
    )
