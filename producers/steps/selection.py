"""Selectors: which positions of a row a model must predict.

Their kernels take one random key a row, and fill `picked` in place: (rows, T) uint8, holding 0 or 1. A
position at or past its row's length is never picked.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ...common.config import validate
from ...common.errors import ConfigError, ProviderError
from ...common.kernels import Ints, fill, kernel, word
from ..fingerprint import NOT_CONTENT, Variant
from ..plugins import find_class
from ..randomness import below, keys, uniform
from ..sources.text import Vocabulary
from .windows import Rows


class Selection(NamedTuple):
    picked: NDArray[np.bool_]
    """(rows, block_size). Padding, and any tokens that the selector spares, are taken out afterwards."""
    t: NDArray[np.float32] | None = None
    """(rows,): each row's masking rate, if the loss is to be weighted by 1/t."""


class Selector(Variant):
    """One stage. Subclass it, declare settings as fields, and name it as `type = "file.py:Class"`."""

    always_mask: ClassVar[bool] = False
    """Whether every picked position becomes `[MASK]`, instead of BERT's 80/10/10."""
    gives_t: ClassVar[bool] = False
    """Set it if `select` returns each row's rate as `Selection.t`. Batches then have the field `t`."""

    val_loss_stale_count: Annotated[int, NOT_CONTENT] = Field(
        10, ge=1, description="Evaluations without improvement before a curriculum moves on."
    )

    @property
    def spares_special_tokens(self) -> bool:
        """BERT spares them. A model that writes by unmasking must learn them, or it cannot end a text."""
        return not self.gives_t

    def select(self, windows: Rows, rng: np.random.Generator) -> Selection:
        """Pick positions, drawing only from `rng`."""
        raise NotImplementedError(f"{type(self).__name__} must define select(windows, rng)")


def select(
    rows: Rows,
    selectors: Selector | Sequence[Selector],
    rng: np.random.Generator,
    vocabulary: Vocabulary,
    stages: Ints | None = None,
) -> Rows:
    """Return `rows` with the positions to predict as `trainable`, and with `t`.

    Padding is never picked, nor is a position that was already marked as not trainable.

    Args:
        selectors: One for all rows, or several.
        stages: (rows,): with several selectors, the number of each row's.
    """
    count = len(rows.tokens)
    selectors = [selectors] if isinstance(selectors, Selector) else selectors
    stages = np.zeros(count, np.int8) if stages is None else stages
    if stages.shape != (count,) or stages.min() < 0 or stages.max() >= len(selectors):
        raise ProviderError(f"select needs a stage for each row, from 0 to {len(selectors) - 1}")
    picked, t = np.empty(rows.tokens.shape, np.bool_), np.ones(count, np.float32)
    for number, selector in enumerate(selectors):
        own = np.flatnonzero(stages == number)
        if len(own) == count:  # Nothing to gather or scatter.
            picked, t[:] = _picks(selector, rows, rng, vocabulary)
        elif len(own):
            part = Rows._make(None if value is None else value[own] for value in rows)
            picked[own], t[own] = _picks(selector, part, rng, vocabulary)
    return rows._replace(trainable=picked if rows.trainable is None else picked & rows.trainable, t=t)


def _picks(
    selector: Selector, windows: Rows, rng: np.random.Generator, vocabulary: Vocabulary
) -> tuple[NDArray[np.bool_], NDArray[np.float32] | float]:
    """Run a selector, which may be a user's: the kernels after it check no bounds."""
    result, name = selector.select(windows, rng), type(selector).__name__
    picked, t = result if isinstance(result, Selection) else (result, None)
    picked = np.require(picked, requirements=["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])
    if picked.dtype != np.bool_ or picked.shape != windows.tokens.shape:
        raise ProviderError(
            f"{name}.select must pick with a bool array of shape {windows.tokens.shape}, "
            f"not {picked.dtype} of shape {picked.shape}"
        )
    if (t is not None) != selector.gives_t:
        raise ProviderError(f"{name}.select must return `t` exactly when its class sets gives_t = True")
    spared = vocabulary.special_runs if selector.spares_special_tokens else vocabulary.filler_runs
    spare(picked.view(np.uint8), windows.tokens, windows.lengths, spared)
    return picked, 1.0 if t is None else t


def _independent(windows: Rows, rng: np.random.Generator, rates: NDArray[np.float64]) -> NDArray[np.bool_]:
    picked = np.empty(windows.tokens.shape, np.uint8)
    pick_independent(picked, windows.lengths, keys(rng, len(picked)), rates)
    return picked.view(np.bool_)


class Fixed(Selector):
    """Each position independently, at one rate."""

    type_name = "fixed"
    mask_probability: float = Field(gt=0, le=1, description="Chance that a position is picked.")

    def select(self, windows: Rows, rng: np.random.Generator) -> Selection:
        rates = np.full(len(windows.tokens), self.mask_probability)
        return Selection(_independent(windows, rng, rates))


class _Unmasking(Selector):
    @property
    def spares_special_tokens(self) -> bool:
        return False


class Random(_Unmasking):
    """Each position independently, at a rate drawn for each row."""

    type_name = "random"
    max_masked_ratio: float = Field(gt=0, le=1, description="A row's rate is uniform below this.")

    def select(self, windows: Rows, rng: np.random.Generator) -> Selection:
        rates = uniform(rng, len(windows.tokens)) * self.max_masked_ratio
        return Selection(_independent(windows, rng, rates))


class Diffusion(Selector):
    """Each position independently, at a rate `t` in (0.001, 1] that the row carries."""

    type_name = "diffusion"
    always_mask = True
    gives_t = True

    def select(self, windows: Rows, rng: np.random.Generator) -> Selection:
        t = (1 - 0.999 * uniform(rng, len(windows.tokens))).astype(np.float32)
        return Selection(_independent(windows, rng, t.astype(np.float64)), t)


class Sticky(_Unmasking):
    """An exact share of each row, in runs that grow from scattered seeds."""

    type_name = "sticky"
    target_masked_ratio: float = Field(gt=0, le=1, description="Share picked, rounded up.")
    p1_probability: float = Field(gt=0, le=1, description="Chance a round, with no picked neighbour.")
    p2_probability: float = Field(ge=0, le=1, description="Chance a round, beside a picked position.")

    def select(self, windows: Rows, rng: np.random.Generator) -> Selection:
        picked = np.empty(windows.tokens.shape, np.uint8)
        pick_sticky(
            picked,
            windows.lengths,
            keys(rng, len(picked)),
            self.target_masked_ratio,
            self.p1_probability,
            self.p2_probability,
        )
        return Selection(picked.view(np.bool_))


class Span(_Unmasking):
    """Spans between pairs of uniform positions."""

    type_name = "span"
    always_mask = True
    spans_count: int = Field(ge=1, le=65_536, description="Spans in a row. They may touch.")

    def select(self, windows: Rows, rng: np.random.Generator) -> Selection:
        picked = np.empty(windows.tokens.shape, np.uint8)
        ends = below(rng, windows.lengths[:, None], (len(picked), 2 * self.spans_count))
        pick_spans(picked, np.sort(ends, axis=1))
        return Selection(picked.view(np.bool_))


BUILT_IN: dict[str, type[Selector]] = {
    selector.type_name: selector for selector in (Fixed, Random, Sticky, Span, Diffusion)
}


def parse_stage(stage: Any, number: int, folder: Path | None) -> Selector:
    """Return the selector that one table of `unmasking_stages` describes."""
    if isinstance(stage, Selector):
        return stage
    try:
        if not isinstance(stage, dict) or not isinstance(stage.get("type"), str):
            raise ConfigError(f"it must be a table with a `type`, not {stage!r}")
        values = dict(stage)
        return validate(find_class(values.pop("type"), Selector, BUILT_IN, folder), values)
    except ConfigError as error:
        raise ValueError(f"stage {number}: {str(error).removeprefix('bad config: ')}") from None


STICKY_ROUNDS = 1000

Keys = NDArray[np.uint64]
Picked = NDArray[np.uint8]


@kernel
def _threshold(probability: float, dither: np.uint64) -> np.uint32:
    """Return the bound for 16-bit draws, rounded at random so that any probability is met on average."""
    return np.uint32(probability * 65536.0 + (dither >> np.uint64(32)) * 2.0**-32)


@kernel
def pick_independent(picked: Picked, lengths: Ints, keys: Keys, rates: NDArray[np.float64]) -> None:
    """Pick each position with its row's rate."""
    words = np.empty(picked.shape[1] // 4 + 1, np.uint64)
    draws = words.view(np.uint16)
    for i in range(len(picked)):
        row = picked[i]
        fill(words, keys[i], 1)
        bound = _threshold(rates[i], word(keys[i], 0))
        for j in range(len(row)):
            row[j] = draws[j] < bound
        row[lengths[i] :] = 0


@kernel
def pick_spans(picked: Picked, ends: Ints) -> None:
    """Pick the inclusive span between each consecutive pair of a row's sorted `ends`."""
    picked[:] = 0
    for i in range(len(picked)):
        for pair in range(0, ends.shape[1], 2):
            picked[i, ends[i, pair] : ends[i, pair + 1] + 1] = 1


@kernel
def pick_sticky(picked: Picked, lengths: Ints, keys: Keys, target: float, p1: float, p2: float) -> None:
    """Grow runs in rounds until ceil(target * length) positions are picked, then trim to exactly that."""
    width = picked.shape[1]
    words = np.empty(width // 4 + 1, np.uint64)
    draws = words.view(np.uint16)
    before = np.zeros(width + 2, np.uint8)  # With an unpicked neighbour at each end.
    for i in range(len(picked)):
        picked[i] = 0
        row, key = picked[i, : lengths[i]], keys[i]
        wanted = math.ceil(target * len(row) * (1 - 1e-12))  # 0.55 * 100 is 55.00000000000001.
        before[:] = 0
        count = counter = 0
        for _ in range(STICKY_ROUNDS):
            dither = word(key, counter)
            fill(words, key, counter + 1)
            counter += 1 + len(words)
            count = _grow(row, before, draws, _threshold(p1, dither), _threshold(p2, dither))
            if count >= wanted:
                break
            for j in range(len(row)):
                before[j + 1] = row[j]
            if p2 == 0 and _all_touched(before, len(row)):
                break
        _flip(row, count > wanted, abs(count - wanted), key, counter)


@kernel
def _grow(
    row: Picked, before: Picked, draws: NDArray[np.uint16], alone: np.uint32, beside: np.uint32
) -> int:
    count = np.int32(0)
    for j in range(len(row)):
        bound = beside if before[j] | before[j + 2] else alone
        value = before[j + 1] | np.uint8(draws[j] < bound)
        row[j] = value
        count = np.int32(count + np.int32(value))
    return int(count)


@kernel
def _all_touched(before: Picked, length: int) -> bool:
    touched = np.uint8(1)
    for j in range(length):
        touched &= before[j] | before[j + 1] | before[j + 2]
    return bool(touched)


@kernel
def _flip(row: Picked, old: bool, count: int, key: np.uint64, counter: int) -> None:
    """Flip `count` uniformly chosen positions that hold `old`, by drawing until enough have hit."""
    length = np.uint64(len(row))
    while count:
        position = (word(key, counter) >> np.uint64(32)) * length >> np.uint64(32)
        count -= row[position] == old
        row[position] = not old
        counter += 1


@kernel
def spare(picked: Picked, tokens: Ints, lengths: Ints, special_runs: Ints) -> None:
    """Unpick padding, and tokens in any of the runs of ids, which are (first, count)."""
    for i in range(len(picked)):
        row, source = picked[i], tokens[i]
        row[lengths[i] :] = 0
        for first, count in special_runs:
            low, high = source.dtype.type(first), source.dtype.type(first + count - 1)
            for j in range(len(row)):
                row[j] &= (source[j] < low) | (source[j] > high)
