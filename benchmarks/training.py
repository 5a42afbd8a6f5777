"""Does the trainer wait? Real steps, against `DataLoader` and against batches already on the device.

On a GPU the image model is ResNet-18, in bfloat16. On the CPU it is a vision transformer of two layers.
"""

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

ON_GPU = bool(torch.cuda.device_count())
DEVICE, STEPS, IMAGES = ("cuda", 100, 128) if ON_GPU else ("cpu", 5, 32)
WORKERS = max(len(os.sched_getaffinity(0)) - 4, 1)


def run(corpus):
    for name, *options in (["char_diffusion_complex"], ["causal_lm", f"tokenizer={GPT2}"])[: 1 + ON_GPU]:
        fed_s, resident_s = isolated(step_times, load_config(name, [f"corpus={corpus}", *options]))
        title = f"The reference trainer's step on `{name}`, against batches on the device"
        yield Row(title, 1e3 * fed_s, 1e3 * resident_s, "ms")
    title = "An image model on JPEGs"
    for trainers, name in [(1, title), (4, f"{title}: four trainers in total")]:
        loaders = (spool_loader, data_loader, resident)
        turns = [[isolated(sweep, loader, trainers) for loader in loaders] for _ in range(3 - 2 * ON_GPU)]
        ours, theirs, most = map(statistics.median, zip(*turns, strict=True))
        yield Row(name, ours, theirs, "steps/s", most)


def step_times(config):
    with served(config) as queue, DatasetConsumer(queue, device=DEVICE) as data:
        settings = with_preset(config.train, data.meta["training_type"], on_cuda=ON_GPU)
        training = Training(build_task(data.meta, settings).to(DEVICE), data, RunDir(queue, writes=False))
        resident = itertools.cycle([data.get_batch() for _ in range(STEPS)])

        def take_steps(get_batch):
            data.get_batch = get_batch
            for _ in range(STEPS):
                training.take_step()
            training.unreported_loss.item()  # Waits for the device.

        sources = [data.get_batch, lambda split: next(resident)]
        rounds = [[timed(take_steps, source) / STEPS for source in sources] for _ in range(6)]
        return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


@contextmanager
def resident(data, workers, shuffle, **options):
    batch = torch.utils.data.default_collate([data[n] for n in range(data.batch_size)])
    yield itertools.repeat([part.to(DEVICE) for part in batch])


def sweep(loader, trainers):
    """Return the total steps a second of trainers that share the device and `WORKERS` workers."""
    barrier, results = FORK.Barrier(trainers), FORK.Queue()
    with scratch() as queue, ExitStack() as running:
        is_shared = loader is spool_loader and trainers > 1
        own = {"workers": max(WORKERS // trainers, 1)}
        options = {"workers": WORKERS, "queue": queue} if is_shared else own
        for _ in range(trainers):
            trainer = FORK.Process(target=train_on_images, args=(loader, barrier, results), kwargs=options)
            trainer.start()
            running.callback(trainer.join)
        return sum(results.get(timeout=120) for _ in range(trainers))


def train_on_images(loader, barrier, results, **options):
    """Both loaders get the same arguments and the same loop."""
    import transformers as hf

    one_thread()
    Jpegs.batch_size, torch.backends.cudnn.benchmark = IMAGES, True
    if ON_GPU:
        shape = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
        model = hf.ResNetForImageClassification(hf.ResNetConfig(**shape, num_labels=1000))
    else:
        shape = {"hidden_size": 96, "intermediate_size": 384, "num_attention_heads": 3, "patch_size": 32}
        model = hf.ViTForImageClassification(hf.ViTConfig(**shape, num_hidden_layers=2, num_labels=1000))
    model.to(DEVICE, memory_format=(layout := torch.channels_last if ON_GPU else torch.contiguous_format))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        images, labels = (part.to(DEVICE, non_blocking=True) for part in next(batches))
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            model(images.to(memory_format=layout), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with loader(Jpegs(), shuffle=True, pin_memory=ON_GPU, **options) as batches:
        step()
        barrier.wait()
        rate(step, 4)  # Also uses up whatever was built ahead.
        results.put(rate(step, 6))
        barrier.wait()
