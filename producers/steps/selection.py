"""Selectors: which positions of a row a model must predict."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ...common.config import validate
from ...common.errors import ConfigError, ProviderError
from ...common.kernels import Ints
from ..fingerprint import NOT_CONTENT, Variant
from ..plugins import find_class
from ..randomness import below, keys, uniform
from ..sources.text import Vocabulary
from .order import RowRandom
from .picking import (
    find_words,
    pick_in_blocks,
    pick_independent,
    pick_spans,
    pick_sticky,
    spare,
    spread_over_words,
)
from .windows import Rows

STRATA = (
    "Each so many rows in turn spread their t evenly, which steadies the loss. Set it to the batch size."
)


class Selection(NamedTuple):
    picked: NDArray[np.bool_]
    """(rows, block_size). Padding, and any tokens that the selector spares, are taken out afterwards."""
    t: NDArray[np.float32] | None = None
    """The masking rate, if the loss is to be weighted by 1/t: for each row, or for each token."""


class Selector(Variant):
    """One stage. Subclass it, declare settings as fields, and name it as `type = "file.py:Class"`."""

    always_mask: ClassVar[bool] = False
    """Whether every picked position becomes `[MASK]`, instead of BERT's 80/10/10."""
    gives_t: ClassVar[bool] = False
    """Set it if `select` returns each row's rate as `Selection.t`. Batches then have the field `t`."""
    t_per_token: ClassVar[bool] = False
    """Set it too if that has a rate for each position."""
    needs_words: ClassVar[bool] = False
    """Set it if `select` reads `windows.word_starts`."""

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
    per_token = any(selector.t_per_token for selector in selectors)
    picked = np.empty(rows.tokens.shape, np.bool_)
    t = np.empty((count, rows.tokens.shape[1] if per_token else 1), np.float32)
    row_keys = keys(rng, count) if isinstance(rng, RowRandom) else None
    for number, selector in enumerate(selectors):
        own = np.flatnonzero(stages == number)
        rng = rng if row_keys is None else RowRandom.generator(row_keys[own])
        if len(own) == count:  # Nothing to gather or scatter.
            picked, t[:] = _picks(selector, rows, rng, vocabulary)
        elif len(own):
            part = Rows._make(None if value is None else value[own] for value in rows)
            picked[own], t[own] = _picks(selector, part, rng, vocabulary)
    picked = picked if rows.trainable is None else picked & rows.trainable
    return rows._replace(trainable=picked, t=t if per_token else t[:, 0])


def _picks(
    selector: Selector, windows: Rows, rng: np.random.Generator, vocabulary: Vocabulary
) -> tuple[NDArray[np.bool_], NDArray[np.float32] | float]:
    """Run a selector, which may be a user's: the kernels after it check no bounds."""
    if selector.needs_words:
        starts = np.empty(windows.tokens.shape, np.bool_)
        find_words(starts, windows.tokens, *vocabulary.spelling.word_rules)
        windows = windows._replace(word_starts=starts)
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
    return picked, 1.0 if t is None else t if selector.t_per_token else np.reshape(t, (-1, 1))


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


class WholeWord(Selector):
    """Each word independently, with all of its tokens."""

    type_name = "whole_word"
    needs_words = True
    mask_probability: float = Field(0.15, gt=0, le=1, description="Chance that a word is picked.")

    def select(self, windows: Rows, rng: np.random.Generator) -> Selection:
        assert windows.word_starts is not None
        picked = _independent(windows, rng, np.full(len(windows.tokens), self.mask_probability))
        spread_over_words(picked, windows.word_starts)
        return Selection(picked)


class Diffusion(Selector):
    """Each position independently, at a rate `t` in (0.001, 1] that the row carries."""

    type_name = "diffusion"
    always_mask = True
    gives_t = True
    strata: int = Field(1, ge=1, le=1 << 20, description=STRATA)

    def select(self, windows: Rows, rng: np.random.Generator) -> Selection:
        t = self._rates(windows, rng, 1)[:, 0]
        return Selection(_independent(windows, rng, t.astype(np.float64)), t)

    def _rates(self, windows: Rows, rng: np.random.Generator, blocks: int) -> NDArray[np.float32]:
        numbers = np.arange(len(windows.tokens)) if windows.numbers is None else windows.numbers
        draws = uniform(rng, (len(numbers), blocks))
        if self.strata > 1:
            # In the golden ratio's order, so that a few rows, such as a short `val`, are spread evenly too.
            turns = ((2 * np.arange(self.strata) + 1) * 0.30901699437494745 % 1).argsort().argsort()
            draws = (turns[(numbers[:, None] + np.arange(blocks)) % self.strata] + draws) / self.strata
        return (1 - 0.999 * draws).astype(np.float32)


class BlockDiffusion(Diffusion):
    """The same, with a rate of its own for each block of a row."""

    type_name = "block_diffusion"
    t_per_token = True
    block_length: int = Field(16, ge=1, description="Tokens in a block. A row's last may be shorter.")

    def select(self, windows: Rows, rng: np.random.Generator) -> Selection:
        count, width = windows.tokens.shape
        rates = self._rates(windows, rng, -(-width // self.block_length))
        picked, t = np.empty((count, width), np.uint8), np.empty((count, width), np.float32)
        pick_in_blocks(picked, t, keys(rng, count), rates, self.block_length)
        return Selection(picked.view(np.bool_), t)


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
    selector.type_name: selector
    for selector in (Fixed, WholeWord, Random, Sticky, Span, Diffusion, BlockDiffusion)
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
