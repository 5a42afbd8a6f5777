"""Masked diffusion on the replies in chats, as LLaDA is fine-tuned."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field

from ...common.errors import ConfigError
from .. import steps
from ..base import FileRequest, schema
from ..steps.selection import STRATA
from .char_diffusion import MASK_TOKEN, check_mask
from .chat_sft import ChatSFT


class ChatDiffusion(ChatSFT):
    """A row is one prompt, which is never masked, and its reply, padded with the end token.

    That padding is masked and scored like the reply, which is how the model learns where to stop.
    """

    type_name = "chat_diffusion"
    size_independent = True
    needs_tokens = ("mask",)

    class Config(ChatSFT.Config):
        packing: Literal["none"] = Field("none", description="Each row has one chat.")
        train_on: Literal["each", "last"] = Field(
            "each", description="A row for each assistant turn, or for the last. No later turn is shown."
        )
        mask_token: str | int | None = Field(None, description=MASK_TOKEN)
        strata: int = Field(1, ge=1, le=1 << 20, description=STRATA)

    config: Config

    def setup(self) -> None:
        super().setup()
        if "eos" not in self.corpus.vocabulary.ids:
            raise ConfigError(
                f"chat_diffusion pads with the end token, and {self.config.tokenizer} has none"
            )
        check_mask(self.corpus.vocabulary)
        self._pad_id = self.corpus.vocabulary.ids["eos"]

    def build_meta(self) -> dict[str, Any]:
        row = ("int64", self.config.block_size)
        fields = schema(x=row, y=row, t=("float32",), reply_length=("int64",))
        return super().build_meta() | {"training_type": "MLM", "batch_schema": fields}

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        request.accept_controls()
        text, width, rng = self.text_of(request.split), self.config.block_size, steps.row_rng(request)
        chats = steps.pack(text, *self.choose_rows(request), self._pad_id)
        assert chats.trainable is not None
        # A newline that the template prints after the reply would give its length away.
        ends = width - chats.trainable[:, ::-1].argmax(1)
        is_padding = np.arange(width, dtype=np.int32) >= ends[:, None].astype(np.int32)
        np.putmask(chats.tokens, is_padding, self._pad_id)
        maskable, numbers = chats.trainable | is_padding, request.first_row + np.arange(request.rows)
        rows = steps.Rows(chats.tokens, np.full(request.rows, width), maskable, numbers=numbers)
        rows = steps.select(rows, steps.Diffusion(strata=self.config.strata), rng, text.vocabulary)
        fields = {"x": steps.corrupt(rows, rng, text.vocabulary), "y": steps.label(rows)}
        return fields | {"t": rows.t, "reply_length": maskable.view(np.uint8).sum(1, np.int32)}
