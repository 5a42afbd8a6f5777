"""Where a consumer is in one split, counted in the rows that all ranks together have passed."""

from collections import deque

from ..common.errors import ConfigError
from .prefetch import Prefetcher


class Position:
    """While there is a prefetcher, each batch that it hands out moves the position on by its stride."""

    def __init__(self) -> None:
        self.prefetcher: Prefetcher | None = None
        self.sought = 0
        """A batch index that is still to become a row, since the stream's batch size was not yet known."""
        self._start = 0
        self._earlier: deque[range] = deque(maxlen=64)  # Where each step began, under earlier prefetchers.

    @property
    def row(self) -> int:
        return self._steps().stop

    def row_before(self, steps: int) -> int:
        """Return the row before the last `steps` batches, whatever their sizes were."""
        rows = [row for own in (*self._earlier, self._steps()) for row in own[-steps:]]
        if len(rows) < steps:
            raise ConfigError(
                f"ahead is {steps}, but only {len(rows)} train batches have been handed out since the "
                "start, the last seek or load_state_dict"
            )
        return rows[-steps]

    def detach(self, row: int | None = None) -> Prefetcher | None:
        """Give up the prefetcher, which the caller must close. Stay in place, or jump to `row`."""
        steps, old, self.prefetcher = self._steps(), self.prefetcher, None
        self._start = steps.stop if row is None else row
        if row is not None:
            self._earlier.clear()
            self.sought = 0
        elif steps:
            self._earlier.append(steps)
        return old

    def _steps(self) -> range:
        taken, stride = (self.prefetcher.taken, self.prefetcher.share.stride) if self.prefetcher else (0, 1)
        return range(self._start, self._start + taken * stride, stride)
