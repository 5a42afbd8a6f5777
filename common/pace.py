"""How fast a process has been going lately, for `batchspool status`."""

import time
from collections import deque

WINDOW_S = 20.0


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
        while len(samples) > 2 and (not samples[0][1] or now - samples[1][0] > WINDOW_S):
            samples.popleft()
        elapsed_s, batches, seconds = (new - old for new, old in zip(samples[-1], samples[0], strict=True))
        return (batches / elapsed_s, min(max(seconds / elapsed_s, 0), 1)) if elapsed_s else (0.0, 0.0)
