"""Run producers in child processes that end with their parent, and replace those that die or hang."""

import faulthandler
import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from ...common.config import Config
from ...common.errors import BatchspoolError, ProviderError
from ...common.signals import GRACE_S, Stopped, stop_on_signals, stopping
from .. import worker as this_worker
from ..base import DataProviderBase
from .admission import STARTING, Job, JobWorker, retry_after_s
from .loop import produce

log = logging.getLogger("batchspool")

# Forking saves each worker the seconds and the memory of importing torch. It is safe here because a
# parent forks before it runs a provider or a model.
PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


def end_with(parent: int) -> None:
    """Raise `Stopped` in this process on a stop signal, or when its parent has died."""

    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_S)
        os._exit(1)

    stop_on_signals()
    threading.Thread(target=watch_parent, daemon=True).start()


def _run(parent: int, errors: Connection, target: Callable[..., None], *args: Any) -> None:
    """Be a child process that ends with its parent, and hands it any error to report."""
    try:
        end_with(parent)
        target(*args)
    except Stopped as stop:
        sys.exit(stop.exit_code)
    except BatchspoolError as error:
        errors.send(error)
        sys.exit(1)


class Child:
    """A process that runs `target(*args)`."""

    def __init__(self, target: Callable[..., None], *args: Any) -> None:
        self._errors, sender = PROCESSES.Pipe(duplex=False)
        self.process: BaseProcess = PROCESSES.Process(
            target=_run, args=(os.getpid(), sender, target, *args)
        )
        self.process.start()
        sender.close()

    @property
    def endings(self) -> list[Any]:
        """For `wait`: one of these is ready once the child has ended or is about to."""
        return [self._errors, self.process.sentinel]

    def cause_of_death(self) -> BatchspoolError:
        """Wait for the end, and return its cause."""
        wait(self.endings)
        try:
            error: BatchspoolError | None = self._errors.recv() if self._errors.poll() else None
        except (EOFError, OSError):
            error = None
        stop_children([self], ask=False)
        code = self.process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return error or ProviderError(f"producer process {self.process.pid} {how}")


def stop_children(children: list[Child], *, ask: bool = True, grace_s: float = 1.0) -> None:
    deadline = time.monotonic() + grace_s
    for child in children if ask else []:
        child.process.terminate()
    for child in children:
        child.process.join(max(0, deadline - time.monotonic()))
        child.process.kill()
        child.process.join()


MAX_DEATHS = 3
"""Deaths on one file, or failed starts in a row while no worker serves, after which the job ends."""

Source = Config | Callable[[], DataProviderBase]
"""What each worker serves. A function is called in the worker."""


class _Worker(Child):
    def __init__(self, source: Source, queue: str, job: Job | None, place: this_worker.Place) -> None:
        self.place = place
        self._activity, self._limit_s = PROCESSES.RawArray("c", 128), PROCESSES.RawValue("d", 0)
        self._builds = PROCESSES.RawValue("q", 0)
        self._activity.value = STARTING.encode()
        self._watched, self._watched_s = 0, 0.0  # Which build, and for how long.
        self.hung_s: float | None = None
        self.news, sender = PROCESSES.Pipe(duplex=False)
        super().__init__(
            _work, source, queue, job, place, sender, self._activity, self._limit_s, self._builds
        )
        sender.close()

    @property
    def activity(self) -> str:
        return str(self._activity.value.decode())

    def end_if_hung(self, elapsed_s: float) -> None:
        """Call this often, with the time since the last call."""
        limit_s, build = self._limit_s.value or math.inf, self._builds.value
        self._watched, self._watched_s = build, self._watched_s + elapsed_s if build == self._watched else 0
        if self._watched_s > limit_s and self.process.pid:
            self.hung_s = limit_s
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, signal.SIGUSR2)  # It prints where each of its threads is.
            self.process.join(0.1)
            self.process.kill()

    def cause_of_death(self) -> BatchspoolError:
        error = super().cause_of_death()
        self.news.close()
        detail = self.place.blame()
        if self.hung_s is None:
            return ProviderError(f"{error} on {detail}") if detail else error
        return ProviderError(
            f"producer process {self.process.pid} hung for over {self.hung_s:.3g} s on "
            f"{detail or self.activity}. "
            "If a file can take that long, raise max_build_s."
        )


def _work(
    source: Source,
    queue: str,
    job: Job | None,
    place: this_worker.Place,
    news: Connection,
    activity: Any,
    limit: Any,
    builds: Any,
) -> None:
    def expect(text: str, limit_s: float) -> None:
        builds.value += 1
        activity.value, limit.value = text.encode(), limit_s

    faulthandler.register(signal.SIGUSR2, sys.__stderr__ or 2)
    this_worker.place, supervisor = place, JobWorker(job, news.send, expect)
    if place.device:
        this_worker.use_device(place.device)
    produce(source if isinstance(source, Config) else source(), queue, supervisor=supervisor)


class _Workers:
    """The workers of one job. A slot holds a worker, or the time at which to start one there."""

    def __init__(self, source: Source, queue: str, count: int, devices: Sequence[str]) -> None:
        self._source, self._queue, self._devices = source, queue, devices or [""]
        self._suspect = PROCESSES.RawArray("c", this_worker.NOTE_BYTES)
        self._slots: list[_Worker | float] = [0.0] * count
        self._job: Job | None = None
        self._deaths: Counter[str] = Counter()  # By file.
        self._failed_starts = [0] * count
        self._looked_at = time.monotonic()
        self.has_served = False

    @property
    def workers(self) -> list[_Worker]:
        return [worker for worker in self._slots if isinstance(worker, _Worker)]

    def poll(self) -> None:
        """Start, watch and bury workers, for a quarter of a second at most."""
        for slot, due in enumerate(self._slots):
            if not isinstance(due, _Worker) and due <= time.monotonic():
                doing = PROCESSES.RawArray("c", this_worker.NOTE_BYTES)
                device = self._devices[slot % len(self._devices)]
                place = this_worker.Place(slot, len(self._slots), doing, self._suspect, device)
                self._slots[slot] = _Worker(self._source, self._queue, self._job, place)
        ends = [end for worker in self.workers for end in worker.endings]
        ended = wait(ends, 0.25 if self.has_served else 0.02)
        now = time.monotonic()
        # Capped, since a job that was suspended as a whole has not hung.
        elapsed_s, self._looked_at = min(now - self._looked_at, 1), now
        for slot, worker in enumerate(self._slots):
            if not isinstance(worker, _Worker):
                continue
            with suppress(EOFError, OSError):
                news = worker.news.recv() if worker.news.poll() else None
                self._job = self._job or news
            if worker.activity != STARTING:
                self.has_served, self._failed_starts[slot] = True, 0
            if any(end in ended for end in worker.endings):
                self._slots[slot] = now + self._handle_death(worker, slot)
            else:
                worker.end_if_hung(elapsed_s)

    def _handle_death(self, worker: _Worker, slot: int) -> float:
        """Return how long to wait before replacing a dead worker, or raise if that is pointless."""
        error, activity = worker.cause_of_death(), worker.activity
        if activity == STARTING:
            if not self.has_served and worker.process.exitcode == 1:
                raise error
            self._failed_starts[slot] += 1
            failures, pause_s = self._failed_starts[slot], retry_after_s(self._failed_starts[slot])
            if any(other.activity != STARTING for other in self.workers):
                log.warning("A worker cannot start, and is tried again in %g s: %s", pause_s, error)
                return pause_s
        elif isinstance(error, ProviderError):
            self._deaths[activity] += bool(activity)
            failures, pause_s = self._deaths[activity], 0
        else:
            raise error
        if failures >= MAX_DEATHS:
            raise ProviderError(f"giving up after {failures} failures on {activity}: {error}")
        log.warning("Restarting a worker: %s", str(error).splitlines()[-1])
        return pause_s


def supervise(
    source: Source, queue: str, count: int, tick: Callable[[], None], devices: Sequence[str] = ()
) -> None:
    """Keep `count` producers running until an exception arrives, or the provider proves broken.

    Once one is serving, `tick` is called a few times a second. The workers take `devices` in turn.
    """
    team = _Workers(source, queue, count, devices)
    try:
        while True:
            team.poll()
            if team.has_served:
                tick()
    finally:
        stop_children(list(team.workers))


@contextmanager
def in_background(config: Config, queue: str, count: int, devices: Sequence[str] = ()) -> Iterator[None]:
    """Supervise producers in another process while the block runs. It starts once they are serving.

    If they give up, the block is interrupted as by SIGTERM, and their error is raised.
    """
    serving, leaving, failed = PROCESSES.Event(), threading.Event(), threading.Event()
    child = Child(supervise, config, queue, count, serving.set, devices)

    def interrupt_on_failure() -> None:
        wait(child.endings)
        # The signal of a Ctrl-C reaches every process, but not all at the same moment.
        if not leaving.wait(0.2) and not stopping():
            failed.set()
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        while not serving.is_set():
            if wait(child.endings, 0.02):
                raise child.cause_of_death()
        threading.Thread(target=interrupt_on_failure, daemon=True).start()
        yield
    except Stopped:
        if failed.is_set():
            raise child.cause_of_death() from None
        raise
    finally:
        leaving.set()
        stop_children([child], grace_s=1.3)
