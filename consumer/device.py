"""From a file's narrow tensors on the host to one batch on the trainer's device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from ..common.errors import ConfigError
from ..common.format.schema import INTEGERS, Field

Batch = dict[str, torch.Tensor]


SERIAL_ELEMENTS = 32_768
"""Above this torch would wake its thread pool, which then spins on the cores that producers need."""
_WITHOUT_DOUBLES = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Column(NamedTuple):
    name: str
    convert: Callable[[torch.Tensor], torch.Tensor]
    """Returns one of `batches` on the device and in the field's dtype, sharing no memory with it."""
    batches: Sequence[torch.Tensor]


class Device:
    """Only the trainer's own thread ever calls CUDA: a call from another would break a graph's capture."""

    def __init__(self, device: str | int | torch.device) -> None:
        try:
            self.device = torch.device(device)
        except RuntimeError as error:
            raise ConfigError(f"bad device {device!r}: {error}") from None
        self._kind = self.device.type
        if self._kind == "cuda" and not torch.cuda.is_available():
            raise ConfigError(f"device is {device!r}, but this PyTorch sees no CUDA device. Use 'cpu'.")

    def columns(self, fields: Sequence[Field], tensors: Sequence[torch.Tensor], size: int) -> list[Column]:
        """Do ahead of time all that can be: handing a batch over is then one call for each field."""
        batches = (tensor.view(-1, size, *tensor.shape[1:]) for tensor in tensors)
        return [
            Column(field.name, self._converter(own, field.dtype), own.unbind())
            for field, own in zip(fields, batches, strict=True)
        ]

    def _converter(
        self, stored: torch.Tensor, wanted: torch.dtype
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        if self._kind == "cuda":
            return partial(self._to_cuda, dtype=wanted)
        if self._kind == "mps" and wanted in _WITHOUT_DOUBLES:
            return lambda batch: batch.to(_WITHOUT_DOUBLES[wanted]).to(self.device)
        if self._kind != "cpu":
            return lambda batch: batch.to(self.device).to(wanted)
        if stored.shape[1:].numel() > SERIAL_ELEMENTS and wanted in INTEGERS:
            return partial(_copy_on_one_thread, dtype=wanted)
        if stored.dtype == wanted:
            return torch.Tensor.clone
        # `to` takes a microsecond longer, to parse its arguments.
        return torch.Tensor.long if wanted == torch.int64 else lambda batch: batch.to(wanted)

    def _to_cuda(self, batch: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        with torch.cuda.device(self.device):  # Lest pinning wake GPU 0.
            pinned = torch.empty(batch.shape, dtype=batch.dtype, device="cpu", pin_memory=True)
        pinned.view(torch.uint8).numpy()[...] = batch.view(torch.uint8).numpy()
        # Two steps, so that the narrow bytes cross the bus. Both are queued on the current stream, and
        # torch does not reuse pinned memory before the copies from it have finished.
        return pinned.to(self.device, non_blocking=True).to(dtype)


def _copy_on_one_thread(batch: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    copy = torch.empty(batch.shape, dtype=dtype, device="cpu")
    copy.numpy()[...] = batch.numpy()
    return copy
