"""One corpus layer for every provider: files in, a memory-mapped cache of tokens out."""

from .cache import Corpus, open_corpus
from .prepare import Shape
from .provider import CorpusProvider
from .settings import CorpusSettings

__all__ = ["Corpus", "CorpusProvider", "CorpusSettings", "Shape", "open_corpus"]
