"""Resuming, many producers, many ranks and many consumers. The peer is batchspool's own base case."""

import logging
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import psutil
import torch

from batchspool.consumer import DatasetConsumer
from batchspool.producers import CharDiffusion, load_config, load_provider

from .harness import FORK, Row, isolated, served, timed

builds = None


class Sleepy(CharDiffusion):
    def sample_file(self, request):
        time.sleep(0.2)
        if request.split == "train" and request.file_idx:
            with builds.get_lock():
                builds[request.file_idx] += 1
        return super().sample_file(request)


def run(corpus):
    config = load_config("char_diffusion", [f"corpus={corpus}"])
    near, far = isolated(resume_times, config)
    yield Row("Resume at batch 10^9, against batch 0", 1e3 * far, 1e3 * near, "ms")
    for state, pause_s in (("idle", 1), ("busy", 0)):
        steer_s, build_s = isolated(steer_times, config, pause_s)
        name = f"First batch after `steer`, producer {state}, against one file's build"
        yield Row(name, 1e3 * steer_s, 1e3 * build_s, "ms")
    (one, _), (eight, twice) = isolated(sleepy_workers, config, 1), isolated(sleepy_workers, config, 8)
    yield Row("8 workers that sleep 200 ms a file, against 1", eight, one, "files/s")
    yield Row("Files that those 8 build twice", 100 * twice, None, "%")
    yield Row("Bytes that 8 ranks read in all", isolated(read_by_ranks, config), None, "x the stream")
    yield Row("Consumers on one queue, all batches right", isolated(crowd, config), None, "consumers")


def resume_times(config):
    """From a new consumer to its first batch, with the producer's window somewhere else."""

    def first_batch(state, index):
        with DatasetConsumer(queue) as data:
            data.load_state_dict(state | {"positions": {"train": index}})
            return timed(data.get_batch, "train")

    with served(config) as queue:
        with DatasetConsumer(queue) as data:
            state = data.state_dict()
        times = [time.sleep(0.3) or first_batch(state, index) for _ in range(15) for index in (10**9, 0)]
    return statistics.median(times[1::2]), statistics.median(times[::2])


def steer_times(config, pause_s):
    """With a provider that takes 200 ms a file, and a trainer that pauses this long, or nearly."""
    global builds
    builds = FORK.Array("i", 1000)
    stages = [{"type": "random", "max_masked_ratio": n / 10} for n in range(1, 9)]
    stream = {key: value for key, value in config.stream.items() if key != "mask_probability"}
    stream |= {"provider": "benchmarks.scale:Sleepy", "unmasking_stages": stages, "max_backlog_files": 2}
    config, times = replace(config, stream=stream | {"use_all_stages_for_training": False}), []
    with served(config) as queue, DatasetConsumer(queue) as data:
        data.get_batch()
        for stage in range(1, 8):
            time.sleep(pause_s + 0.025 * stage)
            times.append(timed(lambda stage=stage: data.steer({"stage": stage}) or data.get_batch()))
    provider = load_provider(config)
    return statistics.median(times), min(timed(provider.build_file, "train", 0) for _ in range(3))


def sleepy_workers(config, workers):
    global builds
    builds = FORK.Array("i", 1000)
    stream = config.stream | {"provider": "benchmarks.scale:Sleepy", "max_backlog_files": 16}
    with served(replace(config, stream=stream), workers) as queue, DatasetConsumer(queue) as data:

        def take(files):
            for _ in range(100 * files):
                data.get_batch("train")

        take(16 + 2 * workers)
        files_per_s = 30 * workers / timed(take, 30 * workers)
    counts = [count for count in builds if count]
    return files_per_s, sum(count > 1 for count in counts) / len(counts)


def read_by_ranks(config, files=40):
    """Counted by the kernel, so that headers, checksums and private entries are included."""
    with served(config) as queue:
        before = psutil.Process().io_counters().read_chars
        ranks = [DatasetConsumer(queue, rank=rank, world_size=8) for rank in range(8)]
        for _ in range(files * 100 // 8):
            for rank in ranks:
                rank.get_batch("train")
        return (psutil.Process().io_counters().read_chars - before) / (files * 100 * 16 * 1024 * 2)


def checksum_of_stream(queue):
    with DatasetConsumer(queue) as data:
        return hash(tuple(int(data.get_batch("train")["x"][0].sum()) for _ in range(2000)))


def several_consumers(queue):
    torch.set_num_threads(1)
    logging.getLogger("batchspool").setLevel(logging.ERROR)
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(checksum_of_stream, [queue] * 4))


def crowd(config):
    """Sixteen processes with four consumers each."""
    with served(config) as queue:
        with ProcessPoolExecutor(16, FORK) as processes:
            sums = [value for part in processes.map(several_consumers, [queue] * 16) for value in part]
        return sums.count(checksum_of_stream(queue))
