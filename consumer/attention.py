"""Which tokens may see which, in packed rows and in diffusion, and how to tell a transformers model."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..common.errors import ConfigError
from .probing import config_of, probing

_needs_mask: WeakKeyDictionary[nn.Module, dict[object, bool]] = WeakKeyDictionary()


def within_items(positions: Tensor, *, causal: bool) -> Tensor:
    """Return (rows, 1, T, T): true where a query may see a key. `positions` restart at each item."""
    items = (positions == 0).cumsum(1)
    visible = items[:, None, :, None] == items[:, None, None, :]
    return visible.tril() if causal else visible


def in_blocks(
    x: Tensor, y: Tensor, lengths: Tensor | None, block_length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ids, the positions and the mask with which all of a row's blocks are trained at once.

    As in BD3-LM, the masked row is followed by the clean one. Each block of either sees itself and the
    clean blocks before it. The first half of the output has the predictions.
    """
    slots = torch.arange(2 * x.shape[1], device=x.device)
    positions, is_clean = slots % x.shape[1], slots >= x.shape[1]
    lead = positions[:, None] // block_length - positions // block_length
    visible = ((lead > 0) & is_clean) | ((lead == 0) & (is_clean[:, None] == is_clean))
    visible = visible.expand(len(x), 1, -1, -1)
    if lengths is not None:  # Padding sees itself, since to see nothing can give NaN.
        visible = visible & ((positions < lengths[:, None, None, None]) | (slots[:, None] == slots))
    return torch.cat([x, torch.where(y < 0, x, y)], 1), positions.expand(len(x), -1), visible


def as_attention_mask(visible: Tensor, positions: Tensor, model: nn.Module, *, causal: bool) -> Any:
    """A 4-D mask replaces the model's own, so it has to repeat that one's sliding window."""
    config, dtype = config_of(model)

    def additive(seen: Tensor) -> Tensor:
        # Floats, because eager attention adds the mask to its scores, and a bool one would hide nothing.
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)

    window, layers = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if not window or (layers and "sliding_attention" not in layers):
        return additive(visible)
    near = additive(
        visible & ((positions[:, None, :, None] - positions[:, None, None, :]).abs() <= window - causal)
    )
    return {"full_attention": additive(visible), "sliding_attention": near} if layers else near


def diffusion_inputs(
    model: nn.Module, batch: Mapping[str, Tensor], block_length: int | None = None
) -> dict[str, Any]:
    """Return the keyword arguments with which a transformers model denoises a masked batch.

        logits = model(**diffusion_inputs(model, batch, data.meta.get("block_length"))).logits
        loss = diffusion_loss(logits[:, : batch["x"].shape[1]], batch)

    A causal model is given a mask that lets it see later tokens. With blocks, the rows are twice as long.

    Raises:
        ConfigError: If a probe shows that the model does not attend as it must.
    """
    known, case = (
        _needs_mask.setdefault(model, {}),
        getattr(config_of(model)[0], "_attn_implementation", None),
    )
    if (case, not block_length) not in known:
        with probing(model):
            known[case, not block_length] = _probe(model, batch["x"], bool(block_length))
    return _inputs(model, batch, block_length, known[case, not block_length])


def _inputs(
    model: nn.Module, batch: Mapping[str, Tensor], block_length: int | None, is_causal: bool
) -> dict[str, Any]:
    x, lengths = batch["x"], batch.get("length")
    slots = torch.arange(x.shape[1], device=x.device).expand_as(x)
    is_text = slots < (x.shape[1] if lengths is None else lengths[:, None])
    if block_length:
        x, slots, visible = in_blocks(x, batch["y"], lengths, block_length)
        inputs: dict[str, Any] = {"input_ids": x, "position_ids": slots}
    elif is_causal:
        inputs, visible = {"input_ids": x}, is_text[:, None, None].expand(-1, 1, x.shape[1], -1)
    else:
        return {"input_ids": x} | ({} if lengths is None else {"attention_mask": is_text.long()})
    inputs["attention_mask"] = as_attention_mask(visible, slots, model, causal=is_causal)
    return inputs | ({"use_cache": False} if is_causal else {})


def _probe(model: nn.Module, like: Tensor, has_blocks: bool) -> bool:
    """Return whether the model is causal by itself. The rows have three blocks of two tokens."""
    row = torch.arange(5, 11).to(like)[None]

    def logits(**inputs: Any) -> Tensor:
        return torch.as_tensor(model(**inputs)["logits"])

    def middle(x: int | None = None, y: int | None = None) -> Tensor:
        """Return the output at the middle block's start, after a change to one input or clean token."""
        batch = {"x": row.clone(), "y": row.clone()}
        for name, place in (("x", x), ("y", y)):
            batch[name][0, [] if place is None else [place]] += 10
        return logits(**_inputs(model, batch, 2 * has_blocks, is_causal))[0, 2]

    plain = logits(input_ids=row)
    is_causal = torch.equal(plain[0, 2], logits(input_ids=row + 10 * (row > 7))[0, 2])
    try:
        usual = middle()
        cause = "it cannot see later tokens" * torch.equal(usual, middle(x=3))
        if has_blocks and not all(torch.equal(usual, middle(y=place)) for place in (2, 3, 4)):
            cause = "it sees clean tokens that it is to predict"
        elif has_blocks and not torch.equal(plain, logits(input_ids=row, position_ids=row - 5)):
            cause = "it does not count positions from 0"
        elif has_blocks and torch.equal(plain, logits(input_ids=row, position_ids=row * 0)):
            cause = "it ignores position_ids"
    except (TypeError, ValueError, RuntimeError, LookupError, AttributeError, AssertionError) as error:
        cause = f"it takes no 4-D attention mask ({error})"
    if cause:
        remedy = "of another architecture" if "position" in cause else 'with attn_implementation="sdpa"'
        raise ConfigError(
            f"{type(model).__name__} cannot be trained by {'block ' * has_blocks}diffusion: {cause}. Use a "
            f"transformer {remedy}."
        )
    return is_causal
