"""A run's directory: one atomic checkpoint, `metrics.jsonl`, and a plot of it."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ..common.errors import ConfigError
from ..common.filesystem import lock, replacing
from ..common.format.migrations import CHECKPOINT_VERSION, migrate_checkpoint

CHECKPOINT = "checkpoint.pt"
METRICS = "metrics.jsonl"
PLOT = "loss.png"
LOCK = ".batchspool.lock"
"""It also marks the directory as a run's, before there is a checkpoint."""


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can raise nearly anything.
        cause = str(error).partition("\n")[0][:200]
        raise ConfigError(f"cannot read the checkpoint {path}: {cause}") from None
    return migrate_checkpoint(checkpoint, path)


def find_checkpoint(place: Path) -> Path:
    """Return `place` if it is a file, or else the newest checkpoint in it or one level below."""
    found = [place] if place.is_file() else [*place.glob(CHECKPOINT), *place.glob(f"*/{CHECKPOINT}")]
    if not found:
        raise ConfigError(f"there is no checkpoint at {place}. Train first, or name one.")
    return max(found, key=lambda path: path.stat().st_mtime)


class RunDir:
    """Only the rank with `writes` changes anything."""

    def __init__(self, path: Path, *, writes: bool) -> None:
        self.path, self._writes = path, writes

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second trainer out, where locks work."""
        if not self._writes:
            yield
            return
        is_ours = any((self.path / name).exists() for name in (LOCK, CHECKPOINT))
        for name in () if is_ours else (METRICS, PLOT, "model"):
            if (self.path / name).exists():
                raise ConfigError(
                    f"{self.path / name} is not from batchspool, and would be replaced. Use another --out."
                )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / LOCK).open("ab")
        except OSError as error:
            raise ConfigError(f"cannot write to {self.path}: {error.strerror}") from None
        with file:
            if lock(file) is False:
                raise ConfigError(f"another trainer is using {self.path}. Give each its own --out.")
            yield

    def load(self) -> dict[str, Any] | None:
        path = self.path / CHECKPOINT
        return load_checkpoint(path) if path.exists() else None

    def save(self, checkpoint: Mapping[str, Any]) -> None:
        if self._writes:
            with self._replacing(CHECKPOINT) as draft:
                torch.save({"checkpoint_version": CHECKPOINT_VERSION, **checkpoint}, draft)

    def records(self) -> list[dict[str, Any]]:
        records = []
        with suppress(FileNotFoundError):
            for line in (self.path / METRICS).read_bytes().splitlines():
                with suppress(ValueError):  # A line that a kill cut short.
                    records.append(json.loads(line))
        return records

    def forget_after(self, step: int) -> None:
        """Drop the metrics of steps that are about to be taken again."""
        if self._writes:
            kept = [record for record in self.records() if record.get("step", 0) <= step]
            with self._replacing(METRICS) as draft:
                draft.write_text("".join(map(_line, kept)))

    def log(self, record: Mapping[str, Any]) -> None:
        if self._writes:
            with (self.path / METRICS).open("a") as file:
                file.write(_line(record))

    def plot(self) -> None:
        if self._writes and (records := self.records()):
            from .plot import plot_losses

            with self._replacing(PLOT) as draft:
                plot_losses(records, draft)

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        try:
            with replacing(self.path / name, self.path / f".{name}.draft", durable=True) as draft:
                yield draft
        except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError.
            raise ConfigError(f"cannot write {self.path / name}; is the disk full? ({error})") from None


def _line(record: Mapping[str, Any]) -> str:
    valid = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
    return json.dumps(valid) + "\n"
