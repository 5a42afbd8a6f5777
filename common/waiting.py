"""How long to sleep between looks at a directory."""

import time


class Backoff:
    """Pauses that grow with the wait, so that looking adds at most an eighth to it, or `longest_s`."""

    def __init__(self, shortest_s: float = 0.0002, longest_s: float = 0.05) -> None:
        self._shortest_s, self._longest_s = shortest_s, longest_s
        self._since: float | None = None

    def reset(self) -> None:
        self._since = None

    def next_s(self) -> float:
        now = time.monotonic()
        if self._since is None:
            self._since = now
        return min(max((now - self._since) / 8, self._shortest_s), self._longest_s)
