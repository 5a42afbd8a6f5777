"""The version of each stored format, and how an older one becomes the current one when it is loaded."""

from collections.abc import Mapping
from typing import Any

from ..errors import QueueError

FILE_VERSION = 1
META_VERSION = 2


def migrate_meta(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a `meta.pkl`, or of a checkpoint's meta, with every key of the current version."""
    meta = dict(record)
    if (version := meta.pop("format_version", None)) not in (1, META_VERSION):
        raise QueueError(
            f"meta.pkl has format version {version}, and this release reads up to version {META_VERSION}. "
            "Upgrade batchspool, or use another queue directory."
        )
    if version == 1:
        # Its first_files was another kind of hash, and without made_with is never compared.
        meta |= {"made_with": None, "format_1_stream": {}, "file_bytes": 1, "max_backlog_bytes": 2**31}
    return meta
