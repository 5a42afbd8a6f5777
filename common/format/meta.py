"""`meta.pkl`: what the stream is."""

import os
from collections.abc import Mapping
from typing import Any

from ..errors import QueueError
from ..protocol.directory import QueueDir
from . import records
from .stream import FORMAT_VERSION, differences, digest

IGNORE_INDEX = -100

META = "meta.pkl"


def read_meta(queue: QueueDir) -> dict[str, Any] | None:
    """Return the queue's description, or None if it is missing, damaged or someone else's."""
    try:
        meta = records.read(queue.path(META)) if META in queue.names() else None
    except OSError:
        return None
    if meta is not None and meta.get("format_version") != FORMAT_VERSION:
        raise QueueError(
            f"{queue.path(META)} has format version {meta.get('format_version')}, and this release "
            f"reads version {FORMAT_VERSION}. Upgrade batchspool, or use another queue directory."
        )
    return meta


def write_meta(queue: QueueDir, meta: Mapping[str, Any], owner: str) -> None:
    """Publish `meta`. A `meta.pkl` that batchspool did not write is kept under another name."""
    path = queue.path(META)
    if META in queue.names():
        try:
            with open(path, "rb") as file:
                old = file.read()
        except OSError:
            old = b"?"
        if old and records.MARK not in old:
            os.rename(path, f"{path}.{digest(old.hex())[:8]}.kept")
    # The mark comes first so that a truncated copy is still recognised as ours.
    record = {"format": records.MARK.decode(), **meta}
    queue.publish(records.encode(record), path, owner)


def info_of(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of `meta` that a process shows to the others."""
    keys = ("fingerprint", "stream", "contract", "code", "first_files", "max_backlog_files")
    more = ("made_with", "format_1_stream", "name", "train", "max_backlog_bytes", "file_bytes")
    return {key: meta[key] for key in (*keys, *more) if key in meta}


def changed_batches(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], here: str, there: str
) -> str | None:
    """Return the likely cause if two metas, infos or states have other first files under the same settings.

    There is nothing to compare if either is inexact, or lacks `made_with`, as those of format 1 do.
    """
    if not all(side.get("first_files") and side.get("made_with") for side in (ours, theirs)):
        return None
    if ours["first_files"] == theirs["first_files"]:
        return None
    mine, other = dict(ours["made_with"]), dict(theirs["made_with"])
    causes = {
        "code": "the provider's code, a default that is written in it, or batchspool has changed",
        "tokenizer": "the same tokenizer files load as another tokenizer",
    }
    found = [cause for key, cause in causes.items() if mine.pop(key, None) != other.pop(key, None)]
    return "; ".join(filter(None, [*found, differences(mine, other, here, there)])) or (
        "the code is the same, so the provider depends on something else: an unseeded generator, the order "
        "of a set, a library's version, or a file that is not a Path setting"
    )


def same_build(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Say whether two metas or infos describe one stream made by the same code."""
    return all(one[key] == other[key] for key in ("fingerprint", "contract", "code", "first_files"))
