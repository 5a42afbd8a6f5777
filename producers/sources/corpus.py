"""A corpus, prepared on first use and then mapped by every worker, and the providers that read one."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ...common.errors import CorpusError
from ...common.format.meta import IGNORE_INDEX
from ...common.format.stream import digest
from ...common.protocol.directory import check_split
from ..base import DataProviderBase
from .cache import Store, StoreWriter, open_store
from .contents import corpus_hashes
from .files import report_left_out, split_files
from .format_1 import format_1_contents
from .leaks import Documents, Leak, covered_before, find_leaks
from .prepare import Shape, prepare
from .readers import kind_of
from .settings import CorpusSettings, FileSettings
from .splits import Offsets
from .text import Text, Vocabulary

log = logging.getLogger("batchspool")

LAYOUT_VERSION = 3
"""Raise it when the arrays or facts in a cache entry change. Unlike a setting, it changes no stream."""
_READING = {"alphabet", "encoding", "text_field", "token_dtype", "vocab_size"}

Prepare = Callable[[StoreWriter, dict[str, list[Path]]], dict[str, Any]]


class Corpus:
    """A prepared corpus of text or chats, without any held-out text that its train split had.

    Args:
        key: All that `prepare` depends on, besides the files, the tokenizer and the division into splits.
        prepare: Fills the cache entry from each split's files, if there is none yet.
        roles: Special tokens, such as "mask", to add to the vocabulary if it lacks them.
    """

    def __init__(
        self, settings: FileSettings, key: Any, prepare: Prepare, roles: tuple[str, ...] = ()
    ) -> None:
        files, left_out = split_files(settings.split_sources, settings.file_format)
        kinds = {
            split: [kind_of(file, settings.file_format) for file in own] for split, own in files.items()
        }

        def build(out: StoreWriter) -> dict[str, Any]:
            report_left_out(left_out)
            return prepare(out, files)

        key = [
            LAYOUT_VERSION,
            key,
            settings.tokenizer_as_loaded(),
            [*kinds.items()],
            settings.held_out_share,
        ]
        self._prepared = open_store("corpus", key, [file for own in files.values() for file in own], build)
        self._has_held_out_files, self.facts = len(files) > 1, self._prepared.facts
        self.leak = settings._leak or (find_leaks([self.documents])[0] if len(files) > 1 else Leak.none())
        if self.leak.counts["tokens"]:
            log.info(self.leak.describe())
        self.store = _without(self._prepared, self.leak) if len(self.leak.spans) else self._prepared
        self.vocabulary = Vocabulary(**self.facts["vocabulary"]).with_roles(roles)
        arrays, self.splits = self.store.arrays, {}
        for split, (part, documents, lines) in _parts(self.store).items():
            trainable = arrays["trainable"][part] if "trainable" in arrays else None
            self.splits[split] = Text(arrays["tokens"][part], documents, self.vocabulary, lines, trainable)

    @property
    def documents(self) -> Documents:
        """The documents as they were read, leaks and all. Every split but train counts as `val`."""
        store = self._prepared
        train, *others = (
            part.start + np.stack([own[:-1], own[1:]], 1) for part, own, _ in _parts(store).values()
        )
        spans = {"train": train, "val": np.concatenate([train[:0], *others])}
        facts = (store.facts["separator"], self._has_held_out_files, store.facts["is_cut"])
        return Documents(store.name, store.arrays["tokens"], spans, *facts, "trainable" not in store.arrays)


def _parts(store: Store) -> dict[str, tuple[slice, Offsets, Offsets]]:
    """Return where each split lies in the tokens, and its documents and lines."""
    parts, start = {}, 0
    for split in store.facts["splits"]:
        documents = store.arrays[f"{split}.documents"]
        parts[split] = (
            slice(start, start := start + documents[-1]),
            documents,
            store.arrays[f"{split}.lines"],
        )
    return parts


def _without(store: Store, leak: Leak) -> Store:
    """Return a copy of an entry that lacks a leak. What is left on each side of a gap is a document."""

    def build(out: StoreWriter) -> dict[str, Any]:
        for name in store.arrays.keys() & {"tokens", "trainable"}:
            array = store.arrays[name]
            for start, stop in np.concatenate([[0], leak.spans.ravel(), [len(array)]]).reshape(-1, 2):
                out.append(name, array[start:stop], array.dtype)
        for split, (part, documents, lines) in _parts(store).items():
            for name, own in (("documents", documents), ("lines", lines)):
                offsets = np.append(part.start + own, leak.spans[:, 0].clip(part.start, part.stop))
                moved = np.unique(offsets - covered_before(leak.spans, offsets))
                out.append(f"{split}.{name}", moved - moved[0], np.int64)
        return store.facts

    return open_store("corpus", [store.name, leak.key], [], build)


def open_corpus(settings: CorpusSettings, shape: Shape, roles: tuple[str, ...] = ()) -> Corpus:
    """Open a corpus of text or of token ids."""
    key = settings.model_dump(include=_READING) | asdict(shape)
    return Corpus(settings, key, lambda out, files: prepare(out, files, settings, shape), roles)


class FileProvider(DataProviderBase):
    """The base of providers that read a corpus, whether of text or of chats."""

    config: FileSettings

    @cached_property
    def corpus(self) -> Corpus:
        raise NotImplementedError

    @classmethod
    def content_settings(cls, config: Any) -> dict[str, Any]:
        settings = super().content_settings(config)
        for split, files in split_files(config.split_sources, config.file_format)[0].items():
            kinds = [kind_of(file, config.file_format) for file in files]
            key = {"train": "corpus", "val": "val_corpus"}.get(split, f"splits.{split}")
            settings[key] = f"content {digest([kinds, corpus_hashes(files)])}"
        return settings | {"tokenizer": config.tokenizer_content()}

    @classmethod
    def format_1_settings(cls, config: Any) -> Mapping[str, Any]:
        return format_1_contents(config)

    @cached_property
    def split_names(self) -> Sequence[str]:
        has_val = self.config.val_corpus or self.config.val_fraction
        return ["train", *["val"] * bool(has_val), *self.config.splits]

    def text_of(self, split: str, at_least: int = 1) -> Text:
        """Return a split, for the steps. Raises `CorpusError` if it has fewer than `at_least` tokens."""
        text = self.corpus.splits[check_split(split, list(self.corpus.splits))]
        if len(text.tokens) < at_least:
            raise CorpusError(
                f"the {split} split has {len(text.tokens):,} tokens, but block_size = "
                f"{self.config.block_size:,} needs {at_least:,}. Use a longer corpus or a smaller "
                "block_size, or change val_fraction."
            )
        return text

    def tokens_of(self, split: str, at_least: int = 1) -> NDArray[Any]:
        """Return a split's token ids as one read-only run, unsigned and as narrow as they fit."""
        return self.text_of(split, at_least).tokens

    def build_meta(self) -> dict[str, Any]:
        return self.corpus.vocabulary.meta() | {
            "ignore_index": IGNORE_INDEX,
            "corpus_tokens": {split: len(text.tokens) for split, text in self.corpus.splits.items()},
            "left_out_of_train": self.corpus.leak.counts,
        }


class CorpusProvider(FileProvider):
    """Subclass this for the corpus settings, `self.text_of(split)`, and the vocabulary in `meta`."""

    class Config(CorpusSettings):
        pass

    config: Config

    needs_tokens: ClassVar[tuple[str, ...]] = ()
    """Roles, such as "mask" and "pad", that get an id of their own if the tokenizer has none."""

    @cached_property
    def corpus(self) -> Corpus:
        return open_corpus(self.config, Shape(joined=True), self.needs_tokens)
