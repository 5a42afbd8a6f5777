"""`CorpusProvider`: the base of providers that read text."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from numpy.typing import NDArray

from ...common.errors import CorpusError
from ..base import DataProviderBase
from ..masking import IGNORE_INDEX
from .cache import Corpus, describe_files, open_corpus
from .format_1 import format_1_contents
from .leaks import Documents
from .prepare import Shape
from .settings import CorpusSettings, FileSettings
from .sources import split_files


def file_contents(config: FileSettings, chosen_format: str = "auto") -> dict[str, str]:
    """Return the settings that name files, by those files' content."""
    files, _ = split_files(config.corpus, config.val_corpus, chosen_format)
    contents = {"corpus": describe_files(files["train"], chosen_format)}
    contents |= {"val_corpus": describe_files(files["val"], chosen_format)} if files["val"] else {}
    return contents | {"tokenizer": config.tokenizer_content()}


class CorpusProvider(DataProviderBase):
    """Has the corpus settings, and gives `self.corpus` and the vocabulary's part of `meta.pkl`."""

    class Config(CorpusSettings):
        pass

    config: Config

    needs_tokens: ClassVar[tuple[str, ...]] = ()
    """Roles, such as "mask" and "pad", that get an id of their own if the tokenizer has none."""

    @classmethod
    def content_settings(cls, config: Any) -> dict[str, Any]:
        return super().content_settings(config) | file_contents(config, config.corpus_format)

    @classmethod
    def format_1_settings(cls, config: Any) -> Mapping[str, Any]:
        return format_1_contents(config, config.corpus_format)

    @property
    def prepared_documents(self) -> Documents:
        """What a mixture compares with its other sources."""
        return self.corpus.documents

    @cached_property
    def corpus(self) -> Corpus:
        return open_corpus(self.config, Shape(joined=True), self.needs_tokens)

    def tokens_of(self, split: str, at_least: int = 1) -> NDArray[Any]:
        """Return a split's token ids as one read-only run, unsigned and as narrow as they fit."""
        tokens = self.corpus.splits[split].run
        if len(tokens) < at_least:
            raise CorpusError(
                f"the {split} split has {len(tokens):,} tokens, but block_size = "
                f"{self.config.block_size:,} needs {at_least:,}. Use a longer corpus or a smaller "
                "block_size, or change val_fraction."
            )
        return tokens

    def build_meta(self) -> dict[str, Any]:
        sizes = {split: len(text.run) for split, text in self.corpus.splits.items()}
        return self.corpus.vocabulary.meta() | {
            "ignore_index": IGNORE_INDEX,
            "corpus_tokens": sizes,
            "left_out_of_train": self.corpus.leak.counts,
        }
