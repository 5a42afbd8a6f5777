"""Share work on many files among threads, processes or a cluster, and show how far it has got.

A provider uses threads, since it may live in a process that must not fork. `batchspool prepare` chooses
another crew with `working_with`.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from rich import progress

from ...common.errors import CorpusError
from ...common.terminal import console

log = logging.getLogger("batchspool")

TICK_S = 0.25
LOG_EVERY_S = 30.0
BUNDLE_BYTES, BUNDLE_FILES = 4 << 20, 256
"""Small files are handed out together, up to either of these."""
MAX_DEATHS = 3

_thread = threading.local()


class Crew:
    """Threads of this process. The tokenizers library spreads each one's text over all the cores."""

    def __init__(self, size: int = min(os.cpu_count() or 1, 3) + 1) -> None:
        self.size = size

    def run[T, R](self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[list[tuple[T, R]]]:
        """Yield the tasks that have ended, with their results, at least every `TICK_S`."""
        abandoned = threading.Event()
        pool = futures.ThreadPoolExecutor(self.size, "prepare", setattr, (_thread, "abandoned", abandoned))
        try:
            yield from self._results(pool, function, tasks)
            pool.shutdown()
        finally:
            abandoned.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _results[T, R](
        self, pool: futures.Executor, function: Callable[[T], R], tasks: Iterable[T]
    ) -> Iterator[list[tuple[T, R]]]:
        waiting, running = iter(tasks), dict[futures.Future[R], T]()
        while True:
            for task in islice(waiting, 2 * self.size - len(running)):
                running[pool.submit(function, task)] = task
            if not running:
                return
            ended = futures.wait(running, TICK_S, futures.FIRST_COMPLETED).done
            yield [(running.pop(future), future.result()) for future in ended]


def is_abandoned() -> bool:
    """Say whether this thread works for a caller that has been interrupted."""
    return hasattr(_thread, "abandoned") and bool(_thread.abandoned.is_set())


class Processes(Crew):
    """Child processes with a core each. They end with their parent, and are replaced if one is killed."""

    def run[T, R](self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[list[tuple[T, R]]]:
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        left = {id(task): task for task in tasks}
        for _ in range(MAX_DEATHS):
            others = set(context.active_children())
            size = min(self.size, len(left))
            pool = futures.ProcessPoolExecutor(size, context, _become_worker, (os.getpid(),))
            try:
                for ended in self._results(pool, partial(on_new_thread, function), list(left.values())):
                    for task, _ in ended:
                        del left[id(task)]
                    yield ended
                return pool.shutdown()
            except futures.BrokenExecutor:
                log.warning("A worker has died. Starting the workers again.")
            finally:
                for child in set(context.active_children()) - others:
                    child.kill()
                pool.shutdown(cancel_futures=True)
        raise CorpusError(
            f"a worker died {MAX_DEATHS} times. If memory ran out, use fewer --workers. What has been "
            "prepared is kept."
        )


def on_new_thread[T, R](function: Callable[[T], R], task: T) -> R:
    """Tokenizing is mostly malloc, which takes 40% longer on the heap that the main thread has cut up."""
    with futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, task).result()


def _become_worker(parent: int) -> None:
    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=watch_parent, daemon=True).start()


_chosen: list[Crew] = []


@contextmanager
def working_with(crew: Crew) -> Iterator[None]:
    """Let `crew` do whatever preparing this block needs."""
    _chosen.append(crew)
    try:
        yield
    finally:
        _chosen.pop()


def is_chosen() -> bool:
    return bool(_chosen)


def crew_or(threads: Crew) -> Crew:
    return _chosen[-1] if _chosen else threads


def bundles[T](items: Iterable[T], size_of: Callable[[T], int]) -> list[list[T]]:
    """Group items, in order, into tasks that are worth handing out."""
    groups: list[list[T]] = []
    size = 0
    for item in items:
        if not groups or size + size_of(item) > BUNDLE_BYTES or len(groups[-1]) == BUNDLE_FILES:
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += size_of(item)
    return groups


def in_parallel[T, R](function: Callable[[T], R], items: Iterable[T], ahead: int = 3) -> Iterator[R]:
    """Like `map`, on threads, and never more than `ahead` items in front of the caller."""
    pool = futures.ThreadPoolExecutor(ahead)
    pending: deque[futures.Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def showing_progress(label: str, files: int, total_bytes: int) -> Iterator[Callable[[float], None]]:
    """Show a bar, or with no terminal a line now and then. Call the result with the bytes done."""
    log.info("%s: %s file%s, %s MB", label, f"{files:,}", "s" * (files != 1), f"{total_bytes / 1e6:,.1f}")
    columns: list[Any] = [progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()]
    columns.append(progress.TimeRemainingColumn())
    # It has no thread of its own, since a crew may fork.
    bar = progress.Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    task, due = bar.add_task(label, total=total_bytes), time.monotonic() + LOG_EVERY_S * bar.disable

    def show(done_bytes: float) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + (LOG_EVERY_S if bar.disable else TICK_S / 2)
            bar.update(task, completed=done_bytes, refresh=True)
            if bar.disable:
                log.info("%s: %.0f%%", label, 100 * done_bytes / max(total_bytes, 1))

    with bar:
        yield show


def raise_for(errors: Sequence[Exception]) -> None:
    """Raise one error that names every bad file. Some of `errors` may be such errors themselves."""
    causes = list(dict.fromkeys(c for error in errors for c in getattr(error, "causes", [str(error)])))
    if len(causes) > 1:
        joined: Any = CorpusError("\n  ".join([f"{len(causes):,} files cannot be used:", *causes]))
        joined.causes = causes
        raise joined
    if causes:
        raise errors[0]
