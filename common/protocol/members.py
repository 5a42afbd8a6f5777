"""Who is using a queue, and who is still alive.

Each process shows one entry, `<id>.<heartbeat>.<state>.<pace>`, whose content is its *info*. It is alive
if it is seen to hold that entry's lock, or to move its heartbeat. Timestamps are never compared, so clocks
may differ. A wrong verdict costs time and never changes what a stream delivers.

Every call here may be a request to a file server that hundreds of ranks share. So heartbeats are read from
one listing, and only a few entries are ever opened.
"""

import os
import re
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from ..filesystem import lock
from ..format import records
from ..format.meta import Meta
from .directory import MEMBERS, OWNER, TRAINERS, QueueDir
from .entries import Entry

HEARTBEAT_S = 1.0
LEASE_S = 5.0
"""A heartbeat that stands still for this long has stopped."""
FEW = 8
"""Up to this many processes of a kind are watched closely. More make a crowd, in which each is sparing."""


class State(StrEnum):
    LAUNCHING = "launching"  # Keeps producers running on a cluster, and builds nothing itself.
    PREPARING = "preparing"  # A producer that is loading its data; it has no stream yet.
    JOINING = "joining"
    SERVING = "serving"
    FULL = "full"  # Serving, but the disk has no room for a file that is needed.
    WAITING = "waiting"  # A consumer with no stream yet.
    BOUND = "bound"


_NAME = re.compile(rf"{OWNER}\.[0-9]{{12}}\.({'|'.join(State)})\.([0-9]+)-([0-9]+)")


def lock_domain(queue: QueueDir) -> str:
    """Return a name shared only by processes that are sure to see each other's locks here."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    host = boot.read_text().strip() if boot.exists() else socket.gethostname()
    return f"{host}/{os.stat(queue.root).st_dev}"


PACE_S = 20.0


class Pace:
    """Counts batches, and times one activity: building for a producer, waiting for a trainer.

    One thread updates it, and the heartbeat's reads it.
    """

    def __init__(self) -> None:
        self.batches = 0
        self._clock: tuple[float, float | None] = (0.0, None)  # Seconds so far, and since when it runs.
        self._samples: deque[tuple[float, int, float]] = deque()

    def __enter__(self) -> None:
        self._clock = (self._clock[0], time.monotonic())

    def __exit__(self, *error: object) -> None:
        self._clock = (self.seconds, None)

    @property
    def seconds(self) -> float:
        total, since = self._clock
        return total if since is None else total + time.monotonic() - since

    def sample(self) -> tuple[float, float]:
        """Return the batches a second, and the activity's share of the time. Start-up does not count."""
        now, samples = time.monotonic(), self._samples
        samples.append((now, self.batches, self.seconds))
        while len(samples) > 2 and (not samples[0][1] or now - samples[1][0] > PACE_S):
            samples.popleft()
        elapsed_s, batches, seconds = (new - old for new, old in zip(samples[-1], samples[0], strict=True))
        return (batches / elapsed_s, min(max(seconds / elapsed_s, 0), 1)) if elapsed_s else (0.0, 0.0)


class Member:
    """This process's presence. A thread moves the heartbeat and puts vanished entries back.

    Without `create_queue`, a member creates nothing until somebody else has set the queue up.
    """

    def __init__(self, queue: QueueDir, state: State, *, create_queue: bool = True) -> None:
        # The time comes first only so that the earlier of two rivals usually wins.
        self.id = f"{time.time_ns() // 10**6:012x}{secrets.token_hex(4)}"
        self.pace = Pace()
        self.entries: set[Entry] = set()
        self._queue, self._state, self._may_write = queue, state, create_queue
        self._info: Mapping[str, Any] = {}
        folder = TRAINERS if state == State.WAITING else MEMBERS
        self._entry = Entry(queue, folder, self.id, self._encoded_info)
        self._info_changed = False
        self._beats = 0
        self._mutex = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._live, name="batchspool-heartbeat", daemon=True)
        self._thread.start()

    def announce(self, state: State, meta: Meta | None = None) -> None:
        """Show a new state at once. If this raises `OSError`, the heartbeat keeps trying."""
        with self._mutex:
            self._state, self._may_write = state, True
            if meta is not None:
                self._info, self._info_changed = {"meta": meta.as_dict(brief=True)}, True
            self._beat()

    def close(self) -> None:
        self._closed.set()
        with self._mutex:
            self._entry.close()

    def restore(self, entries: Iterable[Entry] | None = None) -> None:
        """Put back those of `entries` that have vanished, by default of all that were added."""
        for entry in list(self.entries) if entries is None else entries:
            with suppress(OSError):
                entry.restore()

    def _encoded_info(self, locked: bool) -> bytes:
        domain = lock_domain(self._queue) if locked else None
        return records.encode(
            {**self._info, "host": socket.gethostname(), "pid": os.getpid(), "lock_domain": domain}
        )

    def _beat(self) -> bool:
        """Move the heartbeat, and return whether the entry had to be written."""
        self._beats += 1
        pace = "-".join(str(round(1000 * figure)) for figure in self.pace.sample())
        anew, self._info_changed = self._info_changed, False
        return self._entry.show(f"{self._beats:012d}.{self._state}.{pace}", anew=anew)

    def _live(self) -> None:
        while not self._closed.wait(HEARTBEAT_S):
            was_lost = True
            with suppress(OSError), self._mutex:
                queue = self._queue
                self._may_write = self._may_write or (queue.exists() and MEMBERS in queue.names())
                was_lost = self._may_write and self._beat()
            # Whatever took this entry has probably taken the others. Otherwise they are checked in turn.
            if entries := list(self.entries):
                self.restore(entries if was_lost else [entries[self._beats % len(entries)]])


@dataclass
class Peer:
    """What has been seen of one member. Times are on the observer's own monotonic clock."""

    id: str
    folder: str
    name: str
    state: State
    changed_at: float
    moved: bool = False
    info: Mapping[str, Any] | None = None
    meta: Meta | None = None
    """The stream in its info, once it has one."""
    examined: bool = False
    """The last look tried to read its info. In a crowd, most are not."""
    damaged: bool = False
    locked: bool | None = None
    probed_at: float = float("-inf")
    batches_per_s: float = 0.0
    time_share: float = 0.0

    @property
    def silent(self) -> bool:
        return time.monotonic() - self.changed_at > LEASE_S

    @property
    def late(self) -> bool:
        return time.monotonic() - self.changed_at > 2 * HEARTBEAT_S

    @property
    def alive(self) -> bool | None:
        """None until there is proof either way, which takes `LEASE_S` at most."""
        if self.locked is not None:
            return self.locked
        return False if self.silent else self.moved or None

    @property
    def serving(self) -> bool:
        return self.state in (State.SERVING, State.FULL)

    @property
    def is_trainer(self) -> bool:
        return self.state in (State.WAITING, State.BOUND)

    def __str__(self) -> str:
        role = "trainer" if self.is_trainer else "producer"
        return f"{role} (pid {self.info['pid']} on {self.info['host']})" if self.info else role


class Roster:
    """Watches the members of a queue. Safe to share between threads.

    Args:
        trainers: Whether to list the trainers too.
        just_one: Examine only one member that seems to be alive, which is all that a rank needs.
    """

    def __init__(self, queue: QueueDir, *, trainers: bool = True, just_one: bool = False) -> None:
        self._queue, self._just_one = queue, just_one
        self._folders = (MEMBERS, TRAINERS) if trainers else (MEMBERS,)
        self._peers: dict[str, Peer] = {}
        self._looked_at = float("-inf")
        self._domain: str | None = None
        self._mutex = threading.Lock()

    def look(self, *, max_age_s: float = HEARTBEAT_S / 2, everyone: bool = False) -> dict[str, Peer]:
        """Return the members by id.

        Args:
            max_age_s: A lock is probed again once the last probe is this old.
            everyone: Examine every member, even in a crowd.
        """
        with self._mutex:
            now = time.monotonic()
            watching, self._looked_at = now - self._looked_at < LEASE_S, now
            peers: dict[str, Peer] = {}
            for folder in self._folders:
                listed = self._list(folder, now, watching)
                quota = 1 if self._just_one else len(listed) if everyone or len(listed) <= FEW else 2
                for peer in sorted(listed, key=_least_telling):
                    # A producer's info says how large the backlog is, on which all of them must agree.
                    needs_info = peer.info is None and peer.serving and not self._just_one
                    peer.examined = quota > 0 or peer.late or needs_info
                    if not peer.examined:
                        peer.locked, peer.probed_at = peer.locked and None, float("-inf")
                    elif peer.info is None or now - peer.probed_at >= max_age_s:
                        with suppress(OSError):  # Renamed since the listing; the next look will do.
                            self._probe(peer)
                            peer.probed_at = now
                    quota -= peer.alive is not False and not (peer.late or peer.damaged)
                peers |= {peer.id: peer for peer in listed}
            self._peers = peers
            return peers

    def _list(self, folder: str, now: float, watching: bool) -> list[Peer]:
        # Sorted, so that an entry listed twice during a rename counts under its newer name.
        matches = map(_NAME.fullmatch, sorted(self._queue.names(folder)))
        peers = []
        for match in {match[1]: match for match in matches if match}.values():
            name, state = match[0], State(match[2])
            peer = self._peers.get(match[1]) or Peer(match[1], folder, name, state, now)
            peer.batches_per_s, peer.time_share = int(match[3]) / 1000, int(match[4]) / 1000
            if peer.state != state:
                peer.state, peer.info, peer.meta = state, None, None
            if peer.name != name:
                # After a long gap the move may itself be long past, and proves nothing.
                peer.name, peer.changed_at, peer.moved = name, now, watching
                peer.locked = peer.locked or None
            peers.append(peer)
        return peers

    def _probe(self, peer: Peer) -> None:
        path = self._queue.path(peer.folder, peer.name)
        if peer.info is None:
            peer.info = records.read(path)
            peer.meta = Meta.of(peer.info["meta"]) if peer.info and "meta" in peer.info else None
            peer.damaged = peer.info is None
            self._domain = self._domain or lock_domain(self._queue)
        if peer.info and peer.info["lock_domain"] == self._domain:
            with open(path, "rb", buffering=0) as file:
                taken = lock(file, shared=True)
            peer.locked = None if taken is None else not taken


def _least_telling(peer: Peer) -> tuple[bool, ...]:
    """Put first the members that have a stream and are seen to live, and of those the ones already read."""
    return not (peer.serving or peer.state == State.BOUND), not peer.alive, peer.info is None


def present(peers: Mapping[str, Peer], owner: str) -> bool:
    """Say whether `owner` may still be alive."""
    return owner in peers and peers[owner].alive is not False


def largest(peers: Mapping[str, Peer], meta: Meta, key: str) -> int:
    """Return the largest value that any serving producer has for a key, or else the one in `meta`."""
    metas = (peer.meta for peer in peers.values() if peer.serving and peer.alive is not False)
    return int(max((getattr(own, key) for own in metas if own), default=getattr(meta, key)))
