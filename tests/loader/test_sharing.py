"""Loaders on one queue share workers, and never take another dataset's batches."""

import os
import sqlite3
import sys
from contextlib import nullcontext
from itertools import islice

import numpy as np
import pytest
from user_data import Numbers, Words, frozen, indexes_of, pad, read

from batchspool.consumer import StreamMismatchError
from batchspool.producers import ConfigError
from batchspool.producers.datasets.recipe import Recipe


class Logged(Numbers):
    def __init__(self, log):
        super().__init__(2000)
        self.log = log

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            log.write(f"{index}\n")
        return super().__getitem__(index)


def test_trainers_share_one_set_of_workers_which_outlives_any_of_them(loader, queue, tmp_path, started):
    log = tmp_path / "log"
    sweep = [loader(Logged(log), 2, num_workers=2, queue=queue, batches_per_file=2) for _ in range(3)]
    running = [*map(iter, sweep)]
    steps = [[*map(frozen, step)] for step in islice(zip(*running, strict=True), 300)]
    assert len(started()) == 3 + 2
    fetched = [int(line) for line in log.read_text().split()]
    assert sum(100 <= index < 600 for index in fetched) < 1.1 * 500
    sweep[0].close()
    steps += [[*map(frozen, step)] for step in zip(*running[1:], strict=True)]
    assert len(started()) == 2 + 2
    wanted = read(loader(Numbers(2000), 2))
    assert [step[0] for step in steps] == [step[-1] for step in steps] == wanted


def test_queue_never_gives_another_datasets_batches(loader, queue):
    other = Words(200)
    other.texts[150] = "changed"
    first = loader(Words(200), 4, collate_fn=pad, queue=queue)
    read(first)
    with pytest.raises(StreamMismatchError, match="another dataset.*They differ in dataset.texts"):
        read(loader(other, 4, collate_fn=pad, queue=queue))
    with pytest.raises(StreamMismatchError, match="seed is 1 in this loader but 0 in the queue"):
        read(loader(Words(200), 4, collate_fn=pad, queue=queue, seed=1))
    first.close()
    assert read(loader(other, 4, collate_fn=pad, queue=queue)) == read(loader(other, 4, collate_fn=pad))


def test_dataset_id_vouches_for_objects_that_differ(loader, queue):
    sweep = [Numbers(), Numbers()]
    sweep[1].learning_rate = 0.1
    one, other = (loader(dataset, 4, queue=queue, dataset_id="numbers") for dataset in sweep)
    assert read(one) == read(other)


def test_queue_is_not_shared_where_datasets_cannot_be_told_apart(loader, queue, tmp_path, monkeypatch):
    opaque = Numbers()
    opaque.database = sqlite3.connect(":memory:")
    with pytest.raises(ConfigError, match="holds a sqlite3.Connection.*dataset_id"):
        read(loader(opaque, queue=queue))
    read(loader(opaque, sampler=[0, 1], queue=queue, dataset_id="numbers"))
    with pytest.raises(StreamMismatchError, match="the first epoch's order"):
        read(loader(opaque, sampler=[2, 3], queue=queue, dataset_id="numbers"))
    for name, error in (("here", nullcontext()), ("there", pytest.raises(StreamMismatchError))):
        (tmp_path / name / "images").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name)
        with error:
            read(loader(Numbers(trigger="images"), queue=tmp_path / "other"))


def test_loader_whose_dataset_changes_leaves_the_shared_queue(loader, queue, caplog):
    staying, leaving = (loader(Numbers(), 4, queue=queue) for _ in range(2))
    assert read(staying) == read(leaving)
    leaving.dataset.count = 6
    assert (len(read(staying)), indexes_of(leaving)) == (6, [[0, 1, 2, 3], [4, 5]])
    assert "starts workers of its own" in caplog.text


IDENTIFIED = """
import functools, logging, re, threading, numpy as np, torch
from batchspool.producers.datasets.identity import identity_of
from batchspool.producers.datasets.recipe import Recipe
SCALE = 2
class Mine:
    limit = 5
    def __init__(self):
        self.names, self.lock, self.log = {"a", "b", "c", "d"}, threading.Lock(), logging.getLogger("mine")
        self.table, self.rng, self.me = torch.arange(10**6 + 1.0), np.random.default_rng(), self
        self.paths = [(f"{n}.jpg", n % 7) for n in range(5000)]
        self.mapped = np.load("a.npy", mmap_mode="r")[:10**6]
        self.column, self.sparse = torch.arange(12).view(3, 4)[:, 1], torch.eye(3).mul(2).to_sparse()
        self.windows = torch.arange(10**6).add(4).unfold(0, 100_000, 1)
        self.file, self.pattern = open("b.npy", "rb"), re.compile("x+")
        self.masked, self.half = np.ma.masked_less([1, 2], 2), torch.ones(2, 2).bfloat16().mul(3).T
        self.steps = [functools.partial(round, ndigits=3), (lambda k: lambda x: x + k)(1)]
    def __len__(self): return 9
    def __getitem__(self, index): return index * SCALE + 0
dataset = Mine()
recipe = Recipe.of(dataset, seed=0, bad_examples="raise", collate_fn=lambda b: b[:8])
identity = identity_of(recipe, None)
assert not identity["details"]["unreadable"]
"""


EDITS = [
    ("SCALE = 2", "SCALE = 3"),
    ("limit = 5", "limit = 6"),
    ('"d"}', '"e"}'),
    ("= Mine()", "= Mine(); dataset.table[777777] = 0"),
    ("= Mine()", "= Mine(); dataset.paths[4321] = ('4321.jpg', 9)"),
    ("a.npy", "b.npy"),
    ("b.npy", "a.npy"),
    ("[:10**6]", "[10**6:]"),
    ("[:, 1]", "[:, 2]"),
    ("mul(2)", "mul(5)"),
    ("add(4)", "add(5)"),
    ("x+", "y+"),
    ("2], 2)", "2], 1)"),
    ("mul(3)", "mul(7)"),
    ("ndigits=3", "ndigits=4"),
    ("k)(1)", "k)(2)"),
    ("SCALE + 0", "SCALE + 1"),
    ("b[:8]", "b[:7]"),
]


def test_identity_is_the_same_in_every_process_and_follows_any_edit(command, tmp_path, monkeypatch):
    def identity(source):
        exec(source, scope := {"__name__": "__main__"})
        return str(scope["identity"])

    monkeypatch.chdir(tmp_path)
    for name in "ab":
        np.save(f"{name}.npy", np.zeros(2 * 10**6))
    others = [
        command(
            sys.executable, "-c", f"{IDENTIFIED}print(identity)", env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    ]
    assert {other.succeeds().strip() for other in others} == {identity(IDENTIFIED)}
    found = [identity(IDENTIFIED.replace(*edit)) for edit in [("", ""), *EDITS]]
    assert len(set(found)) == len(found)


def test_hugging_face_dataset_with_a_transform_and_a_seeded_collator(loader, queue, tokenizers):
    import datasets
    import transformers

    def make():
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizers["byte_level"]))
        tokenizer.add_special_tokens({"pad_token": "<pad>", "mask_token": "<mask>"})
        table = datasets.Dataset.from_dict({"text": Words().texts})
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, seed=5)
        return {
            "dataset": table.with_transform(lambda rows: tokenizer(rows["text"])),
            "collate_fn": collate,
        }

    one, other = (loader(**make(), batch_size=4, queue=queue, num_workers=2) for _ in range(2))
    assert read(one, 2) == read(other, 2) == read(loader(**make(), batch_size=4, batches_per_file=1), 2)
    with pytest.raises(ConfigError, match="streaming=True"):
        Recipe.of(make()["dataset"].with_format(None).to_iterable_dataset(), seed=0, bad_examples="raise")
