"""Fit the backlog to the disk: a nearer file takes the room of the farthest, and some is left free."""

import errno
import logging
import os
import time

from ...common.errors import QueueError
from ...common.layout import FileId, QueueDir, remove
from .demand import AWAITED, Survey

log = logging.getLogger("batchspool")

RESERVE_BYTES = 16 << 20
"""Look-ahead leaves this much free, or a sixteenth of a small disk, for the queue's own entries."""
REMEMBER_S = 30.0


class DiskTooSmallError(QueueError):
    """No waiting can help."""


class Space:
    def __init__(self, queue: QueueDir, file_bytes: int) -> None:
        self._queue, self._file_bytes = queue, file_bytes
        self._most_files, self._most_until = 0, 0.0  # Learnt from a failed write, since a quota is unseen.
        self._told = False

    def check_capacity(self) -> None:
        if (total := self._queue.space()[1]) < self._file_bytes:
            raise DiskTooSmallError(
                f"one queue file takes {self._file_bytes / 1e6:,.1f} MB, but the whole disk of "
                f"{self._queue} holds {total / 1e6:,.1f} MB. Lower batches_per_file, or use a larger disk."
            )

    def make_room(self, file: FileId, survey: Survey) -> bool:
        """Drop less urgent files until `file` fits, and say whether it does.

        Raises `OSError` if a trainer needs it and it does not, unless it is worth trying regardless.
        """
        urgency, ready = survey.urgency[file], survey.ready
        free, total = self._queue.space()
        free -= min(RESERVE_BYTES, total / 16) if urgency > 0 else 0
        most = self._most_files if time.monotonic() < self._most_until else len(ready) + 1
        while free < self._file_bytes or len(ready) >= most:
            if not ready or survey.urgency[ready[-1]] <= urgency:
                if urgency == 0 and free < self._file_bytes:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                if urgency > 0 and not self._told:
                    self._told = True
                    log.info(
                        "The disk has room for only %d queue files, so the backlog is short.", len(ready)
                    )
                return urgency in (0, AWAITED)
            remove(self._queue.path(ready.pop()))
            free += self._file_bytes
        return True

    def overflowed(self, file: FileId, survey: Survey) -> bool:
        """Note that a write found no space, and say whether a trainer is stuck for it."""
        self._most_files, self._most_until = len(survey.ready), time.monotonic() + REMEMBER_S
        urgency = survey.urgency[file]
        return urgency <= 0 and all(survey.urgency[other] <= urgency for other in survey.ready)
