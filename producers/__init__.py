"""The producer's side of the queue: providers say what a batch is, and `produce` serves it."""

from ..common.config import load_config
from ..common.errors import BatchspoolError, ConfigError, CorpusError, ProviderError
from .base import DataProviderBase, FileRequest
from .byte_words import ByteWords
from .causal_lm import CausalLM
from .char_diffusion import CharDiffusion
from .chat import ChatSFT
from .corpus import CorpusProvider
from .fim import FillInTheMiddle
from .identity import NOT_CONTENT
from .loading import load_provider, stream_of
from .mixture import Mixture
from .selectors import Selection, Selector
from .serving.loop import produce
from .windows import Windows

__all__ = [
    "NOT_CONTENT",
    "BatchspoolError",
    "ByteWords",
    "CausalLM",
    "CharDiffusion",
    "ChatSFT",
    "ConfigError",
    "CorpusError",
    "CorpusProvider",
    "DataProviderBase",
    "FileRequest",
    "FillInTheMiddle",
    "Mixture",
    "ProviderError",
    "Selection",
    "Selector",
    "Windows",
    "load_config",
    "load_provider",
    "produce",
    "stream_of",
]
