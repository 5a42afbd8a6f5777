"""What both trainers do for a Hugging Face model that learns from a teacher."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ..common.extras import require
from ..common.format.text import check_vocabulary


def prepare_student(model: Any, meta: Mapping[str, Any]) -> None:
    """Check a transformers model against a stream that has a teacher. For DPO, turn its dropout off.

    Raises:
        ConfigError: If it was pretrained with another vocabulary.
    """
    if meta["training_type"] == "DPO":
        for module in model.modules():
            rates = [
                name for name, value in vars(module).items() if type(value) is float and "drop" in name
            ]
            vars(module).update(dict.fromkeys([*rates, *["p"] * isinstance(module, nn.Dropout)], 0.0))
    if name := getattr(model, "name_or_path", ""):
        tokens = {}
        with suppress(Exception):  # It has no tokenizer here, which fails in many ways.
            load = require("transformers", "hf").AutoTokenizer.from_pretrained
            tokenizer = load(name, local_files_only=True, trust_remote_code=False)
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
                tokens = {number: token for token, number in tokenizer.get_vocab().items()}
        check_vocabulary(f"the student {name}", tokens, model.config.get_text_config().vocab_size, meta)


def router_loss(model: Any, output: Any) -> Tensor | float:
    """Return what a mixture of experts adds to its own loss to keep them balanced, or else 0."""
    if (loss := output.get("aux_loss")) is None:
        return 0.0
    weighted: Tensor = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0) * loss.mean()
    return weighted
