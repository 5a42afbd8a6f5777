"""The producer's side of the queue: providers say what a batch is, and `produce` serves it."""

from ..common.config import load_config
from ..common.errors import BatchspoolError, ConfigError, CorpusError, ExampleError, ProviderError
from . import steps
from .base import DataProviderBase, FileRequest, schema
from .builtin.byte_words import ByteWords
from .builtin.causal_lm import CausalLM
from .builtin.char_diffusion import CharDiffusion
from .builtin.chat_diffusion import ChatDiffusion
from .builtin.chat_dpo import ChatDPO
from .builtin.chat_sft import ChatSFT
from .builtin.dataset import DatasetProvider
from .builtin.fim import FillInTheMiddle
from .builtin.mixture import Mixture
from .fingerprint import NOT_CONTENT
from .registry import BUILT_IN, load_provider, stream_of
from .serving.loop import produce
from .sources.corpus import CorpusProvider
from .steps import Rows
from .steps.selection import Selection, Selector

Windows = Rows

BUILT_IN.update(
    (cls.type_name, cls)
    for cls in (
        CharDiffusion,
        CausalLM,
        FillInTheMiddle,
        ByteWords,
        ChatSFT,
        ChatDPO,
        ChatDiffusion,
        Mixture,
        DatasetProvider,
    )
)

__all__ = [
    "NOT_CONTENT",
    "BatchspoolError",
    "ByteWords",
    "CausalLM",
    "CharDiffusion",
    "ChatDPO",
    "ChatDiffusion",
    "ChatSFT",
    "ConfigError",
    "CorpusError",
    "CorpusProvider",
    "DataProviderBase",
    "ExampleError",
    "FileRequest",
    "FillInTheMiddle",
    "Mixture",
    "ProviderError",
    "Rows",
    "Selection",
    "Selector",
    "Windows",
    "load_config",
    "load_provider",
    "produce",
    "schema",
    "steps",
    "stream_of",
]
