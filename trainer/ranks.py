"""This process's place among the ranks that `torchrun` started, if it did."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist

from ..common.errors import ConfigError
from ..common.signals import Stopped, stopped, stopping, uninterrupted


def choose_device(name: str) -> torch.device:
    # Devices are counted without CUDA, so they show even if it cannot start.
    if name != "cpu" and torch.cuda.device_count() and not torch.cuda.is_available():
        raise ConfigError(
            f"this machine has a GPU, but PyTorch's build for CUDA {torch.version.cuda} cannot use it. "
            "Usually the driver is too old: update it, or install a PyTorch for the CUDA version that "
            'nvidia-smi shows. To train on the CPU, set train.device = "cpu".'
        )
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= (count := torch.cuda.device_count()):
        raise ConfigError(f"this needs CUDA device {index}, but PyTorch sees {count} of them")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield
    dist.destroy_process_group()  # Not after an error, when it could wait for ranks that are gone.


def gather[T](value: T) -> list[T]:
    """Return every rank's `value`, in the order of the ranks."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Stopping:
    """Makes all ranks stop after the same step, though a signal reaches each at another moment.

    Otherwise some would have begun the next step's all-reduce. Under NCCL that never ends, and the copy of
    their weights for the checkpoint waits behind it. They agree over gloo, which leaves the GPU running.
    """

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo") if dist.is_initialized() else None

    def held(self) -> AbstractContextManager[None]:
        """Within this, a signal takes effect only in `together`."""
        return nullcontext() if self._group is None else uninterrupted()

    def together[T](self, work: Callable[[], T]) -> T:
        """Do work that involves no other rank, and may block. Raises `Stopped` on all ranks or none."""
        if self._group is None:
            return work()
        results = []
        with suppress(Stopped), uninterrupted(False):
            results.append(work())
        if self.agree():
            raise stopped()
        return results[0]

    def agree(self) -> bool:
        """Wait for every rank, and say whether any has been asked to stop."""
        asked = torch.tensor(int(stopping()), device="cpu")
        if self._group is not None:
            dist.all_reduce(asked, group=self._group)
        return bool(asked)
