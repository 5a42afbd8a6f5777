"""A corpus, prepared on first use and then mapped by every worker, and the providers that read one."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ...common.errors import CorpusError
from ...common.format.stream import digest
from ..base import DataProviderBase
from ..steps.masking import IGNORE_INDEX
from .cache import Store, StoreWriter, open_store
from .contents import corpus_hashes
from .files import report_left_out, split_files
from .format_1 import format_1_contents
from .leaks import Documents, Leak, covered_before
from .prepare import Shape, choose_tokenizer, prepare
from .readers import kind_of
from .settings import CorpusSettings, FileSettings
from .vocabulary import Vocabulary

log = logging.getLogger("batchspool")

LAYOUT_VERSION = 2
"""Raise it when the arrays or facts in a cache entry change. Unlike a setting, it changes no stream."""
_READING = {"alphabet", "val_fraction", "encoding", "text_field", "token_dtype", "vocab_size"}


@dataclass(frozen=True)
class Text:
    """One split. The offsets index `tokens`, and the last of each closes the split."""

    tokens: NDArray[Any]
    """Of the whole corpus, unsigned and read-only."""
    documents: NDArray[np.int64]
    lines: NDArray[np.int64]
    """Filled only for providers that align to lines."""

    @property
    def run(self) -> NDArray[Any]:
        """The split's tokens."""
        return self.tokens[self.documents[0] : self.documents[-1]]


class Corpus:
    """A prepared corpus, without any validation text that its train split had."""

    def __init__(self, prepared: Store, settings: CorpusSettings, roles: tuple[str, ...]) -> None:
        self._prepared, self._has_val_corpus = prepared, bool(settings.val_corpus)
        self.leak = settings.leak_in(self.documents)
        if self.leak.counts["tokens"]:
            log.info(self.leak.describe())
        self.store = _without(prepared, self.leak) if len(self.leak.spans) else prepared
        self.vocabulary = Vocabulary(**prepared.facts["vocabulary"]).with_roles(roles)
        self.splits = _splits(self.store)

    @property
    def documents(self) -> Documents:
        """The documents as they were read, leaks and all."""
        store = self._prepared
        spans = {split: sliding_window_view(text.documents, 2) for split, text in _splits(store).items()}
        facts = (store.facts["separator"], self._has_val_corpus, store.facts["is_cut"])
        return Documents(store.name, store.arrays["tokens"], spans, *facts)


def _splits(store: Store) -> dict[str, Text]:
    tokens, val_start = store.arrays["tokens"], store.facts["val_start"]
    documents, lines = store.arrays["documents"], store.arrays["lines"]
    d, n = np.searchsorted(documents, val_start), np.searchsorted(lines, val_start)
    return {
        "train": Text(tokens, documents[: d + 1], lines[: n + 1]),
        "val": Text(tokens, documents[d:], lines[n:]),
    }


def _without(store: Store, leak: Leak) -> Store:
    """Return a copy of an entry that lacks a leak. What is left on each side of a gap is a document."""
    spans = leak.spans

    def moved(offsets: Any) -> NDArray[np.int64]:
        return np.unique(offsets - covered_before(spans, offsets))

    def build(out: StoreWriter) -> dict[str, Any]:
        tokens = store.arrays["tokens"]
        for start, stop in np.concatenate([[0], spans.ravel(), [len(tokens)]]).reshape(-1, 2):
            out.append("tokens", tokens[start:stop], tokens.dtype)
        for name in ("documents", "lines"):
            out.append(name, moved(np.append(store.arrays[name], spans[:, 0])), np.int64)
        return store.facts | {"val_start": int(moved(np.array([store.facts["val_start"]]))[0])}

    return open_store("corpus", [store.name, leak.key], [], build)


def describe_files(files: list[Path], chosen_format: str = "auto") -> str:
    """Return what stands for a list of files in a stream's settings."""
    kinds = [kind_of(file, chosen_format) for file in files]
    return f"content {digest([kinds, corpus_hashes(files)])}"


def open_corpus(settings: CorpusSettings, shape: Shape, roles: tuple[str, ...] = ()) -> Corpus:
    files, left_out = split_files(settings.corpus, settings.val_corpus, settings.corpus_format)
    every = [*files["train"], *files["val"]]
    key = {
        "version": LAYOUT_VERSION,
        "tokenizer": settings.tokenizer_as_loaded(),
        "kinds": [[kind_of(file, settings.corpus_format) for file in part] for part in files.values()],
        **settings.model_dump(include=_READING),
        **asdict(shape),
    }

    def build(out: StoreWriter) -> dict[str, Any]:
        report_left_out(left_out)
        return prepare(out, files, settings, shape, choose_tokenizer(every, settings, shape))

    return Corpus(open_store("corpus", key, every, build), settings, roles)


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
