"""From a file's narrow tensors on the host to one batch on the trainer's device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..common.errors import ConfigError
from ..common.schema import Field

Batch = dict[str, torch.Tensor]


class Device:
    def __init__(self, device: str | int | torch.device) -> None:
        try:
            self.device = torch.device(device)
        except RuntimeError as error:
            raise ConfigError(f"bad device {device!r}: {error}") from None
        self.pinned = self.device.type == "cuda"
        self._on_host = self.device.type == "cpu"
        if self.pinned and not torch.cuda.is_available():
            raise ConfigError(f"device is {device!r}, but this PyTorch sees no CUDA device. Use 'cpu'.")

    def context(self) -> AbstractContextManager[Any]:
        """Return what another thread must enter before it pins memory, lest it wake GPU 0."""
        if not self.pinned:
            return nullcontext()
        index = self.device.index
        return torch.cuda.device(torch.cuda.current_device() if index is None else index)

    def deliver(self, fields: Sequence[Field], tensors: Sequence[torch.Tensor], row: int) -> Batch:
        """Return batch number `row` of `tensors` in the fields' dtypes, sharing no memory with them."""
        if self._on_host:
            return {
                field.name: tensor[row].to(field.dtype, copy=True)
                for field, tensor in zip(fields, tensors, strict=True)
            }
        # Two steps, so that the narrow bytes cross the bus. Both are queued on the current stream,
        # and torch does not reuse pinned memory before the copies from it have finished.
        return {
            field.name: tensor[row].to(self.device, non_blocking=self.pinned).to(field.dtype)
            for field, tensor in zip(fields, tensors, strict=True)
        }
