"""Changes that a program makes between epochs reach the workers, and nothing else restarts them."""

import multiprocessing
import os
import types

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    SequentialSampler,
    Subset,
)
from user_data import Numbers, read

from batchspool.producers import ConfigError


def frame(first):
    return pytest.importorskip("pandas").DataFrame({"a": [first, 1]})


class Changing:
    def __init__(self):
        self.rng, self.items, self.epoch = np.random.default_rng(0), list(range(6)), 0
        self.table, self.shared = torch.zeros(300_000, 8), multiprocessing.Value("i", 0)
        self.frame = frame(0)
        self.parts, self.last = [Numbers() for _ in range(20_000)], types.SimpleNamespace(value=0)

    def __len__(self):
        return len(self.items)

    def set_epoch(self, epoch):
        self.epoch, self.items = epoch, self.rng.permutation(6 + epoch).tolist()

    def __getitem__(self, index):
        return (
            self.items[index],
            self.epoch,
            self.table[5, 3],
            self.shared.value + self.last.value,
            int(self.frame.a[0]),
        )


CHANGES = {
    "set_epoch": lambda ours, dataset: dataset.set_epoch(10),
    "a column": lambda ours, dataset: dataset.table[:, 3].fill_(1),
    "a shared value": lambda ours, dataset: setattr(dataset.shared, "value", 1),
    "a frame": lambda ours, dataset: setattr(dataset, "frame", frame(7)),
    "a frame's column": lambda ours, dataset: dataset.frame.__setitem__("a", [7, 1]),
    "the collator": lambda ours, dataset: setattr(ours, "collate_fn", len),
    "many parts": lambda ours, dataset: setattr(dataset.last, "value", 1),
    "the batch sampler": lambda ours, dataset: setattr(ours.batch_sampler, "batch_size", 4),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_between_epochs_reaches_the_workers_as_it_would_dataloaders(loader, name):
    found = []
    for make in (loader, DataLoader):
        dataset = Changing()
        wrapped = Subset(dataset, range(6)) if name == "a column" else dataset
        ours = make(wrapped, batch_sampler=BatchSampler(SequentialSampler(wrapped), 2, False))
        before = read(ours)
        CHANGES[name](ours, dataset)
        found.append([before, len(ours), read(ours)])
        assert found[-1][2] != before
    assert found[0] == found[1]


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_stay_unless_a_change_is_to_reach_them(loader, persistent):
    dataset = Changing()
    options = {"collate_fn": lambda examples: os.getppid(), "reproducible": False}
    ours, parents = loader(dataset, 6, persistent_workers=persistent, **options), []
    for epoch in range(3):
        dataset.epoch = epoch // 2
        parents += ours
    assert (parents[0] == parents[1], parents[1] == parents[2]) == (True, persistent)
    with pytest.raises(ConfigError, match="cannot be changed"):
        ours.batch_size = 3


def test_reading_a_dataset_or_holding_its_loader_is_no_change(loader, queue, caplog):
    class Owner(Numbers):
        def collate(self, examples):
            return len(examples)

    owner = Owner()
    owner.frame = frame(0).astype("category")
    owner.odd = [torch.nested.nested_tensor([[1], [2, 3]], layout=torch.jagged), torch.nn.LazyLinear(2)]
    owner.plain, owner.loader = (
        frame(0),
        loader(owner, 5, collate_fn=owner.collate, queue=queue, dataset_id="a"),
    )
    other = loader([frame(0).astype("category")], collate_fn=len, queue=queue.with_name("other"))
    for _ in range(3):
        assert (list(owner.loader), list(other), owner.plain["a"].mean()) == ([5, 5, 5, 5, 3], [1], 0.5)
    assert "has changed" not in caplog.text
