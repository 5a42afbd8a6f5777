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
from .attention import diffusion_inputs, in_blocks, within_items
from .dataset import DatasetConsumer
from .device import Batch
from .losses import (
    count_losses,
    diffusion_loss,
    distillation_loss,
    loss_divisor,
    preference_loss,
    weighted_by_t,
)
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
    "count_losses",
    "diffusion_inputs",
    "diffusion_loss",
    "distillation_loss",
    "in_blocks",
    "loss_divisor",
    "model_inputs",
    "preference_loss",
    "prepare_student",
    "router_loss",
    "weighted_by_t",
    "within_items",
]
