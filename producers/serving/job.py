"""What a job's first worker hands on, so that every later one serves the same stream or none."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...common.errors import StreamMismatchError
from ...common.format.meta import Meta
from ..sources.contents import Snapshot, begin_snapshot


class Job(NamedTuple):
    meta: Meta
    snapshot: Snapshot


class JobWorker:
    """A worker's side of its job. Make it before the provider, so that the provider sees the job's files.

    Args:
        job: None if no worker has started yet.
        hand_on: Is then given the job that this one begins.
        expect: See `loop.Supervisor`.
    """

    def __init__(
        self, job: Job | None, hand_on: Callable[[Job], None], expect: Callable[[str, float], None]
    ):
        self._job, self._hand_on, self._expect = job, hand_on, expect
        self._snapshot = begin_snapshot(job.snapshot if job else {})
        self.is_serving = False

    def approve(self, meta: Meta) -> None:
        if self._job is None:
            self._hand_on(Job(replace(meta, own={}), self._snapshot))
        elif found := meta.mismatch(self._job.meta, "this worker", "the job"):
            raise StreamMismatchError(
                f"the data has changed since the job began: {found}. Put it back, or start the job again."
            )

    def expect(self, activity: str, limit_s: float) -> None:
        self.is_serving = True
        self._expect(activity, limit_s)


def retry_after_s(failures: int) -> float:
    """Return the pause after this many failed starts in a row: none, then from a second up to a minute."""
    return 0.0 if failures <= 1 else min(2.0 ** min(failures - 2, 6), 60.0)
