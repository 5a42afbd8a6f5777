"""Run a teacher over a file's rows, and keep a little of what it says at each position.

Packed rows are taken apart, and items of about one length go through the model together. So no item can
see another, whatever the architecture, and little time goes on padding.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ...common.errors import ProviderError
from ..base import FileRequest
from ..randomness import seed_sequence, uniform
from .model import FrozenModel
from .settings import TeacherSettings

CPU_LOGITS, GPU_LOGITS = 1 << 23, 1 << 26
"""How many are held at once."""
PADDING_SHARE = 0.1
LEAST_LOG_PROB = -6e4
"""It stands for minus infinity, and fits float16."""
BLOCK = 64


def fields_of(settings: TeacherSettings, length: int, width: int) -> dict[str, tuple[Any, ...]]:
    """Return the type and the row shape of each field that a teacher adds. `width` is its hidden size."""
    ids, log_probs = ("int64", length, settings.k), ("float16", length, settings.k)
    kinds: dict[str, dict[str, tuple[Any, ...]]] = {
        "top_k": {
            "teacher_ids": ids,
            "teacher_log_probs": log_probs,
            "teacher_log_rest": ("float16", length),
        },
        "samples": {
            "teacher_samples": ids,
            "teacher_log_probs": log_probs,
            "teacher_temperature": ("float32",),
        },
        # These are summed over a whole reply, where rounding would add up.
        "log_probs": {"teacher_log_probs": ("float32", length)},
        "hidden_states": {"teacher_hidden_states": ("bfloat16", length, len(settings.layers), width)},
    }
    return kinds[settings.keep]


class Teacher:
    def __init__(
        self, model: FrozenModel, settings: TeacherSettings, vocab_size: int, *, is_causal: bool
    ) -> None:
        self._model, self._settings = model, settings
        self._vocab_size, self._is_causal = vocab_size, is_causal

    @torch.inference_mode()
    def fill(
        self, out: Mapping[str, Tensor], rows: Mapping[str, Tensor], labels: Tensor, request: FileRequest
    ) -> None:
        """Write the teacher's fields into `out`, which holds zeros.

        Args:
            rows: The stream's fields, by role.
            labels: For each position, the token that its output is scored on, or a negative number.
        """
        settings, device = self._settings, self._model.device
        keeps_all = settings.keep == "hidden_states"
        inputs, labels = rows["inputs"].flatten().long(), labels.flatten().long()
        starts, lengths = _items(
            rows, (labels >= 0).numpy(), trimmed=self._model.may_trim and not keeps_all
        )
        flat = {name: field.flatten(0, 1) for name, field in out.items() if field.ndim > 1}
        draws = None
        if settings.keep == "samples":
            out["teacher_temperature"].fill_(settings.temperature)
            draws = _draws(request, rows["inputs"].shape[1], settings.k)
        for group in _micro_batches(lengths, settings.micro_batch_tokens, self._model.may_pad):
            offsets = torch.arange(lengths[group[0]])
            is_real = offsets < torch.from_numpy(lengths[group])[:, None]
            places = (torch.from_numpy(starts[group])[:, None] + offsets) * is_real
            # Padding comes last, where a causal model cannot see it.
            mask = (torch.ones_like(is_real) if self._is_causal else is_real).long().to(device)
            ids = inputs[places].to(device)
            if keeps_all:
                states = self._model.hidden_states(ids, mask, settings.layers).bfloat16().cpu()
                flat["teacher_hidden_states"][places[is_real]] = self._checked(states[is_real])
                continue
            is_wanted = is_real & (labels[places] >= 0)
            vectors, places = self._model.vectors(ids, mask)[is_wanted], places[is_wanted]
            step = max((CPU_LOGITS if device.type == "cpu" else GPU_LOGITS) // self._vocab_size, 1)
            for own, at in zip(vectors.split(step), places.split(step), strict=True):
                found = self._keep(
                    self._model.logits(own), labels[at], None if draws is None else draws[at]
                )
                for field, values in zip(flat.values(), found, strict=True):
                    field[at] = self._checked(values.to("cpu", field.dtype))

    def _keep(self, logits: Tensor, labels: Tensor, draws: Tensor | None) -> tuple[Tensor, ...]:
        """Return each field's values. `logits` may be changed, and may be wider than the vocabulary."""
        settings, size = self._settings, self._vocab_size
        if draws is not None:
            logits = logits[:, :size].sub_(logits[:, :size].amax(1, keepdim=True))
            weights = (logits if settings.temperature == 1 else logits.div_(settings.temperature)).exp_()
            ids, total = _drawn(weights, draws.to(weights.device))
            return ids, (weights.gather(1, ids) / total).log_().clamp_(min=LEAST_LOG_PROB)
        is_label = settings.keep == "log_probs"
        ids = labels.to(logits.device)[:, None] if is_label else _largest(logits[:, :size], settings.k)
        kept, top = logits.gather(1, ids), logits.amax(1, keepdim=True)
        # The rest is summed by itself. As 1 minus the others it would be lost in their rounding.
        rest = logits.sub_(top).exp_().scatter_(1, ids, 0).sum(1, keepdim=True).log_()
        found = torch.cat([kept - top, rest], 1).log_softmax(1).clamp_(min=LEAST_LOG_PROB)
        return (found[:, 0],) if is_label else (ids, found[:, :-1], found[:, -1])

    def _checked(self, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise ProviderError(
                f"the teacher {self._settings.model} gave values that are not finite. If it has "
                'overflowed, set teacher.dtype to "bfloat16" or "float32".'
            )
        return values


def _items(
    rows: Mapping[str, Tensor], has_loss: NDArray[np.bool_], *, trimmed: bool
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return where each item that has a loss starts in the flattened rows, and its length.

    With `trimmed`, an item ends with its last loss.
    """
    count, width = rows["inputs"].shape
    is_text = np.ones((count, width), np.bool_)
    if "attention_mask" in rows:
        is_text = rows["attention_mask"].numpy() != 0
    elif "length" in rows:
        is_text = np.arange(width) < rows["length"].numpy()[:, None]
    is_start = np.diff(is_text, prepend=~is_text[:, :1])
    if "position_ids" in rows:
        is_start |= rows["position_ids"].numpy() == 0
    starts = np.flatnonzero(is_start)
    last_losses = np.maximum.reduceat(np.where(has_loss, np.arange(len(has_loss)), -1), starts)
    stops = last_losses + 1 if trimmed else np.append(starts[1:], len(has_loss))
    return starts[last_losses >= 0], (stops - starts)[last_losses >= 0]


def _micro_batches(
    lengths: NDArray[np.int64], most_tokens: int, may_pad: bool
) -> Iterator[NDArray[np.int64]]:
    """Yield the numbers of items that go together, the longest first."""
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        own = lengths[left[: max(most_tokens // lengths[left[0]], 1)]]
        padding = (own[0] - own).cumsum()
        count = np.flatnonzero(padding <= may_pad * np.maximum(PADDING_SHARE * own.cumsum(), BLOCK))[-1] + 1
        yield left[:count]
        left = left[count:]


def _draws(request: FileRequest, length: int, k: int) -> Tensor:
    """Return `k` numbers in [0, 1) for each position. They follow the row's number, and not its file."""
    numbers = range(request.first_row, request.first_row + request.rows)
    seeds = (seed_sequence(request.seed, f"{request.split} teacher", row) for row in numbers)
    draws = np.concatenate(
        [uniform(np.random.Generator(np.random.PCG64(seed)), (length, k)) for seed in seeds]
    )
    return torch.from_numpy(draws).float().clamp_(max=1 - 2**-24)


def _by_block(values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Reduce each whole block of each row. That is ten times as quick in the order in which they lie."""
    axis, blocks = int(values.stride(1) == 1), values.shape[1] // BLOCK
    own = (values if axis else values.T).narrow(axis, 0, blocks * BLOCK)
    found = reduce(own.unflatten(axis, (blocks, BLOCK)), axis + 1)
    return found if axis else found.T


def _largest(logits: Tensor, k: int) -> Tensor:
    """Return the indexes that `topk` would, from the `k` blocks with the highest tops."""
    blocks = logits.shape[1] // BLOCK
    if blocks < 4 * k:
        return logits.topk(k).indices
    chosen = _by_block(logits, torch.amax).topk(k).indices
    within = torch.arange(BLOCK, device=logits.device)
    rest = torch.arange(blocks * BLOCK, logits.shape[1], device=logits.device).expand(len(logits), -1)
    candidates = torch.cat([(chosen[..., None] * BLOCK + within).flatten(1), rest], 1)
    return candidates.gather(1, logits.gather(1, candidates).topk(k).indices)


def _drawn(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return an id for each draw, and each row's total weight. A draw finds its block, then its id."""
    size = weights.shape[1]
    whole = size - size % BLOCK
    sums = [_by_block(weights, torch.sum), weights[:, whole:].sum(1, keepdim=True)]
    reached = F.pad(torch.cat(sums, 1).double().cumsum(1), (1, 0))
    total = reached[:, -1:]
    blocks = (torch.searchsorted(reached, wanted := (1 - draws) * total) - 1).clamp_(0, whole // BLOCK)
    ids = blocks[..., None] * BLOCK + torch.arange(BLOCK, device=weights.device)
    within = weights.gather(1, ids.clamp(max=size - 1).flatten(1)).view_as(ids) * (ids < size)
    within = within.cumsum(2)
    left = (wanted - reached.gather(1, blocks))[..., None].minimum(within[..., -1:])
    return (blocks * BLOCK + (within < left).sum(2)).clamp_(max=size - 1), total.float()
