"""What the training loop needs of an objective."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...common.errors import ConfigError
from ...common.format.meta import ROLES, Meta, by_role
from ...consumer import Batch, TextCodec, distillation_loss, loss_divisor
from ..model import LanguageModel
from ..settings import TrainSettings

SMALL_VOCABULARY = 1024
"""Up to this size, it is cheaper to compute logits everywhere than to find the labels."""

QUESTION = "What can you help me with?"
"""What a chat model is asked, unless there is a prompt."""

Sums = dict[str, tuple[float, float]]
"""For each metric, a sum and what to divide it by."""


@dataclass(frozen=True)
class Sampling:
    prompt: str = ""
    length: int = 200
    temperature: float = 0.8
    blank: str = ""
    """`sample` makes it "_", or "<FILL>" for a model that fills spans, since code has underscores."""
    seed: int = 0


class Task(nn.Module):
    """A model with its loss. Calling it on a batch returns the training loss."""

    needs_meta: tuple[str, ...] = ("vocab_size",)
    needs_fields: tuple[str, ...] = ("inputs", "labels")
    """By role. The first is the one whose size counts as tokens."""
    shape_keys: tuple[str, ...] = ("layers", "width", "heads")
    """The settings that a checkpoint's weights depend on."""
    teacher_keeps: tuple[str, ...] = ("top_k", "samples")
    """What it can learn from, if the stream has a teacher."""
    needs_teacher = False

    def __init__(self, meta: Mapping[str, Any], settings: TrainSettings) -> None:
        super().__init__()
        self.field_roles = Meta.of(meta).field_roles
        if meta.get("collated"):
            raise ConfigError(
                "the reference trainer needs rows of one shape, and this stream's batches are collated or "
                "vary in shape. Read it with SpoolLoader or DatasetConsumer in a trainer of your own."
            )
        self.shapes = by_role(
            {field["name"]: field["shape"] for field in meta["batch_schema"]}, self.field_roles
        )
        lacking = [f"{key} from build_meta" for key in self.needs_meta if key not in meta]
        lacking += [f"a field {ROLES[role][0]!r}" for role in self.needs_fields if role not in self.shapes]
        if lacking:
            raise ConfigError(f"the reference trainer needs {' and '.join(lacking)} to train this stream")
        keep = meta["teacher"]["keep"] if "teacher.model" in meta["stream"] else None
        if keep not in self.teacher_keeps and (keep or self.needs_teacher):
            raise ConfigError(
                f"to train this stream, the reference trainer needs a [teacher] that keeps "
                f"{' or '.join(self.teacher_keeps)}, and the stream has {keep or 'none'}"
            )
        self.meta, self.settings, self.has_teacher = meta, settings, bool(keep)
        self.ignore_index: int = meta.get("ignore_index", -100)

    def prepare(self, batch: Batch) -> Batch:
        """Name the fields by role, and add what the host must wait for, so that `forward` never waits."""
        targets = {k: v for k, v in batch.items() if k.startswith("teacher_") or k == "pairs"}
        fillers = {k: v for k, v in batch.items() if k == "is_filler"}
        return by_role(batch, self.field_roles) | fillers | (targets if self.has_teacher else {})

    def distilled(self, logits: Tensor, targets: Batch) -> Tensor:
        """Return each position's loss against the teacher."""
        options = self.settings.model_dump(include={"temperature", "hard_weight"})
        return distillation_loss(logits, targets, reduction="none", **options)

    def mean_loss(self, losses: Tensor, labels: Tensor) -> Tensor:
        """Return the mean over the labelled tokens: with a teacher, over those of all ranks."""
        if self.has_teacher:
            return losses.sum() / loss_divisor([{"y": labels}])
        return mean(losses, labels != self.ignore_index)

    def measure(self, batch: Batch) -> Sums:
        """Return a validation batch's sums. `val_loss` is one of them, or comes from `summarize`."""
        raise NotImplementedError

    def by_group(self, batch: Batch, losses: Tensor, scored: Tensor) -> Sums:
        """Return the loss of each stage and of each source, for rows that say which they belong to."""
        sums = {}
        for field in ("stage", "source"):
            for value in batch[field].unique().tolist() if field in batch else []:
                name = (
                    self.meta["sources"][value] if field == "source" and "sources" in self.meta else value
                )
                sums[f"val_loss_{field}_{name}"] = total(losses, scored & (batch[field] == value)[:, None])
        return sums

    def summarize(self, measured: list[Sums]) -> dict[str, float]:
        """Return the means over all validation batches, leaving out those of nothing."""
        means = {}
        # Shortest first puts stage 2 before stage 10.
        for key in sorted({key for sums in measured for key in sums}, key=lambda key: (len(key), key)):
            values, counts = zip(*(sums[key] for sums in measured if key in sums), strict=True)
            if sum(counts):
                means[key] = math.fsum(values) / sum(counts)
        return means

    def write(self, codec: TextCodec, sampling: Sampling, rng: torch.Generator) -> str:
        """Return a sample."""
        raise NotImplementedError

    def export(self, folder: Path) -> None:
        """Save the finished model in another library's format, if there is one."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def draw(
        self, logits: Tensor, temperature: float, rng: torch.Generator, stops: Sequence[int] = ()
    ) -> Tensor:
        """Draw an ordinary token, or one of `stops`, for each row of `logits`."""
        logits = logits.float().cpu()
        special = [*self.meta.get("special_token_ids", []), self.meta.get("mask_token_id")]
        logits[:, [token for token in special if token not in (None, *stops)]] = -torch.inf
        if temperature == 0:
            return logits.argmax(-1)
        return torch.multinomial((logits / temperature).softmax(-1), 1, generator=rng)[:, 0]


class TokenTask(Task):
    """A task for one `LanguageModel` over rows `x` with labels `y`."""

    def __init__(self, meta: Mapping[str, Any], settings: TrainSettings) -> None:
        super().__init__(meta, settings)
        self.model = LanguageModel(meta["vocab_size"], settings.layers, settings.width, settings.heads)
        schema = self.shapes
        if len(schema["inputs"]) != 1 or schema["inputs"] != schema["labels"]:
            raise ConfigError(
                "the reference trainer needs inputs and labels to be equally long rows of token ids"
            )
        self.context: int = schema["inputs"][0]
        # A piece of such a row would lack its padding's mask, its prompt, or the start of its arrangement.
        stays_whole = {*schema, *meta} & {
            "length",
            "position_ids",
            "reply_length",
            "fim_tokens",
            "block_length",
            "wrapping",
        }
        if settings.context and not stays_whole:
            sizes = range(settings.context, settings.context // 4, -1)
            self.context = next((size for size in sizes if self.context % size == 0), self.context)

    def prepare(self, batch: Batch) -> Batch:
        batch = super().prepare(batch)
        if self.meta["vocab_size"] <= SMALL_VOCABULARY:
            return batch
        return batch | {"scored": (batch["labels"].flatten() != self.ignore_index).nonzero()[:, 0]}

    def token_losses(self, batch: Batch, ids: Tensor | None = None, **attention: Any) -> Tensor:
        """Return (rows, T) losses, with 0 where there is no label. Only training heeds a teacher.

        Args:
            ids: What the model reads, if that is the inputs and then more.
            attention: For `Transformer.forward`.
        """
        try:
            ids = batch["inputs"].view(-1, self.context) if ids is None else ids
            hidden = self.model(ids.long(), **attention)[:, : self.context]
            labels = batch["labels"].long()
            if self.has_teacher and self.training:
                return self._against_teacher(hidden.flatten(0, 1), labels, batch)
            return self.model.losses(
                hidden.reshape(*labels.shape, -1), labels, self.ignore_index, batch.get("scored")
            )
        except IndexError as error:
            raise ConfigError(
                f"a batch has an id outside vocab_size = {self.meta['vocab_size']}: {error}"
            ) from None

    def _against_teacher(self, hidden: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        """Logits are computed only at the labels, which are then taken for one long row."""
        scored = batch["scored"] if "scored" in batch else torch.arange(len(hidden), device=self.device)
        fields = {k: v for k, v in batch.items() if k.startswith("teacher_")} | {"teacher_labels": labels}
        targets = {k: v.flatten(0, 1)[None, scored] if v.ndim > 1 else v for k, v in fields.items()}
        losses = self.distilled(self.model.head(hidden[None, scored]), targets)[0]
        return losses.new_zeros(len(hidden)).scatter(0, scored, losses).view_as(labels)

    def with_blanks(self, codec: TextCodec, sampling: Sampling) -> list[int]:
        """Return the prompt with a mask for each blank or, if it has none, `length` masks after it."""
        if (mask_id := self.meta.get("mask_token_id")) is None:
            raise ConfigError("sampling needs mask_token_id from the provider's build_meta")
        first, *rest = sampling.prompt.split(sampling.blank)
        ids = codec.encode(first)
        for part in rest:
            ids += [mask_id, *codec.encode(part)]
        return ids if rest else ids + [mask_id] * sampling.length


def mean(losses: Tensor, counted: Tensor) -> Tensor:
    return (losses * counted).sum() / counted.sum().clamp(min=1)


def total(losses: Tensor, counted: Tensor) -> tuple[float, float]:
    return float(losses[counted].sum()), float(counted.sum())
