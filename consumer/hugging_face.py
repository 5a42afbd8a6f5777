"""A Hugging Face `Trainer` that reads a queue and resumes exactly."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from ..common.errors import ConfigError
from ..common.extras import require
from ..common.format.meta import IGNORE_INDEX, Meta, by_role
from .attention import diffusion_inputs
from .dataset import DatasetConsumer
from .device import Batch
from .evaluation import FILLER, Loader, evaluation_rows
from .losses import count_losses, diffusion_loss, distillation_loss, loss_divisor, preference_loss
from .packed_models import model_inputs
from .probing import causal_labels, config_of, heeds_count
from .students import prepare_student, router_loss

transformers = require("transformers", "hf")

if tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 57):
    raise ConfigError(
        f"QueueTrainer needs transformers 4.57 or later, and {transformers.__version__} is installed"
    )

accelerate = require("accelerate.utils", "hf")
log = logging.getLogger("batchspool")

STATE_KEY = "batchspool"
_TARGETS = "batchspool_targets"


@dataclass
class _Targets:
    """It travels to `compute_loss` among the model's inputs. DeepSpeed would round the floats of a dict."""

    batch: Batch
    divisor: torch.Tensor | None = None
    """None in an evaluation."""


class QueueTrainer(transformers.Trainer):  # type: ignore[misc, name-defined]
    """Takes `Trainer`'s arguments, with `data` in place of the datasets.

    Set `max_steps` or, if the stream has epochs, `num_train_epochs`. The batch size is the consumer's.
    `eval_loss` is the mean over all labelled tokens, so it does not depend on the batch size or the ranks.

    Args:
        data: This process's consumer. Its state is saved in each checkpoint's trainer_state.json.
        eval_batches: Evaluate on at most this many of the stream's batches. By default, one full pass
            over `val`, or 50 batches if it has no epochs.
        inputs: Turns a batch into the model's keyword arguments, if the default does not fit.
        loss_options: If the stream has a teacher, the loss is `distillation_loss`, or `preference_loss` for
            `chat_dpo`, and these are its keyword arguments. A student's `eval_loss` is on the labels alone.
    """

    def __init__(
        self,
        *args: Any,
        data: DatasetConsumer,
        eval_batches: int | None = None,
        inputs: Callable[[Batch], Mapping[str, Any]] | None = None,
        loss_options: Mapping[str, Any] | None = None,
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
        self._meta = Meta.of(data.meta)
        self._takes_ids = "input_ids" in inspect.signature(self.model.forward).parameters
        self._loss = None if inputs or self.compute_loss_func else self._own_loss(loss_options or {})
        if loss_options and self._loss in (None, diffusion_loss):
            raise ConfigError(
                "loss_options needs a stream with a teacher, and no inputs= or loss of your own"
            )
        self._check_embeddings()
        self._epochs = _Epochs(self)
        # Of the evaluation in progress: each batch's summed loss and weight, and the last one's real rows.
        self._losses: list[tuple[float, int]] = []
        self._weight = self._real_rows = 0
        self.args.ignore_data_skip = True  # `train` seeks instead.
        self.callback_handler.callbacks.insert(0, self._epochs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Put the consumer where the checkpoint left it, and turn the epochs that are left into steps."""
        own, data, step, folder = self.args, self.data, 0, resume_from_checkpoint
        if folder is True:
            folder = transformers.trainer_utils.get_last_checkpoint(own.output_dir)
        if folder and (path := Path(folder, "trainer_state.json")).is_file():
            state = transformers.TrainerState.load_from_json(str(path))
            step = state.global_step
            if STATE_KEY in state.stateful_callbacks:
                data.load_state_dict(state.stateful_callbacks[STATE_KEY])
            else:  # A checkpoint of a plain Trainer.
                data.seek("train", step * own.gradient_accumulation_steps * data.world_size)
        given_steps, self._epochs.goal = own.max_steps, None
        if given_steps <= 0:
            self._epochs.goal = own.num_train_epochs
            batches = data.batches_until(own.num_train_epochs)
            if not step + batches:
                raise ConfigError(
                    f"the consumer is at epoch {data.epoch():g}, so num_train_epochs = "
                    f'{own.num_train_epochs:g} leaves nothing to do. Call data.seek("train", 0) first.'
                )
            own.max_steps = step + math.ceil(batches / own.gradient_accumulation_steps)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            own.max_steps = given_steps  # The arguments may serve another run.

    def _check_embeddings(self) -> None:
        """A mask or a sentinel may be a new id. One that the model lacks gives an obscure error."""
        own, size = self._meta.own, getattr(config_of(self.model)[0], "vocab_size", None)
        added = [own.get("mask_token_id", 0), *own.get("fim_tokens", {}).values()]
        if isinstance(size, int) and max(added) >= size and self._inputs == self._usual_inputs:
            raise ConfigError(
                f"the stream has added the id {max(added):,} to its tokenizer's, and the model has only "
                f'{size:,}. Call model.resize_token_embeddings(data.meta["vocab_size"]) first.'
            )

    def _own_loss(self, options: Mapping[str, Any]) -> Callable[..., torch.Tensor] | None:
        keep = self._meta.own["teacher"]["keep"] if "teacher.model" in self._meta.stream else None
        if keep:
            prepare_student(self.model, self.data.meta)
        if self._meta.own.get("training_type") == "DPO":
            return partial(preference_loss, **options)
        if keep not in (None, "top_k", "samples"):
            raise ConfigError(
                f"QueueTrainer has no loss for a teacher's {keep}. Pass `inputs=` to say what the model is "
                "given, and compute the loss in the model or in `compute_loss`."
            )
        if keep:
            return partial(distillation_loss, **options)
        is_masked = (
            self._meta.own.get("training_type") == "MLM" and self._meta.field_roles.get("x") == "inputs"
        )
        return diffusion_loss if is_masked and self._takes_ids and "t" in self._meta.field_roles else None

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Given no count, the Trainer averages a step's losses. So each gets its share of the divisor."""
        samples, count = super().get_batch_samples(*args, **kwargs)
        if not (self._loss and samples):
            return samples, count
        divisor = loss_divisor([sample[_TARGETS].batch for sample in samples]) / len(samples)
        for sample in samples:
            sample[_TARGETS].divisor = divisor
        return samples, None

    def _get_num_items_in_batch(self, samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        """Older releases count `labels` even beside `shift_labels`."""
        samples = [
            own | {"labels": own["shift_labels"]} if "shift_labels" in own else own for own in samples
        ]
        return super()._get_num_items_in_batch(samples, *args, **kwargs)

    @cached_property
    def _gives_means(self) -> bool:
        """Whether the model's loss is a batch's mean, which the Trainer takes for its share of a step's."""
        has_own = self.compute_loss_func or self.label_smoother or self._inputs != self._usual_inputs
        is_trusted = self._takes_ids and self.model_accepts_loss_kwargs and not has_own
        return bool(is_trusted) and self.args.n_gpu < 2 and not heeds_count(self.model)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if not (self._loss and _TARGETS in inputs):
            count = args[0] if args else kwargs.get("num_items_in_batch")
            loss, outputs = super().compute_loss(model, inputs, True, *args, **kwargs)
            if count is not None and _are_tokens(inputs.get("labels")) and self._gives_means:
                loss = loss * (inputs["labels"] != IGNORE_INDEX).sum() / torch.as_tensor(count).clamp(min=1)
            return (loss, outputs) if return_outputs else loss
        outputs = model(**{k: v for k, v in inputs.items() if k not in (_TARGETS, "labels")})
        logits, batch, divisor = outputs["logits"], inputs[_TARGETS].batch, inputs[_TARGETS].divisor
        if "block_length" in self._meta.own:
            outputs["logits"] = logits = logits[:, : batch["x"].shape[1]]
        if divisor is not None:
            loss = self._loss(logits, batch, divisor=divisor) + router_loss(self.model, outputs)
        else:
            is_taught = "teacher_ids" in batch or "teacher_samples" in batch
            loss = self._loss(logits, batch, **({"hard_weight": 1} if is_taught else {}))
        return (loss, outputs) if return_outputs else loss

    def get_train_dataloader(self) -> Loader[Mapping[str, Any]]:
        self._train_batch_size = self.args.per_device_train_batch_size = self.data.batch_size
        return Loader(self._train_inputs)

    def _train_inputs(self) -> Iterator[Mapping[str, Any]]:
        """Given an endless loader, the Trainer would take one more step of a run that has finished."""
        is_finished = self.is_in_train and self.state.global_step >= self.state.max_steps
        return map(self._inputs, () if is_finished else self.data)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not None and eval_dataset is not self.data:
            return super().get_eval_dataloader(eval_dataset)
        self.args.per_device_eval_batch_size = self.data.batch_size
        return Loader(self._validation_inputs)

    def _validation_inputs(self) -> Iterator[Mapping[str, Any]]:
        rows = evaluation_rows(self._meta, self._eval_batches)
        for batch in self.data.full_pass("val", rows):
            self._real_rows = int((~batch.pop(FILLER)).sum())
            # The model sees a filler only if there is nothing else, since every rank must call it.
            batch = {name: rows[: self._real_rows or 1] for name, rows in batch.items()}
            inputs = self._inputs(batch)
            labels = inputs.get("labels", by_role(batch, self._meta.field_roles).get("labels"))
            labels = inputs.get("shift_labels", labels)
            self._weight = self._real_rows and (
                int((labels != IGNORE_INDEX).sum()) if _are_tokens(labels) else self._real_rows
            )
            if _TARGETS in inputs:
                self._weight = int(count_losses(batch)) * bool(self._real_rows)
            yield inputs

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        loss, *outputs = super().prediction_step(*args, **kwargs)
        if loss is not None and self._weight:
            self._losses.append((float(loss) * self._weight, self._weight))
        return loss, *outputs

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's own `eval_loss` is a mean of the batches' means. Weigh each by its labels."""
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        averages, self._losses = self.args.average_tokens_across_devices, []
        self.args.average_tokens_across_devices = False
        if self.args.world_size > 1:
            self.gather_function = self._gather_real_rows  # The Trainer puts its own back at the end.
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices, self._weight = averages, 0
        if losses := accelerate.gather_object(self._losses):
            sums, weights = zip(*losses, strict=True)
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = math.fsum(sums) / sum(
                weights
            )
        return output

    def _gather_real_rows(self, data: Any) -> Any:
        counts = accelerate.gather_object([self._real_rows])

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            parts = accelerate.gather(accelerate.pad_across_processes(tensor)).chunk(len(counts))
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        return accelerate.recursively_apply(gather, data)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.state.stateful_callbacks[STATE_KEY] = self.data.state_dict()
        super()._save_checkpoint(*args, **kwargs)

    def _usual_inputs(self, batch: Batch) -> Mapping[str, Any]:
        inputs = self._model_inputs(batch)
        if not self._loss:
            return inputs
        return {k: v for k, v in inputs.items() if not k.startswith("teacher_")} | {
            _TARGETS: _Targets(batch)
        }

    def _model_inputs(self, batch: Batch) -> Mapping[str, Any]:
        kind, fields = self._meta.own.get("training_type"), by_role(batch, self._meta.field_roles)
        if kind in ("SFT", "DPO"):
            return self._kept_apart(fields | {"input_ids": fields["inputs"]})
        if not self._takes_ids or "inputs" not in fields or "input_ids" in batch:
            return batch  # Its fields are the model's arguments already.
        x, y = fields["inputs"], fields["labels"]
        if kind == "CLM":
            is_packed = "position_ids" in fields
            inputs = (
                self._kept_apart({"x": x, "position_ids": fields["position_ids"]})
                if is_packed
                else {"input_ids": x}
            )
            if self._loss or self.compute_loss_func or self.label_smoother:  # The model computes no loss.
                return inputs | {"labels": F.pad(y[:, :-1], (1, 0), value=IGNORE_INDEX)}
            return inputs | causal_labels(self.model, self._prepare_input(y))
        if kind == "MLM" and "t" in fields and self._loss:
            rows = self._prepare_input(fields | {"x": x, "y": y})
            return diffusion_inputs(self.model, rows, self._meta.own.get("block_length")) | {"labels": y}
        if kind == "MLM" and "t" not in fields:
            slots = torch.arange(x.shape[1], device=x.device)
            padding = (
                {"attention_mask": (slots < fields["length"][:, None]).long()} if "length" in fields else {}
            )
            return {"input_ids": x, "labels": y, **padding}
        raise ConfigError(
            "a Hugging Face model's own loss does not fit this stream. Pass QueueTrainer `inputs=` to say "
            "what the model is given, and compute the loss in the model or in `compute_loss`."
        )

    def _kept_apart(self, fields: Batch) -> dict[str, Any]:
        inputs = model_inputs(self.model, self._prepare_input(fields))
        if "cu_seq_lens_q" in inputs and self.args.n_gpu > 1:
            raise ConfigError(
                "DataParallel would cut the list of item lengths that flash attention needs. Start "
                "one process for each GPU, with torchrun or accelerate launch."
            )
        return inputs


def _are_tokens(labels: Any) -> bool:
    return labels is not None and labels.ndim > 1 and not labels.is_floating_point()


class _Epochs(transformers.TrainerCallback):  # type: ignore[misc, name-defined]
    """The Trainer sees one endless epoch. This tells it, and every other callback, of the stream's own."""

    def __init__(self, trainer: QueueTrainer) -> None:
        self._data, self._callbacks, self._epoch = trainer.data, trainer.callback_handler, 0
        self.goal: float | None = None
        """The epoch at which training ends, unless the steps are given."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch = int(self._data.epoch() or 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.train_batch_size = self._data.batch_size
        if self.goal is not None:
            left = math.ceil(self._data.batches_until(self.goal) / args.gradient_accumulation_steps)
            if state.max_steps == args.max_steps != state.global_step + left:
                log.warning(
                    "The batch size has changed, so the run will not take the %d steps that its learning "
                    "rate was planned for. Set max_steps to plan those yourself.",
                    args.max_steps,
                )
            state.max_steps = state.global_step + left
        if (epoch := self._data.epoch()) is not None:
            has_ended, self._epoch, state.epoch = int(epoch) > self._epoch, int(epoch), epoch
            if has_ended and state.global_step < state.max_steps:  # The Trainer ends the last one itself.
                self._callbacks.on_epoch_end(args, state, control)
                self._callbacks.on_epoch_begin(args, state, control)
