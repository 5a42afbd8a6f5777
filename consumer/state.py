"""The consumer's saved state, and the arguments that become part of it."""

import json
import operator
from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt, field_validator

from ..common.config import Settings, validate
from ..common.errors import ConfigError
from ..common.format.meta import Meta
from ..common.format.stream import changed_batches, differences
from ..common.protocol.cursors import ENDLESS
from ..common.protocol.directory import check_split

STATE_VERSION = 2
MAX_CONTROLS_BYTES = 65_536


class SavedState(Settings):
    """What `DatasetConsumer.state_dict` returns."""

    format_version: int
    stream: dict[str, Any]
    positions: dict[str, NonNegativeInt]
    controls: dict[str, Any]
    first_files: str | None = None
    """A hash of each split's first file, which shows changes that the settings do not. Not in version 1."""
    made_with: dict[str, Any] | None = None
    """The code and the libraries behind those files. Not in version 1."""

    @field_validator("positions")
    @classmethod
    def _check_positions(cls, positions: dict[str, int]) -> dict[str, int]:
        return {check_split(split): check_index(index, split) for split, index in positions.items()}

    def objection(self, served: Meta) -> str | None:
        """Return why this state cannot go on with a stream, if it cannot."""
        ours, theirs = dict(self.stream), served.stream
        if self.format_version == 1:  # Mending how files are read has changed some settings.
            for key, former in served.format_1_stream.items():
                if key in theirs and former in (None, ours.get(key)):
                    ours[key] = theirs[key]
        if found := differences(ours, theirs, "the saved state", "the queue"):
            return f"{found}. Produce with the saved settings"
        if cause := changed_batches(self, served, "the saved state", "the queue"):
            return (
                f"the settings are the same, but the batches are not. The likely cause: {cause}. Undo that"
            )
        return None


def parse_state(state: Mapping[str, Any]) -> SavedState:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if version is None:
        raise ConfigError("this is not the result of DatasetConsumer.state_dict()")
    if version not in (1, STATE_VERSION):
        raise ConfigError(
            f"the saved state has format version {version}, and this release reads up to version "
            f"{STATE_VERSION}. Upgrade batchspool."
        )
    return validate(SavedState, state, table="state")


def check_index(value: int, name: str) -> int:
    if not hasattr(value, "__index__") or not 0 <= value < ENDLESS // 2:
        raise ConfigError(f"{name} must be a whole number from 0 to 2**61, not {value!r}")
    return operator.index(value)


def check_controls(controls: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `controls` as JSON would give it back."""
    try:
        text = json.dumps(dict(controls), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"controls must be a JSON mapping: {error}") from None
    if len(text) > MAX_CONTROLS_BYTES:
        raise ConfigError(
            f"controls take {len(text):,} bytes as JSON, and the limit is {MAX_CONTROLS_BYTES:,}. "
            "Send the path of large data instead."
        )
    return dict(json.loads(text))
