"""A Hugging Face `Trainer` that reads a queue and resumes exactly."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from ..common.errors import ConfigError
from ..common.extras import require
from .dataset import DatasetConsumer
from .device import Batch
from .evaluation import Evaluation
from .packed_models import model_inputs

transformers = require("transformers", "hf")

if tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 57):
    raise ConfigError(
        f"QueueTrainer needs transformers 4.57 or later, and {transformers.__version__} is installed"
    )

STATE_KEY = "batchspool"


class QueueTrainer(transformers.Trainer):  # type: ignore[misc, name-defined]
    """Takes `Trainer`'s arguments, with `data` in place of the datasets. Set `max_steps`.

    Args:
        data: This process's consumer. Its state is saved in each checkpoint's trainer_state.json.
        eval_batches: The size of the validation set, rounded up so that every rank has as many.
        inputs: Turns a batch into the model's keyword arguments, if the default does not fit.
    """

    def __init__(
        self,
        *args: Any,
        data: DatasetConsumer,
        eval_batches: int = 50,
        inputs: Callable[[Batch], Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, train_dataset=None, eval_dataset=data, **kwargs)
        # Older releases lack some of these kinds of parallelism.
        sharing = (getattr(self, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp"))
        replicas = self.args.world_size // math.prod(sharing)
        if data.world_size != replicas:
            raise ConfigError(
                f"the Trainer has {replicas} data-parallel ranks, but the consumer's world_size is "
                f"{data.world_size}. Give DatasetConsumer the data-parallel rank and world_size."
            )
        self.data, self._eval_batches, self._inputs = data, eval_batches, inputs or self._usual_inputs
        self._takes_ids = "input_ids" in inspect.signature(self.model.forward).parameters
        self.args.per_device_train_batch_size = self.args.per_device_eval_batch_size = data.meta[
            "batch_size"
        ]
        self.args.ignore_data_skip = True  # `_Restore` seeks instead.
        self.callback_handler.callbacks.insert(0, _Restore(data))

    def get_train_dataloader(self) -> "_Converted":
        return _Converted(self.data, self._inputs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not None and eval_dataset is not self.data:
            return super().get_eval_dataloader(eval_dataset)
        return _Converted(Evaluation(self.data, self._eval_batches), self._inputs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.state.stateful_callbacks[STATE_KEY] = self.data.state_dict()
        super()._save_checkpoint(*args, **kwargs)

    def _usual_inputs(self, batch: Batch) -> Mapping[str, Any]:
        kind = self.data.meta.get("training_type")
        if kind == "SFT":
            inputs = model_inputs(self.model, self._prepare_input(batch))
            if "cu_seq_lens_q" in inputs and self.args.n_gpu > 1:
                raise ConfigError(
                    "DataParallel would cut the list of item lengths that flash attention needs. Start "
                    "one process for each GPU, with torchrun or accelerate launch."
                )
            return inputs
        if not self._takes_ids or "x" not in batch:
            return batch
        x, y = batch["x"], batch["y"]
        if kind == "CLM":  # `y` is one token ahead, and the model would shift it again.
            return {"input_ids": x, "labels": F.pad(y[:, :-1], (1, 0), value=-100)}
        if kind == "MLM" and "t" not in batch:
            slots = torch.arange(x.shape[1], device=x.device)
            padding = (
                {"attention_mask": (slots < batch["length"][:, None]).long()} if "length" in batch else {}
            )
            return {"input_ids": x, "labels": y, **padding}
        raise ConfigError(
            "a Hugging Face model's own loss does not fit this stream. Pass QueueTrainer `inputs=` to say "
            "what the model is given, and compute the loss in the model or in `compute_loss`."
        )


@dataclass
class _Converted:
    batches: Iterable[Batch]
    inputs: Callable[[Batch], Mapping[str, Any]]

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return map(self.inputs, self.batches)


class _Restore(transformers.TrainerCallback):  # type: ignore[misc, name-defined]
    def __init__(self, data: DatasetConsumer) -> None:
        self._data = data

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if STATE_KEY in state.stateful_callbacks:
            self._data.load_state_dict(state.stateful_callbacks[STATE_KEY])
        elif state.global_step:  # A checkpoint of a plain Trainer.
            batches = state.global_step * args.gradient_accumulation_steps
            self._data.seek("train", batches * self._data.world_size)
