"""The main configs at 16 x 1024, on GPT-2's ids and on characters, against `DataLoader`."""

import statistics
import subprocess
import sys
import time

import psutil

from batchspool.common.config import Config
from batchspool.consumer import DatasetConsumer
from batchspool.producers import load_config

from .examples_peer import per_example
from .harness import Row, queued, scratch, speed
from .other_loaders import numpy_batches
from .peers import same_chunks, transformers_masking
from .tokenizing import GPT2

TOKENS = 16 * 1024


def run(corpus):
    for ids, *options in (["GPT-2's ids", f"tokenizer={GPT2}"], ["characters"]):
        for name in ("char_diffusion", "char_diffusion_complex", "causal_lm"):
            usual = per_example if name == "causal_lm" else transformers_masking
            yield from rows(f"`{name}`, {ids}", load_config(name, [f"corpus={corpus}", *options]), usual)
    config = Config("numpy", {"provider": "benchmarks.other_loaders:Masked"})
    yield from rows("A NumPy provider", config, numpy_batches)
    yield Row("Idle producer, full backlog", idle_share(corpus), None, "% of a core")


def rows(title, config, usual):
    """Yield the rate and the mean wait, with one worker and with none. The loaders take turns."""
    setups = [(queued,), *((peer, workers) for workers in (1, 0) for peer in (usual, same_chunks))]
    turns = [
        [speed(loader, TOKENS, config, *workers, seconds=0.4) for loader, *workers in setups]
        for _ in range(3)
    ]
    for key, unit in (("tokens_per_s", "M tokens/s"), ("mean_wait_us", "µs of mean wait")):
        ours, *peers = (statistics.median(getattr(s, key) for s in own) for own in zip(*turns, strict=True))
        yield Row(f"{title}, against one worker", ours, peers[0], unit, peers[1])
        yield Row(f"{title}, against none", ours, peers[2], unit, peers[3])


def idle_share(corpus, seconds=10):
    with scratch() as folder, DatasetConsumer(folder) as data:
        arguments = ["produce", "char_diffusion_complex", f"--queue={folder}", f"--set=corpus={corpus}"]
        command = [sys.executable, "-m", "batchspool", *arguments]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as producer:
            try:
                data.get_batch("train")
                time.sleep(2)
                team = [parent := psutil.Process(producer.pid), *parent.children()]
                before = sum(sum(process.cpu_times()[:2]) for process in team)
                time.sleep(seconds)
                return 100 * (sum(sum(process.cpu_times()[:2]) for process in team) - before) / seconds
            finally:
                producer.terminate()
