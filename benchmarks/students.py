"""The `distill` config: a sweep of four reference trainers on one teacher, and three without one."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from unittest import mock

from batchspool.producers import load_config
from batchspool.producers.teacher.targets import Teacher

from .harness import FORK, Row, scratch, served

BUDGET_MB = 8
LATE_S = 3


def run(corpus):
    config = load_config("distill", [f"corpus={corpus}", f"max_backlog_bytes={BUDGET_MB} MB"])
    taught_rows, fill = FORK.RawValue("q", 0), Teacher.fill

    def counted(self, out, rows, labels, request):
        taught_rows.value += request.rows
        fill(self, out, rows, labels, request)

    with mock.patch.object(Teacher, "fill", counted):
        taught, most_bytes = sweep(config, 4)
    plain, _ = sweep(replace(config, stream=config.stream | {"teacher": None}), 3)
    for seed, losses in enumerate(zip(taught, plain, strict=False)):
        yield Row(f"Validation loss with the teacher, against without, seed {seed}", *losses, "nats")
    train = config.train
    needed = train["max_steps"] * config.stream["batch_size"] + train["eval_rows"]
    name = f"Teacher passes for four students that start {LATE_S} s apart"
    yield Row(name, taught_rows.value / needed, None, "x the rows that one needs")
    yield Row("The most on disk meanwhile", most_bytes / 1e6, None, "MB")


def sweep(config, seeds):
    """Return each seed's last validation loss, and the most bytes that the queue has held."""
    with served(config) as queue, scratch() as out:
        trainers, most_bytes = [], 0
        for seed in range(seeds):
            options = [f"--queue={queue}", f"--out={out / str(seed)}", f"--set=train.seed={seed}"]
            options += [f"--set=train.eval_every={config.train['max_steps']}"]
            program = [sys.executable, "-m", "batchspool", "train", *options]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            trainers.append(subprocess.Popen(program, env=os.environ | {"OMP_NUM_THREADS": "1"}, **quiet))
            time.sleep(LATE_S)
        while any(trainer.poll() is None for trainer in trainers):
            with suppress(OSError):
                most_bytes = max(most_bytes, sum(file.stat().st_size for file in queue.glob("*/*")))
            time.sleep(0.1)
        assert not any(trainer.returncode for trainer in trainers), "a trainer failed"
        lasts = ((out / f"{n}/metrics.jsonl").read_text().splitlines()[-1] for n in range(seeds))
        return [json.loads(line)["val_loss"] for line in lasts], most_bytes
