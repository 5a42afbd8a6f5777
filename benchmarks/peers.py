"""What people use instead: the usual set-up, and the best that we can build from a `DataLoader`."""

import itertools
import statistics
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from batchspool.producers import load_provider

from .harness import Row, queued, speed


def compare(name, config, usual, tokens=16 * 1024, *, ours=queued, rounds=1, **timing):
    """Return the row for a stream against `usual` and `same_chunks`, each with a worker or with none."""
    setups = [(ours,), (usual, 1), (same_chunks, 1), (usual, 0), (same_chunks, 0)]
    turns = [
        [
            speed(loader, tokens, config, *workers, **timing | ({"steps": 0} if n > 1 else {}))
            for n, (loader, *workers) in enumerate(setups)
        ]
        for _ in range(rounds)
    ]
    own, *rates = (statistics.median(s.tokens_per_s for s in row) for row in zip(*turns, strict=True))
    others = [
        statistics.median(getattr(peer, key) / getattr(mine, key) for mine, peer, *_ in turns)
        for key in ("mean_wait_us", "p99_wait_us", "peak_mb")
    ]
    return Row(name, own, max(rates[::2]), best=max(rates), others=others)


class Endless(IterableDataset):
    def __init__(self, make_batch):
        self.make_batch = make_batch

    def __iter__(self):
        while True:
            yield self.make_batch()


def loader_options(workers):
    torch.set_num_threads(1)  # Or its pool would spin on the worker's core.
    return {"num_workers": 1, "prefetch_factor": 4, "multiprocessing_context": "fork"} if workers else {}


def behind_dataloader(make_batch, workers=1):
    """Whole batches are handed over, which is far faster than collating examples."""
    return iter(DataLoader(Endless(make_batch), batch_size=None, **loader_options(workers))).__next__


@contextmanager
def same_chunks(config, workers):
    """Our own function makes a file's worth of narrow rows, and the trainer cuts and widens them."""
    provider, numbers = load_provider(config), itertools.count(1)
    provider.build_file("train", 0)
    next_chunk = behind_dataloader(lambda: provider.build_file("train", next(numbers)), workers)
    size, fields = provider.config.batch_size, provider.fields

    def batches():
        while chunk := next_chunk():
            columns = [(field.name, chunk[field.name].split(size), field.dtype) for field in fields]
            for n in range(provider.file_batches):
                yield {name: parts[n].to(dtype) for name, parts, dtype in columns}

    yield batches().__next__


def transformers_batches(config):
    """BERT masking by `DataCollatorForLanguageModeling`, on the same corpus and shape as `config`."""
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    provider = load_provider(config)
    rows, width = provider.config.batch_size, provider.config.block_size
    windows = torch.from_numpy(provider.tokens_of("train").astype(np.int64)).unfold(0, width, 1)
    size = provider.own_meta["vocab_size"]
    vocabulary = {**{f"t{n}": n for n in range(size - 1)}, "[MASK]": size - 1}

    class Sized(PreTrainedTokenizerFast):
        def __len__(self):  # The collator asks for every batch.
            return size

    tokenizer = Sized(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "t0")), mask_token="[MASK]")
    collator = DataCollatorForLanguageModeling(tokenizer)
    no_special_tokens = torch.zeros(rows, width, dtype=torch.bool)

    def make_batch():
        batch = windows.index_select(0, torch.randint(len(windows), (rows,)))
        x, y = collator.torch_mask_tokens(batch, special_tokens_mask=no_special_tokens)
        return {"x": x, "y": y}

    return make_batch


@contextmanager
def transformers_masking(config, workers):
    yield behind_dataloader(transformers_batches(config), workers)
