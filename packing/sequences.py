"""Pack sequences of token ids into rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..common.errors import ConfigError
from ..common.kernels import kernel
from .plan import Numbers, Plan, Strategy, TooLong, plan_packing


@dataclass(frozen=True)
class PackedSequences:
    """Three arrays of shape (rows, row_length)."""

    tokens: NDArray[Any]
    position_ids: NDArray[np.int32]
    """From 0 in each item, and in a row's padding."""
    segment_ids: NDArray[np.int32]
    """The number of the item in each slot, or -1 for padding."""
    plan: Plan

    def unpack(self, values: Any) -> list[Any]:
        """Return each item's part of a (rows, row_length, ...) array or tensor."""
        flat = values.reshape(self.tokens.size, *values.shape[2:])
        return [flat[start : start + n] for start, n in zip(self.plan.starts, self.plan.slots, strict=True)]


def pack_sequences(
    tokens: ArrayLike,
    lengths: ArrayLike,
    row_length: int,
    strategy: Strategy = "best_fit",
    *,
    pad_id: int = 0,
    too_long: TooLong = "error",
) -> PackedSequences:
    """Pack the items that lie one after another in the flat array `tokens`."""
    plan = plan_packing(lengths, row_length, strategy, too_long=too_long)
    try:
        flat, sizes = np.ascontiguousarray(tokens), np.asarray(lengths, np.int64)
        pad = flat.dtype.type(pad_id)
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"tokens must be one flat array, of a type that holds pad_id: {error}") from None
    if flat.shape != (sizes.sum(),):
        raise ConfigError(f"lengths add up to {sizes.sum():,}, but tokens has shape {flat.shape}")
    shape = (plan.rows, row_length)
    rows, (positions, segments) = np.empty(shape, flat.dtype), np.empty((2, *shape), np.int32)
    sources = sizes.cumsum() - sizes
    _lay_out(rows, positions, segments, flat, sources, plan.starts, plan.slots, pad)
    return PackedSequences(rows, positions, segments, plan)


@kernel
def _lay_out(
    rows: NDArray[Any],
    positions: NDArray[np.int32],
    segments: NDArray[np.int32],
    tokens: NDArray[Any],
    sources: Numbers,
    starts: Numbers,
    slots: Numbers,
    pad_id: Any,
) -> None:
    used = np.zeros(len(rows), np.int64)
    for item in range(len(slots)):
        if slots[item]:
            row, start = divmod(starts[item], rows.shape[1])
            source = tokens[sources[item] : sources[item] + slots[item]]
            write_item(rows[row, start:], positions[row, start:], source)
            segments[row, start : start + len(source)] = item
            used[row] += len(source)
    for row, start in enumerate(used):
        write_padding(rows[row, start:], positions[row, start:], pad_id)
        segments[row, start:] = -1


@kernel
def write_item(row: NDArray[Any], positions: NDArray[Any], source: NDArray[Any]) -> None:
    for j in range(len(source)):
        row[j], positions[j] = source[j], j


@kernel
def write_padding(row: NDArray[Any], positions: NDArray[Any], pad_id: Any) -> None:
    """Padding counts as one more item, so that position ids alone keep it apart."""
    for j in range(len(row)):
        row[j], positions[j] = pad_id, j
