"""The reference trainer. It takes its batches through `DatasetConsumer` alone, as yours would."""

import glob
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..common.errors import ConfigError
from ..common.format.meta import Meta
from ..common.format.migrations import migrate_state
from ..common.format.stream import digest
from ..common.signals import uninterrupted
from ..consumer import Batch, DatasetConsumer, Stream
from .checkpoints import CHECKPOINT, RunDir
from .display import Display, Meter
from .ranks import Stopping, choose_device, gather, process_group
from .settings import TrainSettings, check_settings, inherit, with_preset
from .tasks import Task, build_task

log = logging.getLogger("batchspool")


@dataclass(frozen=True)
class Curriculum:
    stage: int = 0
    best_loss: float = math.inf
    stale_count: int = 0

    def after(self, val_loss: float, stages: list[dict[str, Any]]) -> "Curriculum":
        """Return the state after one more evaluation. A new stage sets its own best loss."""
        if val_loss < self.best_loss:
            return Curriculum(self.stage, val_loss)
        if self.stale_count + 1 >= stages[self.stage]["val_loss_stale_count"] and self.stage + 1 < len(
            stages
        ):
            return Curriculum(self.stage + 1)
        return Curriculum(self.stage, self.best_loss, self.stale_count + 1)


def train(
    queue: str,
    out: Path | None,
    table: Mapping[str, Any],
    stream: Stream | None = None,
    *,
    name: str | None = None,
) -> Path | None:
    """Train on a queue, going on from the checkpoint in `out` if there is one.

    `table` is the `[train]` of the config called `name`. With no name, it adds to the producers' own.
    Returns the run's directory on rank 0.
    """
    timeout_s = check_settings(table).timeout_s
    with DatasetConsumer(queue, timeout_s=timeout_s, stream=stream) as first:
        # Held open, so that no other stream can take the queue over in the meantime.
        meta = first.meta
        if name is None:
            table, name = inherit(queue, Meta.of(meta), table, out)
        device = choose_device(check_settings(table).device)
        settings = with_preset(table, meta.get("training_type"), on_cuda=device.type == "cuda")
        stream = Stream(meta["stream"], batch_size=settings.batch_size or first.batch_size)
        data = DatasetConsumer(queue, device=device, timeout_s=settings.timeout_s, stream=stream)
        meta = data.meta
    run = RunDir(out or _default_out(name, Meta.of(meta)), writes=data.rank == 0)
    with data, process_group(device), run.locked():
        torch.manual_seed(settings.seed)
        Training(build_task(meta, settings).to(device), data, run).finish()
    return run.path if data.rank == 0 else None


def _default_out(name: str, meta: Meta) -> Path:
    """Return `out/<name>-<fingerprint>`, or else a run that format 1 began under another name.

    That took the producer's name for the config, and always had the sizes in the fingerprint.
    """
    own = Path("out", f"{name}-{meta.fingerprint[:8]}")
    for config in (name, meta.name):
        former = own.with_name(f"{config}-{digest(meta.filing)[:8]}")
        if (former / CHECKPOINT).exists() and (config == name or not own.exists()):
            with suppress(FileExistsError):  # The link finds the run after the sizes have changed.
                own.symlink_to(former.name)
            return former
    others = list(own.parent.glob(f"{glob.escape(name)}-{'[0-9a-f]' * 8}/{CHECKPOINT}"))
    if others and not own.exists():
        log.warning(
            "This stream is new, so training starts afresh. To go on from the last run of %s, add "
            "--out %s --set train.allow_new_stream=true",
            name,
            max(others, key=os.path.getmtime).parent,
        )
    return own


class Training:
    def __init__(self, task: Task, data: DatasetConsumer, run: RunDir) -> None:
        self.task, self.data, self.run, self.settings = task, data, run, task.settings
        self.uses_bf16 = has_bf16(task.device)
        matrices = [p for p in task.parameters() if p.ndim > 1]
        vectors = [p for p in task.parameters() if p.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": 0.05}, {"params": vectors, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
        self.step, self.meter, self.stopping = 0, Meter(), Stopping()
        self.side_stream = torch.cuda.Stream(task.device) if task.device.type == "cuda" else None
        follows_stages = task.meta.get("use_all_stages_for_training") is False
        if follows_stages and "unmasking_stages" not in task.meta:
            raise ConfigError("a curriculum over a mixture needs the same unmasking_stages in every source")
        self.curriculum = Curriculum() if follows_stages else None
        self.val_rows = validation_rows(Meta.of(task.meta), self.settings)
        if follows_stages and not self.val_rows:
            raise ConfigError("a curriculum follows the validation loss, so val_fraction cannot be 0")
        self.unreported_loss: torch.Tensor | None = None
        self.ends_epoch = False  # Whether the last step did, in a run that counts epochs.
        if checkpoint := run.load():
            self.restore(checkpoint)
        if self.settings.epochs:
            steps = self.step + data.batches_until(self.settings.epochs)
            steps = (
                min(steps, self.settings.max_steps)
                if "max_steps" in self.settings.model_fields_set
                else steps
            )
            self.settings = self.settings.model_copy(update={"max_steps": steps})
        self.data_state = data.state_dict()
        run.forget_after(self.step)
        self.loss_of: Callable[..., torch.Tensor] = task
        if data.world_size > 1:
            self.loss_of = DistributedDataParallel(task)

    def finish(self) -> None:
        """Take the remaining steps. Ctrl-C and SIGTERM leave a checkpoint of the last whole one."""
        with (
            Display(self.step, self.settings.max_steps, shown=self.data.rank == 0) as display,
            self.stopping.held(),
        ):
            size = sum(p.numel() for p in self.task.parameters())
            display.say(f"Training {size:,} parameters on {self.task.device}, in {self.run.path}")
            if (whole := Meta.of(self.task.meta).epoch_sizes("val")) and whole[0] > self.val_rows:
                display.say(f"Evaluating on {self.val_rows:,} of val's {whole[0]:,} rows (train.eval_rows)")
            if self.step:
                display.say(f"Resuming after step {self.step} of {self.settings.max_steps}")
            try:
                if self.unreported_loss is not None:
                    self.report(display)
                while self.step < self.settings.max_steps:
                    self.take_step()
                    self.report(display)
                    if self.ends_epoch or self.is_due(self.settings.checkpoint_every):
                        self.save()
                        self.run.plot()
                    display.advance()
            except KeyboardInterrupt:
                self.save()
                display.say(f"Stopped after step {self.step}. The same command goes on from there.")
                self.stopping.agree()  # A launcher kills the other ranks soon after the first has left.
                raise
        if self.data.rank == 0:
            self.task.export(self.run.path)

    def next_batch(self) -> Batch:
        """Finding the labels waits for its CUDA stream. On a side stream, the last step goes on."""
        if self.side_stream is None:
            return self.task.prepare(self.data.get_batch("train"))
        with torch.cuda.stream(self.side_stream):
            batch = self.task.prepare(self.data.get_batch("train"))
        main = torch.cuda.current_stream()
        main.wait_stream(self.side_stream)
        for tensor in batch.values():
            tensor.record_stream(main)
        return batch

    def take_step(self) -> None:
        epoch = self.whole_epochs()
        asked = time.perf_counter()
        batch = self.stopping.together(self.next_batch)
        self.meter.wait_s += time.perf_counter() - asked
        self.meter.tokens += batch[self.task.needs_fields[0]].numel() * self.data.world_size

        # Dropout then depends on the step alone, and not on where the run was last resumed.
        torch.manual_seed(hash((self.settings.seed, self.step, self.data.rank)) % 2**63)
        self.optimizer.zero_grad()
        with self.autocast():
            loss = self.loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.task.parameters(), 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self.step + 1, self.settings)
        with uninterrupted():
            self.optimizer.step()
            self.step += 1
            self.ends_epoch = self.whole_epochs() > epoch
            self.data_state, self.unreported_loss = self.data.state_dict(), loss.detach()

    def report(self, display: Display) -> None:
        """Evaluate and log, if either is due. Only then does the CPU wait for the GPU."""
        evaluates = self.ends_epoch or self.is_due(self.settings.eval_every)
        if evaluates or self.is_due(self.settings.log_every):
            assert self.unreported_loss is not None
            losses = gather(self.unreported_loss.item())
            record = {"step": self.step, "loss": sum(losses) / len(losses), **self.meter.read()}
            record |= {} if (epoch := self.data.epoch()) is None else {"epoch": epoch}
            record |= {"batch_size": self.data.batch_size * self.data.world_size}
            record |= self.evaluate() if evaluates and self.val_rows else {}
            record |= {"stage": self.curriculum.stage} if self.curriculum else {}
            with uninterrupted():
                self.run.log(record)
                if self.step % self.settings.eval_every == 0:
                    self.follow_curriculum(record.get("val_loss", math.inf), display)
                self.unreported_loss = None
            display.show(record)
            self.meter.reset()
        self.unreported_loss = None

    def follow_curriculum(self, val_loss: float, display: Display) -> None:
        """Every rank has the same `val_loss`, so all steer alike."""
        if old := self.curriculum:
            self.curriculum = old.after(val_loss, self.task.meta["unmasking_stages"])
            if (stage := self.curriculum.stage) != old.stage:
                self.data.steer({"stage": stage})
                self.data_state = self.data.state_dict()
                display.say(f"Stage {stage} begins after step {self.step}")

    def evaluate(self) -> dict[str, float]:
        """Return mean losses over the fixed validation set, which the ranks share out."""
        self.task.eval()
        with torch.no_grad(), self.autocast():
            batches = self.data.full_pass("val", self.val_rows)
            own = self.stopping.together(lambda: [self.task.measure(self.task.prepare(b)) for b in batches])
        self.task.train()
        return self.task.summarize([sums for share in gather(own) for sums in share])

    def whole_epochs(self) -> int:
        """Always 0 in a run that counts steps, which need not work the epoch out at each."""
        return int(self.data.epoch() or 0) if self.settings.epochs else 0

    def is_due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.settings.max_steps

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.task.device.type, torch.bfloat16, enabled=self.uses_bf16)

    def save(self) -> None:
        with uninterrupted():
            self.run.save(
                {
                    "step": self.step,
                    "model": self.task.state_dict(),
                    "optimizer": self.optimizer.state_dict(),
                    "data": self.data_state,
                    "curriculum": self.curriculum and asdict(self.curriculum),
                    "unreported_loss": self.unreported_loss,
                    "ends_epoch": self.ends_epoch,
                    "settings": self.settings.model_dump(),
                    "meta": dict(self.task.meta),
                }
            )

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        self.data.load_state_dict(checkpoint["data"], strict=not self.settings.allow_new_stream)
        old, new = checkpoint["settings"], self.settings.model_dump()
        changes = [
            f"train.{key} was {old[key]} and is now {new[key]}"
            for key in self.task.shape_keys
            if old[key] != new[key]
        ]
        changes += [
            f"the stream's {key} has changed"
            for key in ("training_type", "vocab_size", "itos")
            if checkpoint["meta"].get(key) != self.task.meta.get(key)
        ]
        if changes:
            raise ConfigError(
                f"the checkpoint in {self.run.path} is for another model: {'; '.join(changes)}. "
                "Use another --out to start afresh."
            )
        for key, value in new.items():
            is_derived = key == "max_steps" and self.settings.epochs
            if old.get(key, value) != value and self.data.rank == 0 and not is_derived:
                log.info("train.%s was %s in the checkpoint, and is now %s", key, old[key], value)
        if (
            size := migrate_state(checkpoint["data"])["batch_size"]
        ) != self.data.batch_size and self.data.rank == 0:
            log.info("The batch size was %d in the checkpoint, and is now %d", size, self.data.batch_size)
        self.task.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        if self.curriculum and checkpoint["curriculum"]:
            self.curriculum = Curriculum(**checkpoint["curriculum"])
        elif checkpoint["curriculum"]:  # With allow_new_stream, on a stream that takes no stage.
            self.data.steer({})
        self.step, self.unreported_loss = checkpoint["step"], checkpoint["unreported_loss"]
        self.ends_epoch = checkpoint["ends_epoch"]


def validation_rows(meta: Meta, settings: TrainSettings) -> int:
    """Return how many of val's first rows make the validation set. It has none twice."""
    epoch = meta.epoch_sizes("val")[:1]
    if epoch and (
        "eval_rows" in settings.model_fields_set or "eval_batches" not in settings.model_fields_set
    ):
        return min(epoch[0], settings.eval_rows or epoch[0])
    return meta.validation_rows(settings.eval_batches) * ("val" in meta.split_names)


def has_bf16(device: torch.device) -> bool:
    """Older GPUs only emulate it, which is slower than float32."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def learning_rate(step: int, settings: TrainSettings) -> float:
    """Warm up linearly, then follow a cosine down to a tenth."""
    warmup = min(1.0, step / max(settings.warmup_steps, 1))
    decay = 0.55 + 0.45 * math.cos(math.pi * step / settings.max_steps)
    return settings.learning_rate * warmup * decay
