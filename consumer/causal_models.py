"""Call a Hugging Face causal model on packed rows so that no item attends to another.

`model(**batch)` is not enough: with its default cache, or any 2-D attention mask, transformers ignores
where `position_ids` restart, and says nothing. So each model is tried once, on a row made to show a leak.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..common.errors import ConfigError

Method = Callable[[Tensor, torch.dtype], dict[str, Any]]

_proven: WeakKeyDictionary[nn.Module, dict[object, Method]] = WeakKeyDictionary()


def model_inputs(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the keyword arguments for `model`, from a `chat_sft` batch, packed or not.

    Raises `ConfigError` for a model that cannot keep packed items apart, such as a recurrent one.
    """
    inputs: dict[str, Any] = {key: batch[key] for key in ("input_ids", "labels") if key in batch}
    if "position_ids" not in batch:
        return inputs | {"attention_mask": batch["attention_mask"], "use_cache": False}
    inner: Any = next((part for part in model.modules() if hasattr(part, "config")), None)
    attention = getattr(getattr(inner, "config", None), "_attn_implementation", None)
    dtype, known = getattr(inner, "dtype", torch.float32), _proven.setdefault(model, {})
    if attention not in known:
        known[attention] = _find_method(model, batch["input_ids"], dtype)
    return inputs | known[attention](batch["position_ids"], dtype)


def call_model(model: nn.Module, batch: Mapping[str, Tensor]) -> Any:
    """Return `model`'s output for a `chat_sft` batch. Its `.loss` is the mean over the labelled tokens."""
    return model(**model_inputs(model, batch))


def _by_positions(positions: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    return {"position_ids": positions, "use_cache": False}


def _by_mask(positions: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    # Floats, because eager attention adds the mask to its scores, and a bool one would hide nothing.
    items = (positions == 0).cumsum(1)
    visible = (items[:, None, :, None] == items[:, None, None, :]).tril()
    mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
    return _by_positions(positions, dtype) | {"attention_mask": mask}


def _find_method(model: nn.Module, ids: Tensor, dtype: torch.dtype) -> Method:
    slots = torch.arange(8, device=ids.device)[None]

    def second_half(row: Tensor, **inputs: Any) -> Tensor:
        logits: Tensor = model(input_ids=row, **inputs)["logits"]
        return logits[:, -4:].float()

    def influence(inputs: dict[str, Any]) -> float:
        """Return how far changing a row's first half moves the logits of its second."""
        changed = torch.where(slots < 4, 9 - slots, slots + 1)
        return float((second_half(slots + 1, **inputs) - second_half(changed, **inputs)).abs().max())

    modes = {module: module.training for module in model.modules()}
    # Routing among experts adds rounding noise. Any other trace is a leak, which training would enlarge,
    # and so is any trace in a model that convolves along the row.
    has_experts = any(re.search("Expert|Moe", type(module).__name__) for module in modes)
    noise = 0.005 if has_experts and not any(isinstance(module, nn.Conv1d) for module in modes) else 0
    cause = "one item changes the outputs for another"
    try:
        model.eval()
        with torch.no_grad():
            limit, alone = (
                noise * influence({"use_cache": False}),
                second_half(slots[:, 4:] + 1, use_cache=False),
            )
            for method in (_by_positions, _by_mask):
                inputs = method(slots % 4, dtype)
                try:
                    if influence(inputs) <= limit:
                        if (second_half(slots + 1, **inputs) - alone).abs().max() <= alone.abs().max() / 10:
                            return method
                        cause = "it does not restart its positions with position_ids"
                except (TypeError, ValueError, RuntimeError, IndexError) as error:
                    cause = f"it takes neither position_ids nor a 4-D mask for that ({error})"
    finally:
        for module, training in modes.items():
            module.training = training
    raise ConfigError(
        f'{type(model).__name__} cannot keep packed items apart: {cause}. Set packing = "none".'
    )
