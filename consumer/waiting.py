"""No silent waits: say what is awaited and why, and give up when it cannot come."""

import logging
import time
from collections.abc import Callable, Container

from ..common.errors import ControlsError, QueueError, QueueTimeoutError, StreamMismatchError
from ..common.format.meta import Meta
from ..common.protocol.directory import FileId, QueueDir
from ..common.protocol.failures import DISK, list_notes, read_note
from ..common.protocol.members import LEASE_S, Peer, Roster, State

log = logging.getLogger("batchspool")

QUIET_S = 3.0
DOUBT_S = 60.0
REPEAT_S = 60.0


class WaitMonitor:
    """One wait, for `file` or, without one, for the stream's description.

    `remind` tells the producers of it, and `watch` is `QueueSession.watch`.
    """

    def __init__(
        self,
        queue: QueueDir,
        roster: Roster,
        meta: Meta | None,
        file: FileId | None,
        timeout_s: float | None,
        remind: Callable[[FileId | None], None],
        watch: Callable[[], bool],
    ) -> None:
        self._queue, self._roster, self._meta, self._watch = queue, roster, meta, watch
        self._file, self._timeout_s, self._remind = file, timeout_s, remind
        self._started = self._producer_seen = self._said_at = self._check_at = time.monotonic()
        self._remind_at, self._explain_at = self._started + 0.15, self._started + QUIET_S
        self._said, self._has_own_producers = "", False
        self._old_notes: Container[str] | None = None

    def check(self) -> bool:
        """Call this often while waiting. It logs a long wait, and raises on a hopeless one.

        It looks at the queue ever more seldom, down to once a second, and returns whether it did.
        """
        now = time.monotonic()
        if now < self._check_at:
            return False
        self._has_own_producers = self._watch()
        waited_s = now - self._started
        self._check_at = now + min(max(waited_s, 0.1), 1)
        producers = [peer for peer in self._roster.look().values() if peer.alive and not peer.is_trainer]
        if producers and not any(peer.state == State.FULL for peer in producers):
            self._producer_seen = now
        if now > self._remind_at and any(peer.serving for peer in producers):
            self._remind_at = now + min(2 * waited_s, LEASE_S - 2)
            self._remind(self._file)
        if not producers:
            self._refuse_small_disk()
        self._refuse_hopeless(producers)
        subject = self._queue.path(self._file) if self._file else f"a stream in {self._queue}"
        if self._timeout_s is not None and now - self._producer_seen > self._timeout_s:
            raise QueueTimeoutError(
                f"gave up waiting for {subject} after {self._timeout_s:g} s (timeout_s): "
                f"{self._reason(producers)}"
            )
        if now > self._explain_at:
            self._explain_at, reason = now + QUIET_S / 2, self._reason(producers)
            if reason != self._said or now - self._said_at > REPEAT_S:
                log.warning("Waiting %.0f s for %s: %s", waited_s, subject, reason)
                self._said, self._said_at = reason, now
        return True

    def _refuse_small_disk(self) -> None:
        """A note from before this wait may be about settings that have been mended since."""
        notes = list_notes(self._queue)
        self._old_notes = notes if self._old_notes is None else self._old_notes
        is_new = any(tag == DISK and name not in self._old_notes for name, tag in notes.items())
        if is_new and (text := read_note(self._queue, tag=DISK)):
            raise QueueError(text)

    def _refuse_hopeless(self, producers: list[Peer]) -> None:
        if self._meta is None or self._file is None:
            return
        is_steered = self._file.tag != self._meta.tag({})
        if is_steered and (rejection := read_note(self._queue, tag=self._file.tag)) is not None:
            raise ControlsError(rejection)
        metas = [peer.meta for peer in producers if peer.serving and peer.meta]
        causes = [self._meta.mismatch(meta, "this trainer", "the queue") for meta in metas]
        if causes and all(causes):
            raise StreamMismatchError(
                f"{self._queue} now serves another stream: {causes[0]}. "
                "Restart the producer as it was, or restart the trainer."
            )

    def _reason(self, producers: list[Peer]) -> str:
        if not any(peer.serving for peer in producers) and (crash := read_note(self._queue)):
            return f"the provider crashed. Mend it and start the producer again.\n{crash}"
        if not producers and (text := read_note(self._queue, tag=DISK)):
            return f"the last producer stopped: {text}"
        if not producers and self._has_own_producers:
            return "this trainer's own workers are starting."
        if not producers:
            return "no producer is running on this queue. Start one with `batchspool produce CONFIG`."
        if all(peer.state == State.LAUNCHING for peer in producers):
            return f"the {producers[0]} is waiting for Ray to start its workers."
        producers = [peer for peer in producers if peer.state != State.LAUNCHING]
        responding = [peer for peer in producers if not peer.silent]
        if not responding:
            return f"the {producers[0]} does not respond: it is stopped, or its provider is hung."
        for peer in responding:
            if peer.state == State.FULL:
                return f"the {peer} reports that the disk is full."
        is_long = time.monotonic() - self._started > DOUBT_S
        doubt = " If that should be quick, its provider is hung." * is_long
        claims = {draft.owner: draft.file for draft in self._queue.drafts() if draft.file}
        builders = [peer for peer in responding if peer.id in claims]
        if builders:
            peer = min(builders, key=lambda peer: claims[peer.id] != self._file)
            file = "it" if claims[peer.id] == self._file else "another file"
            return f"the {peer} is still building {file}.{doubt}"
        if not any(peer.serving for peer in responding):
            return f"the {responding[0]} is still loading its data or building its first files.{doubt}"
        return f"the {responding[0]} is running but has not published it."
