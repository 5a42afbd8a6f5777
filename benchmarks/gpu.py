"""Does the GPU wait? Real training steps, against the same on batches that are already on the device."""

import itertools
import os
import statistics
from contextlib import ExitStack, contextmanager

import torch

from batchspool.consumer import DatasetConsumer
from batchspool.producers import load_config
from batchspool.trainer.checkpoints import RunDir
from batchspool.trainer.settings import with_preset
from batchspool.trainer.tasks import build_task
from batchspool.trainer.train import Training

from .datasets import Jpegs, data_loader, one_thread, spool_loader
from .harness import FORK, Row, isolated, rate, scratch, served, timed
from .tokenizing import GPT2

STEPS = 100
WORKERS = max(len(os.sched_getaffinity(0)) - 4, 4)


def run(corpus):
    if not torch.cuda.device_count():
        return
    for name, *options in (["char_diffusion_complex"], ["causal_lm", f"tokenizer={GPT2}"]):
        fed_s, resident_s = isolated(step_times, load_config(name, [f"corpus={corpus}", *options]))
        title = f"The reference trainer's step on `{name}`, against batches on the device"
        yield Row(title, 1e3 * fed_s, 1e3 * resident_s, "ms", 0.99, True)
    title = f"ResNet-18 on JPEGs with {WORKERS} workers"
    rounds = [[sweep(loader, 1) for loader in (spool_loader, data_loader)] for _ in range(2)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    yield Row(f"{title}, against `DataLoader`", ours, theirs, "steps/s")
    yield Row(f"{title}, against a batch on the device", ours, sweep(resident, 1), "steps/s")
    ours, theirs = sweep(spool_loader, 4), sweep(data_loader, 4)
    yield Row(f"{title}: four trainers in total, against four `DataLoader`s", ours, theirs, "steps/s")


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


@contextmanager
def resident(data, workers, shuffle, **options):
    batch = torch.utils.data.default_collate([data[n] for n in range(data.batch_size)])
    yield itertools.repeat([part.cuda() for part in batch])


def sweep(loader, trainers):
    """Return the total steps a second of trainers that share the GPU, and `WORKERS` workers in all."""
    barrier, results = FORK.Barrier(trainers), FORK.Queue()
    with scratch() as queue, ExitStack() as running:
        is_shared = loader is spool_loader and trainers > 1
        options = {"workers": WORKERS, "queue": queue} if is_shared else {"workers": WORKERS // trainers}
        for _ in range(trainers):
            trainer = FORK.Process(target=train_on_images, args=(loader, barrier, results), kwargs=options)
            trainer.start()
            running.callback(trainer.join)
        return sum(results.get(timeout=120) for _ in range(trainers))


def train_on_images(loader, barrier, results, **options):
    """Both loaders get the same arguments and the same loop."""
    from transformers import ResNetConfig, ResNetForImageClassification

    one_thread()
    Jpegs.batch_size, torch.backends.cudnn.benchmark = 128, True
    shape = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    model = ResNetForImageClassification(ResNetConfig(**shape, num_labels=1000))
    model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        images, labels = (part.cuda(non_blocking=True) for part in next(batches))
        with torch.autocast("cuda", torch.bfloat16):
            model(images.to(memory_format=torch.channels_last), labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with loader(Jpegs(), shuffle=True, pin_memory=True, **options) as batches:
        step()
        barrier.wait()
        rate(step, 4)  # Also uses up whatever was built ahead.
        results.put(rate(step, 6))
        barrier.wait()
