"""Call a Hugging Face model on packed rows so that each item gets the outputs that it would get alone.

`model(**batch)` is not enough: with its default cache, with any 2-D attention mask, or with flash attention
on several rows, transformers ignores where `position_ids` restart, and says nothing. What works differs
between architectures and releases, so each model is probed on rows made to show a leak. That costs a few
forward passes, once for each shape of batch.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..common.errors import ConfigError

Method = Callable[[Tensor], dict[str, Any]]
"""From `position_ids` to the arguments that keep items apart."""

FIRST_ITEM = 5
"""Tokens in the first item of a probe's row: odd, so that the second lines up with no block of a model's.
The second fills the row, so that local attention shows."""

_proven: WeakKeyDictionary[nn.Module, dict[object, Method]] = WeakKeyDictionary()


def model_inputs(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the keyword arguments for `model`, from a `chat_sft` batch, packed or not.

    Args:
        model: A transformers model whose output has `logits`, or a wrapper of one, such as DDP.
        batch: `input_ids` of shape (rows, T), with `position_ids` that restart at each item or else an
            `attention_mask`, and optionally `labels`.

    Raises:
        ConfigError: If the model cannot keep packed items apart, as a recurrent one cannot.
    """
    inputs: dict[str, Any] = {key: batch[key] for key in ("input_ids", "labels") if key in batch}
    if "position_ids" not in batch:
        return inputs | {"attention_mask": batch["attention_mask"], "use_cache": False}
    inner: Any = next((part for part in model.modules() if hasattr(part, "config")), model)
    config: Any = getattr(inner, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    dtype, known = getattr(inner, "dtype", torch.float32), _proven.setdefault(model, {})
    case = (getattr(config, "_attn_implementation", None), dtype, batch["input_ids"].shape)
    if case not in known:
        with _probing(model):
            selects = "logits_to_keep" in inspect.signature(inner.forward).parameters
            known[case] = _find_method(model, config, dtype, batch["input_ids"], selects)
    return inputs | known[case](batch["position_ids"])


def call_model(model: nn.Module, batch: Mapping[str, Tensor], *, loss: bool = True) -> Any:
    """Return `model`'s output for a batch of chats. Its `.loss` is the mean over the labelled tokens.

    Without `loss` the model is not given the labels, which saves it two copies of its logits.
    """
    return model(**model_inputs(model, {k: v for k, v in batch.items() if loss or k != "labels"}))


def _by_positions(positions: Tensor) -> dict[str, Any]:
    return {"position_ids": positions, "use_cache": False}


def _by_lengths(positions: Tensor) -> dict[str, Any]:
    """Flash attention takes the batch as one run of items. A row's padding is an item too."""
    starts = (positions == 0).flatten().nonzero()[:, 0]
    bounds = nn.functional.pad(starts, (0, 1), value=positions.numel()).int()
    longest = int(bounds.diff().max())
    lengths = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    return _by_positions(positions) | lengths | {"max_length_q": longest, "max_length_k": longest}


def _by_mask(positions: Tensor, *, config: Any, dtype: torch.dtype, causal: bool) -> dict[str, Any]:
    """A 4-D mask replaces the model's own, so it has to repeat that one's direction and window."""

    def additive(visible: Tensor) -> Tensor:
        # Floats, because eager attention adds the mask to its scores, and a bool one would hide nothing.
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)

    items = (positions == 0).cumsum(1)
    visible = items[:, None, :, None] == items[:, None, None, :]
    visible = visible.tril() if causal else visible
    window, layers = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    mask: Any
    if not window or (layers and "sliding_attention" not in layers):
        mask = additive(visible)
    else:
        mask = additive(visible.triu(1 - window) if causal else visible.triu(-window).tril(window))
        mask = {"full_attention": additive(visible), "sliding_attention": mask} if layers else mask
    return _by_positions(positions) | {"attention_mask": mask}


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
        methods = [_by_positions, partial(_by_mask, config=config, dtype=dtype, causal=causal)]
    cause = "one item changes the outputs for another"
    for method in methods:
        inputs = method(positions)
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


@contextmanager
def _probing(model: nn.Module) -> Iterator[None]:
    """Make the model's arithmetic repeatable while the block runs: no dropout, and silent experts.

    An expert works on each token alone, so it cannot leak. But its rounding depends on how many other
    tokens were routed to it, which would look like a leak.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Lest the hooks be compiled in.
        for name, module in model.named_modules():
            stack.callback(setattr, module, "training", module.training)
            if "experts" in name.split(".")[-2:] and "attention" not in name and "attn" not in name:
                stack.enter_context(module.register_forward_hook(_silence))
        model.eval()
        yield


def _silence(module: nn.Module, arguments: Any, output: Any) -> Any:
    return torch.zeros_like(output) if isinstance(output, Tensor) else output
