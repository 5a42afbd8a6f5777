"""What makes two streams the same, and how to say where they differ."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1
"""Of queue files and `meta.pkl`."""


def digest(value: Any) -> str:
    """Return 32 hex digits that depend only on a JSON-able value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def tag_of(fingerprint: str, controls: Mapping[str, Any]) -> str:
    """Return the part of a file's name that ties it to a stream and to controls."""
    return digest([fingerprint, controls])[:12]


@dataclass(frozen=True)
class Stream:
    """Names a stream, so that a consumer can insist on it."""

    settings: dict[str, Any]
    """The provider, the seed and the content settings, with data given by its hash."""
    code: str | None = None
    """A hash of the provider's source, if known. It is no part of the fingerprint."""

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
