"""Claim, build and publish one file.

A file's draft is also the claim on it. Claims are therefore plain names in a directory, which work
across hosts where locks may not, and the rename that publishes a file releases its claim.
"""

import logging
import os
import secrets
import time
from collections.abc import Callable

from ...common.errors import ControlsError
from ...common.failures import leave_note, list_notes
from ...common.files import FileFormat
from ...common.layout import FileId, QueueDir, remove
from ...common.members import Member
from ..loading import build
from .demand import Demand, Survey
from .trial import Tensors, Trial

log = logging.getLogger("batchspool")

OVERDUE_S = 2.0
OVERDUE_BUILDS = 5
"""A claim may be overtaken after `OVERDUE_S` plus this many of the longest recent builds."""


class Publisher:
    def __init__(
        self, trial: Trial, queue: QueueDir, member: Member, demand: Demand, report: Callable[[str], None]
    ) -> None:
        self._provider, self._format = trial.provider, FileFormat.of(trial.meta)
        self._queue, self._owner, self._demand, self._report = queue, member.id, demand, report
        self._pace = member.pace
        self._ready = {FileId(split, 0, demand.plain_tag): t for split, t in trial.firsts.items()}
        self._build_s = trial.build_s
        trial.firsts.clear()

    def publish_next(self, survey: Survey) -> bool:
        """Try the most urgent file that is free, or else one whose claim is overdue. False if none is."""
        files = survey.missing
        if any(file.tag != self._demand.plain_tag for file in files):
            rejected = set(list_notes(self._queue).values())
            files = [file for file in files if file.tag not in rejected]
        free = (file for file in files if file not in survey.claims)
        overdue = (file for file in files if all(map(self._is_overdue, survey.claims[file])))
        file = next(free, None) or next(overdue, None)
        if file is None:
            self._ready.clear()
            return False
        with self._pace:
            self._publish(file, survey)
        return True

    def _is_overdue(self, claim: str) -> bool:
        return self._demand.age_s(claim) > OVERDUE_S + OVERDUE_BUILDS * self._build_s

    def _publish(self, file: FileId, survey: Survey) -> None:
        queue, started = self._queue, time.monotonic()
        draft, contested = queue.draft_path(self._owner, file), False
        try:
            with queue.create(draft) as target:
                # Claim, then look: of two that claim together, at least one sees the other.
                contested = any(
                    other.file == file and other.owner != self._owner and other not in survey.drafts
                    for other in queue.drafts()
                )
                if contested or queue.has(file):
                    return
                self._report(str(file))
                if (tensors := self._ready.pop(file, None) or self._build(file)) is None:
                    return
                self._format.write(target, file, tensors, self._demand.controls[file.tag])
                size = target.tell()
            os.rename(draft, queue.path(file))
        finally:
            remove(draft)
            if contested:  # Both may have stepped back, so do not try again in step.
                time.sleep((time.monotonic() - started) * secrets.randbelow(100) / 25)
        self._report("")
        self._pace.batches += self._format.num_batches
        spent_s = time.monotonic() - started
        self._build_s = max(spent_s, 0.9 * self._build_s)
        log.debug("Published %s (%.1f MB, %.1f ms)", file, size / 1e6, spent_s * 1e3)

    def _build(self, file: FileId) -> Tensors | None:
        """Return a file's tensors, or None if the provider rejects its controls."""
        try:
            return build(self._provider, file.split, file.file_idx, self._demand.controls[file.tag])
        except ControlsError as error:
            leave_note(self._queue, self._owner, str(error), tag=file.tag)
            self._report("")
            return None
