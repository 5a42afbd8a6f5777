"""A running producer's one line of status."""

import threading
import time
from contextlib import suppress
from typing import Self

from ..common.layout import SPLITS, TRAINERS, QueueDir
from ..common.terminal import console, printable

TERMINAL_EVERY_S = 1.5
LOG_EVERY_S = 30.0


class Ticker:
    """Rewrites the line on a terminal. Anywhere else it prints it when it has changed, but seldom."""

    def __init__(self, queue: str, name: str) -> None:
        self._queue, self._name = QueueDir(queue), name
        self._due: float | None = None
        self._line = ""
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        if self._thread is not None:
            self._thread.join()
        self._rewrite("")

    def start(self) -> None:
        """Tick on a thread from now on."""
        if self._thread is None:
            self.tick()
            self._thread = threading.Thread(target=self._keep_ticking, daemon=True)
            self._thread.start()

    def tick(self) -> None:
        now = time.monotonic()
        if self._due is None:
            console.print(printable(f"Producing {self._name} into {self._queue}. Ctrl-C stops it."))
            self._due = now + 0.5
        if now >= self._due:
            with suppress(OSError):
                line = self._describe()
                if console.is_terminal:
                    self._rewrite(line)
                elif line != self._line:
                    console.print(line)
                self._line = line
            self._due = now + (TERMINAL_EVERY_S if console.is_terminal else LOG_EVERY_S)

    def _keep_ticking(self) -> None:
        while not self._done.wait(TERMINAL_EVERY_S):
            self.tick()

    def _rewrite(self, line: str) -> None:
        if console.is_terminal:
            # The cursor goes back to the start, so that a log line simply overwrites this one.
            console.file.write(f"\x1b[K{line[: console.width - 1]}\r")
            console.file.flush()

    def _describe(self) -> str:
        parts = []
        for split in SPLITS:
            indexes = [file.file_idx for file in self._queue.files(split)]
            last = f" (to file {max(indexes):,})" if indexes else ""
            parts.append(f"{split}: {len(indexes)} ready{last}")
        trainers = len(self._queue.names(TRAINERS))
        parts.append(f"{trainers or 'no'} consumer{'s' * (trainers > 1)}")
        parts.append("building" if any(draft.file for draft in self._queue.drafts()) else "idle")
        return " | ".join(parts)
