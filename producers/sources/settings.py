"""The settings that say where a corpus is and how to read it."""

import codecs
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, ValidationInfo, field_validator, model_validator

from ...common.config import folder_of, locate
from ...common.format.memory import MAX_FILE_BYTES
from ...common.protocol.directory import SPLITS, check_split
from ..base import DataProviderBase
from ..fingerprint import NOT_CONTENT
from .files import Listing, SomeSources, Sources, list_files
from .hub import as_loaded, files_hash, tokenizer_path
from .leaks import Leak
from .named import PYTHON_DOCS
from .readers import Reading

OWN_TOKENIZERS = ("chars", "bytes")


class FileSettings(DataProviderBase.Config):
    """What every provider that reads files has."""

    corpus: SomeSources = Field(
        (PYTHON_DOCS,), description="A name, a file, a directory, a glob, an address, or a list of them."
    )
    val_corpus: Sources = Field((), description="A separate corpus for validation.")
    val_fraction: float = Field(
        0.1, ge=0, lt=1, description="Share held out for validation, without a val_corpus. 0 for no val."
    )
    splits: Annotated[dict[str, SomeSources], NOT_CONTENT] = Field(
        {}, description='More splits, each with files of its own, as in `test = "test.jsonl"`.'
    )
    tokenizer: str = Field(
        "chars", description="`chars`, `bytes`, a Hugging Face name, or a tokenizer.json or its folder."
    )
    tokenizer_revision: Annotated[str, NOT_CONTENT] = Field(
        "", description="A commit, tag or branch of a tokenizer on the hub. By default, its main branch."
    )
    encoding: str = Field("utf-8", description="Of text, JSON and CSV files.")
    csv_quotes: bool = Field(True, description="False if a quote in a CSV or TSV file is ordinary text.")

    _leak: Leak | None = None
    """Set by a mixture, whose sources must also keep clear of each other's validation text."""

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _locate_tokenizer(cls, name: Any, info: ValidationInfo) -> Any:
        if isinstance(name, Path) or (isinstance(name, str) and name and name not in OWN_TOKENIZERS):
            path = locate(name, folder_of(info))
            if path.exists() or path.suffix == ".json" or str(name).startswith((".", "~", "/")):
                return str(path)
        return name

    @field_validator("splits")
    @classmethod
    def _check_splits(cls, splits: dict[str, Any]) -> dict[str, Any]:
        if set(map(check_split, splits)) & set(SPLITS):
            raise ValueError("name the files of train and val with corpus and val_corpus")
        return dict(sorted(splits.items()))

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding that Python knows") from None
        return codecs.lookup(encoding).name.removesuffix("-sig")

    @model_validator(mode="after")
    def _check_validation(self) -> Self:
        if self.val_corpus and "val_fraction" in self.model_fields_set:
            raise ValueError("val_fraction has no effect beside val_corpus; remove one")
        if self.tokenizer_revision and (
            self.tokenizer in OWN_TOKENIZERS or Path(self.tokenizer).is_absolute()
        ):
            raise ValueError(
                "tokenizer_revision has an effect only on a tokenizer that is named on the hub"
            )
        return self

    @model_validator(mode="after")
    def _check_file_size(self) -> Self:
        if (tokens := self.rows_per_file * self.block_size) > MAX_FILE_BYTES:
            raise ValueError(
                f"batches_per_file * batch_size * block_size is {tokens:,} tokens, and a queue "
                f"file holds at most {MAX_FILE_BYTES:,} bytes; lower batches_per_file"
            )
        return self

    @property
    def split_sources(self) -> dict[str, tuple[str, ...]]:
        """What names the files of each split that has its own."""
        return {"train": self.corpus} | ({"val": self.val_corpus} if self.val_corpus else {}) | self.splits

    @property
    def held_out_share(self) -> float:
        """How much of `corpus` becomes `val`."""
        return 0 if self.val_corpus else self.val_fraction

    @property
    def reading(self) -> Reading:
        return Reading(encoding=self.encoding, csv_quotes=self.csv_quotes)

    def list_files(self) -> Listing:
        return list_files(self.split_sources, self.reading)

    @property
    def tokenizer_path(self) -> Path:
        """The file or folder of a Hugging Face tokenizer, which is fetched if need be."""
        return tokenizer_path(self.tokenizer, self.tokenizer_revision)

    def tokenizer_content(self, *, format_1: bool = False) -> str:
        """Return what stands for the tokenizer in a stream's settings."""
        own = self.tokenizer in OWN_TOKENIZERS
        return self.tokenizer if own else f"content {files_hash(self.tokenizer_path, format_1=format_1)}"

    def tokenizer_as_loaded(self) -> str:
        """Return what stands for it in the key of a cache entry."""
        return self.tokenizer if self.tokenizer in OWN_TOKENIZERS else as_loaded(self.tokenizer_path)[0]

    @classmethod
    def plain_copy(cls, config: Any) -> Self:
        """Return a subclass's settings as this class, which a worker on another machine can import."""
        copy: Any = cls.model_construct(**{name: getattr(config, name) for name in cls.model_fields})
        return cast(Self, copy)

    def without(self, leak: Leak) -> Self:
        """Return these settings for a provider that is to leave `leak` out of its corpus."""
        copy = self.model_copy()
        copy._leak = leak
        return copy


class CorpusSettings(FileSettings):
    alphabet: str = Field("", description="Characters that `chars` knows even if the corpus lacks them.")
    text_field: str = Field(
        "text", description="The field or column that holds a record's text, or its token ids."
    )
    corpus_format: Literal["auto", "text", "jsonl"] = Field(
        "auto", description="How to read the files. `auto` goes by their extensions."
    )
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = Field(
        None, description="Of a `.bin` file. By default uint16, or uint32 for over 65,536 ids."
    )
    vocab_size: Annotated[int, Field(ge=1, le=2**30)] | None = Field(
        None, description="For a corpus of token ids, in place of `tokenizer`."
    )
    separator: str | int | None = Field(
        None,
        description="The token that ends each document, as text or an id. By default the tokenizer's end "
        'token, or a newline for `chars` and `bytes`. `""` for none.',
    )

    @property
    def reading(self) -> Reading:
        takes_ids = bool(self.vocab_size) or self.tokenizer != "chars"
        return Reading(self.corpus_format, self.encoding, self.text_field, takes_ids, self.csv_quotes)

    @model_validator(mode="after")
    def _check_vocabulary(self) -> Self:
        if self.alphabet and self.tokenizer != "chars":
            raise ValueError('alphabet has an effect only with tokenizer = "chars"')
        if self.vocab_size and self.tokenizer not in OWN_TOKENIZERS:
            raise ValueError("vocab_size has no effect beside a Hugging Face tokenizer; remove one")
        return self
