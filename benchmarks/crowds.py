"""What one process asks of the filesystem among 512 ranks, and what a long backlog costs a producer."""

import logging
import os
import statistics
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import psutil

from batchspool.consumer import DatasetConsumer, QueueError
from batchspool.producers import CharDiffusion, load_config, produce

from .harness import FORK, Row, isolated, scratch, served, timed

RANKS = 512
_EVENTS = {"open", "os.listdir", "os.scandir", "os.rename", "os.remove", "os.mkdir", "os.utime", "os.chmod"}


class Stalling(CharDiffusion):
    def sample_file(self, request):
        time.sleep(3600 * (request.file_idx >= 10**6))
        return super().sample_file(request)


def run(corpus):
    small = [f"corpus={corpus}", "provider=benchmarks.crowds:Stalling", "batch_size=4", "block_size=64"]
    config = load_config("char_diffusion", small)
    (producer, idle, waiting, start_s), few_s = (
        isolated(among, config, RANKS),
        isolated(start_among, config, 8),
    )
    yield Row(f"An idle producer, with {RANKS} ranks", producer, None, "calls/s")
    yield Row(f"An idle rank of {RANKS}", idle, None, "calls/s")
    yield Row(f"A rank of {RANKS} that has waited a second", waiting, None, "calls/s")
    yield Row(f"A rank's start among {RANKS}, against among 8", 1e3 * start_s, 1e3 * few_s, "ms")
    (long_s, grown), (short_s, _) = (isolated(file_cost, config, files) for files in (10_000, 8))
    yield Row("A producer's CPU for a file, backlog of 10,000 against 8", 1e3 * long_s, 1e3 * short_s, "ms")
    yield Row("Its growth over those 3,000 files", grown, None, "MB")


def count_calls(queue, total):
    """From now on, add 1 to `total` for each call of this process that names a path in the queue."""

    def note(path):
        total.value += isinstance(path, str | os.PathLike) and os.fspath(path).startswith(str(queue))

    def counted(call):
        return lambda path, *arguments, **options: note(path) or call(path, *arguments, **options)

    sys.addaudithook(lambda event, arguments: event in _EVENTS and note(arguments[0]))
    os.stat, os.lstat, os.statvfs = map(counted, (os.stat, os.lstat, os.statvfs))  # These raise no event.


def calls_a_second(total, seconds):
    before = total.value
    time.sleep(seconds)
    return (total.value - before) / seconds


def _be_ranks(queue, ranks, world_size, ready):
    logging.getLogger("batchspool").setLevel(logging.ERROR)
    team = [DatasetConsumer(queue, rank=rank, world_size=world_size) for rank in ranks]
    for data in team:
        data.get_batch()
    ready.release()
    time.sleep(3600)


@contextmanager
def job(config, world_size):
    """Yield a queue with one producer, real consumers for every rank but 0, and the producer's calls."""
    with scratch() as folder:
        queue, calls, ready = folder / "queue", FORK.RawValue("q"), FORK.Semaphore(0)
        processes = [FORK.Process(target=lambda: count_calls(queue, calls) or produce(config, queue))]
        shares = [range(first, world_size, 7) for first in range(1, 8)]
        processes += [
            FORK.Process(target=_be_ranks, args=(queue, own, world_size, ready)) for own in shares
        ]
        try:
            for process in processes:
                process.start()
            assert all(ready.acquire(timeout=300) for _ in shares)
            yield queue, calls
        finally:
            for process in processes:
                process.kill()
                process.join()


def start_time(queue, world_size):
    """From making rank 0's consumer to its first batch, whose file is there. The median of 31."""

    def start():
        consumers.append(DatasetConsumer(queue, rank=0, world_size=world_size))
        consumers[-1].get_batch()

    consumers, times = [], []
    for _ in range(31):
        time.sleep(0.1)
        times.append(timed(start))
        consumers.pop().close()
    return statistics.median(times)


def start_among(config, world_size):
    with job(config, world_size) as (queue, _), DatasetConsumer(queue) as holder:
        holder.get_batch()  # It keeps the first file in place.
        return start_time(queue, world_size)


def among(config, world_size):
    logging.getLogger("batchspool").setLevel(logging.ERROR)
    with job(config, world_size) as (queue, producers_calls):
        with DatasetConsumer(queue) as holder:
            holder.get_batch()
            start_s = start_time(queue, world_size)
        count_calls(queue, own_calls := FORK.RawValue("q"))
        with DatasetConsumer(queue, rank=0, world_size=world_size) as data:
            data.get_batch()
            list(data.eval_batches("val", world_size))
            time.sleep(3)
            producer, idle = calls_a_second(producers_calls, 20), calls_a_second(own_calls, 5)
            data.seek("train", 10**9)
            threading.Thread(target=wait_in_vain, args=[data], daemon=True).start()
            time.sleep(1)
            return producer, idle, calls_a_second(own_calls, 2), start_s


def wait_in_vain(data):
    with suppress(QueueError):  # It is closed in the end.
        data.get_batch()


def file_cost(config, backlog, files=3000):
    """With the backlog full, and a trainer that takes 200 files a second."""
    config = replace(config, stream=config.stream | {"max_backlog_files": backlog, "batches_per_file": 10})
    with served(config) as queue, DatasetConsumer(queue) as data:
        data.get_batch()
        while sum(len(os.listdir(queue / split)) for split in ("train", "val")) < 2 * backlog:
            time.sleep(0.5)
        (producer,) = psutil.Process().children()
        cpu_s, rss = sum(producer.cpu_times()[:2]), producer.memory_info().rss
        for _ in range(files):
            time.sleep(0.005)
            for _ in range(10):
                data.get_batch()
        time.sleep(1)
        return (sum(producer.cpu_times()[:2]) - cpu_s) / files, (producer.memory_info().rss - rss) / 1e6
