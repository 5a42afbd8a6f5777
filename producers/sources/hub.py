"""Find, load and identify a Hugging Face tokenizer: a name, a folder or a `tokenizer.json`.

Its files name it in a stream's fingerprint, which must be quick to compute. But releases of transformers
load different tokenizers from the same files, so the cache goes by what was loaded.
"""

import json
import logging
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError
from ...common.extras import require, versions
from ...common.filesystem import cache_root
from ...common.format.stream import digest
from .cache import StoreWriter, cached, open_store
from .contents import content_hashes
from .text import Vocabulary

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
"""Read only where there is no tokenizer.json."""
_MORE_TEMPLATES = ("chat_template.json", "additional_chat_templates/*.jinja")
_MORE_OLDER_FILES = (
    *("*.model", "tokenizer.model.*", "*.spm", "*.tiktoken", "*.tokenizer", "tekken.json"),
    *("*vocab*.json", "bpe.codes", "dict.txt"),
)

TOKENIZER_FILES = (*_MAIN_FILES, *_OLDER_FILES, *_MORE_TEMPLATES, *_MORE_OLDER_FILES)

# A bare tokenizer.json does not say which special token has which role.
_USUAL_NAMES = {
    "mask": ("[MASK]", "<mask>", "<|mask|>"),
    "pad": ("[PAD]", "<pad>", "<|pad|>"),
    "bos": ("<|begin_of_text|>", "<s>", "<bos>", "[BOS]"),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "[SEP]"),
}


_SAMPLES = (
    "It's 1234567.89, they'LL say:  x_y = f(a[0]) // 20%!\n\n\tEnd \r\n",
    " Café cafe\u0301 ﬁ Ａ² naïve\u00a0Straße — Привет, 你好。 नमस्ते مرحبا ٣٤ 😀\u200b",
)
"""Part of a tokenizer's hash, and so of saved states: never change them."""


def tokenizer_path(name: str, revision: str = "") -> Path:
    """Return the tokenizer's folder or file. A hub name is fetched once, and then never changes."""
    path = Path(name)
    if not path.is_absolute():
        folder = f"tokenizer-{digest([name, revision])}"
        return cached(folder, lambda draft: _fetch(name, revision, draft), _is_as_fetched)
    if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file():
        return path.parent
    if not _files(path):
        raise ConfigError(f"tokenizer {path} is neither a tokenizer.json nor a folder that holds one")
    return path


def has_tokenizer(folder: Path) -> bool:
    """Say whether a model's folder has a vocabulary."""
    return any(file.name not in _MAIN_FILES[1:] for file in _files(folder))


def files_hash(path: Path, *, format_1: bool = False) -> str:
    """Hash the files that a tokenizer is loaded from or, with `format_1`, those that format 1 counted."""
    files, counted = _files(path), _files(path, format_1=True)
    hashes = dict(zip(files, content_hashes(files), strict=True))
    more = [[file.name, hashes[file]] for file in files if file not in counted and not format_1]
    return digest([*(hashes[file] for file in counted), *more])


def as_loaded(path: Path) -> tuple[str, Vocabulary]:
    """Return a hash of the tokenizer that the installed libraries load, and its vocabulary.

    These are cached, since transformers takes seconds to import and `tokenizers` alone can do the rest.
    """

    def build(out: StoreWriter) -> dict[str, Any]:
        tokenizer = load_tokenizer(path)
        special = {role: str(token) for role, token in tokenizer.special_tokens_map.items()}
        vocabulary = vocabulary_of(tokenizer)
        parts = [vocabulary.codec["tokenizer_json"], special, tokenizer.chat_template]
        return {"hash": digest([*parts, releases["tokenizers"]]), "vocabulary": asdict(vocabulary)}

    releases = versions("transformers", "tokenizers")
    facts = open_store("loaded", [files_hash(path), releases], build).facts
    return facts["hash"], Vocabulary(**facts["vocabulary"])


def load_tokenizer(path: Path) -> Any:
    """Return a transformers tokenizer that neither pads, truncates nor drops merges at random."""
    transformers = require("transformers", "hf")
    if path.is_dir() and [file.name for file in _files(path)] == ["tokenizer.json"]:
        path /= "tokenizer.json"
    try:
        if path.is_dir():
            # With no class or model type to go by, AutoTokenizer takes the plain one, but only since 5.0.
            said = b"".join(file.read_bytes() for file in _files(path) if file.name.endswith("config.json"))
            is_named = b'"tokenizer_class"' in said or b'"model_type"' in said
            loader = transformers.AutoTokenizer if is_named else transformers.PreTrainedTokenizerFast
            tokenizer = loader.from_pretrained(path, trust_remote_code=False)
            if not tokenizer.chat_template and (legacy := path / "chat_template.json").is_file():
                tokenizer.chat_template = json.loads(legacy.read_bytes())["chat_template"]
        else:
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
            added = {token.content for token in tokenizer.added_tokens_decoder.values()}
            for role, names in _USUAL_NAMES.items():
                setattr(tokenizer, f"{role}_token", next((n for n in names if n in added), None))
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # The tokenizers library raises plain Exception.
        if any(".model" in file.name for file in _files(path)):
            for module in ("sentencepiece", "google.protobuf"):  # transformers would ask for tiktoken.
                require(module, "hf")
        raise ConfigError(f"cannot load the tokenizer in {path}: {error}") from None
    ordinary = backend.get_vocab().keys() - {
        token.content for token in tokenizer.added_tokens_decoder.values()
    }
    if len(ordinary) <= 1 and not (path.is_file() or (path / "tokenizer.json").is_file()):
        raise ConfigError(
            f"the tokenizer in {path} loads with no vocabulary, so all text would be unknown to it. Add "
            "its tokenizer.json, or its vocabulary file."
        )
    backend.no_padding()
    backend.no_truncation()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return tokenizer


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Describe a transformers tokenizer."""
    backend = tokenizer.backend_tokenizer
    eos = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    roles = {"mask": tokenizer.mask_token_id, "pad": tokenizer.pad_token_id, "eos": eos}
    if roles["pad"] == eos:  # Padding must not be mistaken for the end of a document.
        del roles["pad"]
    ids = {role: token for role, token in roles.items() if token is not None}
    vocabulary = backend.get_vocab()
    known = set(vocabulary.values())
    size = max(known) + 1
    special = {n for n, token in backend.get_added_tokens_decoder().items() if token.special}
    special |= {*tokenizer.all_special_ids, *ids.values()} | (set(range(size)) - known)
    samples = []
    for word in [*_SAMPLES, *" ".join(_SAMPLES).split()]:
        with suppress(Exception):  # One with no unknown token raises on what it does not know.
            samples.append(backend.encode(word, add_special_tokens=False).ids)
    # By what it does, since releases of the libraries write the same tokenizer down differently.
    behaviour = digest([vocabulary, ids, samples])
    codec = {"tokenizer": "huggingface", "tokenizer_json": backend.to_str(), "tokenizer_hash": behaviour}
    return Vocabulary(size, ids, sorted(special), codec)


def _files(path: Path, *, format_1: bool = False) -> list[Path]:
    if path.is_file():
        return [path]
    is_older = not (path / "tokenizer.json").is_file()
    patterns = _MAIN_FILES + _OLDER_FILES * is_older
    patterns += () if format_1 else _MORE_TEMPLATES + _MORE_OLDER_FILES * is_older
    found = (file for pattern in patterns for file in sorted(path.glob(pattern)) if file.is_file())
    return list(dict.fromkeys(found))


def _fetch(name: str, revision: str, folder: Path) -> None:
    hub = require("huggingface_hub", "hf")
    log.info("Fetching the tokenizer %s", name)
    # What format 1 fetched is kept, in case the hub has changed since. It may lack some files.
    earlier = cache_root() / f"tokenizer-{digest(name)}"
    kept = [] if revision else _files(earlier)
    patterns = list(TOKENIZER_FILES)
    try:
        with require("huggingface_hub.utils", "hf").disable_progress_bars():
            snapshot = Path(hub.snapshot_download(name, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # The hub's and its HTTP client's errors have no common base.
        advice = f" A copy that may lack some chat templates is in {earlier}." * bool(kept)
        raise ConfigError(
            f'cannot fetch the tokenizer {name!r}: {error}\n`tokenizer` is "chars", "bytes", a '
            f"Hugging Face name, or the path of a tokenizer.json or its folder.{advice}"
        ) from None
    if not (files := _files(snapshot)):
        raise ConfigError(f"{name!r} has no tokenizer files on the Hugging Face hub")
    replaced = _files(snapshot, format_1=True) if kept else []
    for root, file in [*((earlier, f) for f in kept), *((snapshot, f) for f in files if f not in replaced)]:
        (copy := folder / file.relative_to(root)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    (folder / "checksum").write_text(files_hash(folder))


def _is_as_fetched(folder: Path) -> bool:
    """An earlier release wrote no checksum, and its copy is kept in case the hub has changed since."""
    checksum = folder / "checksum"
    return bool(_files(folder)) and (
        not checksum.exists() or checksum.read_bytes() == files_hash(folder).encode()
    )
