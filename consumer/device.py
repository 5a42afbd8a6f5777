"""From a file's narrow tensors on the host to one batch on the trainer's device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from ..common.errors import ConfigError
from ..common.schema import INTEGERS, Field

Batch = dict[str, torch.Tensor]


SERIAL_ELEMENTS = 32_768
"""Above this torch would wake its thread pool, which then spins on the cores that producers need."""


class Column(NamedTuple):
    name: str
    convert: Callable[[torch.Tensor], torch.Tensor]
    """Returns one of `batches` on the device and in the field's dtype, sharing no memory with it."""
    batches: Sequence[torch.Tensor]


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

    def columns(self, fields: Sequence[Field], tensors: Sequence[torch.Tensor]) -> list[Column]:
        """Do ahead of time all that can be: handing a batch over is then one call for each field."""
        return [
            Column(field.name, self._converter(tensor, field.dtype), tensor.unbind())
            for field, tensor in zip(fields, tensors, strict=True)
        ]

    def _converter(
        self, stored: torch.Tensor, wanted: torch.dtype
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        if not self._on_host:
            # Two steps, so that the narrow bytes cross the bus. Both are queued on the current stream,
            # and torch does not reuse pinned memory before the copies from it have finished.
            return lambda batch: batch.to(self.device, non_blocking=self.pinned).to(wanted)
        if stored.shape[1:].numel() > SERIAL_ELEMENTS and wanted in INTEGERS:
            return partial(_copy_on_one_thread, dtype=wanted)
        if stored.dtype == wanted:
            return torch.Tensor.clone
        # `to` takes a microsecond longer, to parse its arguments.
        return torch.Tensor.long if wanted == torch.int64 else lambda batch: batch.to(wanted)


def _copy_on_one_thread(batch: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    copy = torch.empty(batch.shape, dtype=dtype, device="cpu")
    copy.numpy()[...] = batch.numpy()
    return copy
