"""Per-example Datasets that make the same rows as the other providers, written the usual way."""

import random
from bisect import bisect_right
from contextlib import contextmanager
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from batchspool.producers import load_provider

from .peers import loader_options


class NextTokens(Dataset):
    def __init__(self, provider):
        self.tokens = torch.from_numpy(provider.tokens_of("train").astype(np.int64))
        self.size = provider.config.block_size

    def __len__(self):
        return (len(self.tokens) - 1) // self.size

    def __getitem__(self, index):
        row = self.tokens[index * self.size : (index + 1) * self.size + 1]
        return {"x": row[:-1], "y": row[1:]}


class Gaps(Dataset):
    def __init__(self, provider):
        text, self.meta = provider.corpus.splits["train"], provider.own_meta
        self.tokens, self.size = text.tokens.astype(np.int64), provider.config.block_size
        self.variant = provider.config.variant
        self.windows = [
            (start, start - first, min(self.size, stop - start))
            for first, stop in pairwise(text.documents.tolist())
            for start in range(first, stop, self.size)
        ]
        rows = {
            "single_gap": lambda n: n + 1,
            "multi_gap": lambda n: 1,
            "variable": lambda n: n * (n + 3) // 2,
        }
        self.firsts = [0, *accumulate(rows[self.variant](n) for _, _, n in self.windows)]

    def __len__(self):
        return self.firsts[-1]

    def __getitem__(self, index):
        window = bisect_right(self.firsts, index) - 1
        (start, place, n), number = self.windows[window], index - self.firsts[window]
        header = [self.meta["header_tokens"]["W"][0] + min(place // 32, 127)]
        if self.variant == "multi_gap":
            gaps = sorted(random.sample(range(n), (np.random.geometric(0.5) - 1) % (n + 1)))  # noqa: NPY002
        else:
            if self.variant == "variable":
                n = int(((9 + 8 * number) ** 0.5 - 1) / 2)
                number -= (n - 1) * (n + 2) // 2
            gaps = [number] if number < n else []
            header.append(self.meta["header_tokens"]["G"][0] + (number if gaps else self.size))
        tokens, first = self.tokens[start : start + n], len(header)
        x, y = np.full(first + self.size, self.meta["pad_token_id"]), np.full(first + self.size - 1, -100)
        x[:first], x[first : first + n - 1] = header, tokens[:-1]
        for gap in gaps:
            x[first + gap] = self.meta["mask_token_id" if gap < n - 1 else "pad_token_id"]
        if gaps:
            y[first - 1 + gaps[0]] = tokens[gaps[0]]
        else:
            y[first - 1 : first - 1 + n] = tokens
        return {"x": x[:-1], "y": y, "causal": not gaps, "length": first + n - 1}


class Words(Dataset):
    """The words were found beforehand, and nothing is planned for packing."""

    def __init__(self, provider):
        self.text, self.size = provider.tokens_of("train"), provider.config.block_size
        self.starts, self.slots = np.flatnonzero(self.text[:-32] <= 32) + 1, np.arange(32)

    def __len__(self):
        return (len(self.starts) - 1) // self.size

    def __getitem__(self, index):
        starts = self.starts[index * self.size : (index + 1) * self.size + 1]
        lengths = np.diff(starts).clip(max=32)
        words = self.text[starts[:-1, None] + self.slots] * (self.slots < lengths[:, None])
        return {"words": words, "lengths": lengths}


class ReadyRows(Dataset):
    """Rows that were made beforehand, so that the loader has only to collate them."""

    def __init__(self, provider):
        self.rows = {name: field.numpy() for name, field in provider.batch("train", 0).items()}

    def __len__(self):
        return len(next(iter(self.rows.values())))

    def __getitem__(self, index):
        return {name: field[index] for name, field in self.rows.items()}


@contextmanager
def per_example(config, workers):
    provider = load_provider(config)
    dataset = {"fim": Gaps, "causal_lm": NextTokens, "byte_words": Words}.get(
        config.stream["provider"], ReadyRows
    )(provider)
    sampler = RandomSampler(dataset, replacement=True, num_samples=10**12)  # Spares it a list of rows.
    options = loader_options(workers)
    yield iter(DataLoader(dataset, provider.config.batch_size, sampler=sampler, **options)).__next__
