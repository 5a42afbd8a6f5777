"""The consumer's saved state, and the arguments that become part of it."""

import json
import operator
from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from ..common.config import Settings, validate
from ..common.errors import ConfigError
from ..common.format.meta import Meta
from ..common.format.migrations import migrate_state
from ..common.format.stream import SIZES, changed_batches, differences
from ..common.protocol.cursors import ENDLESS

MAX_CONTROLS_BYTES = 65_536


class SavedState(Settings):
    """What `DatasetConsumer.state_dict` returns."""

    format_version: int
    stream: dict[str, Any]
    batch_size: PositiveInt
    positions: dict[str, NonNegativeInt]
    extra_rows: dict[str, NonNegativeInt]
    """A split is at row `positions * batch_size + extra_rows`."""
    controls: dict[str, Any]
    first_files: str | None
    """A hash of each split's first rows, which shows changes that the settings do not."""
    made_with: dict[str, Any] | None
    """The code and the libraries behind those rows."""

    def row(self, split: str) -> int:
        row = self.positions.get(split, 0) * self.batch_size + self.extra_rows.get(split, 0)
        return check_index(row, f"the saved row of {split}")

    def objection(self, served: Meta) -> str | None:
        """Return why this state cannot go on with a stream, if it cannot."""
        ours, theirs = dict(self.stream), served.stream
        for key in SIZES if served.size_independent else ():
            if key not in theirs:
                ours.pop(key, None)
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
    return validate(SavedState, migrate_state(state), table="state")


def check_index(value: int, name: str, least: int = 0) -> int:
    if not hasattr(value, "__index__") or not least <= value < ENDLESS // 2:
        raise ConfigError(f"{name} must be a whole number from {least} to 2**61, not {value!r}")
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
