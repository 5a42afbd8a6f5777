"""Make room for one file, then claim, build and publish it.

A file's draft is also the claim on it. Claims are therefore plain names in a directory, which work
across hosts where locks may not, and the rename that publishes a file releases its claim.
"""

import errno
import logging
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from ...common.errors import ControlsError, QueueError
from ...common.filesystem import remove, replacing
from ...common.format.files import Contents, FileFormat
from ...common.format.memory import preallocate
from ...common.format.meta import Meta
from ...common.protocol.directory import FULL, FileId, QueueDir
from ...common.protocol.failures import leave_note, list_notes
from ...common.protocol.members import Member, largest
from ..base import size_of
from ..registry import build
from .preflight import Preflight
from .scheduling import AWAITED, FAR, Scheduler, Survey

log = logging.getLogger("batchspool")

RESERVE_BYTES = 16 << 20
"""Look-ahead leaves this much free, or a sixteenth of a small disk, for the queue's own entries."""
REMEMBER_S = 30.0


class DiskTooSmallError(QueueError):
    """No waiting can help."""


class Space:
    def __init__(self, queue: QueueDir, meta: Meta) -> None:
        self._queue, self._meta, self._file_bytes = queue, meta, meta.file_bytes
        self._sizes: dict[FileId, int] = {}
        self._is_outgrown = meta.collated
        """Whether files may be larger than the first, by which the scheduler goes."""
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
        if urgency > 0 and self._is_outgrown and self._is_over_budget(survey):
            return False
        free, total = self._queue.space()
        free += len(self._queue.spares()) * self._file_bytes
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

    def _is_over_budget(self, survey: Survey) -> bool:
        known, self._sizes = self._sizes, {}
        for other in survey.ready:
            with suppress(OSError):
                self._sizes[other] = known.get(other) or os.lstat(self._queue.path(other)).st_size
        coming = (1 + len(survey.claims)) * max(self._sizes.values(), default=0)
        return sum(self._sizes.values()) + coming > largest(survey.peers, self._meta, "max_backlog_bytes")

    def wrote(self, size: int) -> None:
        """Note the size of a file that was published."""
        self._is_outgrown |= size > 1.25 * self._file_bytes

    def overflowed(self, file: FileId, survey: Survey) -> bool:
        """Note that a write found no space, and say whether a trainer is stuck for it."""
        self._most_files, self._most_until = len(survey.ready), time.monotonic() + REMEMBER_S
        urgency = survey.urgency[file]
        return urgency <= 0 and all(survey.urgency[other] <= urgency for other in survey.ready)


OVERDUE_S = 2.0
OVERDUE_BUILDS = 5
"""A claim may be overtaken after `OVERDUE_S` plus this many of the longest recent builds."""
COSTLY_PATIENCE = 20
"""So many times longer if a model builds it and its owner has a heartbeat: its device may be slower."""
BURST_SURVEYS = 30
"""Far files are built from one survey for this many times as long as it took."""
HUNG_S = 300.0
HUNG_BUILDS = 20
"""Without `max_build_s`, a build counts as hung after `HUNG_S` plus this many of the longest so far."""

Report = Callable[[str, float], None]
"""Hears the name of each file as it is begun, and the seconds after which that counts as hung."""


class _Abandoned(Exception):
    """Another producer has the file, or the provider rejects its controls."""


class Publisher:
    def __init__(
        self, preflight: Preflight, queue: QueueDir, member: Member, scheduler: Scheduler, report: Report
    ) -> None:
        self._provider, self._format = preflight.provider, FileFormat.of(preflight.meta)
        self._queue, self._owner, self._scheduler, self._report = queue, member.id, scheduler, report
        self._pace, self._is_costly = member.pace, preflight.meta.is_costly
        self._firsts = {FileId(split, 0, scheduler.plain_tag): t for split, t in preflight.firsts.items()}
        self._unwritten: dict[FileId, Contents] = {}  # The last build, while there is no room for it.
        self._build_s = self._longest_s = preflight.build_s
        self.space = Space(queue, preflight.meta)
        preflight.firsts.clear()

    def publish_next(self, survey: Survey) -> bool:
        """Try the most urgent file that is free, or else one whose claim is overdue. Say if any was."""
        files, stale_at = survey.missing, time.monotonic() + BURST_SURVEYS * survey.cost_s
        if any(file.tag != self._scheduler.plain_tag for file in files):
            rejected = set(list_notes(self._queue).values())
            files = [file for file in files if file.tag not in rejected]
        free = (file for file in files if file not in survey.claims)
        overdue = (
            file for file in files if all(self._is_overdue(claim, survey) for claim in survey.claims[file])
        )
        file, worked = next(free, None) or next(overdue, None), False
        while file and self.space.make_room(file, survey):
            worked = True
            try:
                with self._pace:
                    self._publish(file, survey)
            except OSError as error:
                self._report("", 0)
                if error.errno not in FULL or self.space.overflowed(file, survey):
                    raise
                break
            self._report("", 0)  # Not after a crash, which the supervisor counts against this file.
            file = next(free, None) if survey.urgency[file] >= FAR and time.monotonic() < stale_at else None
        if not worked:
            self._firsts.clear()
        return worked

    def _is_overdue(self, claim: str, survey: Survey) -> bool:
        limit_s = OVERDUE_S + OVERDUE_BUILDS * self._build_s
        if self._is_costly:
            owner = next(draft.owner for draft in survey.drafts if draft.name == claim)
            limit_s *= 1 if survey.peers[owner].silent else COSTLY_PATIENCE
        return self._scheduler.age_s(claim) > limit_s

    def _publish(self, file: FileId, survey: Survey) -> None:
        queue, started = self._queue, time.monotonic()
        draft, size = queue.draft_path(self._owner, file), 0
        with suppress(_Abandoned), replacing(queue.path(file), draft), queue.create_large(draft) as target:
            # Claim, then look: of two that claim together, at least one sees the other.
            contested = any(
                other.file == file and other.owner != self._owner and other not in survey.drafts
                for other in queue.drafts()
            )
            # A listing is never out of date, but that of a long backlog is slow.
            is_far = survey.urgency[file] >= FAR
            if contested or (os.path.exists(queue.path(file)) if is_far else queue.has(file)):
                raise _Abandoned
            limit_s = self._provider.config.max_build_s or HUNG_S + HUNG_BUILDS * self._longest_s
            self._report(str(file), limit_s)
            contents = self._firsts.pop(file, None) or self._unwritten.get(file) or self._build(file)
            self._unwritten = {file: contents}
            preallocate(target.fileno(), size_of(contents))
            self._format.write(target, file, contents, self._scheduler.controls[file.tag])
            if (size := target.tell()) < os.fstat(target.fileno()).st_size:  # It was a spare.
                target.truncate(size)
        if contested:  # Both may have stepped back, so do not try again in step.
            time.sleep((time.monotonic() - started) * secrets.randbelow(100) / 25)
        if not size:
            return
        self._unwritten.clear()
        self.space.wrote(size)
        self._pace.batches += self._format.num_batches
        spent_s = time.monotonic() - started
        self._build_s, self._longest_s = max(spent_s, 0.9 * self._build_s), max(spent_s, self._longest_s)
        log.debug("Published %s (%.1f MB, %.1f ms)", file, size / 1e6, spent_s * 1e3)

    def _build(self, file: FileId) -> Contents:
        self._unwritten.clear()  # A provider may build every file in the same buffers.
        try:
            return build(self._provider, file.split, file.file_idx, self._scheduler.controls[file.tag])
        except ControlsError as error:
            leave_note(self._queue, self._owner, str(error), tag=file.tag)
            raise _Abandoned from None
