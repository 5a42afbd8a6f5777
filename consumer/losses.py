"""Losses for masked diffusion, and for batches that have a teacher's outputs.

They never copy the logits. One pass takes what is needed from them, a few rows at a time, and one more
writes their gradient. All the rest is arithmetic on a few numbers a position.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from ..common.errors import ConfigError
from ..common.format.meta import IGNORE_INDEX
from .evaluation import FILLER

Fields = Mapping[str, Tensor]
Reduction = Literal["mean", "none"]
CPU_LOGITS, GPU_LOGITS = 1 << 19, 1 << 25
"""How many are worked on at once."""
_NOTHING = -1e30
"""The logarithm of no mass. Minus infinity would turn products with 0 into NaN."""


def distillation_loss(
    logits: Tensor,
    batch: Fields,
    *,
    temperature: float | None = None,
    hard_weight: float = 0.0,
    divisor: Tensor | float | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Return the KL divergence from the teacher to the student, averaged over the labelled tokens.

        loss = distillation_loss(model(batch["x"]).logits, batch, temperature=2, hard_weight=0.5)

    With `top_k`, all other tokens form one more bucket, for both models. With `samples` it is an estimate,
    whose gradient is on average the dense one. A batch with `t` is weighted as in `diffusion_loss`.

    Args:
        logits: (rows, block_size, vocabulary), as the model gives them. Do not shift them.
        batch: From a stream whose teacher keeps `top_k` or `samples`.
        temperature: Softens both models, and the divergence is multiplied by its square. By default 1, or
            that at which samples were drawn. At any other, samples are reweighted, which is biased.
        hard_weight: The share of the loss that is cross-entropy on the labels.
        divisor: From `loss_divisor`, for gradient accumulation or several ranks.
        reduction: With "none", return (rows, block_size) losses, which are 0 where there is no label.

    Raises:
        ConfigError: If the batch lacks such targets, or the logits do not fit it.
    """
    is_sampled = "teacher_samples" in batch
    if not is_sampled and "teacher_ids" not in batch:
        raise ConfigError(
            'distillation_loss needs a stream with a [teacher] that keeps "top_k" or "samples"'
        )
    drawn_at = float(batch["teacher_temperature"].flatten()[0]) if is_sampled else 1.0
    temperature = drawn_at if temperature is None else temperature
    if not (0 < temperature < math.inf and 0 <= hard_weight <= 1):
        raise ConfigError(
            f"temperature must be above 0 and hard_weight from 0 to 1, not {temperature} and {hard_weight}"
        )
    slots, labels = _labelled(logits, batch)
    ids, theirs = (
        _at(batch[name], slots)
        for name in ("teacher_samples" if is_sampled else "teacher_ids", "teacher_log_probs")
    )
    k, both = ids.shape[1], torch.cat([ids, labels], 1)
    if is_sampled:
        picked, total = _summarize(logits, slots, both, 0, 1 / temperature)
        tilted = theirs.to(picked) * (drawn_at / temperature - 1)
        theirs = theirs + tilted - (tilted.logsumexp(1, keepdim=True) - math.log(k))
        soft = (tilted.softmax(1) * (theirs - picked[:, :k] + total)).sum(1)
        if hard_weight and temperature != 1:
            picked, total = _summarize(logits, slots, labels, 0, 1)
    else:
        picked, rest = _summarize(logits, slots, both, k, 1)
        ours, theirs = torch.cat([picked[:, :k], rest], 1), theirs.to(picked)
        if "teacher_log_rest" in batch:
            left = _at(batch["teacher_log_rest"], slots)[:, None].to(picked)
        else:
            left = (-theirs.logsumexp(1, keepdim=True).expm1()).clamp(min=0).log().clamp(min=_NOTHING)
        theirs = torch.cat([theirs, left if k < logits.shape[-1] else left.clamp(max=_NOTHING)], 1)
        total, theirs = ours.logsumexp(1, keepdim=True), (theirs / temperature).log_softmax(1)
        soft = (theirs.exp() * (theirs - (ours / temperature).log_softmax(1))).sum(1)
    losses = (1 - hard_weight) * temperature**2 * soft
    if hard_weight:
        losses = losses + hard_weight * (total[:, 0] - picked[:, -1])
    if reduction == "none":
        return _in_rows(losses, slots, logits)
    return (
        weighted_by_t(_in_rows(losses, slots, logits), batch, divisor)
        if "t" in batch
        else _mean(losses, divisor)
    )


def diffusion_loss(logits: Tensor, batch: Fields, *, divisor: Tensor | float | None = None) -> Tensor:
    """Return masked diffusion's bound on the loss a token, for a batch that has `t`.

        loss = diffusion_loss(model(batch["x"]).logits, batch)

    It is the sum of cross-entropy / t over the masked positions, divided by the number that could have been
    masked. For `chat_diffusion`, each row is divided by its own number, and the rows are averaged.

    Args:
        logits: (rows, block_size, vocabulary). Each position predicts its own token.
        divisor: From `loss_divisor`, for gradient accumulation or several ranks.

    Raises:
        ConfigError: If the batch has no `t`, or the logits do not fit it.
    """
    if "t" not in batch:
        raise ConfigError("diffusion_loss needs a batch with `t`, from a diffusion stage or chat_diffusion")
    slots, labels = _labelled(logits, batch)
    picked, total = _summarize(logits, slots, labels, 0, 1)
    return weighted_by_t(_in_rows((total - picked)[:, 0], slots, logits), batch, divisor)


def weighted_by_t(losses: Tensor, batch: Fields, divisor: Tensor | float | None = None) -> Tensor:
    """Return the diffusion loss from (rows, block_size) losses, which are 0 where there is no label."""
    sums = (losses / batch["t"].to(losses).view(len(losses), -1)).sum(1)
    sums = sums / batch["reply_length"].to(sums) if "reply_length" in batch else sums
    return _mean(sums, count_losses(batch).clamp(min=1) if divisor is None else divisor)


def preference_loss(
    logits: Tensor,
    batch: Fields,
    *,
    beta: float = 0.1,
    divisor: Tensor | float | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Return the DPO loss, averaged over the pairs in a `chat_dpo` batch whose teacher keeps `log_probs`.

        loss = preference_loss(call_model(model, batch, loss=False).logits, batch)

    Turn the model's dropout off, as the teacher's is.

    Args:
        logits: (rows, block_size, vocabulary), as the model gives them. Do not shift them.
        beta: A larger one keeps the model nearer to its reference.
        divisor: From `loss_divisor`, for gradient accumulation or several ranks.
        reduction: With "none", return each pair's loss. One below log 2 is ranked rightly.

    Raises:
        ConfigError: If the batch is not of such a stream, or the logits do not fit it.
    """
    if "pairs" not in batch or "teacher_log_probs" not in batch or batch["teacher_log_probs"].ndim != 2:
        raise ConfigError(
            "preference_loss needs a chat_dpo stream with a [teacher] that keeps log_probs. Usually that "
            "is the model before this training."
        )
    if batch["teacher_log_probs"].dtype.itemsize < 4:
        raise ConfigError(
            "teacher_log_probs has been cast to 16 bits, whose rounding would swamp the margins. Use mixed "
            'precision, such as Lightning\'s "bf16-mixed", which leaves the batch alone.'
        )
    slots, labels = _labelled(logits, batch)
    picked, total = _summarize(logits, slots, labels, 0, 1)
    gains = (picked - total)[:, 0] - _at(batch["teacher_log_probs"], slots)
    items = _at((batch["position_ids"] == 0).flatten().cumsum(0).view_as(batch["position_ids"]), slots)
    replies, owners = items.unique_consecutive(return_inverse=True)
    chosen, rejected = gains.new_zeros(len(replies)).index_add(0, owners, gains).view(-1, 2).unbind(1)
    losses = -F.logsigmoid(beta * (chosen - rejected))
    return losses if reduction == "none" else _mean(losses, divisor)


def loss_divisor(batches: Iterable[Fields], group: Any = None) -> Tensor:
    """Return the `divisor` for all the batches of one optimizer step. Every rank must call it.

    It counts what their loss is the mean of, such as labelled tokens, and averages that over the ranks. The
    losses then add up, and DDP averages them, to the mean over the whole step.

    Args:
        group: The data-parallel process group, if that is not the default one.
    """
    count = torch.stack([count_losses(batch) for batch in batches]).sum()
    if not dist.is_available() or not dist.is_initialized():
        return count.clamp(min=1).float()
    count = count.to(torch.cuda.current_device()) if dist.get_backend(group) == "nccl" else count
    dist.all_reduce(count, group=group)
    return count.clamp(min=1) / dist.get_world_size(group)


def count_losses(batch: Fields) -> Tensor:
    """Return how many tokens, rows or pairs a batch's loss is the mean of."""
    if "t" in batch:
        rows = torch.ones(len(batch["t"]), dtype=torch.int64, device=batch["t"].device)
        if "reply_length" not in batch:
            rows = rows * batch.get("maskable", batch.get("length", _labels(batch).shape[1]))
        return (rows * ~batch[FILLER] if FILLER in batch else rows).sum()
    is_scored = _labels(batch) >= 0
    return (batch["pairs"] * is_scored.any(1)).sum() if "pairs" in batch else is_scored.sum()


def _labels(batch: Fields) -> Tensor:
    """Return the token that each position's output is scored on."""
    if name := next(
        (name for name in ("teacher_labels", "y", *["labels"] * ("t" in batch)) if name in batch), None
    ):
        labels = batch[name]
    else:
        labels = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)
    return labels.masked_fill(batch[FILLER][:, None], IGNORE_INDEX) if FILLER in batch else labels


def _labelled(logits: Tensor, batch: Fields) -> tuple[Tensor, Tensor]:
    """Return the flat indexes of the positions with a loss, and their labels as a column."""
    if logits.shape[:-1] != (labels := _labels(batch)).shape:
        raise ConfigError(
            f"the logits have the shape {tuple(logits.shape)}, and the batch {tuple(labels.shape)}. Give "
            "the logits of every position, without shifting them."
        )
    labels = labels.flatten().to(logits.device)
    slots = (labels >= 0).nonzero()[:, 0]
    return slots, labels[slots, None].long()


def _at(field: Tensor, slots: Tensor) -> Tensor:
    return field.to(slots.device).flatten(0, 1)[slots]


def _in_rows(losses: Tensor, slots: Tensor, logits: Tensor) -> Tensor:
    return losses.new_zeros(logits.shape[:-1].numel()).scatter(0, slots, losses).view(logits.shape[:-1])


def _mean(losses: Tensor, divisor: Tensor | float | None) -> Tensor:
    return losses.sum() / (max(len(losses), 1) if divisor is None else torch.as_tensor(divisor).to(losses))


def _summarize(
    logits: Tensor, slots: Tensor, ids: Tensor, apart: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the scaled logits of `ids` at `slots`, and the logsumexp of all but the first `apart` ids."""
    if ids.numel() and (largest := int(ids.max())) >= logits.shape[-1]:
        raise ConfigError(
            f"the batch has the id {largest:,}, and the model has only {logits.shape[-1]:,} logits. It "
            "must have the stream's vocabulary."
        )
    picked, rest = _Summary.apply(logits.flatten(0, -2), slots, ids, apart, scale)
    return picked, rest


class _Summary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, slots: Tensor, ids: Tensor, apart: int, scale: float) -> Any:
        picked = logits[slots[:, None], ids].to(torch.promote_types(logits.dtype, torch.float32)) * scale
        rest = picked.new_empty(len(slots), 1)
        for part, own in _Summary.parts(logits, slots, scale):
            top = own.scatter_(1, ids[part, :apart], -torch.inf).amax(1, keepdim=True).clamp_(min=_NOTHING)
            rest[part] = own.sub_(top).exp_().sum(1, keepdim=True).log_() + top
        ctx.save_for_backward(logits, slots, ids, rest.clamp_(min=_NOTHING))
        ctx.apart, ctx.scale = apart, scale
        return picked, rest

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, for_picked: Tensor, for_rest: Tensor) -> Any:
        logits, slots, ids, rest = ctx.saved_tensors
        gradient = torch.empty_like(logits) if len(slots) == len(logits) else torch.zeros_like(logits)
        for part, own in _Summary.parts(logits, slots, ctx.scale):
            own.sub_(rest[part]).exp_().mul_(for_rest[part] * ctx.scale)
            own.scatter_(1, ids[part, : ctx.apart], 0).scatter_add_(
                1, ids[part], for_picked[part] * ctx.scale
            )
            gradient.index_copy_(0, slots[part], own.to(gradient.dtype))
        return gradient, None, None, None, None

    @staticmethod
    def parts(logits: Tensor, slots: Tensor, scale: float) -> Iterable[tuple[slice, Tensor]]:
        """Yield scaled copies of the rows at `slots`, in float32 or wider."""
        step = max((CPU_LOGITS if logits.is_cpu else GPU_LOGITS) // logits.shape[1], 1)
        for start in range(0, len(slots), step):
            own = logits.index_select(0, slots[start : start + step])
            own = own.to(torch.promote_types(own.dtype, torch.float32))
            yield slice(start, start + step), own if scale == 1 else own.mul_(scale)
