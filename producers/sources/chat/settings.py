"""The settings of `chat_sft` and `chat_dpo`."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from ....common.config import suggest
from ....packing.plan import TooLong
from ..files import SomeSources
from ..settings import OWN_TOKENIZERS, FileSettings
from .fields import MESSAGE_FIELDS, RECORD_FIELDS


class ChatSettings(FileSettings):
    more_columns: ClassVar[tuple[str, ...]] = ()

    block_size: int = Field(1024, ge=2, description="Tokens in a row.")
    corpus: SomeSources = Field(description="Files of records, named as for any corpus.")
    tokenizer: str = Field(description="A Hugging Face name, or a tokenizer.json or its folder.")
    chat_template: Path | None = Field(None, description="A Jinja file. By default, the tokenizer's own.")
    packing: Literal["none", "greedy", "best_fit"] = Field("best_fit", description="How chats share rows.")
    repack: bool = Field(False, description="Give chats other neighbours in each epoch of train.")
    train_on: Literal["all", "last", "each"] = Field(
        "all", description="Which assistant turns carry a loss. `each` makes a chat of its own for each."
    )
    too_long: TooLong = Field("truncate", description="What happens to a chat that is longer than a row.")
    columns: dict[str, str | list[str]] = Field(
        {}, description='Other names for fields, as `prompt = "ask"`, and in `ignore` those to do without.'
    )
    template_arguments: dict[str, Any] = Field(
        {}, description="Variables for the template, such as `enable_thinking`. A record's own come first."
    )
    bad_records: Literal["error", "skip"] = Field(
        "error", description="What happens to a record that cannot be read or rendered."
    )
    allow_unprinted: bool = Field(
        False, description="Train on chats whose tools, reasoning or words the template leaves out."
    )

    @field_validator("columns")
    @classmethod
    def _check_columns(cls, columns: dict[str, Any]) -> dict[str, Any]:
        known = [*RECORD_FIELDS, *cls.more_columns, *MESSAGE_FIELDS, "ignore"]
        for ours, own in columns.items():
            if ours not in known:
                raise ValueError(
                    f'{ours!r} is no field of a chat. Write ours = "yours". {suggest(ours, known)}'
                )
            if ours != "ignore" and not isinstance(own, str):
                raise ValueError(f"{ours} takes the name of one field, not {own!r}")
        return columns

    @model_validator(mode="after")
    def _check_tokenizer(self) -> Self:
        if self.tokenizer in OWN_TOKENIZERS:
            raise ValueError("chats need a Hugging Face tokenizer, usually the model's own")
        if self.repack and self.packing == "none":
            raise ValueError('repack has no effect with packing = "none"')
        return self
