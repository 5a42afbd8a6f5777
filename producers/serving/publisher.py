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
from ...common.layout import FULL, FileId, QueueDir, remove
from ...common.members import Member
from ..loading import build
from .demand import FAR, Demand, Survey
from .space import Space
from .trial import Tensors, Trial

log = logging.getLogger("batchspool")

OVERDUE_S = 2.0
OVERDUE_BUILDS = 5
"""A claim may be overtaken after `OVERDUE_S` plus this many of the longest recent builds."""
BURST_SURVEYS = 30
"""Far files are built from one survey for this many times as long as it took."""
HUNG_S = 300.0
HUNG_BUILDS = 20
"""Without `max_build_s`, a build counts as hung after `HUNG_S` plus this many of the longest so far."""

Report = Callable[[str, float], None]
"""Hears the name of each file as it is begun, and the seconds after which that counts as hung."""


class Publisher:
    def __init__(
        self, trial: Trial, queue: QueueDir, member: Member, demand: Demand, report: Report
    ) -> None:
        self._provider, self._format = trial.provider, FileFormat.of(trial.meta)
        self._queue, self._owner, self._demand, self._report = queue, member.id, demand, report
        self._pace = member.pace
        self._firsts = {FileId(split, 0, demand.plain_tag): t for split, t in trial.firsts.items()}
        self._unwritten: dict[FileId, Tensors] = {}  # The last build, while there is no room for it.
        self._build_s = self._longest_s = trial.build_s
        self.space = Space(queue, trial.meta["file_bytes"])
        trial.firsts.clear()

    def publish_next(self, survey: Survey) -> bool:
        """Try the most urgent file that is free, or else one whose claim is overdue. Say if any was."""
        files, stale_at = survey.missing, time.monotonic() + BURST_SURVEYS * survey.cost_s
        if any(file.tag != self._demand.plain_tag for file in files):
            rejected = set(list_notes(self._queue).values())
            files = [file for file in files if file.tag not in rejected]
        free = (file for file in files if file not in survey.claims)
        overdue = (file for file in files if all(map(self._is_overdue, survey.claims[file])))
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
                # A listing is never out of date, but that of a long backlog is slow.
                is_far = survey.urgency[file] >= FAR
                if contested or (os.path.exists(queue.path(file)) if is_far else queue.has(file)):
                    return
                limit_s = self._provider.config.max_build_s or HUNG_S + HUNG_BUILDS * self._longest_s
                self._report(str(file), limit_s)
                tensors = self._firsts.pop(file, None) or self._unwritten.get(file) or self._build(file)
                if tensors is None:
                    return
                self._unwritten = {file: tensors}
                self._format.write(target, file, tensors, self._demand.controls[file.tag])
                size = target.tell()
            os.rename(draft, queue.path(file))
            self._unwritten.clear()
        finally:
            remove(draft)
            if contested:  # Both may have stepped back, so do not try again in step.
                time.sleep((time.monotonic() - started) * secrets.randbelow(100) / 25)
        self._pace.batches += self._format.num_batches
        spent_s = time.monotonic() - started
        self._build_s, self._longest_s = max(spent_s, 0.9 * self._build_s), max(spent_s, self._longest_s)
        log.debug("Published %s (%.1f MB, %.1f ms)", file, size / 1e6, spent_s * 1e3)

    def _build(self, file: FileId) -> Tensors | None:
        """Return a file's tensors, or None if the provider rejects its controls."""
        self._unwritten.clear()  # A provider may build every file in the same buffers.
        try:
            return build(self._provider, file.split, file.file_idx, self._demand.controls[file.tag])
        except ControlsError as error:
            leave_note(self._queue, self._owner, str(error), tag=file.tag)
            return None
