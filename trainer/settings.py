"""The `[train]` table: its presets, and what a trainer with no config takes from the producers."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ..common.config import Settings, validate
from ..common.errors import ConfigError
from ..common.format.meta import Meta
from ..common.format.stream import differences
from ..common.protocol.directory import QueueDir
from ..common.protocol.members import Roster

# `small` is tuned on Tiny Shakespeare to make the most of about five minutes on two CPU cores.
PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "large": {
        "layers": 6,
        "width": 384,
        "heads": 6,
        "context": 0,
        "max_steps": 10_000,
        "learning_rate": 1e-3,
        "warmup_steps": 200,
        "eval_every": 250,
        "eval_batches": 50,
        "eval_rows": 4096,
        "checkpoint_every": 1000,
        "log_every": 50,
    },
    "finetune": {
        "max_steps": 40,
        "learning_rate": 2e-5,
        "warmup_steps": 5,
        "eval_every": 10,
        "eval_batches": 2,
        "eval_rows": 64,
        "log_every": 5,
    },
}


class TrainSettings(Settings):
    """The defaults are those of the `small` preset."""

    preset: Literal["auto", "small", "large", "finetune"] = Field(
        "auto",
        description="`auto` is `finetune` for chats, else `large` on CUDA, else `small`.",
    )
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="`cpu` or `cuda`.")
    model: str = Field("", description="Chats: a Hugging Face name or folder. By default, the tokenizer's.")
    layers: int = Field(3, ge=1, description="Transformer blocks.")
    width: int = Field(96, ge=2, description="Size of a token's vector.")
    heads: int = Field(4, ge=1, description="Attention heads.")
    context: int = Field(
        128, ge=0, description="Cut rows into equal pieces of up to this length. 0 keeps them whole."
    )
    max_steps: int = Field(700, ge=1, description="Optimizer steps in all.")
    epochs: float | None = Field(
        None, gt=0, description="Train for so many, unless you also set a `max_steps` that is sooner."
    )
    batch_size: int | None = Field(
        None,
        ge=1,
        description="Rows for each rank, which may change at a resume. By default, the config's.",
    )
    learning_rate: float = Field(5e-3, gt=0, description="The peak; it then decays to a tenth.")
    warmup_steps: int = Field(30, ge=0, description="Steps up to the peak.")
    causal_weight: float = Field(
        0.5, ge=0, le=1, description="Fill in the middle: the causal loss's share. Gaps get the rest."
    )
    hard_weight: float = Field(
        0.0, ge=0, le=1, description="With a teacher: the share of the loss that is on the labels."
    )
    temperature: float | None = Field(
        None, gt=0, description="With a teacher. By default 1, or that at which its samples are drawn."
    )
    beta: float = Field(0.1, gt=0, description="DPO: a larger one keeps the model nearer to its reference.")
    eval_every: int = Field(100, ge=1, description="Steps between evaluations.")
    eval_batches: int = Field(
        10, ge=1, description="Size of the validation set, if val has no epochs or you set this."
    )
    eval_rows: int = Field(
        1024, ge=0, description="Otherwise it is one pass over val, up to this many rows. 0 for all."
    )
    checkpoint_every: int = Field(100, ge=1, description="Steps between checkpoints.")
    log_every: int = Field(10, ge=1, description="Steps between lines of metrics.jsonl.")
    seed: int = Field(0, ge=0, lt=2**63, description="For the model's first weights, and for dropout.")
    timeout_s: float = Field(300, ge=0, description="How long to wait while no producer is alive.")
    allow_new_stream: bool = Field(
        False, description="Resume even though the stream's settings or data have changed."
    )

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if {"width", "heads"} <= self.model_fields_set and self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of twice heads ({self.heads})")
        return self


def check_settings(table: Mapping[str, Any]) -> TrainSettings:
    """Check a `[train]` table as far as is possible without knowing the device."""
    return validate(TrainSettings, table, table="train")


def with_preset(table: Mapping[str, Any], training_type: object, *, on_cuda: bool) -> TrainSettings:
    """Fill in what `table` leaves open. Only its own keys count as `model_fields_set`."""
    preset = check_settings(table).preset
    if preset == "auto":
        preset = "finetune" if training_type in ("SFT", "DPO") else "large" if on_cuda else "small"
    values = {**check_settings({}).model_dump(), **PRESETS[preset], **table, "preset": preset}
    return TrainSettings.model_construct(set(table), **dict(check_settings(values)))


def inherit(
    queue: str, meta: Meta, table: Mapping[str, Any], out: Path | None
) -> tuple[dict[str, Any], str]:
    """Return the live producers' `[train]` with `table` on top, and their config's name.

    Raises `ConfigError` if they differ in anything that `table` and `out` leave open.
    """
    roster = Roster(QueueDir(queue), trainers=False)
    while any(peer.serving and peer.alive is None for peer in roster.look().values()):
        time.sleep(0.2)  # Another host's heartbeat has to be seen to move.
    offers = {
        str(peer): peer.meta for peer in roster.look().values() if peer.serving and peer.alive and peer.meta
    }
    (first, offer), *others = offers.items() or [("", meta)]
    for other, rival in others:
        tables = ({f"train.{k}": v for k, v in {**own.train, **table}.items()} for own in (offer, rival))
        if found := differences(next(tables), next(tables), f"the {first}", f"the {other}"):
            raise ConfigError(f"the producers disagree: {found}. Give the trainer a CONFIG of its own.")
        if out is None and offer.name != rival.name:
            raise ConfigError(
                f"the producers' configs are called {offer.name} and {rival.name}, so it is unclear "
                "which run this is. Give the trainer a CONFIG, or --out."
            )
    return {**offer.train, **table}, offer.name
