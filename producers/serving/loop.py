"""The production loop: join a queue, then keep publishing the most urgent missing file."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from pydantic_core import to_jsonable_python

from ...common.config import Config
from ...common.errors import ConfigError, ProviderError, StreamMismatchError
from ...common.filesystem import remove
from ...common.format.memory import reuse_all_buffers, reuse_large_buffers
from ...common.format.meta import META, Meta, read_meta, write_meta
from ...common.protocol.directory import FAILURES, FULL, REFUSED, QueueDir
from ...common.protocol.failures import DISK, leave_note, list_notes
from ...common.protocol.members import Member, Roster, State
from ..base import DataProviderBase
from ..registry import load_provider
from .admission import STARTING, agree_on_size, conflict, join, proposal_path
from .preflight import Preflight, run_preflight
from .publishing import HUNG_S, DiskTooSmallError, Publisher, Report
from .scheduling import FAR, CursorWatcher, Scheduler, Survey

log = logging.getLogger("batchspool")

UPKEEP_S = 1.0
RETRY_S = 0.3
COMPILING_S = 20.0
SURVEY_S = 10.0
"""An idle producer lists only the cursors, and looks at the rest of the queue this seldom."""


class Supervisor(Protocol):
    """What a worker tells whoever restarts it."""

    def approve(self, meta: Meta) -> None:
        """Hear of the stream before it is served, and raise if it is not the job's."""

    def expect(self, activity: str, limit_s: float) -> None:
        """Hear that a file is begun, which counts as hung after `limit_s`, or with "" that none is held."""


def produce(
    source: Config | DataProviderBase,
    queue: str | os.PathLike[str] = "queue",
    *,
    stop: threading.Event | None = None,
    report: Callable[[str], None] = lambda activity: None,
    supervisor: Supervisor | None = None,
) -> None:
    """Serve a stream until `stop` is set or an exception arrives.

    Bad settings, data or providers raise before the queue's contents change. `report` hears the name
    of each file as it is begun, and "" whenever the producer is serving and holds no file.
    `supervisor` is for the workers of `batchspool produce`.
    """
    if threading.current_thread() is not threading.main_thread():
        raise ConfigError(
            "produce seeds the global random generators for each file, so beside other work it would "
            "change that work's numbers and its own batches. Call it in the main thread of a process of "
            "its own."
        )
    directory = QueueDir(queue)
    member, roster = Member(directory, State.PREPARING, create_queue=False), Roster(directory)
    loop = proposal = None
    try:
        provider = load_provider(source) if isinstance(source, Config) else source
        if supervisor and provider.is_known_pure:  # It builds up to ten batches, and one may hang.
            supervisor.expect(STARTING, COMPILING_S + 10 * (provider.config.max_build_s or HUNG_S))
        preflight = run_preflight(provider)
        preflight.meta.name = source.name if isinstance(source, Config) else preflight.meta.provider
        preflight.meta.train = to_jsonable_python(source.train) if isinstance(source, Config) else {}
        directory.splits = preflight.meta.split_names
        if supervisor:
            supervisor.expect(STARTING, 0)
            supervisor.approve(preflight.meta)
            reuse_all_buffers(preflight.meta.file_bytes)
        if preflight.meta.size_independent and provider.config.leaves_file_size_open:
            proposal = proposal_path(directory, preflight.meta)
            preflight.refile(agree_on_size(directory, roster, preflight.meta))

        def tell(activity: str, limit_s: float) -> None:
            report(activity)
            if supervisor:
                supervisor.expect(activity, limit_s)

        loop = _Loop(preflight, directory, member, roster, tell)
        loop.run(stop or threading.Event())
    except DiskTooSmallError as error:
        leave_note(directory, member.id, str(error), tag=DISK)
        raise
    except ProviderError as error:
        with suppress(OSError):
            if loop or any(p.is_trainer and p.alive is not False for p in roster.look().values()):
                leave_note(directory, member.id, str(error))
        raise
    finally:
        if proposal:
            remove(proposal)
        member.close()


class _Loop:
    def __init__(
        self,
        preflight: Preflight,
        queue: QueueDir,
        member: Member,
        roster: Roster,
        report: Report,
    ) -> None:
        self._meta, self._report = preflight.meta, report
        self._queue, self._member, self._roster = queue, member, roster
        self._scheduler = Scheduler(queue, roster, preflight.meta)
        self._publisher = Publisher(preflight, queue, member, self._scheduler, report)
        self._joined = self._warned_of_window = self._told_of_trouble = False
        self._trouble_since: float | None = None
        self._upkeep_at = self._survey_at = 0.0
        self._was_working = True
        self._checked_meta: tuple[int, ...] | None = None

    def run(self, stop: threading.Event) -> None:
        reuse_large_buffers()
        watcher = CursorWatcher(self._queue)
        try:
            while not stop.is_set():
                try:
                    worked = self._step()
                except OSError as error:
                    self._retry_io(error)
                    continue
                if worked:
                    watcher.busy()
                else:
                    watcher.wait()
        finally:
            watcher.close()

    def _step(self) -> bool:
        if not self._joined:
            self._queue.prepare()
            self._publisher.space.check_capacity()
            join(self._queue, self._member, self._roster, self._meta)
            self._joined = True
            self._report("", 0)
        if time.monotonic() < self._survey_at and not self._scheduler.has_moved():
            return False
        self._survey_at = 0.0
        survey = self._scheduler.survey()
        if time.monotonic() > self._upkeep_at:
            self._check_company(survey)
            self._keep_notes()
            self._keep_meta()
            self._upkeep_at = time.monotonic() + UPKEEP_S
        published = self._member.pace.batches
        worked = self._publisher.publish_next(survey)
        if self._member.pace.batches > published or all(survey.urgency[f] > 0 for f in survey.missing):
            self._recover()
        if not worked and not any(file in survey.claims for file in survey.missing):
            # One more look soon after the work, for what was still moving. That of a long backlog is slow.
            soon_s = max(UPKEEP_S, 500 * survey.cost_s * (survey.window >= FAR))
            self._survey_at = time.monotonic() + min(soon_s if self._was_working else SURVEY_S, SURVEY_S)
        self._was_working = worked
        return worked

    def _check_company(self, survey: Survey) -> None:
        producers = [peer for peer in survey.peers.values() if peer.serving and peer.alive]
        for peer in producers:
            # Rivals can both be admitted if one was hidden, as just after `rm -rf queue`.
            if peer.id < self._member.id and (objection := conflict(peer, self._meta)):
                raise StreamMismatchError(f"cannot go on producing into {self._queue}: {objection}")
        speaks = all(peer.id >= self._member.id for peer in producers)
        if speaks and len(producers) > survey.window and not self._warned_of_window:
            self._warned_of_window = True
            log.warning(
                "There are more producers than files in the backlog (%d), so a trainer cannot keep them "
                "all busy. Set max_backlog_files to twice the number of producers, and max_backlog_bytes "
                "to hold that many.",
                survey.window,
            )

    def _keep_notes(self) -> None:
        for name, tag in list_notes(self._queue).items():
            if tag is not None and tag not in self._scheduler.controls:
                remove(self._queue.path(FAILURES, name))

    def _keep_meta(self) -> None:
        """Put `meta.pkl` back if it is gone or damaged. It is read only when it has been touched."""
        stamp = None
        if META in self._queue.names():
            status = os.lstat(self._queue.path(META))
            stamp = (status.st_ino, status.st_size, status.st_ctime_ns)
        if stamp is None or stamp != self._checked_meta:
            found = read_meta(self._queue)
            if found is None or not found.same_build(self._meta):
                write_meta(self._queue, self._meta, self._member.id)
            self._checked_meta = stamp

    def _retry_io(self, error: OSError) -> None:
        """Wait out a full disk or a queue that is being deleted."""
        if error.errno in REFUSED:
            raise self._queue.unusable(error) from None
        self._trouble_since = self._trouble_since or time.monotonic()
        full, lasting = error.errno in FULL, time.monotonic() - self._trouble_since > 3
        if (full or lasting) and not self._told_of_trouble:
            self._told_of_trouble = True
            cause = "the disk is full" if full else str(error)
            log.warning("Cannot write to %s: %s. Will go on when it can.", self._queue, cause)
        time.sleep(RETRY_S)
        try:
            self._queue.prepare()
            if self._joined:
                self._member.announce(State.FULL if full else State.SERVING)
            elif full and (
                files := [file for split in self._queue.splits for file in self._queue.files(split)]
            ):
                remove(self._queue.path(max(files)))  # An earlier producer's backlog may be in the way.
        except OSError as again:
            # Once is a queue that was being deleted. Twice is a root that cannot be made.
            if error.filename == again.filename == self._queue.root and again.errno not in FULL:
                raise self._queue.unusable(again) from None

    def _recover(self) -> None:
        if self._trouble_since is not None:
            self._member.announce(State.SERVING)
            if self._told_of_trouble:
                log.warning("Writing to %s again.", self._queue)
            self._trouble_since, self._told_of_trouble = None, False
