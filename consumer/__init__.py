"""The trainer's side of the queue."""

from ..common.errors import (
    BatchspoolError,
    ControlsError,
    DamagedFileError,
    ExampleError,
    QueueError,
    QueueTimeoutError,
    StreamMismatchError,
)
from ..common.format.stream import Stream
from ..common.format.text import TextCodec
from .dataset import DatasetConsumer
from .device import Batch
from .losses import distillation_loss, loss_divisor, preference_loss
from .packed_models import call_model, model_inputs
from .students import prepare_student, router_loss

__all__ = [
    "Batch",
    "BatchspoolError",
    "ControlsError",
    "DamagedFileError",
    "DatasetConsumer",
    "ExampleError",
    "QueueError",
    "QueueTimeoutError",
    "Stream",
    "StreamMismatchError",
    "TextCodec",
    "call_model",
    "distillation_loss",
    "loss_divisor",
    "model_inputs",
    "preference_loss",
    "prepare_student",
    "router_loss",
]
