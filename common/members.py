"""Who is using a queue, and who is still alive.

Each process shows one entry, `<id>.<heartbeat>.<state>.<pace>`, whose content is its *card*. It is alive
if it is seen to hold that entry's lock, or to move its heartbeat. Timestamps are never compared, so clocks
may differ. A wrong verdict costs time and never changes what a stream delivers.
"""

import fcntl
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from . import records
from .entries import Entry
from .layout import MEMBERS, OWNER, QueueDir
from .pace import Pace

HEARTBEAT_S = 0.5
LEASE_S = 5.0
"""A heartbeat that stands still for this long has stopped."""


class State(StrEnum):
    LAUNCHING = "launching"  # Keeps producers running on a cluster, and builds nothing itself.
    PREPARING = "preparing"  # A producer that is loading its data; it has no stream yet.
    JOINING = "joining"
    SERVING = "serving"
    FULL = "full"  # Serving, but the disk is full.
    WAITING = "waiting"  # A consumer with no stream yet.
    BOUND = "bound"


_NAME = re.compile(rf"{OWNER}\.[0-9]{{12}}\.({'|'.join(State)})\.([0-9]+)-([0-9]+)")


def lock_domain(queue: QueueDir) -> str | None:
    """Return a name shared by exactly the processes that see each other's locks here, if locks work."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    try:
        host = boot.read_text().strip() if boot.exists() else socket.gethostname()
        descriptor = os.open(queue.path(MEMBERS), os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return f"{host}/{os.fstat(descriptor).st_dev}"
        finally:
            os.close(descriptor)
    except OSError:
        return None


class Member:
    """This process's presence. A thread moves the heartbeat and puts vanished entries back.

    A `shy` member creates nothing until somebody else has set the queue up.
    """

    def __init__(self, queue: QueueDir, state: State, *, shy: bool = False) -> None:
        # The time comes first only so that the earlier of two rivals usually wins.
        self.id = f"{time.time_ns() // 10**6:012x}{secrets.token_hex(4)}"
        self.pace = Pace()
        self.entries: set[Entry] = set()
        self._queue, self._state, self._shy = queue, state, shy
        self._card: Mapping[str, Any] = {}
        self._entry: Entry | None = None
        self._card_changed = False
        self._beats = 0
        self._mutex = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._live, name="batchspool-heartbeat", daemon=True)
        self._thread.start()

    def announce(self, state: State, card: Mapping[str, Any] | None = None) -> None:
        """Show a new state at once. If this raises `OSError`, the heartbeat keeps trying."""
        with self._mutex:
            self._state, self._shy = state, False
            if card is not None:
                self._card, self._card_changed = card, True
            self._beat()

    def close(self) -> None:
        self._closed.set()
        with self._mutex:
            if self._entry is not None:
                self._entry.close()

    def _beat(self) -> None:
        if self._closed.is_set():
            return
        content = None
        if self._entry is None or self._card_changed:
            self._queue.prepare()
            domain = lock_domain(self._queue)
            who = {"host": socket.gethostname(), "pid": os.getpid(), "lock_domain": domain}
            content, self._card_changed = records.encode({**self._card, **who}), False
            if self._entry is None:
                self._entry = Entry(self._queue, MEMBERS, self.id, content, locked=bool(domain))
        self._beats += 1
        pace = "-".join(str(round(1000 * figure)) for figure in self.pace.sample())
        self._entry.show(f"{self._beats:012d}.{self._state}.{pace}", content)

    def _live(self) -> None:
        while not self._closed.wait(HEARTBEAT_S):
            with suppress(OSError), self._mutex:
                if not self._shy or MEMBERS in self._queue.names():
                    self._beat()
            for entry in list(self.entries):
                with suppress(OSError):
                    entry.restore()


@dataclass
class Peer:
    """What has been seen of one member. Times are on the observer's own monotonic clock."""

    id: str
    name: str
    state: State
    changed_at: float
    moved: bool = False
    card: Mapping[str, Any] | None = None
    damaged: bool = False
    locked: bool | None = None
    probed_at: float = float("-inf")
    batches_per_s: float = 0.0
    time_share: float = 0.0

    @property
    def silent(self) -> bool:
        return time.monotonic() - self.changed_at > LEASE_S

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
        return f"{role} (pid {self.card['pid']} on {self.card['host']})" if self.card else role


class Roster:
    """Watches the members of a queue. Safe to share between threads."""

    def __init__(self, queue: QueueDir) -> None:
        self._queue = queue
        self._peers: dict[str, Peer] = {}
        self._looked_at = float("-inf")
        self._domain: str | None = None
        self._mutex = threading.Lock()

    def look(self, *, max_age_s: float = HEARTBEAT_S) -> dict[str, Peer]:
        """Return the members by id. Locks are probed again once the last probe is `max_age_s` old."""
        with self._mutex:
            now = time.monotonic()
            watching, self._looked_at = now - self._looked_at < LEASE_S, now
            # Sorted, so that an entry listed twice during a rename counts under its newer name.
            matches = map(_NAME.fullmatch, sorted(self._queue.names(MEMBERS)))
            peers = {}
            for match in {match[1]: match for match in matches if match}.values():
                name, state = match[0], State(match[2])
                peer = self._peers.get(match[1]) or Peer(match[1], name, state, now)
                peer.batches_per_s, peer.time_share = int(match[3]) / 1000, int(match[4]) / 1000
                if peer.state != state:
                    peer.state, peer.card = state, None
                if peer.name != name:
                    # After a long gap the move may itself be long past, and proves nothing.
                    peer.name, peer.changed_at, peer.moved = name, now, watching
                if peer.card is None or now - peer.probed_at >= max_age_s:
                    with suppress(OSError):  # Renamed since the listing; the next look will do.
                        self._probe(peer)
                        peer.probed_at = now
                peers[peer.id] = peer
            self._peers = peers
            return peers

    def _probe(self, peer: Peer) -> None:
        path = self._queue.path(MEMBERS, peer.name)
        if peer.card is None:
            peer.card = records.read(path)
            peer.damaged = peer.card is None
            self._domain = self._domain or lock_domain(self._queue)
        if self._domain and peer.card and peer.card["lock_domain"] == self._domain:
            with open(path, "rb", buffering=0) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    peer.locked = False
                except BlockingIOError:
                    peer.locked = True


def present(peers: Mapping[str, Peer], owner: str) -> bool:
    """Say whether `owner` may still be alive."""
    return owner in peers and peers[owner].alive is not False


def window_files(peers: Mapping[str, Peer], default: int) -> int:
    """Return how many files a cursor wants: the largest `max_backlog_files` of any producer."""
    serving = (peer for peer in peers.values() if peer.serving and peer.alive is not False)
    return max((peer.card["max_backlog_files"] for peer in serving if peer.card), default=default)
