"""The bundled character configs at 16 x 1024, against a DataLoader with transformers' masking."""

import subprocess
import sys
import time

import psutil

from batchspool.consumer import DatasetConsumer
from batchspool.producers import load_config

from .harness import Row, queued, scratch, speed
from .peers import transformers_masking

TOKENS = 16 * 1024


def run(corpus):
    configs = {
        name: load_config(name, [f"corpus={corpus}"])
        for name in ("char_diffusion", "char_diffusion_complex", "char_mdlm")
    }
    peer = speed(transformers_masking, TOKENS, configs["char_diffusion"], seconds=2, steps=1000)
    for (name, config), target in zip(configs.items(), (40, 15, None), strict=True):
        ours = speed(queued, TOKENS, config, seconds=2, steps=1000)
        yield Row(f"`{name}`, end to end", ours.tokens_per_s, peer.tokens_per_s, target=target)
        yield Row(f"`{name}`, mean wait, 5 ms steps", ours.mean_wait_us, peer.mean_wait_us, "µs", 15, True)
        yield Row(f"`{name}`, 99th percentile wait", ours.p99_wait_us, peer.p99_wait_us, "µs", None, True)
    yield Row("Idle producer, full backlog", idle_share(corpus), None, "% of a core", 1, True)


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
