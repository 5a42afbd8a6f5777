"""Fine-tune a Hugging Face causal model on the replies in chats."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...common.errors import ConfigError
from ...common.extras import require
from ...consumer import Batch, TextCodec, call_model, prepare_student, router_loss
from ..settings import TrainSettings
from .base import QUESTION, Sampling, Sums, Task, total


class ChatTask(Task):
    needs_meta = ("vocab_size", "tokenizer_name", "tokenizer_options", "prompt_format", "stop_token_ids")
    needs_fields = ("inputs", "labels")
    shape_keys = ("model",)

    def __init__(self, meta: Mapping[str, Any], settings: TrainSettings) -> None:
        super().__init__(meta, settings)
        name, transformers = settings.model or meta["tokenizer_name"], require("transformers", "hf")
        transformers.utils.logging.disable_progress_bar()
        try:
            load = transformers.AutoModelForCausalLM.from_pretrained
            self.model = load(name, dtype=torch.float32, trust_remote_code=False).train()
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"cannot load the model {name}: {cause} Name one with train.model.") from None
        if (known := self.model.get_input_embeddings().num_embeddings) < meta["vocab_size"]:
            raise ConfigError(
                f"{name} knows {known:,} tokens, but the stream's tokenizer has {meta['vocab_size']:,}. "
                "Use the model's own tokenizer."
            )
        if (longest := getattr(self.model.config, "max_position_embeddings", None)) and (
            longest < meta["block_size"]
        ):
            raise ConfigError(f"{name} takes up to {longest:,} tokens. Lower block_size to that.")
        if self.has_teacher:
            prepare_student(self.model, meta)

    def prepare(self, batch: Batch) -> Batch:
        batch = super().prepare(batch)
        return batch | {"input_ids": batch["inputs"]}

    def forward(self, batch: Batch) -> Tensor:
        if self.has_teacher:
            output = call_model(self.model, batch, loss=False)
            losses = self.distilled(output.logits, batch)
            return self.mean_loss(losses, batch["labels"][:, 1:]) + router_loss(self.model, output)
        loss: Tensor = call_model(self.model, batch).loss
        return loss

    def measure(self, batch: Batch) -> Sums:
        logits, labels = call_model(self.model, batch, loss=False).logits[:, :-1], batch["labels"][:, 1:]
        scored = labels != self.ignore_index
        losses = F.cross_entropy(logits[scored].float(), labels[scored], reduction="none")
        losses = losses.new_zeros(labels.shape).masked_scatter(scored, losses)
        return {"val_loss": total(losses, scored)} | self.by_group(batch, losses, scored)

    def export(self, folder: Path) -> None:
        backend = require("tokenizers", "hf").Tokenizer.from_str(self.meta["tokenizer_json"])
        wrap = require("transformers", "hf").PreTrainedTokenizerFast
        for part in (self.model, wrap(tokenizer_object=backend, **self.meta["tokenizer_options"])):
            part.save_pretrained(folder / "model")

    def write(self, codec: TextCodec, sampling: Sampling, rng: torch.Generator) -> str:
        """Answer the prompt."""
        question = sampling.prompt or QUESTION
        ids = codec.encode(question.join(self.meta["prompt_format"]), control_tokens=True)
        prompt, stops = torch.tensor([ids], device=self.device), self.meta["stop_token_ids"]
        drawing = {"do_sample": True, "temperature": sampling.temperature}
        torch.manual_seed(sampling.seed)
        (row,) = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max(min(sampling.length, self.meta["block_size"] - len(ids)), 1),
            eos_token_id=stops or None,
            pad_token_id=self.meta["pad_token_id"],
            **drawing if sampling.temperature else {"do_sample": False},
        )
        reply = [token for token in row[len(ids) :].tolist() if token not in stops]
        return f"{question}\n{codec.decode(reply)}"
