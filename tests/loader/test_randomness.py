"""Shuffles, draws and samplers follow from the seed, whichever worker runs them."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    RandomSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from user_data import Numbers, frozen, indexes_of, joined, read

from batchspool.producers import ProviderError


def test_shuffle_is_one_pass_in_another_order_for_each_epoch_and_seed(loader):
    ours = loader(Numbers(100), 8, shuffle=True)
    epochs = [joined(indexes_of(own)) for own in (ours, ours, loader(Numbers(100), 8, True, seed=1))]
    assert all(sorted(epoch) == list(range(100)) for epoch in epochs)
    assert list(ours.sampler) == joined(ours.batch_sampler) == joined(indexes_of(ours))
    assert len({*map(tuple, epochs), tuple(range(100))}) == 4


class Augmented(Numbers):
    """With generators of its own: unseeded, made late, and made for each worker."""

    def __init__(self):
        super().__init__()
        self.rng, self.late = np.random.default_rng(), None
        self.steps = [random.Random().random, np.random.RandomState().randn]

    def __getitem__(self, index):
        self.late = self.late or torch.Generator().manual_seed(os.getpid())
        own = [self.rng.random(), torch.rand((), generator=self.late).item(), self.given.random()]
        return super().__getitem__(index) | {"own": torch.tensor(own + [step() for step in self.steps])}


def give_generator(number):
    assert get_worker_info().id == number < get_worker_info().num_workers
    get_worker_info().dataset.given = np.random.default_rng(number)


def test_draws_depend_only_on_the_seed_and_the_batch(loader):
    def collate(examples):
        rows = [torch.cat([example["draws"], example["own"]]) for example in examples]
        return torch.stack(rows), torch.rand(2)

    def run(**options):
        ours = loader(Augmented(), 4, collate_fn=collate, worker_init_fn=give_generator, **options)
        return [part.tolist() for _ in range(2) for batch in ours for part in batch]

    def states():
        return random.getstate(), frozen(np.random.get_state()), frozen(torch.get_rng_state())  # noqa: NPY002

    before, first = states(), run()
    assert first == run(num_workers=3, batches_per_file=1) == run(num_workers=2, batches_per_file=5)
    assert states() == before
    draws = [torch.tensor(part).flatten() for part in first + run(seed=1)]
    assert len(torch.cat(draws).unique()) > 0.999 * len(torch.cat(draws))


class Buckets(Sampler):
    """Its epochs differ in length, it has no `len`, and it keeps a counter and a list that it shuffles."""

    def __init__(self):
        self.calls, self.order = 0, list(range(23))

    def __iter__(self):
        self.calls += 1
        random.Random(self.calls).shuffle(self.order)
        size = 3 + self.calls % 4
        yield from (self.order[start : start + size] for start in range(0, 23, size))


class ByEpoch(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(self.epoch, 10 + 2 * self.epoch))


class Cumulative(ByEpoch):
    def __init__(self):
        self.order = list(range(12))

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.Random(epoch).shuffle(self.order)

    def __iter__(self):
        return iter(self.order)


def seeded():
    return torch.Generator().manual_seed(3)


SAMPLERS = {
    "buckets": lambda: {"batch_sampler": Buckets()},
    "set_epoch": lambda: {"batch_size": 4, "sampler": ByEpoch()},
    "cumulative": lambda: {"batch_size": 4, "sampler": Cumulative()},
    "generator": lambda: {"batch_size": 4, "sampler": RandomSampler(range(23), generator=seeded())},
    "weights": lambda: {
        "batch_size": 4,
        "sampler": WeightedRandomSampler([1, 0, 5], 9, generator=seeded()),
    },
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_sampler_gives_the_epochs_that_it_gives_a_dataloader_even_after_a_resume(loader, name):
    theirs, wanted = DataLoader(Numbers(), **SAMPLERS[name]()), []
    for epoch in range(5):
        getattr(theirs.sampler, "set_epoch", id)(epoch)
        wanted.append(indexes_of(theirs))
    ours = loader(Numbers(), num_workers=3, batches_per_file=2, **SAMPLERS[name]())
    assert [indexes_of(ours) for _ in range(3)] == wanted[:3]
    next(iter(ours))
    resumed = loader(Numbers(), **SAMPLERS[name]())
    resumed.load_state_dict(ours.state_dict())
    resumed.set_epoch(3)
    assert [indexes_of(resumed), indexes_of(resumed)] == [wanted[3][1:], wanted[4]]
    resumed.set_epoch(1)
    assert indexes_of(resumed) == wanted[1]


def test_sampler_that_draws_from_the_global_generator_is_seeded_for_each_epoch(loader):
    one, other = (
        loader(Numbers(), 3, sampler=SubsetRandomSampler(range(5, 20)), num_workers=n, batches_per_file=n)
        for n in (1, 3)
    )
    epochs = [indexes_of(one), indexes_of(one)]
    assert epochs == [indexes_of(other), indexes_of(other)] != epochs[::-1]
    assert sorted(joined(epochs[1])) == list(range(5, 20))


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(23).tolist())

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return np.random.default_rng().random()


class Forever:
    def __iter__(self):
        while True:
            yield 0


@pytest.mark.parametrize(
    ("dataset", "sampler", "message"),
    [
        (Numbers(), Unseeded(), "another order each time"),
        (Numbers(), Forever(), "seems to be endless"),
        (Numbers(), (n for n in range(3)), "cannot be copied"),
        (Unseeded(), None, "two different first batches"),
    ],
)
def test_what_cannot_be_repeated_is_refused(loader, dataset, sampler, message):
    with pytest.raises(ProviderError, match=message):
        next(iter(loader(dataset, sampler=sampler)))


def test_dataset_may_declare_itself_inexact(loader):
    assert len({*map(float, loader(Unseeded(), reproducible=False))}) == 23


def test_sampler_with_its_own_way_of_counting_epochs_is_left_to_the_program(loader):
    class Own:
        def set_epoch(self, epoch):
            self.first = epoch

        def __iter__(self):
            return iter(range(self.first, self.first + 2))

    ours, found = loader(Numbers(), 2, sampler=(sampler := Own())), []
    for target, epoch in [(sampler, 10), (sampler, 11), (ours, 4)]:
        target.set_epoch(epoch)
        found += indexes_of(ours)
    assert found == [[10, 11], [11, 12], [4, 5]]


def test_sampler_can_be_changed_through_the_loader_or_its_generator(loader):
    found = []
    for make in (loader, DataLoader):
        ours = make(Numbers(), 2, sampler=RandomSampler(range(5), generator=(generator := seeded())))
        generator.manual_seed(1)
        ours.sampler.data_source, ours.batch_sampler.batch_size = range(7), 3
        found.append(indexes_of(ours))
    assert found[0] == found[1]
    ours = loader(Numbers(), 23, sampler=RandomSampler(range(23), generator=torch.default_generator))
    assert indexes_of(ours) != indexes_of(ours)


def test_wrapped_datasets_keep_their_generators_apart(loader):
    class Own(Numbers):
        def __init__(self):
            super().__init__(2)
            self.rng = random.Random(0)

        def __getitem__(self, index):
            return self.rng.random()

    one, other = (
        loader(Subset(ConcatDataset([Own() for _ in range(400)]), range(0, 800, 10)), 1, num_workers=n)
        for n in (1, 3)
    )
    assert read(one, 2) == read(other, 2)
    assert len({*map(float, one)}) == 80
