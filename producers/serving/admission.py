"""When a producer may serve: the rules for a used queue, and for a worker that joins a running job."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ...common.errors import StreamMismatchError
from ...common.filesystem import remove
from ...common.format.meta import Meta, read_meta, write_meta
from ...common.format.stream import digest
from ...common.protocol.cursors import list_cursors, old_cursors_in
from ...common.protocol.directory import CURSORS, DRAFTS, SPLITS, Backoff, QueueDir
from ...common.protocol.failures import clear_notes
from ...common.protocol.members import Member, Peer, Roster, State, present
from ..sources.contents import Snapshot, begin_snapshot

STARTING = "its start"
"""A worker's activity until it serves."""


def agree_on_size(queue: QueueDir, roster: Roster, meta: Meta) -> int:
    """Return the batches a file that this stream has in the queue, or is to have.

    Each worker has measured its own. The first to arrive leaves that in a link, which lasts until somebody
    serves. Propose, then look.
    """
    proposed = meta.batches_per_file
    with suppress(OSError, ValueError):  # Without links, rivals that start together may be refused.
        queue.prepare()
        with suppress(FileExistsError):
            os.symlink(str(proposed), proposal_path(queue, meta))
        proposed = max(1, int(os.readlink(proposal_path(queue, meta))))
    with suppress(OSError):
        for peer in roster.look(max_age_s=0).values():
            if peer.meta and peer.alive is not False and peer.meta.stream == meta.stream:
                return peer.meta.batches_per_file
    return proposed


def proposal_path(queue: QueueDir, meta: Meta) -> str:
    return queue.path(DRAFTS, f"{digest([meta.stream, meta.batch_size])}.size")


def join(queue: QueueDir, member: Member, roster: Roster, meta: Meta) -> None:
    """Make the queue this stream's, or raise `StreamMismatchError` and leave it as it is."""
    # Announce, then look: of two rivals that start together, at least one sees the other.
    member.announce(State.JOINING, meta)
    backoff = Backoff(shortest_s=0.05, longest_s=0.25)
    while _must_wait(queue, member, roster, meta):
        time.sleep(backoff.next_s())
    old = read_meta(queue)
    peers = roster.look()
    # Without meta.pkl, only a live producer can vouch for the code that built the files.
    current = old.same_build(meta) if old else any(p.serving and p.alive for p in peers.values())
    if not current:
        for split in {*SPLITS, *meta.split_names, *(old.split_names if old else ())}:
            for file in queue.files(split):
                remove(queue.path(file))
    if old is not None and old.filing != meta.filing:
        for cursor in list_cursors(queue):
            if not present(peers, cursor.owner):
                remove(queue.path(CURSORS, cursor.name))
    for name in old_cursors_in(queue.names(CURSORS)):
        remove(queue.path(CURSORS, name))
    write_meta(queue, meta, member.id)
    clear_notes(queue)
    member.announce(State.SERVING)
    remove(proposal_path(queue, meta))


def _must_wait(queue: QueueDir, member: Member, roster: Roster, meta: Meta) -> bool:
    undecided = False
    for peer in roster.look(max_age_s=0).values():
        if peer.id == member.id or peer.alive is False:
            continue
        if peer.info is None:
            undecided |= peer.examined and not peer.damaged and not peer.silent
        elif objection := conflict(peer, meta):
            # Between two that are still joining, the later gives way.
            if peer.alive and (peer.state != State.JOINING or peer.id < member.id):
                raise StreamMismatchError(f"cannot produce into {queue}: {objection}")
            undecided = True
    return undecided


def conflict(peer: Peer, meta: Meta) -> str | None:
    """Return why this stream cannot share a queue with `peer`, if it cannot."""
    if peer.meta is None:
        return None
    advice = "Stop it first, or use another --queue."
    if found := meta.mismatch(peer.meta, "this config", "the queue"):
        return f"a {peer} is using it for another stream: {found}. {advice}"
    if peer.meta.code != meta.code and peer.state != State.BOUND:
        return f"a {peer} is running another version of the provider's code. {advice}"
    return None


class Job(NamedTuple):
    meta: Meta
    snapshot: Snapshot


class JobWorker:
    """A worker's side of its job. Make it before the provider, so that the provider sees the job's files.

    Args:
        job: None if no worker has started yet.
        hand_on: Is then given the job that this one begins.
        expect: See `loop.Supervisor`.
    """

    def __init__(
        self, job: Job | None, hand_on: Callable[[Job], None], expect: Callable[[str, float], None]
    ):
        self._job, self._hand_on, self._expect = job, hand_on, expect
        self._snapshot = begin_snapshot(job.snapshot if job else {})
        self.is_serving = False

    def approve(self, meta: Meta) -> None:
        if self._job is None:
            self._hand_on(Job(replace(meta, own={}), self._snapshot))
            return
        job = self._job.meta
        if meta.size_independent:  # Each worker may have measured another size.
            job = replace(job, batches_per_file=meta.batches_per_file)
        if found := meta.mismatch(job, "this worker", "the job"):
            raise StreamMismatchError(
                f"the data has changed since the job began: {found}. Put it back, or start the job again."
            )

    def expect(self, activity: str, limit_s: float) -> None:
        self.is_serving = activity != STARTING
        self._expect(activity, limit_s)


def retry_after_s(failures: int) -> float:
    """Return the pause after this many failed starts in a row: none, then from a second up to a minute."""
    return 0.0 if failures <= 1 else min(2.0 ** min(failures - 2, 6), 60.0)
