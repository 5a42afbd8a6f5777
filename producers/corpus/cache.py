"""Open a corpus: prepared on first use, then memory-mapped and shared by every worker."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.stream import digest
from ..disk import content_hashes
from .prepare import Shape, choose_tokenizer, prepare
from .readers import kind_of
from .settings import CorpusSettings
from .sources import split_files
from .store import Store, StoreWriter, open_store
from .vocabulary import Vocabulary

LAYOUT_VERSION = 1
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
    def __init__(self, store: Store, roles: tuple[str, ...]) -> None:
        self.store = store
        self.vocabulary = Vocabulary(**store.facts["vocabulary"]).with_roles(roles)
        tokens, val_start = store.arrays["tokens"], store.facts["val_start"]
        documents, lines = store.arrays["documents"], store.arrays["lines"]
        d, n = np.searchsorted(documents, val_start), np.searchsorted(lines, val_start)
        self.splits = {
            "train": Text(tokens, documents[: d + 1], lines[: n + 1]),
            "val": Text(tokens, documents[d:], lines[n:]),
        }


def describe_files(files: list[Path], chosen_format: str = "auto") -> str:
    """Return what stands for a list of files in a stream's settings."""
    kinds = [kind_of(file, chosen_format) for file in files]
    return f"content {digest([kinds, content_hashes(files)])}"


def open_corpus(settings: CorpusSettings, shape: Shape, roles: tuple[str, ...] = ()) -> Corpus:
    files = split_files(settings.corpus, settings.val_corpus)
    every = [*files["train"], *files["val"]]
    key = {
        "version": LAYOUT_VERSION,
        "tokenizer": settings.tokenizer_content(),
        "kinds": [[kind_of(file, settings.corpus_format) for file in part] for part in files.values()],
        **settings.model_dump(include=_READING),
        **asdict(shape),
    }

    def build(out: StoreWriter) -> dict[str, Any]:
        return prepare(out, files, settings, shape, choose_tokenizer(every, settings, shape))

    return Corpus(open_store("corpus", key, every, build), roles)
