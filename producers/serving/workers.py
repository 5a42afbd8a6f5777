"""Run several producers, and restart those that die."""

import logging
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import Any

from ...common.config import Config
from ...common.errors import ProviderError
from ...common.signals import Stopped, stopping
from .children import PROCESSES, Child, stop_children
from .loop import produce

log = logging.getLogger("batchspool")

MAX_DEATHS = 3
"""Deaths on one file, or of one worker while it starts, after which the provider counts as broken."""
STARTING = "its start"


class _Worker(Child):
    def __init__(self, config: Config, queue: str) -> None:
        self._activity = PROCESSES.RawArray("c", 128)
        self._activity.value = STARTING.encode()
        super().__init__(_work, config, queue, self._activity)

    @property
    def activity(self) -> str:
        return str(self._activity.value.decode())


def _work(config: Config, queue: str, activity: Any) -> None:
    produce(config, queue, report=lambda text: setattr(activity, "value", text.encode()))


def supervise(config: Config, queue: str, count: int, tick: Callable[[], None]) -> None:
    """Keep `count` producers running until an exception arrives, or the provider proves broken.

    Once one is serving, `tick` is called a few times a second.
    """
    workers: list[_Worker] = []
    deaths: Counter[tuple[str, int]] = Counter()
    served = False
    try:
        workers.extend(_Worker(config, queue) for _ in range(count))
        while True:
            ended = wait([end for worker in workers for end in worker.endings], 0.25 if served else 0.02)
            for slot, worker in enumerate(workers):
                if worker.activity != STARTING:
                    served = True
                    del deaths[STARTING, slot]
                if any(end in ended for end in worker.endings):
                    _judge(worker, slot, deaths, served)
                    workers[slot] = _Worker(config, queue)
            if served:
                tick()
    finally:
        stop_children(list(workers))


def _judge(worker: _Worker, slot: int, deaths: Counter[tuple[str, int]], served: bool) -> None:
    """Raise if restarting this dead worker is pointless."""
    error, activity = worker.obituary(), worker.activity
    if not isinstance(error, ProviderError) or (not served and worker.process.exitcode == 1):
        raise error
    if activity:
        subject = (activity, slot if activity == STARTING else 0)
        deaths[subject] += 1
        if deaths[subject] >= MAX_DEATHS:
            raise ProviderError(f"giving up after {MAX_DEATHS} failures on {activity}: {error}")
    log.warning("Restarting a worker: %s", str(error).splitlines()[-1])


@contextmanager
def in_background(config: Config, queue: str, count: int) -> Iterator[None]:
    """Supervise producers in another process while the block runs. It starts once they are serving.

    If they give up, the block is interrupted as by SIGTERM, and their error is raised.
    """
    serving, leaving, failed = PROCESSES.Event(), threading.Event(), threading.Event()
    child = Child(supervise, config, queue, count, serving.set)

    def interrupt_on_failure() -> None:
        wait(child.endings)
        # The signal of a Ctrl-C reaches every process, but not all at the same moment.
        if not leaving.wait(0.2) and not stopping():
            failed.set()
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        while not serving.is_set():
            if wait(child.endings, 0.02):
                raise child.obituary()
        threading.Thread(target=interrupt_on_failure, daemon=True).start()
        yield
    except Stopped:
        if failed.is_set():
            raise child.obituary() from None
        raise
    finally:
        leaving.set()
        stop_children([child], grace_s=1.3)
