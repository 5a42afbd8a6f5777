"""`SpoolLoader` beside other loaders, on the same map-style datasets with as many workers.

Every peer keeps its order and its workers. `DataLoader` also runs with a collator that returns NumPy
arrays, which go through a pipe and are quicker for small batches. Grain collates into NumPy too. SPDL runs
its `DataLoader` on processes, and a pipeline on threads. The trainer reads each batch's first value.
"""

import functools
import io
import itertools
import logging
import os
import statistics
import time
import warnings
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate

from batchspool import SpoolLoader, spool
from batchspool.producers import DataProviderBase

from .harness import FORK, Row, isolated, rate, scratch

ROUNDS = 3


class TokenRows(Dataset):
    """nanoGPT's rows: 1,024 ids and their targets, from an array of uint16."""

    batch_size, collate_fn = 16, None

    def __init__(self):
        self.tokens = np.random.default_rng(0).integers(50_257, size=2**26, dtype=np.uint16)

    def __len__(self):
        return len(self.tokens) // 1024 - 1

    def __getitem__(self, index):
        row = torch.from_numpy(self.tokens[index * 1024 : index * 1024 + 1025].astype(np.int64))
        return row[:-1], row[1:]


class Texts(Dataset):
    """Tokenized texts of 16 to 512 ids, with a label. They are padded to the longest of their batch."""

    batch_size = 32

    def __init__(self):
        rng = np.random.default_rng(0)
        self.ends = np.cumsum(rng.lognormal(4.5, 0.7, 200_001).clip(16, 512).astype(int)).tolist()
        self.tokens = torch.from_numpy(rng.integers(30_000, size=self.ends[-1]))

    def __len__(self):
        return len(self.ends) - 1

    def __getitem__(self, index):
        return {"input_ids": self.tokens[self.ends[index] : self.ends[index + 1]], "label": index % 2}

    @staticmethod
    def collate_fn(examples):
        ids = pad_sequence([example["input_ids"] for example in examples], batch_first=True)
        labels = torch.tensor([example["label"] for example in examples])
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


class FloatImages(Dataset):
    """Ready images of 3 x 224 x 224 floats: 38.5 MB a batch, from a table of 300 MB."""

    batch_size, collate_fn = 64, None

    def __init__(self):
        self.images = torch.from_numpy(np.random.default_rng(0).random((512, 3, 224, 224), np.float32))

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.images[index % 512], index % 1000


class Spectrograms(FloatImages):
    """80 bands of up to 3,000 frames, padded by a collator: 40 MB a batch."""

    batch_size = 42

    def __init__(self):
        self.images = torch.from_numpy(np.random.default_rng(0).random((256, 3000, 80), np.float32))

    def __getitem__(self, index):
        return self.images[index % 256, : 3000 - index % 500]

    @staticmethod
    def collate_fn(examples):
        return pad_sequence(examples, batch_first=True), torch.tensor([len(one) for one in examples])


class Jpegs(Dataset):
    """JPEG files of 500 x 375: decoded, cropped and resized to 224, flipped, brightened and made floats."""

    batch_size, collate_fn = 32, None

    def __init__(self):
        rng, self.files = np.random.default_rng(0), []
        for _ in range(64):
            coarse = Image.fromarray(rng.integers(256, size=(47, 63, 3), dtype=np.uint8)).resize((500, 375))
            grainy = (np.asarray(coarse) + rng.normal(0, 8, (375, 500, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(grainy).save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        left, top, right, bottom, flip, light = torch.rand(6).tolist()
        image = Image.open(io.BytesIO(self.files[index % 64])).convert("RGB")
        box = (150 * left, 110 * top, 500 - 150 * right, 375 - 110 * bottom)
        image = image.resize((224, 224), Image.BILINEAR, box)
        image = ImageEnhance.Brightness(image.transpose(Image.FLIP_LEFT_RIGHT) if flip < 0.5 else image)
        pixels = torch.from_numpy(np.array(image.enhance(0.6 + 0.8 * light)))
        return pixels.permute(2, 0, 1).contiguous().float().div_(255), index % 1000


class Delayed(Dataset):
    """Like an object store: a lognormal wait with a median of 1 ms and sigma 2, up to a second."""

    batch_size, collate_fn = 8, None

    def __init__(self):
        self.waits = np.random.default_rng(0).lognormal(np.log(0.001), 2, 10**6).clip(max=1)

    def __len__(self):
        return len(self.waits)

    def __getitem__(self, index):
        time.sleep(self.waits[index])
        return torch.full((256,), index)


def mapped(function, batch):
    if isinstance(batch, dict):
        return {key: function(value) for key, value in batch.items()}
    return [*map(function, batch)] if isinstance(batch, list | tuple) else function(batch)


def collate_to_numpy(collate_fn, examples):
    worker = torch.utils.data._utils.worker
    worker._worker_info = None  # Or `default_collate` would stack into shared memory.
    return mapped(torch.Tensor.numpy, (collate_fn or default_collate)(examples))


def epochs(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


@contextmanager
def spool_loader(data, workers, shuffle, **options):
    arguments = {"shuffle": shuffle, "collate_fn": data.collate_fn, "num_workers": workers}
    with SpoolLoader(data, data.batch_size, **arguments, **options) as loader:
        yield epochs(loader)


@contextmanager
def data_loader(data, workers, shuffle, cls=DataLoader, collate_fn=None, **options):
    arguments = {"shuffle": shuffle, "collate_fn": collate_fn or data.collate_fn, "num_workers": workers}
    arguments |= {"multiprocessing_context": "fork"} if workers else {}
    yield epochs(cls(data, data.batch_size, persistent_workers=workers > 0, **arguments, **options))


@contextmanager
def numpy_data_loader(data, workers, shuffle):
    collate_fn = functools.partial(collate_to_numpy, data.collate_fn)
    with data_loader(data, workers, shuffle, collate_fn=collate_fn, prefetch_factor=8) as batches:
        yield (mapped(torch.from_numpy, batch) for batch in batches)


def data_loader_alone(data, workers, shuffle):
    return data_loader(data, 0, shuffle)


def stateful_data_loader(data, workers, shuffle):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return data_loader(data, workers, shuffle, StatefulDataLoader)


def one_thread(*worker):
    torch.set_num_threads(1)


@contextmanager
def grain_loader(data, workers, shuffle):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = grain.MapDataset.source(data)
    source = (source.shuffle(seed=0) if shuffle else source).repeat()
    source = source.batch(data.batch_size, batch_fn=functools.partial(collate_to_numpy, data.collate_fn))
    source = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=4)
    batches = iter(source.mp_prefetch(options, worker_init_fn=one_thread))
    yield (mapped(lambda array: torch.from_numpy(np.asarray(array)), batch) for batch in batches)
    batches.close()


@contextmanager
def spdl_processes(data, workers, shuffle):
    from spdl.dataloader import get_pytorch_dataloader

    options = {"num_workers": workers, "collate_fn": data.collate_fn, "in_order": True}
    options["multiprocessing_context"] = "fork"
    batches = iter(get_pytorch_dataloader(data, data.batch_size, shuffle, **options))
    yield batches
    batches.close()


@contextmanager
def spdl_threads(data, workers, shuffle):
    from spdl.pipeline import PipelineBuilder

    indexes = epochs(DataLoader(data, data.batch_size, shuffle).batch_sampler)
    builder = PipelineBuilder().add_source(indexes)
    collate_fn = data.collate_fn or default_collate
    builder.pipe(
        lambda some: collate_fn([data[n] for n in some]), concurrency=workers, output_order="input"
    )
    pipeline = builder.add_sink(4 * workers).build(num_threads=workers)
    with pipeline.auto_stop():
        yield pipeline.get_iterator()


PEERS = {
    "`DataLoader`": data_loader,
    "`DataLoader` through NumPy": numpy_data_loader,
    "`DataLoader` with no worker": data_loader_alone,
    "`StatefulDataLoader`": stateful_data_loader,
    "Grain": grain_loader,
    "SPDL on processes": spdl_processes,
    "SPDL on threads": spdl_threads,
}


def take(batches):
    batch = next(batches)
    first = next(iter(batch.values())) if isinstance(batch, dict) else batch[0]
    return first.view(-1)[0].item()


def batches_per_s(loader, dataset, workers, seconds, **options):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    one_thread()
    with loader(dataset(), workers, dataset is not Delayed, **options) as batches:
        take(batches)
        rate(lambda: take(batches), seconds / 2)  # Also uses up whatever was built ahead.
        return rate(lambda: take(batches), seconds)


def compare(loaders, dataset, workers, seconds):
    """Return each loader's median rate. They take turns, so that a slow minute hits all alike."""
    rounds = [
        {
            name: isolated(batches_per_s, loader, dataset, workers, seconds)
            for name, loader in loaders.items()
        }
        for _ in range(ROUNDS)
    ]
    return {name: statistics.median(rates[name] for rates in rounds) for name in loaders}


def row(title, dataset, workers, seconds, peers=PEERS):
    """Return the row against a plain `DataLoader` and the fastest of `peers`, which it names."""
    rates = compare({"": spool_loader, **peers}, dataset, workers, seconds)
    ours, best = rates.pop(""), max(rates, key=rates.get)
    return Row(f"{title} (best: {best})", ours, rates["`DataLoader`"], "batches/s", rates[best])


def sweep_member(loader, queue, barrier, results):
    one_thread()
    with loader(Jpegs(), 2, True, **({"queue": queue} if loader is spool_loader else {})) as batches:
        barrier.wait()
        take(batches)
        rate(lambda: take(batches), 3)
        results.put(rate(lambda: take(batches), 6))
        barrier.wait()


def sweep(loader):
    """Return the total rate of four trainers. With `DataLoader`, each has two workers. Ours share two."""
    barrier, results = FORK.Barrier(4), FORK.SimpleQueue()
    with scratch() as queue, ExitStack() as running:
        for _ in range(4):
            member = FORK.Process(target=sweep_member, args=(loader, queue, barrier, results))
            member.start()
            running.callback(member.join)
        return sum(results.get() for _ in range(4))


class Many(Dataset):
    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        return index, torch.rand(16)


def resumable(cls):
    warnings.simplefilter("ignore")
    return cls(Many(), 64, shuffle=True, num_workers=2, multiprocessing_context="fork")


def run_to(cls, batches):
    """Return the state deep in an epoch, and the batch after it."""
    running = iter(loader := resumable(cls))
    for _ in range(batches):
        next(running)
    return loader.state_dict(), [part.tolist() for part in next(running)]


def resume(cls, state):
    started, loader = time.perf_counter(), resumable(cls)
    loader.load_state_dict(state)
    batch = next(iter(loader))
    return time.perf_counter() - started, [part.tolist() for part in batch]


class ImageProvider(DataProviderBase):
    def setup(self):
        self.images = FloatImages().images

    def sample_batch(self, split, rng):
        return {"x": self.images[torch.from_numpy(rng.integers(512, size=64))]}


def provider_rate():
    """On a named queue, as with two terminals."""
    one_thread()
    with scratch() as queue, spool(ImageProvider, 2, queue=queue, batch_size=64) as data:
        take(batches := iter(data))
        rate(lambda: take(batches), 1.5)
        return rate(lambda: take(batches), 3)


def run(corpus):
    from torchdata.stateful_dataloader import StatefulDataLoader

    os.environ["OMP_NUM_THREADS"] = "1"
    yield row("Token rows", TokenRows, 2, 2)
    yield row("Padded texts", Texts, 2, 2)
    yield row("Float images", FloatImages, 2, 2)
    yield row("Padded spectrograms", Spectrograms, 2, 2)
    pairs = [
        (isolated(provider_rate), isolated(batches_per_s, data_loader, FloatImages, 2, 3))
        for _ in range(ROUNDS)
    ]
    medians = map(statistics.median, zip(*pairs, strict=True))
    yield Row("Float images from a provider, against `DataLoader`", *medians, "batches/s")
    yield row("JPEG", Jpegs, 2, 4)
    ours, theirs = (isolated(sweep, loader) for loader in (spool_loader, data_loader))
    yield Row("JPEG for four trainers, against four `DataLoader`s", ours, theirs, "batches/s")
    deep = {"`DataLoader` with `prefetch_factor=8`": functools.partial(data_loader, prefetch_factor=8)}
    peers = {name: loader for name, loader in PEERS.items() if "NumPy" not in name} | deep
    yield row("Heavy-tailed delays, 8 workers", Delayed, 8, 6, peers=peers)
    seconds = []
    for cls, batches in ((SpoolLoader, 140_000), (StatefulDataLoader, 14_000)):
        state, unbroken = isolated(run_to, cls, batches)
        spent_s, batch = isolated(resume, cls, state)
        assert batch == unbroken if cls is SpoolLoader else batch[0] == unbroken[0]
        seconds.append(spent_s)
    title = "First batch after a resume at example 8,960,000 of 10 million"
    yield Row(f"{title}, identical to the unbroken run", seconds[0], None, "s")
    yield Row("The same, against `StatefulDataLoader` at example 896,000", *seconds, "s")
