"""Where prepared corpora and tokenizers are kept."""

import os
from pathlib import Path

INDEX = "index.pkl"
"""In each prepared corpus. Whoever has the corpus open holds a shared lock on it."""


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "batchspool"
    return Path(os.environ.get("BATCHSPOOL_CACHE") or default).expanduser().absolute()
