"""Wake an idle producer when a cursor moves. An event is only a reason to look."""

import os
import threading
from contextlib import suppress

from watchdog.events import (
    FileCreatedEvent,
    FileMovedEvent,
    FileSystemEvent,
    FileSystemEventHandler,
)
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from ...common.layout import CURSORS, QueueDir
from ...common.waiting import Backoff


class Doorbell(FileSystemEventHandler):
    """Events come only from this host, and not at all past inotify's limits, so waits are also timed."""

    def __init__(self, queue: QueueDir) -> None:
        self._folder = queue.path(CURSORS)
        self._rung = threading.Event()
        self._backoff = Backoff(longest_s=0.5, share=1 / 4)
        self._may_have_changed = True
        self._observer: BaseObserver | None = None
        self._watched: int | None = None

    def on_any_event(self, event: FileSystemEvent) -> None:
        self._rung.set()

    def busy(self) -> None:
        """Note that there was work, so that the next waits are short."""
        self._backoff.reset()
        self._may_have_changed = True

    def wait(self) -> None:
        pause_s = self._backoff.next_s()
        # A producer that never idles for long needs no events, and would only pay for them.
        if pause_s > 0.005 and self._may_have_changed:
            self._may_have_changed = False
            with suppress(OSError):
                self._watch()
        self._rung.wait(pause_s)
        self._rung.clear()

    def close(self) -> None:
        if self._observer is not None:
            self._observer.stop()
            self._observer = None

    def _watch(self) -> None:
        inode = os.stat(self._folder).st_ino
        if inode != self._watched:  # The first time, or the folder has been made anew.
            self._watched = inode
            self.close()
            self._observer = Observer()
            self._observer.start()
            self._observer.schedule(self, self._folder, event_filter=[FileCreatedEvent, FileMovedEvent])
