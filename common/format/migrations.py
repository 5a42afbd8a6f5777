"""The version of each stored format, and how an older one becomes the current one when it is loaded."""

from collections.abc import Mapping
from typing import Any

from ..errors import ConfigError, QueueError

FILE_VERSION = 1
META_VERSION = 2
STATE_VERSION = 2
CHECKPOINT_VERSION = 2
LOADER_VERSION = 1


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
        meta |= {"size_independent": False, "split_names": ["train", "val"]}
        if meta.get("provider") == "mixture":  # It had these if its sources happened to be equally long.
            meta.pop("rows_per_epoch", None)
    return meta


def migrate_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a consumer's state with every key of the current version. It keeps its version number."""
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if version is None:
        raise ConfigError("this is not the result of DatasetConsumer.state_dict()")
    if version not in (1, STATE_VERSION):
        raise ConfigError(
            f"the saved state has format version {version}, and this release reads up to version "
            f"{STATE_VERSION}. Upgrade batchspool."
        )
    if version == 1 and isinstance(state.get("stream"), Mapping):  # It counted the stream's own batches.
        added = {"batch_size": state["stream"].get("batch_size"), "extra_rows": {}}
        return added | {"first_files": None, "made_with": None} | dict(state)
    return dict(state)


def migrate_loader_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `SpoolLoader`'s state with every key of the current version."""
    version = state.get("loader_version") if isinstance(state, Mapping) else None
    if version is None:
        raise ConfigError("this is not the result of SpoolLoader.state_dict()")
    if version != LOADER_VERSION:
        raise ConfigError(f"the saved state has loader version {version}. Upgrade batchspool to read it.")
    return dict(state)


def migrate_checkpoint(checkpoint: Any, path: object) -> dict[str, Any]:
    """Return a checkpoint of the reference trainer with every key of the current version."""
    version = checkpoint.get("checkpoint_version") if isinstance(checkpoint, dict) else None
    if version is None:
        raise ConfigError(f"{path} is not a checkpoint of batchspool's reference trainer")
    if version not in (1, CHECKPOINT_VERSION):
        raise ConfigError(f"{path} has format version {version}. Upgrade batchspool to read it.")
    return {"ends_epoch": False, **checkpoint}
