"""One task for each `training_type`."""

from collections.abc import Mapping
from typing import Any

from ...common.errors import ConfigError
from ..settings import TrainSettings
from .base import Sampling, Task
from .causal import CausalTask
from .chat import ChatTask
from .fim import FimTask
from .masked import MaskedTask
from .preference import PreferenceTask
from .words import WordTask

__all__ = ["Sampling", "Task", "build_task"]

TASKS: dict[str, type[Task]] = {
    "MLM": MaskedTask,
    "CLM": CausalTask,
    "FIM": FimTask,
    "WORDS": WordTask,
    "SFT": ChatTask,
    "DPO": PreferenceTask,
}


def build_task(meta: Mapping[str, Any], settings: TrainSettings) -> Task:
    kind = meta.get("training_type")
    if kind not in TASKS:
        raise ConfigError(
            f"the stream's training_type is {kind!r}, and the reference trainer knows "
            f"{', '.join(TASKS)}. Return one of them from build_meta, or use a trainer of your own."
        )
    return TASKS[kind](meta, settings)
