"""A `SpoolLoader`'s workers and queue: what they serve, and where a position lies in their stream."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch

from ..common.config import validate
from ..common.errors import ConfigError, ExampleError, ProviderError, StreamMismatchError
from ..common.format.stream import digest
from ..consumer.state import check_index
from ..producers.builtin.dataset import DatasetProvider, DatasetSettings
from ..producers.datasets.identity import binding, explain, identity_of
from ..producers.datasets.recipe import Recipe
from ..producers.registry import wrap_provider_errors
from .containers import FaithfulDevice
from .owning import OwningConsumer

FILES_A_WORKER = 8
"""So deep a backlog lets the other workers go on while one is held up by a slow example."""
SHARED_FILES = 64
"""Trainers share a file only if they are within one backlog of each other."""
PRIVATE_BYTES = 256 << 20


@dataclass(frozen=True)
class Plan:
    """How to run a recipe."""

    recipe: Recipe
    settings: dict[str, Any]
    """The provider's."""
    queue: str | None
    workers: int
    forks: bool
    device: str | int | torch.device
    pins: bool

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        *,
        queue: str | None,
        num_workers: int,
        multiprocessing_context: Any,
        device: str | int | torch.device,
        pin_memory: bool,
        prefetch_factor: int | None,
        timeout: float,
        persistent_workers: bool,
        **settings: Any,
    ) -> Self:
        """Check `SpoolLoader`'s arguments. `settings` are the provider's, and None leaves one unset."""
        context, workers, settings["max_build_s"] = multiprocessing_context, num_workers, timeout or None
        method = context if isinstance(context, str | None) else context.get_start_method()
        if method not in (None, "fork", "spawn", "forkserver"):
            raise ConfigError(
                f'multiprocessing_context must be "fork", "spawn" or "forkserver", not {method!r}'
            )
        files = max(workers, 1) * check_index(prefetch_factor or FILES_A_WORKER, "prefetch_factor", 1)
        settings = {key: value for key, value in settings.items() if value is not None}
        settings |= {"seed": recipe.seed, "batch_size": recipe.batch_size or 1, "dataset": "private"}
        settings["max_backlog_files"] = max(files + 2, 0 if queue is None else SHARED_FILES)
        validate(_Given.Config, settings)
        FaithfulDevice(device, pins=False)
        forks = method == "fork" or (method is None and sys.platform == "linux")
        return cls(recipe, settings, queue, workers, forks, device, pin_memory)


class _Given(DatasetProvider):
    """Serves a trainer's own objects."""

    type_name = "SpoolLoader"
    size_independent = True

    class Config(DatasetSettings):
        dataset: str
        """A hash of the recipe's identity."""

    def __init__(self, plan: Plan, identity: dict[str, Any]) -> None:
        self._plan, self._identity = plan, identity
        super().__init__(**plan.settings | {"dataset": digest(binding(identity))})

    def recipes(self) -> dict[str, Recipe]:
        return {"train": self._plan.recipe}

    def identity(self, recipe: Recipe) -> dict[str, Any]:
        return self._identity

    def backlog_bytes(self, file_bytes: int) -> int:
        """A private queue is small, since each rank has one. All workers must still find work in it."""
        least = (2 * max(self._plan.workers, 1) + 2) * file_bytes
        return max(least, PRIVATE_BYTES if self._plan.queue is None else super().backlog_bytes(file_bytes))


def _start_provider(plan: Plan, identity: dict[str, Any]) -> _Given:
    with wrap_provider_errors(type(plan.recipe.dataset), "while its worker started"):
        return _Given(plan, identity)


class Connection:
    """Starts a plan's workers, and takes their batches."""

    def __init__(self, plan: Plan) -> None:
        self.pid, self._plan = os.getpid(), plan
        self.is_checked = self.has_failed = False
        self._identity = plan.recipe.settings() if plan.queue is None else _shared_identity(plan)
        self.data = OwningConsumer(
            partial(_start_provider, plan, self._identity),
            plan.queue,
            plan.workers,
            forks=plan.forks,
            rank=0,  # Each rank asks for a stream of its own steps.
            world_size=1,
        )
        self.data._device = FaithfulDevice(plan.device, pins=plan.pins and torch.cuda.is_available())
        self._split: str | None = None
        self._next: tuple[int, int, int, int] | None = None  # What the stream delivers if left alone.

    def first_batch(self) -> str:
        """Return the hash of the first batch, waiting for the workers to start."""
        split = self._bind()
        return str(self.data.meta["first_batches"][split])

    def take(self, epoch: int, done: int, rank: int, world_size: int) -> tuple[Any, Mapping[str, Any]]:
        """Return a rank's batch of the step after `done` batches of an epoch, and its note."""
        split, recipe = self._bind(), self._plan.recipe
        if self._next != (epoch, done, rank, world_size):
            self._aim(epoch, done, rank, world_size)
        try:
            batch = self.data.get_batch(split)
        except ProviderError as error:
            self.has_failed = not isinstance(error, ExampleError)
            raise
        note = self.data._positions[split].prefetcher.note  # type: ignore[union-attr]
        goes_on = recipe.count_steps(note["batches_in_epoch"] - done, world_size) > 1
        self._next = (
            (epoch, done + world_size, rank, world_size) if goes_on else (epoch + 1, 0, rank, world_size)
        )
        return batch, note

    def _aim(self, epoch: int, done: int, rank: int, world_size: int) -> None:
        """Count steps from the very first where possible, since only then can trainers share files."""
        recipe, index = self._plan.recipe, 0
        controls: dict[str, Any] = {"rank": rank, "world_size": world_size} if world_size > 1 else {}
        if (recipe.sampler is None or not epoch) and done % world_size == 0:
            steps = recipe.count_steps(recipe.count_batches(), world_size) if epoch else 0
            index = epoch * steps + done // world_size
        else:
            controls["start"] = [epoch, done]
        self.data.steer(controls)
        self.data.seek(self._bind(), index)
        self._next = (epoch, done, rank, world_size)

    def _bind(self) -> str:
        """Return the queue's split that is our dataset, or raise if none is."""
        if self._split is None:
            self.has_failed = True
            meta = self.data.meta
            served = meta.get("datasets", {}) if meta["collated"] else {}
            alike = [
                split for split, theirs in served.items() if binding(theirs) == binding(self._identity)
            ]
            if not alike:
                raise StreamMismatchError(f"{self.data.queue} serves {self._objection(meta, served)}")
            if meta["provider"] != _Given.type_name:  # Ours could not take over from those.
                self.data.stop_workers()
            self._split = self.data._steered = alike[0]
            self.has_failed = False
        return self._split

    def _objection(self, meta: Mapping[str, Any], served: Mapping[str, Any]) -> str:
        if not served:
            return f"a {meta['provider']} stream, and no dataset. Use another queue."
        ours = self._identity
        nearest = max(served.values(), key=lambda own: sum(own.get(key) == ours[key] for key in ours))
        return f"another dataset: {explain(ours, nearest)}"


def _shared_identity(plan: Plan) -> dict[str, Any]:
    """Return a plan's identity, or raise if that could be another's too."""
    if plan.recipe.own_share:
        raise ConfigError(
            "this sampler gives each rank an order of its own, so the ranks cannot share a queue. Leave "
            "`queue` out, or let SpoolLoader divide one order among them."
        )
    identity = identity_of(plan.recipe, plan.settings.get("dataset_id"))
    if unreadable := identity["details"].get("unreadable"):
        raise ConfigError(
            f"loaders on one queue must have the same dataset, and this one holds a {unreadable[0]}, whose "
            "contents cannot be compared. Give it a name, as in dataset_id='imagenet-train', and use that "
            "name only for loaders with the same dataset, transforms and collator."
        )
    return identity
