"""Files that several processes share: replacing one whole, locking one, and where the cache is.

Nothing may depend on a lock, since NFS and Lustre often have none.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

INDEX = "index.pkl"
"""In each prepared corpus. Whoever has the corpus open holds a shared lock on it."""


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "batchspool"
    return Path(os.environ.get("BATCHSPOOL_CACHE") or default).expanduser().absolute()


def lock(file: IO[Any], *, shared: bool = False, wait: bool = False) -> bool | None:
    """Lock an open file until it is closed. On NFS an exclusive lock needs it open for writing.

    Returns True if the lock is now held, False if someone else holds it, and None if locks do not work.
    """
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def remove(path: str) -> None:
    """Delete one name, never a link's target. Someone else may have been first."""
    with suppress(OSError):
        os.unlink(path)
