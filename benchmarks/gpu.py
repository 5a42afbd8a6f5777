"""The reference trainer's step on CUDA, against the same step on batches that are already there."""

import itertools
import statistics

import torch

from batchspool.consumer import DatasetConsumer
from batchspool.producers import load_config
from batchspool.trainer.checkpoints import RunDir
from batchspool.trainer.settings import with_preset
from batchspool.trainer.tasks import build_task
from batchspool.trainer.train import Training

from .harness import Row, isolated, served, timed

STEPS = 200


def run(corpus):
    if torch.cuda.device_count():
        fed_s, resident_s = isolated(
            step_times, load_config("char_diffusion_complex", [f"corpus={corpus}"])
        )
        yield Row("Training step, from the queue", 1e3 * fed_s, 1e3 * resident_s, "ms", 0.99, True)


def step_times(config, device="cuda", steps=STEPS):
    with served(config) as queue, DatasetConsumer(queue, device=device) as data:
        settings = with_preset(config.train, data.meta["training_type"], on_cuda=device == "cuda")
        training = Training(build_task(data.meta, settings).to(device), data, RunDir(queue, writes=False))
        resident = itertools.cycle([data.get_batch() for _ in range(steps)])

        def take_steps(get_batch):
            data.get_batch = get_batch
            for _ in range(steps):
                training.take_step()
            training.unreported_loss.item()  # Waits for the device.

        sources = [data.get_batch, lambda split: next(resident)]
        rounds = [[timed(take_steps, source) / steps for source in sources] for _ in range(6)]
        return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
