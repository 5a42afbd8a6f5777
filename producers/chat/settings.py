"""The settings of `chat_sft`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from ...packing.plan import TooLong
from ..corpus.settings import OWN_TOKENIZERS, FileSettings
from ..corpus.sources import SomeSources


class ChatSettings(FileSettings):
    block_size: int = Field(1024, ge=2, description="Tokens in a row.")
    corpus: SomeSources = Field(description="JSON, JSON Lines or Parquet files, named as for any corpus.")
    tokenizer: str = Field(description="A Hugging Face name, or a tokenizer.json or its folder.")
    chat_template: Path | None = Field(None, description="A Jinja file. By default, the tokenizer's own.")
    packing: Literal["none", "greedy", "best_fit"] = Field("best_fit", description="How chats share rows.")
    train_on: Literal["all", "last"] = Field("all", description="Which assistant turns carry a loss.")
    too_long: TooLong = Field("truncate", description="What happens to a chat that is longer than a row.")

    @model_validator(mode="after")
    def _check_tokenizer(self) -> Self:
        if self.tokenizer in OWN_TOKENIZERS:
            raise ValueError("chat_sft needs a Hugging Face tokenizer, usually the model's own")
        return self
