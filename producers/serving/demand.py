"""Decide which file to build next, and sweep away what nobody wants."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...common import records
from ...common.cursors import ENDLESS, Cursor, list_cursors, window
from ...common.layout import CURSORS, DRAFTS, MEMBERS, SPLITS, Draft, FileId, QueueDir, remove
from ...common.members import LEASE_S, Peer, Roster, present, window_files
from ...common.stream import tag_of


@dataclass
class Survey:
    """One look at the queue."""

    missing: list[FileId]
    """Wanted files that are not there, the most urgent first."""
    drafts: list[Draft]
    claims: dict[FileId, list[str]]
    """The drafts of each file that may still be finished."""
    peers: Mapping[str, Peer]
    window: int


class Demand:
    def __init__(self, queue: QueueDir, roster: Roster, meta: Mapping[str, Any]) -> None:
        self._queue, self._roster, self._meta = queue, roster, meta
        self.plain_tag = tag_of(meta["fingerprint"], {})
        self.controls: dict[str, Mapping[str, Any]] = {self.plain_tag: {}}
        """By tag, for every cursor that was last seen."""
        self._parked = {split: Cursor("", 0, split, 0, 1, ENDLESS, self.plain_tag) for split in SPLITS}
        self._first_seen: dict[str, float] = {}

    def survey(self) -> Survey:
        """Look at the queue and sweep it.

        Each thing is listed before what justifies it (files, then cursors, then members), so that
        nothing made in between is taken for unwanted.
        """
        queue = self._queue
        drafts = queue.drafts()
        files = {file for split in SPLITS for file in queue.files(split)}
        cursors = list_cursors(queue)
        peers = self._roster.look()
        count = window_files(peers, self._meta["max_backlog_files"])
        now, seen = time.monotonic(), self._first_seen
        names = [*(draft.name for draft in drafts), *(cursor.name for cursor in cursors)]
        self._first_seen = {name: seen.get(name, now) for name in names}

        urgency = self._urgency(self._understood(cursors), peers, count)
        for file in files - urgency.keys():
            remove(queue.path(file))
        claims = self._sweep_drafts(drafts, peers)
        for peer in peers.values():
            if peer.alive is False or peer.damaged:  # A live owner puts its entry back.
                remove(queue.path(MEMBERS, peer.name))
        missing = sorted(urgency.keys() - files, key=lambda file: (urgency[file], file))
        return Survey(missing, drafts, claims, peers, count)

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
                if controls and tag_of(self._meta["fingerprint"], controls) == cursor.tag:
                    known[cursor.tag] = controls
                else:
                    remove(path)
        self.controls = known
        return [cursor for cursor in cursors if cursor.tag in known]

    def _urgency(self, cursors: list[Cursor], peers: Mapping[str, Peer], count: int) -> dict[FileId, int]:
        """Return every wanted file's distance from the nearest cursor."""
        urgency: dict[FileId, int] = {}
        for split in SPLITS:
            own = [cursor for cursor in cursors if cursor.split == split]
            wanting = [cursor for cursor in own if present(peers, cursor.owner)]
            dead = [cursor for cursor in own if not present(peers, cursor.owner)]
            if endless := [cursor for cursor in wanting or dead if cursor.stop == ENDLESS]:
                self._parked[split] = min(endless, key=self._staleness)
            parked = self._parked[split]
            for cursor in dead:
                if wanting or cursor != parked:
                    remove(self._queue.path(CURSORS, cursor.name))
            # Controls end with their sender: what they name may be gone, and nobody could take them back.
            for cursor in wanting or [parked._replace(tag=self.plain_tag)]:
                files = window(cursor, self._meta["batches_per_file"], count)
                for distance, file in enumerate(files):
                    # Past its first file, a window that nobody is reading waits for the others.
                    distance += count if distance and not wanting else 0
                    urgency[file] = min(distance, urgency.get(file, distance))
        return urgency

    def _staleness(self, cursor: Cursor) -> tuple[float, int]:
        return -self._first_seen[cursor.name], cursor.next_batch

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
