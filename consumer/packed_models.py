"""Call a Hugging Face model on packed rows so that each item gets the outputs that it would get alone.

`model(**batch)` is not enough: with its default cache, with any 2-D attention mask, or with flash attention
on several rows, transformers ignores where `position_ids` restart, and says nothing. What works differs
between architectures and releases, so each model is probed on rows made to show a leak. That costs a few
forward passes, once for each shape of batch.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..common.errors import ConfigError
from .attention import as_attention_mask, within_items
from .probing import causal_labels, config_of, probing, unwrapped

Method = Callable[[Tensor, nn.Module], dict[str, Any]]
"""From `position_ids` and the model to the arguments that keep items apart."""

FIRST_ITEM = 5
"""Tokens in the first item of a probe's row: odd, so that the second lines up with no block of a model's.
The second fills the row, so that local attention shows."""

_proven: WeakKeyDictionary[nn.Module, dict[object, Method]] = WeakKeyDictionary()


def model_inputs(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the keyword arguments for `model`, from a `chat_sft` batch or one of packed documents.

    Args:
        model: A transformers model whose output has `logits`, or a wrapper of one, such as DDP.
        batch: `input_ids` of shape (rows, T), with `position_ids` that restart at each item or else an
            `attention_mask`, and optionally `labels`. Packed documents have `x` and `y` in their place.

    Raises:
        ConfigError: If the model cannot keep packed items apart, as a recurrent one cannot.
    """
    inputs: dict[str, Any] = {key: batch[key] for key in ("input_ids", "labels") if key in batch}
    if "input_ids" not in batch and "position_ids" in batch:
        inputs = {"input_ids": batch["x"]} | (causal_labels(model, batch["y"]) if "y" in batch else {})
    if "position_ids" not in batch:
        return inputs | {"attention_mask": batch["attention_mask"], "use_cache": False}
    (config, dtype), known = config_of(model), _proven.setdefault(model, {})
    case = (getattr(config, "_attn_implementation", None), dtype, inputs["input_ids"].shape)
    if case not in known:
        with probing(model):
            selects = "logits_to_keep" in inspect.signature(unwrapped(model).forward).parameters
            known[case] = _find_method(model, config, dtype, inputs["input_ids"], selects)
    return inputs | known[case](batch["position_ids"], model)


def call_model(model: nn.Module, batch: Mapping[str, Tensor], *, loss: bool = True) -> Any:
    """Return `model`'s output for chats or packed documents. Its `.loss` is the mean over the labels.

    Without `loss` the model is not given the labels, which saves it two copies of its logits.
    """
    return model(
        **model_inputs(model, {k: v for k, v in batch.items() if loss or k not in ("labels", "y")})
    )


def _by_positions(positions: Tensor, model: nn.Module) -> dict[str, Any]:
    return {"position_ids": positions, "use_cache": False}


def _by_lengths(positions: Tensor, model: nn.Module) -> dict[str, Any]:
    """Flash attention takes the batch as one run of items. A row's padding is an item too."""
    starts = (positions == 0).flatten().nonzero()[:, 0]
    bounds = nn.functional.pad(starts, (0, 1), value=positions.numel()).int()
    longest = int(bounds.diff().max())
    lengths = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    return _by_positions(positions, model) | lengths | {"max_length_q": longest, "max_length_k": longest}


def _by_mask(positions: Tensor, model: nn.Module, *, causal: bool) -> dict[str, Any]:
    mask = as_attention_mask(within_items(positions, causal=causal), positions, model, causal=causal)
    return _by_positions(positions, model) | {"attention_mask": mask}


def _find_method(model: nn.Module, config: Any, dtype: torch.dtype, ids: Tensor, selects: bool) -> Method:
    """Return the cheapest method under which a row's second item equals that item alone.

    `selects` says that the model can compute its head at a few places, which spares the probe most memory.
    """
    rows, size = len(ids), max(ids.shape[1] - FIRST_ITEM, FIRST_ITEM)
    slots = torch.arange(size, device=ids.device)
    places = torch.cat([slots[:4], slots[-4:]])

    def logits(row: Tensor, at: Tensor, **inputs: Any) -> Tensor:
        if selects:
            return torch.as_tensor(model(input_ids=row, logits_to_keep=at, **inputs)["logits"]).float()
        return torch.as_tensor(model(input_ids=row, **inputs)["logits"])[:, at].float()

    # Random, since every window of a repeating text would look alike.
    item = torch.randint(5, 25, (1, size), generator=torch.Generator().manual_seed(0), device="cpu").to(ids)
    first = item[:, :FIRST_ITEM]
    one, other = (torch.cat([start, item], 1).repeat(rows, 1) for start in (first + 1, first + 2))
    positions = torch.cat([slots[:FIRST_ITEM], slots]).repeat(rows, 1)
    alone = logits(item, places, use_cache=False)
    # Under autocast only the values tell that they were computed in 16 bits.
    is_rough = dtype.itemsize < 4 or any((alone.to(h) == alone).all() for h in (torch.bfloat16, torch.half))

    def briefly(ending: int, **inputs: Any) -> Tensor:
        """Return the outputs for the first item, with another text after it for each `ending`."""
        row = torch.cat([first, first + ending], 1)
        return logits(row, slots[:FIRST_ITEM], use_cache=False, **inputs)

    plain, counted = briefly(1), torch.arange(2 * FIRST_ITEM, device=ids.device)[None]
    methods: list[Method] = [_by_lengths, _by_positions]
    if "flash" not in str(getattr(config, "_attn_implementation", None)):
        causal = torch.equal(plain, briefly(2))
        methods = [_by_positions, partial(_by_mask, causal=causal)]
    cause = "one item changes the outputs for another"
    for method in methods:
        inputs = method(positions, model)
        try:
            packed = logits(one, places + FIRST_ITEM, **inputs)
            # Any trace at all is a leak, which training would enlarge.
            if torch.equal(packed, logits(other, places + FIRST_ITEM, **inputs)):
                # Rounding excuses a difference only in a model that reads positions as they are meant.
                counts_from_0 = torch.equal(plain, briefly(1, position_ids=counted))
                heeds_them = not torch.equal(plain, briefly(1, position_ids=counted * 0))
                tolerance = alone.abs().max() * (0.1 if is_rough and heeds_them else 0.01)
                if counts_from_0 and (packed - alone).abs().max() <= tolerance:
                    return method
                cause = "an item's outputs depend on its place in the row"
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, RuntimeError, LookupError, AttributeError, AssertionError) as error:
            cause = f"it takes no argument that does so ({error})"
    raise ConfigError(
        f'{type(model).__name__} cannot keep packed items apart: {cause}. Set packing = "none".'
    )
