"""A `SpoolLoader` gives what a `DataLoader` would."""

import dataclasses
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
    DataLoader,
    IterableDataset,
    TensorDataset,
)
from user_data import Words, frozen, pad, read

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
