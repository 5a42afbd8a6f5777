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
    """A measurement and its peer's. `target` is the least acceptable `ratio`."""

    name: str
    ours: float
    peer: float | None = None
    unit: str = "M tokens/s"
    target: float | None = None
    lower_is_better: bool = False
    others: list[float] | None = None
    """How many times lower the mean wait, the 99th percentile wait and the peak memory are."""

    @property
    def ratio(self):
        if self.peer is None:
            return None
        return self.peer / self.ours if self.lower_is_better else self.ours / self.peer

    def __str__(self):
        """Without a peer, `target` bounds the measurement itself."""
        peer = ratio = target = ""
        if self.peer is not None:
            peer, ratio = number(self.peer), f"{number(self.ratio)}x"
        if self.target is not None:
            capped = self.peer is None and self.lower_is_better
            value = self.ours if self.peer is None else self.ratio
            met = value <= self.target if capped else value >= self.target
            bound = f"{'under ' * capped}{self.target:g}{'x' * (self.peer is not None)}"
            target = bound + ("" if met else " **missed**")
        return f"| {self.name} | {self.unit} | {number(self.ours)} | {peer} | {ratio} | {target} |" + (
            f" {' / '.join(number(value) for value in self.others)} |" if self.others else ""
        )


def header(first):
    others = " Mean wait / p99 wait / memory, times lower |" * bool(first.others)
    return (
        f"| Measure | Unit | batchspool | Peer | Better by | Target |{others}\n|---|---|--:|--:|--:|---|"
        + "--:|" * bool(others)
    )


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

    def against(self, peer, name, target=None):
        """Return a row for the speed, with the other figures' ratios beside it."""
        ratios = [peer.mean_wait_us / self.mean_wait_us, peer.p99_wait_us / self.p99_wait_us]
        return Row(
            name,
            self.tokens_per_s,
            peer.tokens_per_s,
            target=target,
            others=[*ratios, peer.peak_mb / self.peak_mb],
        )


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
