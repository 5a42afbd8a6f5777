"""How long to sleep between looks at a directory."""

import time


class Backoff:
    """Pauses that grow with the wait, so that looking adds at most `share` to it, or `longest_s`."""

    def __init__(self, *, longest_s: float, shortest_s: float = 0.0002, share: float = 1 / 8) -> None:
        self._shortest_s, self._longest_s, self._share = shortest_s, longest_s, share
        self._since: float | None = None

    def reset(self) -> None:
        self._since = None

    def next_s(self) -> float:
        now = time.monotonic()
        if self._since is None:
            self._since = now
        return min(max((now - self._since) * self._share, self._shortest_s), self._longest_s)
