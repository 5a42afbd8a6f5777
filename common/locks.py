"""File locks, where the filesystem has them. Nothing may depend on that: NFS and Lustre often do not."""

import fcntl
from typing import IO, Any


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
