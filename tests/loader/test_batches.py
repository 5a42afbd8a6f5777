"""A `SpoolLoader` gives what a `DataLoader` would."""

import dataclasses
import multiprocessing
import os
import random
import types
from collections import OrderedDict, namedtuple
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
import transformers
from support import needs_cuda
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)
from user_data import Numbers, Words, frozen, indexes_of, joined, pad, read

from batchspool import SpoolLoader
from batchspool.common.format.meta import read_meta
from batchspool.common.protocol.directory import QueueDir
from batchspool.producers import ConfigError, ProviderError

TABLE = TensorDataset(torch.arange(46.0).view(23, 2), torch.arange(23))
Pair = namedtuple("Pair", "left right")


class Typed(NamedTuple):
    ids: torch.Tensor
    name: str

    def width(self):
        return self.ids.shape[1]


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    pair: Pair
    weight: float = 1.0


class InBulk:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        raise AssertionError("there is __getitems__")

    def __getitems__(self, indexes):
        return [(index, len(indexes)) for index in indexes]


class Keyed:
    def __getitem__(self, key):
        return key[0], torch.ones(key[1])


CASES = {
    "short last batch": (TABLE, {"batch_size": 5}),
    "drop_last": (TABLE, {"batch_size": 5, "drop_last": True}),
    "one batch": (TABLE, {"batch_size": 100}),
    "no batch": (TABLE, {"batch_size": 100, "drop_last": True}),
    "empty": ([], {"batch_size": 2}),
    "empty sampler": (TABLE, {"batch_size": 2, "sampler": []}),
    "not batched": ([np.arange(n) for n in range(5)], {"batch_size": None}),
    "padded, with strings": (Words(), {"batch_size": 4, "collate_fn": pad}),
    "not collated": (Words(), {"batch_size": 4, "collate_fn": lambda examples: examples}),
    "nested": ([{"a": Pair(n, [str(n), {"b": 0.5 * n}])} for n in range(9)], {"batch_size": 4}),
    "__getitems__": (InBulk(), {"batch_size": 5}),
    "a list of indexes": (TABLE, {"batch_size": 2, "sampler": [5, 3, 3, 20, 1]}),
    "a list of batches": (TABLE, {"batch_sampler": [[1], [4, 2, 9], [0, 0]]}),
    "batches as indexes": (TABLE, {"batch_size": None, "sampler": BatchSampler(range(23), 6, False)}),
    "keys": (Keyed(), {"batch_sampler": [[("a", 2), ("b", 2)], [("c", 5)]]}),
    "large": ([np.full((3, 64, 64), n, np.float32).T for n in range(9)], {"batch_size": 4}),
}


@pytest.mark.parametrize("name", CASES)
def test_unshuffled_batches_equal_dataloaders(loader, name):
    dataset, arguments = CASES[name]
    ours, theirs = loader(dataset, num_workers=2, **arguments), DataLoader(dataset, **arguments)
    assert read(ours, 3) == read(theirs, 3)
    assert (len(ours), ours.epoch, ours.batch_size) == (len(theirs), 3, theirs.batch_size)
    assert ours.dataset is dataset


def test_containers_come_back_as_themselves(loader, tokenizers):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizers["byte_level"]))
    tokenizer.pad_token_id = 0

    @dataclasses.dataclass
    class Local:
        encoded: transformers.BatchEncoding
        rest: tuple

        def __post_init__(self):
            self.rows = len(self.encoded["input_ids"])
            self.rest = (*self.rest, "added once")

    def collate(examples):
        batch = pad(examples)
        rest = (
            Typed(batch["input_ids"], "name"),
            Frozen(Pair(None, b"\x00\xff")),
            OrderedDict({3: np.float32(0.5), (1, "a"): np.array(batch["texts"]), None: np.eye(2)}),
            pack_sequence([example["ids"] for example in examples], enforce_sorted=False),
            transformers.BatchFeature({"size": batch["input_ids"].shape}),
        )
        return Local(tokenizer(batch["texts"], padding=True, return_tensors="pt"), rest)

    ours = list(loader(Words(), 4, collate_fn=collate))
    assert [*map(frozen, ours)] == read(DataLoader(Words(), 4, collate_fn=collate))
    assert ours[-1].rows == 3
    assert ours[0].rest[0].width() > 1
    assert ours[0].encoded.to("cpu").input_ids.shape[0] == 4


def test_class_that_only_the_workers_have_arrives_as_its_fields(loader):
    (batch,) = loader([1], collate_fn=lambda examples: namedtuple("Unheard", "a b")(examples, 2))
    assert (batch.a, tuple(batch)) == ([1], ([1], 2))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"a": [1, {"b": {2}}]}, r"batch\['a'\]\[1\]\['b'\] is a set"),
        (Frozen(Pair(1, len)), r"batch\.pair\.right is a builtin_function"),
        ([np.array([None])], r"batch\[0\] is a numpy.ndarray of object"),
        ((1, torch.eye(2).to_sparse()), r"batch\[1\] is a tensor that is sparse"),
    ],
)
def test_anything_else_is_refused_with_its_path(loader, batch, message):
    running = iter(loader(range(99), collate_fn=lambda examples: batch if examples == [7] else examples))
    assert [next(running) for _ in range(7)] == [[n] for n in range(7)]
    with pytest.raises(ProviderError, match=message):
        next(running)


def test_bad_arguments_are_refused_at_once():
    class Endless(IterableDataset):
        def __iter__(self):
            yield 1

    for dataset, arguments, message in [
        (Endless(), {}, "can only start over. Give the dataset __len__ and __getitem__"),
        (iter([1]), {}, "IterableDataset"),
        (DataLoader(TABLE), {}, "the dataset itself"),
        (Keyed(), {}, "needs __getitem__ and __len__"),
        (TABLE, {"shuffle": True, "sampler": [1]}, "mutually exclusive"),
        (TABLE, {"batch_size": 0}, "batch_size"),
        (TABLE, {"bad_examples": "ignore"}, "raise.*skip"),
        (TABLE, {"generator": torch.Generator()}, "Give seed="),
        (TABLE, {"num_workers": -1}, "num_workers"),
        (TABLE, {"batches_per_file": 0}, "batches_per_file"),
        (TABLE, {"rank": 2, "world_size": 2}, "rank must be below"),
        (TABLE, {"device": "nothing"}, "bad device"),
    ]:
        with pytest.raises(ConfigError, match=message):
            SpoolLoader(dataset, **arguments)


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


def test_modes_of_the_trainer_do_not_reach_the_workers(loader):
    def collate(examples):
        return torch.ones(2, 2) @ torch.ones(2, 2), torch.is_inference_mode_enabled()

    with torch.autocast("cpu"), torch.inference_mode():
        ((product, is_inference),) = loader([1], collate_fn=collate)
    assert (product.dtype, is_inference) == (torch.float32, False)


def test_tensors_are_aligned_whatever_precedes_them(loader):
    batches = list(loader([(torch.ones(99, dtype=torch.complex128), True)] * 60, 5))
    assert {batch[0].data_ptr() % 16 for batch in batches} == {0}


def test_files_stay_small_if_the_examples_grow_through_the_epoch(loader, queue):
    dataset = [torch.zeros(1)] * 40 + [torch.zeros(250_000)] * 200
    next(iter(loader(dataset, 4, queue=queue)))
    assert read_meta(QueueDir(queue)).batches_per_file <= 4


def test_large_batches_are_the_callers_to_keep_and_change(loader):
    class Large:
        def __len__(self):
            return 240

        def __getitem__(self, index):
            return torch.full((1 << 18,), float(index)), index

    ours, kept, labels = loader(Large(), 2, num_workers=2, batches_per_file=1), [], []
    descriptors = psutil.Process().num_fds()
    for step, (images, label) in enumerate(ours):
        assert images.min(1).values.tolist() == images.max(1).values.tolist() == label.tolist()
        labels.append(label)
        if step % 2:
            kept.append(images.add_(1) if step % 4 == 1 else images)
        if step == 20:  # They are mapped, and the labels alone keep nothing.
            assert 10 <= sum("batchspool-queue" in m.path for m in psutil.Process().memory_maps(False)) < 20
    for number, images in enumerate(kept):
        assert images.unique().tolist() == (labels[2 * number + 1] + (number % 2 == 0)).tolist()
    assert psutil.Process().num_fds() < descriptors + 45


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


@needs_cuda
@pytest.mark.parametrize("context", [None, "spawn"])
def test_it_works_after_cuda_has_started(loader, context):
    torch.ones(1, device="cuda")
    wanted = read(DataLoader(Words(), 4, collate_fn=pad))
    on_gpu = loader(Words(), 4, collate_fn=pad, device="cuda", multiprocessing_context=context)
    pinned = loader(Words(), 4, collate_fn=pad, pin_memory=True)
    assert read(on_gpu) == read(pinned) == wanted
    assert next(iter(on_gpu))["labels"].is_cuda
    assert next(iter(pinned))["labels"].is_pinned()


def test_every_tensor_goes_to_the_device(loader):
    batch = next(iter(loader([{"a": Pair(1, [2.0]), "b": "text"}], device="meta")))
    assert (batch["a"].left.device.type, batch["a"].right[0].device.type) == ("meta", "meta")
