"""Files that several processes share: replacing one whole, locking one, and where the cache is.

Nothing may depend on a lock, since NFS and Lustre often have none.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

INDEX = "index.pkl"
"""In each prepared corpus. Whoever has the corpus open holds a shared lock on it."""
SHARDS = "shards"
"""The cache's folder of tokenized shards. Whoever is making some holds a shared lock on its `INDEX`."""


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "batchspool"
    return Path(os.environ.get("BATCHSPOOL_CACHE") or default).expanduser().absolute()


def lock(file: IO[Any] | int, *, shared: bool = False, wait: bool = False) -> bool | None:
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


def remove(path: str | Path) -> None:
    """Delete one name, never a link's target. Someone else may have been first."""
    with suppress(OSError):
        os.unlink(path)


@contextmanager
def replacing[P: (str, Path)](path: P, draft: P, *, durable: bool = False) -> Iterator[P]:
    """Let the block fill `draft`, a file or a folder, and then rename it to `path`.

    So `path` appears whole or not at all, and a killed writer leaves at most a draft. Both must be on one
    filesystem. With `durable`, that also holds after a power cut.
    """
    try:
        yield draft
        for part in filter(Path.is_file, [Path(draft), *Path(draft).rglob("*")]) if durable else ():
            with part.open("rb") as file:
                os.fsync(file.fileno())
        os.rename(draft, path)
    except BaseException:
        remove(draft)
        shutil.rmtree(draft, ignore_errors=True)
        raise
