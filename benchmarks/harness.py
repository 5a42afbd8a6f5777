"""Timing loops, isolation and the table of results."""

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from batchspool.consumer import DatasetConsumer
from batchspool.producers import produce
from batchspool.producers.sources.named import NAMES, named_file

STEP_S = 0.005
FORK = multiprocessing.get_context("fork")
_FRESH = multiprocessing.get_context("forkserver")
_FRESH.set_forkserver_preload(["benchmarks.harness"])


@dataclass
class Row:
    """A measurement, beside those of the usual peer and of the best. Only in a rate is more better."""

    name: str
    ours: float
    peer: float | None = None
    unit: str = "M tokens/s"
    best: float | None = None
    others: list[float] | None = None
    """How many times lower the mean wait, the 99th percentile wait and the peak memory are."""

    def beside(self, theirs):
        if theirs is None:
            return ["", ""]
        return [number(theirs), f"{number((self.ours / theirs) ** (1 if '/s' in self.unit else -1))}x"]

    def cells(self):
        cells = [self.name, self.unit, number(self.ours), *self.beside(self.peer), *self.beside(self.best)]
        return [*cells, " / ".join(map(number, self.others or []))]


def table(rows):
    """Return Markdown, without the columns that no row fills."""
    titles = ["Measure", "Unit", "batchspool", "Peer", "Better by", "Best peer", "Better by"]
    titles += ["Mean wait / p99 wait / memory, times lower"]
    columns = zip(titles, ["---"] * 2 + ["--:"] * 6, *(row.cells() for row in rows), strict=True)
    lines = zip(*(column for column in columns if any(column[2:])), strict=True)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def isolated(function, *arguments, **options):
    """Call `function` in a new process, so that no measurement inherits another's threads or heap."""
    with ProcessPoolExecutor(1, _FRESH) as pool:
        return pool.submit(function, *arguments, **options).result()


@contextmanager
def scratch():
    """A directory on the checkout's own disk: the system's temporary one may be in memory."""
    Path("out").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="out", prefix=".bench") as folder:
        yield Path(folder).absolute()


@contextmanager
def served(config, producers=1):
    """Yield a queue that producer processes are serving."""
    with scratch() as folder:
        ready = FORK.RawArray("b", producers)
        processes = [
            FORK.Process(
                target=produce,
                args=(config, folder / "queue"),
                kwargs={"report": lambda activity, n=n: ready.__setitem__(n, 1)},
            )
            for n in range(producers)
        ]
        for process in processes:
            process.start()
        try:
            while not all(ready):
                assert all(process.is_alive() for process in processes), "a producer failed"
                time.sleep(0.01)
            yield folder / "queue"
        finally:
            for process in processes:
                process.kill()
                process.join()


@contextmanager
def queued(config):
    """Yield a function that returns the next batch from a queue with one producer."""
    with served(config) as queue, DatasetConsumer(queue) as data:
        yield data.get_batch


@dataclass
class Speed:
    tokens_per_s: float
    """In millions, taking batches as fast as they come."""
    mean_wait_us: float
    p99_wait_us: float
    peak_mb: float
    """The sum of each process's peak resident memory."""


def speed(loader, tokens, *arguments, seconds=1.0, steps=200):
    """Measure `loader(*arguments)`, a context manager that yields a function returning the next batch."""
    return isolated(_speed, loader, tokens, arguments, seconds, steps)


def _speed(loader, tokens, arguments, seconds, steps):
    with loader(*arguments) as next_batch:
        next_batch()
        rate(next_batch, seconds / 2)  # Also uses up whatever was built ahead.
        batches_per_s = statistics.median(rate(next_batch, seconds) for _ in range(3))
        waits = []
        for _ in range(steps + steps // 10):
            time.sleep(STEP_S)
            asked = time.perf_counter()
            next_batch()
            waits.append(1e6 * (time.perf_counter() - asked))
        waits = waits[steps // 10 :] or [np.nan]
        return Speed(batches_per_s * tokens / 1e6, np.mean(waits), np.percentile(waits, 99), peak_mb())


def rate(next_batch, seconds):
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        next_batch()
        count += 1
    return count / elapsed


def peak_mb():
    pids = [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]
    texts = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(match[1]) for text in texts if (match := re.search(r"VmHWM:\s*(\d+)", text))) / 1e3


def read_corpus(corpus):
    """Return the text of a file, or of a corpus that has a name."""
    return (named_file(corpus) if corpus in NAMES else Path(corpus)).read_text()


def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started
