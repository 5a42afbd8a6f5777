"""The corpora that have a name: those that ship, and one that is downloaded."""

import hashlib
import http.client
import json
import logging
import urllib.request
from collections.abc import Callable
from pathlib import Path

from ...common.config import BUNDLED
from ...common.errors import CorpusError
from .cache import cached

log = logging.getLogger("batchspool")

PYTHON_DOCS = "python_docs"
PYTHON_PARAGRAPHS = "python_paragraphs"
DOWNLOADS = {
    "tinyshakespeare": (
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    )
}
EXAMPLES = ("example_chats", "example_preferences")
NAMES = (PYTHON_DOCS, PYTHON_PARAGRAPHS, *EXAMPLES, *DOWNLOADS)
MAX_DOWNLOAD_BYTES = 1 << 26


def named_file(name: str) -> Path:
    """Return a named corpus as a file, fetching it into the cache the first time."""
    if name in EXAMPLES:
        return BUNDLED / f"{name}.jsonl"
    if name in (PYTHON_DOCS, PYTHON_PARAGRAPHS):
        from pydoc_data.topics import topics

        text = "\n".join(topics[key] for key in sorted(topics)).encode()
        if name == PYTHON_PARAGRAPHS:
            records = (json.dumps({"text": part}) for part in text.decode().split("\n\n"))
            text = "\n".join(records).encode()
        return _store(name, hashlib.sha256(text).hexdigest(), lambda: text)
    url, sha256 = DOWNLOADS[name]
    return _store(name, sha256, lambda: _download(url, sha256))


def _store(name: str, sha256: str, fetch: Callable[[], bytes]) -> Path:
    file = f"{name}.{'jsonl' if name == PYTHON_PARAGRAPHS else 'txt'}"

    def sound(folder: Path) -> bool:
        path = folder / file
        return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256

    def build(folder: Path) -> None:
        (folder / file).write_bytes(fetch())

    return cached(f"text-{sha256[:32]}", build, sound) / file


def _download(url: str, sha256: str) -> bytes:
    log.info("Downloading %s", url)
    advice = "Fetch it another way and give its path as the corpus."
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            data: bytes = response.read(MAX_DOWNLOAD_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise CorpusError(f"cannot download {url}: {error}. {advice}") from None
    if (found := hashlib.sha256(data).hexdigest()) != sha256:
        raise CorpusError(f"{url} has SHA-256 {found}, not the expected {sha256}. {advice}")
    return data
