"""Datasets as users write them, and how to compare their batches."""

import ctypes
import dataclasses
import os
import random
import time
from collections.abc import Mapping

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence


class Numbers(torch.utils.data.Dataset):
    """Each example has its index, and a draw from each of the three global generators."""

    def __init__(self, count=23, bad=(), fault="raise", trigger=""):
        self.count, self.bad, self.fault, self.trigger = count, set(bad), fault, str(trigger)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad and (not self.trigger or os.path.exists(self.trigger)):
            self.misbehave(index)
        draws = [random.random(), np.random.rand(), torch.rand(()).item()]  # noqa: NPY002
        return {"index": index, "draws": torch.tensor(draws)}

    def misbehave(self, index):
        if self.fault == "segfault":
            import faulthandler

            faulthandler.disable()
            ctypes.string_at(0)
        if self.fault == "hang":
            time.sleep(3600)
        raise OSError(f"picture {index} is truncated")


class Words(torch.utils.data.Dataset):
    def __init__(self, count=23):
        self.texts = [f"text é {n} " * (1 + n * 7 % 5) for n in range(count)]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return {"ids": torch.tensor([*self.texts[index].encode()]), "text": self.texts[index]}


def pad(examples):
    ids = pad_sequence([example["ids"] for example in examples], batch_first=True)
    return {"input_ids": ids, "labels": ids.clone(), "texts": [example["text"] for example in examples]}


def make(split):
    return Numbers(23 if split == "train" else 7)


def make_words(split):
    return Words() if split == "train" else None


def frozen(value):
    """Return a batch in a form that is equal only if all its classes, types, shapes and values are."""
    if isinstance(value, torch.Tensor):
        return torch.Tensor, value.dtype, tuple(value.shape), repr(value.tolist())
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype.name, value.shape, repr(value.tolist())
    if isinstance(value, Mapping):
        return type(value), [(key, frozen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [*map(frozen, value)]
    if dataclasses.is_dataclass(value):
        return type(value), [(f.name, frozen(getattr(value, f.name))) for f in dataclasses.fields(value)]
    return type(value), repr(value)


def read(loader, epochs=1):
    return [frozen(batch) for _ in range(epochs) for batch in loader]


def indexes_of(loader):
    return [batch["index"].tolist() for batch in loader]


def joined(batches):
    return [index for batch in batches for index in batch]
