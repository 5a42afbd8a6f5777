"""Load a Hugging Face model as a teacher, and run its body apart from its head.

The head's input is caught with a hook, which works whatever an architecture calls its parts. So logits are
computed only where they are wanted, and a few positions at a time.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...common.errors import ConfigError
from ...common.extras import require
from ...common.format.text import tokens_of
from .. import worker
from ..sources import hub
from .settings import TeacherSettings

log = logging.getLogger("batchspool")


def text_config(folder: Path) -> Any:
    """Return the model's config, without loading its weights."""
    try:
        config = require("transformers", "hf").AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load the teacher in {folder}: {error}") from None
    if getattr(config, "is_encoder_decoder", False):
        raise ConfigError(f"the teacher in {folder} is an encoder-decoder model, which cannot be one")
    return config.get_text_config()


def tokens_in(folder: Path) -> dict[int, str]:
    """Return a model's tokens by id, or none if it was saved without its tokenizer."""
    return tokens_of(hub.as_loaded(folder)[1].codec) if hub.has_tokenizer(folder) else {}


class FrozenModel:
    """Args:
    is_causal: Whether it is to predict next tokens, or else masked ones.

    Raises:
        ConfigError: If the weights are not those of such a model.
    """

    def __init__(self, settings: TeacherSettings, folder: Path, *, is_causal: bool) -> None:
        transformers, place = require("transformers", "hf"), worker.place
        device = place.device or settings.device or worker.default_device()
        if device != "auto":
            worker.use_device(device)
        if device == "cpu" and place.workers > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // place.workers, 1))
        dtype = "float32" if (settings.dtype, device) == ("auto", "cpu") else settings.dtype
        kind = "a causal language model" if is_causal else "a masked language model"
        loader = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM
        log.info("Loading the teacher %s on %s", settings.model, device)
        transformers.utils.logging.disable_progress_bar()
        try:
            self._model, report = loader.from_pretrained(
                folder, dtype=dtype, device_map=device, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"cannot load the teacher {settings.model} as {kind}: {cause}") from None
        body = f"{self._model.base_model_prefix}."
        missing = [
            k for k in report["missing_keys"] if settings.keep != "hidden_states" or k.startswith(body)
        ]
        if missing:
            raise ConfigError(
                f"the teacher {settings.model} is not {kind}: it lacks {min(missing)}, which would be "
                "random"
            )
        self._model.eval().requires_grad_(False)
        self._options = {"use_cache": False} if is_causal else {}
        self._head = self._model.get_output_embeddings()
        self.device: torch.device = self._model.device
        with torch.inference_mode():
            self._probe(settings.model, is_causal)

    def _probe(self, name: str, is_causal: bool) -> None:
        ids = torch.tensor([[5, 6, 7, 8], [5, 9, 10, 11]], device=self.device)
        whole = self._model(input_ids=ids, **self._options).logits
        rounding = max(4 * torch.finfo(self._model.dtype).eps, 1e-5) * whole[:, 0].abs().max()
        if is_causal and (whole[0, 0] - whole[1, 0]).abs().max() > rounding:
            raise ConfigError(
                f"the teacher {name} sees later tokens, so it would be shown the answers. This stream "
                "needs a causal language model."
            )
        mask = torch.tensor([[1, 1, 0, 0]], device=self.device)
        padded = self._model(input_ids=ids[:1], attention_mask=mask, **self._options)
        alone = self._model(input_ids=ids[:1, :2], **self._options).logits[0]
        # A mask hides padding from attention, but not from a convolution, such as MobileBERT's.
        is_hidden = is_causal or bool((padded.logits[0, :2] - alone).abs().max() <= rounding)
        # With LongRoPE, as in Phi-3, every output depends on the length of the call.
        self.may_pad = is_hidden and '"longrope"' not in self._model.config.to_json_string()
        self.may_trim = is_causal and self.may_pad
        self._one_token, self._is_plain = ids[:1, :1], False
        if (vectors := self.vectors(ids, None)).shape == whole.shape and torch.equal(vectors, whole):
            self._head = None  # The model does not call it, so its vectors are logits already.
        elif self._head:
            self._is_plain = torch.equal(self._head(vectors).to(whole), whole)

    @contextmanager
    def _head_given(self, replacement: Tensor | None) -> Iterator[list[Tensor]]:
        """Yield what the head would have got. It gets `replacement`, or else just one position."""
        caught: list[Tensor] = []

        def swap(module: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            caught.append(arguments[0])
            return arguments[0][:1, :1] if replacement is None else replacement[None], *arguments[1:]

        with ExitStack() as stack:
            if self._head:
                stack.enter_context(self._head.register_forward_pre_hook(swap))
            yield caught

    def vectors(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        """Return the head's input, of shape (items, length, width)."""
        with self._head_given(None) as caught:
            output = self._model(input_ids=ids, attention_mask=mask, **self._options)
        return caught[-1] if caught else output.logits

    def logits(self, vectors: Tensor) -> Tensor:
        """Return float32 logits for some of those, of shape (positions, vocabulary)."""
        if (
            self._is_plain
            and vectors.is_cpu
            and type(self._head) is torch.nn.Linear
            and self._head.bias is None
        ):
            vectors = (self._head.weight @ vectors.T).T  # For few positions, a quarter quicker this way.
        elif self._is_plain:
            vectors = self._head(vectors)
        elif self._head:  # The model scales or caps them, as Gemma does, so they go through its own code.
            with self._head_given(vectors):
                vectors = self._model(input_ids=self._one_token, **self._options).logits[0]
        return vectors.float()

    def hidden_states(self, ids: Tensor, mask: Tensor | None, layers: tuple[int, ...]) -> Tensor:
        """Return those layers' outputs, of shape (items, length, layers, width)."""
        with self._head_given(None):
            output = self._model(
                input_ids=ids, attention_mask=mask, output_hidden_states=True, **self._options
            )
        return torch.stack([output.hidden_states[layer].to(self.device) for layer in layers], 2)
