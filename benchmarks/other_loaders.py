"""Other loaders at 16 x 1024: LitData on ready-made batches, and Grain on a NumPy function."""

import functools
import os
import statistics
import time
from contextlib import contextmanager

import numpy as np
import torch

from batchspool.common.config import Config
from batchspool.consumer import DatasetConsumer
from batchspool.producers import DataProviderBase, load_config, load_provider, stream_of

from .harness import Row, isolated, queued, scratch, served, speed, timed
from .peers import behind_dataloader

SHAPE, TOKENS, FILES = (16, 1024), 16 * 1024, 60
TEXT = np.random.default_rng(0).integers(65, size=10**6)


def run(corpus):
    ours = speed(queued, TOKENS, Config("numpy", {"provider": "benchmarks.other_loaders:Masked"}))
    grain = speed(grain_prefetch, TOKENS).tokens_per_s
    yield Row("A NumPy provider, against Grain's `mp_prefetch`", ours.tokens_per_s, grain)
    bare = speed(function_alone, TOKENS, steps=0).tokens_per_s
    yield Row("A NumPy provider, against its function alone", ours.tokens_per_s, bare)
    config = load_config("char_diffusion", [f"corpus={corpus}", f"max_backlog_files={FILES}"])
    ours, peer = (
        statistics.median(isolated(drain, config) for _ in range(3))
        for drain in (drain_queue, drain_litdata)
    )
    yield Row("Draining a full queue as int64, against LitData's `TokensLoader`", ours, peer)


def masked_batch(rng):
    starts = rng.integers(len(TEXT) - SHAPE[1], size=SHAPE[0])
    rows = TEXT[starts[:, None] + np.arange(SHAPE[1])]
    picked = rng.random(SHAPE) < 0.15
    return {"x": np.where(picked, 65, rows), "y": np.where(picked, rows, -100)}


class Masked(DataProviderBase):
    def sample_batch(self, split, rng):
        return masked_batch(rng)


@contextmanager
def function_alone():
    yield functools.partial(masked_batch, np.random.default_rng(0))


@contextmanager
def numpy_batches(config, workers):
    yield behind_dataloader(functools.partial(masked_batch, np.random.default_rng(0)), workers)


def grain_batch(index, rng):
    return masked_batch(rng)


@contextmanager
def grain_prefetch():
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.range(10**9).random_map(grain_batch, seed=0)
    batches = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    iterator = iter(
        batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=8))
    )
    yield lambda: {name: torch.from_numpy(field) for name, field in next(iterator).items()}
    iterator.close()


def drain_queue(config):
    """With no producer left, and the files in the page cache. Every batch is verified."""
    with scratch() as folder:
        with served(config) as queue:
            while not (queue / "train").exists() or len(os.listdir(queue / "train")) < FILES:
                time.sleep(0.05)
            queue.rename(folder / "full")
        with DatasetConsumer(folder / "full", stream=stream_of(config)) as data:
            return drained(data.get_batch)


def drain_litdata(config):
    """Each item is a whole batch, x and y together, stored as narrow as ours. Nothing is verified."""
    from litdata import StreamingDataset
    from litdata.streaming import Cache, TokensLoader

    provider = load_provider(config)
    with scratch() as folder:
        cache = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader(2 * TOKENS))
        for number in range(FILES):
            file = provider.build_file("train", number)
            cache[number] = torch.stack([file["x"].view(100, -1), file["y"].view(100, -1)], 1).flatten()
        cache.done()
        cache.merge()
        items = iter(StreamingDataset(str(folder), item_loader=TokensLoader(2 * TOKENS)))

        def next_batch():
            x, y = next(items).long().view(2, *SHAPE)
            return {"x": x, "y": y}

        return drained(next_batch)


def drained(next_batch):
    next_batch()
    count = 100 * FILES - 1
    return count * TOKENS / 1e6 / timed(lambda: all(next_batch() for _ in range(count)))
