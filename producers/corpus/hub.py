"""Find and load a Hugging Face tokenizer: a name, a folder or a `tokenizer.json`."""

import logging
import shutil
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError
from ...common.extras import require
from ...common.stream import digest
from ..disk import cached, content_hashes

log = logging.getLogger("batchspool")

_MAIN_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
)
_OLDER_FILES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model")

# A bare tokenizer.json does not say which special token has which role.
_USUAL_NAMES = {
    "mask": ("[MASK]", "<mask>", "<|mask|>"),
    "pad": ("[PAD]", "<pad>", "<|pad|>"),
    "bos": ("<|begin_of_text|>", "<s>", "<bos>", "[BOS]"),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "[SEP]"),
}


def tokenizer_path(name: str) -> Path:
    """Return the tokenizer's folder or file. A hub name is fetched once, and then never changes."""
    path = Path(name)
    if not path.is_absolute():
        folder = f"tokenizer-{digest(name)}"
        return cached(folder, lambda draft: _fetch(name, draft), lambda done: bool(_files(done)))
    if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file():
        return path.parent
    if not _files(path):
        raise ConfigError(f"tokenizer {path} is neither a tokenizer.json nor a folder that holds one")
    return path


def tokenizer_hash(name: str) -> str:
    return digest(content_hashes(_files(tokenizer_path(name))))


def load_tokenizer(name: str) -> Any:
    """Return a transformers tokenizer that neither pads, truncates nor drops merges at random."""
    path = tokenizer_path(name)
    transformers = require("transformers", "hf")
    if path.is_dir() and [file.name for file in _files(path)] == ["tokenizer.json"]:
        path /= "tokenizer.json"
    try:
        if path.is_dir():
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        else:
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
            added = {token.content for token in tokenizer.added_tokens_decoder.values()}
            for role, names in _USUAL_NAMES.items():
                setattr(tokenizer, f"{role}_token", next((n for n in names if n in added), None))
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ConfigError(f"cannot load the tokenizer {name}: {error}") from None
    backend.no_padding()
    backend.no_truncation()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return tokenizer


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    names = _MAIN_FILES if (path / "tokenizer.json").is_file() else _MAIN_FILES + _OLDER_FILES
    return [path / name for name in names if (path / name).is_file()]


def _fetch(name: str, folder: Path) -> None:
    hub = require("huggingface_hub", "hf")
    log.info("Fetching the tokenizer %s", name)
    try:
        with require("huggingface_hub.utils", "hf").disable_progress_bars():
            snapshot = hub.snapshot_download(name, allow_patterns=[*_MAIN_FILES, *_OLDER_FILES])
    except Exception as error:  # The hub's and its HTTP client's errors have no common base.
        raise ConfigError(
            f'cannot fetch the tokenizer {name!r}: {error}\n`tokenizer` is "chars", "bytes", a '
            "Hugging Face name, or the path of a tokenizer.json or its folder."
        ) from None
    if not (files := _files(Path(snapshot))):
        raise ConfigError(f"{name!r} has no tokenizer files on the Hugging Face hub")
    for file in files:
        shutil.copyfile(file, folder / file.name)
