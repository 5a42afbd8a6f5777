"""The progress bar, and the lines printed above it."""

import re
import time
from collections.abc import Mapping
from typing import Any, Self

from rich import progress

from ..common.terminal import console


class Meter:
    """Speed, and the share of time spent waiting for data, since the last reading."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.tokens, self.wait_s, self._since = 0, 0.0, time.perf_counter()

    def read(self) -> dict[str, float]:
        elapsed_s = time.perf_counter() - self._since
        return {"tokens_per_s": self.tokens / elapsed_s, "data_wait_share": self.wait_s / elapsed_s}


class Display:
    """A bar on a terminal, and plain lines anywhere else."""

    def __init__(self, step: int, max_steps: int, *, shown: bool) -> None:
        self._shown, self._max_steps = shown, max_steps
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=16),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            disable=not (shown and console.is_terminal),
        )
        self._task = self._bar.add_task("", total=max_steps, completed=step)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self) -> None:
        self._bar.advance(self._task)

    def say(self, text: str) -> None:
        if self._shown:
            console.print(text)

    def show(self, record: Mapping[str, Any]) -> None:
        step = f"step {record['step']}/{self._max_steps}"
        step += f"  epoch {record['epoch']:.2f}" if "epoch" in record else ""
        text = (
            f"loss {record['loss']:.3f}  {record['tokens_per_s']:,.0f} tokens/s  "
            f"data wait {record['data_wait_share']:.1%}"
        )
        self._bar.update(self._task, description=text)
        if self._bar.disable:
            self.say(f"{step}  {text}")
        groups: dict[str, list[str]] = {}
        for key, value in record.items():
            if match := re.fullmatch(r"val_loss_(stage|source)_(.+)", key):
                groups.setdefault(f"  by {match[1]}", []).append(f"{match[2]}: {value:.2f}")
            elif key.startswith("val_"):
                groups.setdefault(step, []).append(f"{key} {value:.3f}")
        for title, parts in groups.items():
            self.say("  ".join([title, *parts]))
