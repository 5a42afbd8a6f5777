"""The consumer's saved state, and the arguments that become part of it."""

import json
import operator
from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt, field_validator

from ..common.cursors import ENDLESS
from ..common.errors import ConfigError
from ..common.layout import check_split
from ..common.settings import Settings, validate
from ..common.stream import FORMAT_VERSION

MAX_CONTROLS_BYTES = 65_536


class SavedState(Settings):
    format_version: int
    stream: dict[str, Any]
    positions: dict[str, NonNegativeInt]
    controls: dict[str, Any]

    @field_validator("positions")
    @classmethod
    def _check_positions(cls, positions: dict[str, int]) -> dict[str, int]:
        return {check_split(split): check_index(index, split) for split, index in positions.items()}


def parse_state(state: Mapping[str, Any]) -> SavedState:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if version is None:
        raise ConfigError("this is not the result of DatasetConsumer.state_dict()")
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"the saved state has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade batchspool."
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
