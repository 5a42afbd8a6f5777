"""Decide which file to build next, sweep away what nobody wants, and sleep until a cursor moves."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from watchdog.events import (
    FileCreatedEvent,
    FileMovedEvent,
    FileSystemEvent,
    FileSystemEventHandler,
)
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from ...common.filesystem import remove
from ...common.format import records
from ...common.format.meta import Meta
from ...common.protocol.cursors import ENDLESS, Cursor, Share, Wait, cursors_in, waits_in
from ...common.protocol.directory import CURSORS, DRAFTS, Backoff, Draft, FileId, QueueDir
from ...common.protocol.members import LEASE_S, Peer, Roster, largest, present

# A file's urgency is its distance, in files, from the nearest cursor, or else one of these.
AWAITED = -1
"""A trainer is blocked on it."""
FIRST_UNREAD = 0.5
"""It is the first file of a split that nobody is reading."""
FAR = 64
"""Files this far ahead are built in bursts, since a survey of so large a backlog costs more than a file."""
KEPT = float("inf")
"""It is costly, and there already, and a trainer that lags will come to it. It stays if there is room."""
UNWATCHED_TURNS = 50
"""After so many files with no long pause, a producer stops listening for events."""


@dataclass
class Survey:
    """One look at the queue."""

    urgency: dict[FileId, float]
    """Of each wanted file. A trainer needs those at 0 or below, and the rest are look-ahead."""
    missing: list[FileId]
    """Wanted files that are not there, the most urgent first."""
    ready: list[FileId]
    """Those that are, in the same order."""
    drafts: list[Draft]
    claims: dict[FileId, list[str]]
    """The drafts of each file that may still be finished."""
    peers: Mapping[str, Peer]
    window: int
    cost_s: float


class Scheduler:
    def __init__(self, queue: QueueDir, roster: Roster, meta: Meta) -> None:
        self._queue, self._roster, self._meta = queue, roster, meta
        self.plain_tag = meta.tag({})
        self.controls: dict[str, Mapping[str, Any]] = {self.plain_tag: {}}
        """By tag, for every cursor that was last seen."""
        self._parked = {split: Cursor("", 0, split, Share(0), self.plain_tag) for split in meta.split_names}
        self._first_seen: dict[str, float] = {}
        self._surveyed: set[str] = set()  # The names beside the cursors, at the last survey.
        self._slack = 0  # How many rows a cursor may move before the next.

    def has_moved(self) -> bool:
        """Say, from one listing, whether the trainers may want something else than at the last survey."""
        names = set(self._queue.names(CURSORS))
        new, gone = names - self._surveyed, self._surveyed - names
        if not self._slack or len(new) != len(gone):
            return bool(new or gone)
        before = {cursor.key: cursor.share.start for cursor in cursors_in(gone)}
        moves = [cursor.share.start - before.get(cursor.key, ENDLESS) for cursor in cursors_in(new)]
        return len(moves) < len(new) or not all(0 <= move < self._slack for move in moves)

    def survey(self) -> Survey:
        """Look at the queue and sweep it.

        Each thing is listed before what justifies it (files, then cursors, then members), so that
        nothing made in between is taken for unwanted.
        """
        queue, meta, started = self._queue, self._meta, time.monotonic()
        drafts = queue.drafts()
        files = {file for split in meta.split_names for file in queue.files(split)}
        self._surveyed = set(queue.names(CURSORS))
        peers = self._roster.look()
        now, seen = time.monotonic(), self._first_seen
        names = [*(draft.name for draft in drafts), *self._surveyed]
        self._first_seen = {name: seen.get(name, now) for name in names}

        most = max(1, largest(peers, meta, "max_backlog_bytes") // largest(peers, meta, "file_bytes"))
        count = min(largest(peers, meta, "max_backlog_files"), most)
        # No need to name the far end of a long window before the files in front of it exist.
        horizon = 2 * len(files) + len(drafts) + FAR
        cursors = self._understood(cursors_in(self._surveyed))
        urgency = self._urgency(cursors, peers, min(count, horizon))
        if meta.is_costly:
            urgency |= dict.fromkeys(_still_to_come(files - urgency.keys(), cursors, peers, meta), KEPT)
        for file in self._awaited(waits_in(self._surveyed), peers) & urgency.keys():
            urgency[file] = AWAITED
        order = sorted(sorted(urgency), key=urgency.__getitem__)
        urgency = {file: urgency[file] for n, file in enumerate(order) if n < most or urgency[file] <= 0}
        for file in files - urgency.keys():
            queue.discard(file)
        claims = self._sweep_drafts(drafts, peers)
        for peer in peers.values():
            if peer.alive is False or peer.damaged:  # A live owner puts its entry back.
                remove(queue.path(peer.folder, peer.name))
        missing, ready = ([file for file in urgency if (file in files) == there] for there in (False, True))
        depth = min(count, len(ready) // len(meta.split_names))
        self._slack = depth // 16 * meta.rows_per_file if depth >= FAR else 0
        return Survey(urgency, missing, ready, drafts, claims, peers, count, time.monotonic() - started)

    def age_s(self, name: str) -> float:
        """Return for how long a draft or cursor has been seen under this name."""
        return time.monotonic() - self._first_seen[name]

    def _understood(self, cursors: list[Cursor]) -> list[Cursor]:
        """Return the cursors whose controls are known, and remove damaged and foreign ones."""
        known = {self.plain_tag: self.controls[self.plain_tag]}
        for cursor in cursors:
            if cursor.tag in self.controls:
                known[cursor.tag] = self.controls[cursor.tag]
            elif cursor.tag not in known:
                path = self._queue.path(CURSORS, cursor.name)
                try:
                    controls = records.read(path)
                except OSError:  # It has moved on.
                    continue
                if controls and self._meta.tag(controls) == cursor.tag:
                    known[cursor.tag] = controls
                else:
                    remove(path)
        self.controls = known
        return [cursor for cursor in cursors if cursor.tag in known]

    def _awaited(self, waits: list[Wait], peers: Mapping[str, Peer]) -> set[FileId]:
        """Return the files that trainers are blocked on. On a full disk, one may have no entry."""
        awaited = set()
        for wait in waits:
            if not present(peers, wait.owner) and (wait.owner in peers or self.age_s(wait.name) > LEASE_S):
                remove(self._queue.path(CURSORS, wait.name))
            elif wait.file:
                awaited.add(wait.file)
        return awaited

    def _urgency(self, cursors: list[Cursor], peers: Mapping[str, Peer], count: int) -> dict[FileId, float]:
        """Return every wanted file's distance from the nearest cursor."""
        urgency: dict[FileId, float] = {}
        live = {cursor.owner for cursor in cursors if present(peers, cursor.owner)}
        for split in self._meta.split_names:
            own = [cursor for cursor in cursors if cursor.split == split]
            wanting = [cursor for cursor in own if cursor.owner in live]
            dead = [cursor for cursor in own if cursor.owner not in live]
            if endless := [cursor for cursor in wanting or dead if cursor.share.stop == ENDLESS]:
                self._parked[split] = min(endless, key=self._staleness)
            parked = self._parked[split]
            for cursor in dead:
                if wanting or cursor != parked:
                    remove(self._queue.path(CURSORS, cursor.name))
            # Controls end with their sender: what they name may be gone, and nobody could take them back.
            readers = wanting or [parked._replace(tag=self.plain_tag)]
            for tag, indexes in {(c.tag, c.share.files(self._meta.rows_per_file, count)) for c in readers}:
                for place, index in enumerate(indexes):
                    # Past its first file, a window that nobody is reading waits for the others.
                    distance = place if wanting else place + count if place else FIRST_UNREAD
                    file = FileId(split, index, tag)
                    urgency[file] = min(distance, urgency.get(file, distance))
        return urgency

    def _staleness(self, cursor: Cursor) -> tuple[float, int]:
        return -self._first_seen[cursor.name], cursor.share.start

    def _sweep_drafts(self, drafts: list[Draft], peers: Mapping[str, Peer]) -> dict[FileId, list[str]]:
        claims: dict[FileId, list[str]] = {}
        for draft in drafts:
            if present(peers, draft.owner):
                if draft.file:
                    claims.setdefault(draft.file, []).append(draft.name)
            # An unknown owner may be writing its own first entry.
            elif draft.owner in peers or self.age_s(draft.name) > LEASE_S:
                remove(self._queue.path(DRAFTS, draft.name))
        return claims


def _still_to_come(
    files: set[FileId], cursors: list[Cursor], peers: Mapping[str, Peer], meta: Meta
) -> list[FileId]:
    live = {(c.split, c.tag, c.share) for c in cursors if present(peers, c.owner)}
    spans = [(split, tag, share.files_ahead(meta.rows_per_file)) for split, tag, share in live]
    return [
        f for f in files if any((f.split, f.tag) == (s, t) and f.file_idx in own for s, t, own in spans)
    ]


class CursorWatcher(FileSystemEventHandler):
    """Events come only from this host, and not at all past inotify's limits, so waits are also timed."""

    def __init__(self, queue: QueueDir) -> None:
        self._folder = queue.path(CURSORS)
        self._moved = threading.Event()
        self._backoff = Backoff(longest_s=0.5, share=1 / 4)
        self._may_have_changed = True
        self._observer: BaseObserver | None = None
        self._watched: int | None = None
        self._busy_turns = 0

    def on_any_event(self, event: FileSystemEvent) -> None:
        self._moved.set()

    def busy(self) -> None:
        """Note that there was work, so that the next waits are short."""
        self._backoff.reset()
        self._may_have_changed = True
        self._busy_turns += 1
        if self._busy_turns == UNWATCHED_TURNS:
            self.close()

    def wait(self) -> None:
        pause_s = self._backoff.next_s()
        # A producer that never idles for long needs no events, and would only pay for them.
        if pause_s > 0.005 and self._may_have_changed:
            self._may_have_changed, self._busy_turns = False, 0
            with suppress(OSError):
                self._watch()
        self._moved.wait(pause_s)
        self._moved.clear()

    def close(self) -> None:
        if self._observer is not None:
            self._observer.stop()
            self._observer = self._watched = None

    def _watch(self) -> None:
        inode = os.stat(self._folder).st_ino
        if inode != self._watched:  # The first time, or the folder has been made anew.
            self.close()
            self._watched = inode
            self._observer = Observer()
            self._observer.start()
            self._observer.schedule(self, self._folder, event_filter=[FileCreatedEvent, FileMovedEvent])
