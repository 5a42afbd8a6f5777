"""`batchspool status`: look at a queue without changing it. This imports no torch."""

import json
import math
import os
import sys
import time
from contextlib import suppress
from typing import Any

import click

from ..common.errors import QueueError
from ..common.format.meta import read_meta
from ..common.protocol.cursors import ENDLESS, Cursor, list_cursors
from ..common.protocol.directory import SPLITS, QueueDir
from ..common.protocol.failures import list_notes, read_note
from ..common.protocol.members import HEARTBEAT_S, Peer, Roster, State
from ..common.terminal import printable
from . import options

WAITING_SHARE = 0.05
BUSY_SHARE = 0.6
MOST_WAITING = 0.99
"""A trainer that waits more has shown too little of its own speed to go by."""
_STREAM_KEYS = (
    "name",
    "provider",
    "fingerprint",
    "batch_size",
    "block_size",
    "batches_per_file",
    "collated",
)


def read_status(queue: QueueDir, roster: Roster) -> dict[str, Any]:
    """Return JSON-able facts. Rates and shares are each process's own, over its last 20 seconds."""
    if not queue.exists():
        raise QueueError(f"there is no queue at {queue}. Name one with --queue.")
    try:
        peers, meta, cursors = _live_peers(roster), read_meta(queue), list_cursors(queue)
        notes = (read_note(queue, tag=tag) for tag in reversed(list_notes(queue).values()))
        status: dict[str, Any] = {
            "queue": queue.root,
            "stream": meta
            and {key: getattr(meta, key) for key in _STREAM_KEYS} | {"settings": meta.stream},
            "splits": {split: _backlog(queue, split) for split in (meta.split_names if meta else SPLITS)},
            "producers": [_describe(peer, "busy_share") for peer in peers if not peer.is_trainer],
            "trainers": [_describe(p, "wait_share") | _place(p, cursors) for p in peers if p.is_trainer],
            "last_error": next(filter(None, notes), None),
        }
    except OSError as error:
        raise QueueError(f"cannot read {queue}: {error}") from None
    status["bottleneck"], status["verdict"] = _verdict(status)
    status["more_workers"] = _more_workers(status) if status["bottleneck"] == "producers" else 0
    return status


def _live_peers(roster: Roster) -> list[Peer]:
    """Locks answer at once. Another host's process has to be seen to move its heartbeat."""
    deadline = time.monotonic() + 2 * HEARTBEAT_S
    while True:
        peers = roster.look(everyone=True).values()
        if all(peer.alive is not None and peer.info for peer in peers) or time.monotonic() > deadline:
            return [peer for peer in peers if peer.alive]
        time.sleep(0.1)


def _backlog(queue: QueueDir, split: str) -> dict[str, Any]:
    sizes = {}
    for file in queue.files(split):
        with suppress(OSError):  # It has just been taken.
            sizes[file] = os.lstat(queue.path(file)).st_size
    indexes = sorted({file.file_idx for file in sizes})
    return {"files": len(sizes), "bytes": sum(sizes.values()), "file_indexes": indexes}


def _describe(peer: Peer, share: str) -> dict[str, Any]:
    info = peer.info or {}
    return {
        "pid": info.get("pid"),
        "host": info.get("host"),
        "state": "silent" if peer.silent else str(peer.state),
        "batches_per_s": peer.batches_per_s,
        share: peer.time_share,
    }


def _place(peer: Peer, cursors: list[Cursor]) -> dict[str, Any]:
    own = (c for c in cursors if (c.owner, c.split, c.share.stop) == (peer.id, "train", ENDLESS))
    share = next((cursor.share for cursor in own), None)
    return {"near_batch": share and share.start // share.size, "near_row": share and share.start}


def _verdict(status: dict[str, Any]) -> tuple[str | None, str]:
    producers, trainers = status["producers"], status["trainers"]
    serving = [producer for producer in producers if producer["state"] == State.SERVING]
    if any(producer["state"] == State.FULL for producer in producers):
        return "disk", "the disk is full: free some space"
    if not producers:
        advice = "mend the provider and start it again" if status["last_error"] else "start one"
        return "producers" if trainers else None, f"no producer is running: {advice}"
    if not serving:
        return "producers" if trainers else None, "no producer is serving yet"
    if not trainers:
        return None, "no trainer is running"
    waits = max(trainer["wait_share"] for trainer in trainers)
    busy = max(producer["busy_share"] for producer in serving)
    said = f"trainer waits {waits:.0%} of the time"
    if waits < WAITING_SHARE:
        return "trainer", f"{said}: the data keeps up, and the trainer is the bottleneck"
    if busy >= BUSY_SHARE:
        more = (
            f"{'At least' if waits > MOST_WAITING else 'About'} {_more_workers(status)} more would keep up"
        )
        return "producers", f"{said}: the producers are the bottleneck; add producers (--workers). {more}"
    return "queue", f"{said} though producers are idle: raise batches_per_file or max_backlog_files"


def _more_workers(status: dict[str, Any]) -> int:
    """Return how many more of the present kind would feed the trainer that waits most.

    It now gets the rows of the time in which it does not wait, from the work that the producers do.
    """
    shares = [one["busy_share"] for one in status["producers"] if one["state"] == State.SERVING]
    waits = max((one["wait_share"] for one in status["trainers"]), default=0)
    return max(math.ceil(round(sum(shares) / (1 - min(waits, MOST_WAITING)), 2)) - len(shares), 1)


def status_lines(status: dict[str, Any]) -> list[str]:
    stream = status["stream"]
    lines = [f"queue     {status['queue']}", "stream    none yet"]
    if stream:
        shape = str(stream["batch_size"]) + f" x {stream['block_size']}" * (not stream["collated"])
        lines[1] = (
            f"stream    {stream['name']} ({stream['provider']}, {stream['fingerprint'][:8]}), batches of "
            f"{shape}, {stream['batches_per_file']} a file"
        )
    for split, backlog in status["splits"].items():
        indexes = backlog["file_indexes"]
        span = f" (files {indexes[0]:,} to {indexes[-1]:,})" if indexes else ""
        lines.append(f"{split:9} {backlog['files']} ready{span}, {backlog['bytes'] / 1e6:,.1f} MB")
    for role, share, verb in (("producer", "busy_share", "busy"), ("trainer", "wait_share", "waits")):
        for one in status[f"{role}s"]:
            place = "" if one.get("near_batch") is None else f", near batch {one['near_batch']:,}"
            lines.append(
                f"{role:9} pid {one['pid']} on {one['host']}: {one['state']}, "
                f"{one['batches_per_s']:,.1f} batches/s, {verb} {one[share]:.0%}{place}"
            )
    if status["last_error"]:
        lines.append("error     " + status["last_error"].replace("\n", "\n" + " " * 10))
    return [*lines, f"verdict   {status['verdict']}"]


WATCH_EVERY_S = 1.0


@click.command()
@options.queue
@click.option("--watch", is_flag=True, help="Look again every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each look.")
def status(queue: str, watch: bool, as_json: bool) -> None:
    """Say who is using a queue, and who is waiting. It changes nothing."""

    directory = QueueDir(queue)
    roster = Roster(directory)
    while True:
        found = read_status(directory, roster)
        if watch and not as_json:
            click.clear() if sys.stdout.isatty() else click.echo()
        click.echo(json.dumps(found) if as_json else printable("\n".join(status_lines(found))))
        if not watch:
            return
        time.sleep(WATCH_EVERY_S)
