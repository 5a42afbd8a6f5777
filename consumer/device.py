"""From a file's narrow tensors on the host to one batch on the trainer's device."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..common.errors import ConfigError
from ..common.format.collated import StoredBatch
from ..common.format.memory import LARGE_BYTES
from ..common.format.schema import INTEGERS, Field
from ..common.format.trees import Label

Batch = dict[str, torch.Tensor]


SERIAL_ELEMENTS = 32_768
"""Above this torch would wake its thread pool, which then spins on the cores that producers need."""
_WITHOUT_DOUBLES = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Column(NamedTuple):
    name: str
    convert: Callable[[torch.Tensor], torch.Tensor]
    """Returns one of `batches` on the device and in the field's dtype, sharing no memory with another."""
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

    def unpack(self, stored: StoredBatch) -> Any:
        """Return a whole batch, with its arrays as tensors and its special containers as plain ones."""
        return stored.unpack(self.move, plain_container)

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._kind == "cpu" else self._converter(tensor, tensor.dtype)(tensor)

    def _converter(
        self, stored: torch.Tensor, wanted: torch.dtype
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        if self._kind == "cuda":
            return partial(self._to_cuda, dtype=wanted)
        if self._kind == "mps" and wanted in _WITHOUT_DOUBLES:
            return lambda batch: batch.to(_WITHOUT_DOUBLES[wanted]).to(self.device)
        if self._kind != "cpu":
            return lambda batch: batch.to(self.device).to(wanted)
        if len(stored) == 1 and stored.dtype == wanted and stored.nbytes >= LARGE_BYTES:
            return lambda batch: batch
        if stored.shape[1:].numel() > SERIAL_ELEMENTS and wanted in INTEGERS:
            return partial(_copy_on_one_thread, dtype=wanted)
        if stored.dtype == wanted:
            return torch.Tensor.clone
        # `to` takes a microsecond longer, to parse its arguments.
        return torch.Tensor.long if wanted == torch.int64 else lambda batch: batch.to(wanted)

    def _to_cuda(self, batch: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        with torch.cuda.device(self.device):  # Lest pinning wake GPU 0.
            pinned = pinned_copy(batch)
        # Two steps, so that the narrow bytes cross the bus. Both are queued on the current stream, and
        # torch does not reuse pinned memory before the copies from it have finished.
        return pinned.to(self.device, non_blocking=True).to(dtype)


def pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    if tensor.numel():
        pinned.view(-1).view(torch.uint8).numpy()[...] = tensor.view(-1).view(torch.uint8).numpy()
    return pinned


def plain_container(label: Label, fields: dict[Any, Any]) -> Any:
    """Return a stored container without its class: a namedtuple of the same fields, or else a dict."""
    if label.kind == "numpy":
        array = np.array(fields["values"], fields["dtype"])
        return array if label.name == "ndarray" else array[()]
    return _namedtuple(label.name, *fields)(*fields.values()) if label.kind == "namedtuple" else fields


@lru_cache(maxsize=256)
def _namedtuple(name: str, *fields: str) -> Any:
    return namedtuple(name.rpartition(".")[2], fields, rename=True)


def _copy_on_one_thread(batch: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    copy = torch.empty(batch.shape, dtype=dtype, device="cpu")
    copy.numpy()[...] = batch.numpy()
    return copy
