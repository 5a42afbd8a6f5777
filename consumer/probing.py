"""Find out what a transformers model does by calling it, since that varies by architecture and release."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..common.format.meta import IGNORE_INDEX

_takes_shifted: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def unwrapped(model: nn.Module) -> Any:
    """Return the transformers model inside a wrapper, such as DDP."""
    return next((part for part in model.modules() if hasattr(part, "config")), model)


def config_of(model: nn.Module) -> tuple[Any, torch.dtype]:
    """Return the config of its text model, if it has one, and the type of its weights."""
    config: Any = getattr(inner := unwrapped(model), "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    return config, getattr(inner, "dtype", torch.float32)


def causal_labels(model: nn.Module, y: Tensor) -> dict[str, Tensor]:
    """Return the arguments with which a causal model's own loss is on `y`, which is one token ahead.

    The model shifts `labels` itself, and so loses each row's last target, unless it heeds `shift_labels`.
    """

    def loss(label: int) -> Tensor:
        ids = torch.arange(5, 9).to(y)[None]
        shifted = torch.full_like(ids, label)
        return torch.as_tensor(model(input_ids=ids, labels=ids, shift_labels=shifted)["loss"])

    if model not in _takes_shifted:
        try:
            with probing(model):
                _takes_shifted[model] = not torch.equal(loss(1), loss(2))
        except (TypeError, ValueError, LookupError):
            _takes_shifted[model] = False
    labels = {"labels": nn.functional.pad(y[:, :-1], (1, 0), value=IGNORE_INDEX)}
    return labels | ({"shift_labels": y} if _takes_shifted[model] else {})


def heeds_count(model: nn.Module) -> bool:
    """Say whether a model divides its loss by `num_items_in_batch`. BERT and T5 take it and ignore it."""
    ids = torch.arange(5, 9, device=next(model.parameters()).device)[None]
    try:
        with probing(model):
            losses = [model(input_ids=ids, labels=0 * ids, num_items_in_batch=n)["loss"] for n in (1, 2)]
    except (TypeError, ValueError, LookupError, RuntimeError):
        return True  # As the Trainer assumes.
    return not torch.equal(*losses)


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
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
