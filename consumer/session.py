"""A consumer's membership of a queue: which stream it is bound to, and the entries it shows."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..common.errors import StreamMismatchError
from ..common.filesystem import remove
from ..common.format import records
from ..common.format.meta import Meta, read_meta
from ..common.format.stream import Stream, differences, size_advice
from ..common.protocol.cursors import Cursor, Share, list_cursors
from ..common.protocol.directory import CURSORS, REFUSED, Backoff, FileId, QueueDir, check_split
from ..common.protocol.entries import Entry
from ..common.protocol.failures import clear_notes
from ..common.protocol.members import FEW, Member, Roster, State, largest, present
from .state import SavedState
from .waiting import WaitMonitor


class QueueSession:
    def __init__(
        self,
        queue: QueueDir,
        timeout_s: float | None,
        expect: Mapping[str, Any],
        stream: Stream | None,
        world_size: int,
    ) -> None:
        self.queue, self._everyone = queue, Roster(queue)
        self.roster = Roster(queue, trainers=False, just_one=True)
        self._in_crowd = world_size > FEW
        self.longest_pause_s = 0.25 if self._in_crowd else 0.05
        """Between looks while the trainer is blocked. The ranks of a large job share one file server."""
        self.meta: Meta | None = None
        self.counts: Counter[str] = Counter()
        self._timeout_s, self._expect = timeout_s, expect
        self._named = stream
        self._saved: SavedState | None = None
        self._serials = itertools.count()
        self.watch: Callable[[], bool] = lambda: False
        """Says during a wait whether this process runs producers, and raises if those have given up."""
        try:
            queue.prepare()
        except OSError as error:
            if error.errno in REFUSED or isinstance(error, FileExistsError):
                raise queue.unusable(error) from None
        self._member = Member(queue, State.WAITING)
        self.pace = self._member.pace
        try:
            with self._writing():
                self._member.announce(State.WAITING)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for entry in list(self._member.entries):
            entry.close(keep=True)  # A window stays where its last cursor left it.
        self._member.close()

    def insist_on(self, saved: SavedState | None) -> None:
        """Accept only the stream of a restored state. Raises now if the queue is known to differ."""
        if saved is not None:
            for served in self._producers() if self.meta is None else [self.meta]:
                self._refuse_other(served, saved)
        self._saved = saved

    def bind(self) -> Meta:
        """Return the stream's description, waiting until one can be trusted."""
        if self.meta is None:
            backoff, is_due = Backoff(shortest_s=0.005, longest_s=self.longest_pause_s), True
            with self.waiting(None) as monitor:
                while (meta := self._trusted_meta(even_unserved=is_due)) is None:
                    is_due = monitor.check()
                    time.sleep(backoff.next_s())
            self._check_expectations(meta)
            with self._writing():
                self._member.announce(State.BOUND, meta)
            self.meta = meta
        return self.meta

    @contextmanager
    def waiting(self, file: FileId | None) -> Iterator[WaitMonitor]:
        """Wait for a file or for `meta.pkl`. The producers hear of it if that lasts."""
        entry = Entry(self.queue, CURSORS, f"{self._member.id}.waits", b"")

        def remind(file: FileId | None) -> None:
            self._member.restore()
            with self._writing():
                entry.show(".".join(map(str, [next(self._serials), *(file or ())])))

        try:
            yield WaitMonitor(self.queue, self.roster, self.meta, file, self._timeout_s, remind, self.watch)
        finally:
            entry.close()

    def _producers(self) -> list[Meta]:
        peers = self.roster.look(max_age_s=0).values()
        for peer in peers:
            if peer.damaged:  # Those who have read it before never notice. Its owner puts it back.
                remove(self.queue.path(peer.folder, peer.name))
        return [peer.meta for peer in peers if peer.serving and peer.alive and peer.meta]

    def _trusted_meta(self, *, even_unserved: bool) -> Meta | None:
        producers, named, saved = self._producers(), self._named, self._saved
        for producer in producers:
            self._refuse_other(producer, saved)
        meta = read_meta(self.queue) if producers or (even_unserved and (named or saved)) else None
        if meta is None:
            return None
        if producers:
            return meta if any(meta.same_build(producer) for producer in producers) else None
        if meta.size_independent:  # The next producer may file these rows otherwise.
            return None
        if named and (named.fingerprint != meta.fingerprint or named.code not in (None, meta.code)):
            return None
        return None if saved and saved.objection(meta) else meta

    def _refuse_other(self, served: Meta, saved: SavedState | None) -> None:
        named = self._named
        if named and (found := differences(named.settings, served.stream, "this config", "the queue")):
            raise StreamMismatchError(
                f"{self.queue} serves another stream: {found}. Give both sides the same settings, or use "
                f"another queue directory.{size_advice(named.settings, served.stream)}"
            )
        if saved and (objection := saved.objection(served)):
            raise StreamMismatchError(
                f"{self.queue} serves another stream: {objection} or, to go on regardless at the saved "
                "row, call load_state_dict(state, strict=False) "
                "(the reference trainer: --set train.allow_new_stream=true)."
                f"{size_advice(saved.stream, served.stream)}"
            )

    def _check_expectations(self, meta: Meta) -> None:
        offered = {**meta.stream, **meta.as_dict()}
        for key, value in self._expect.items():
            if key not in offered or offered[key] != value:
                found = f"has {offered[key]!r}" if key in offered else "has no such key"
                raise StreamMismatchError(
                    f"the trainer expects {key} = {value!r}, but the stream in {self.queue} {found}. "
                    "Change the producer's config or `expect`."
                )

    def open_cursor(self, split: str, share: Share, controls: Mapping[str, Any]) -> tuple[Cursor, Entry]:
        """Ask the producers for `share` of a split."""
        check_split(split, self.bind().split_names)
        tag = self.bind().tag(controls)
        if controls:  # Asking again deserves another try: what they name may be there by now.
            with self._writing():
                clear_notes(self.queue, tag=tag)
        serial = next(self._serials)
        cursor = Cursor(self._member.id, serial, split, share, tag)
        content = records.encode(dict(controls)) if controls else b""
        entry = Entry(self.queue, CURSORS, cursor.key, content)
        self.move_cursor(cursor, entry)
        self._member.entries.add(entry)
        return cursor, entry

    def move_cursor(self, cursor: Cursor, entry: Entry) -> None:
        with self._writing():
            entry.show(cursor.state)

    def close_cursor(self, entry: Entry) -> None:
        self._member.entries.discard(entry)
        entry.close()

    def release(self, files: list[FileId]) -> None:
        """Delete files that this consumer has passed, unless a live cursor still wants them.

        The ranks of a large job leave that to the producers, since each would have to list all cursors.
        """
        if self._in_crowd:
            return
        meta, cursors = self.bind(), list_cursors(self.queue)
        for file in files:
            end = (file.file_idx + 1) * meta.rows_per_file
            behind = [
                cursor for cursor in cursors if cursor.split == file.split and cursor.share.start < end
            ]
            if not behind or not self._wanted(file, behind, meta):
                self.queue.discard(file)

    def _wanted(self, file: FileId, cursors: list[Cursor], meta: Meta) -> bool:
        peers = self._everyone.look()
        count = largest(peers, meta, "max_backlog_files")
        live = (cursor for cursor in cursors if cursor.tag == file.tag and present(peers, cursor.owner))
        if meta.is_costly:  # The producers drop those that exceed max_backlog_bytes.
            return any(file.file_idx in cursor.share.files_ahead(meta.rows_per_file) for cursor in live)
        return any(file.file_idx in cursor.share.files(meta.rows_per_file, count) for cursor in live)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Leave passing trouble, such as a full disk, to the heartbeat, which writes entries again."""
        try:
            yield
        except OSError as error:
            if error.errno in REFUSED:
                raise self.queue.unusable(error) from None
