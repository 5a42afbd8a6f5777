"""Bad examples, dying workers, dying trainers and shared queues."""

import gc
import os
import re
import signal
import sqlite3
import sys
from contextlib import nullcontext
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from support import ROOT, TESTS, config, expected, gone, take, until
from torch.utils.data import Subset
from user_data import Numbers, Words, frozen, indexes_of, joined, pad, read

from batchspool import SpoolLoader, spool
from batchspool.common.config import Config
from batchspool.consumer import ExampleError, StreamMismatchError
from batchspool.loader.crew import PrivateQueue
from batchspool.producers import ConfigError, DataProviderBase, ProviderError
from batchspool.producers.datasets.recipe import Recipe

WRAPPERS = pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(d, range(len(d)))], ids=["each", "bulk"]
)


@pytest.fixture
def started():
    """Return the live processes that the test has started."""
    before = {child.pid for child in psutil.Process().children(recursive=True)}
    return lambda: [
        p for p in psutil.Process().children(recursive=True) if p.pid not in before and not gone(p)
    ]


@WRAPPERS
@pytest.mark.parametrize("bad", [1, 14])
def test_example_that_raises_arrives_in_its_turn_and_may_be_tried_again(loader, tmp_path, wrap, bad):
    (trigger := tmp_path / "trigger").touch()
    running = iter(loader(wrap(Numbers(bad=[bad], trigger=trigger)), 4, num_workers=2))
    found = [*map(frozen, islice(running, bad // 4))]
    with pytest.raises(
        ExampleError, match=f"(?s)example {bad}, .*user_data.py.*picture {bad} is truncated"
    ):
        next(running)
    trigger.unlink()
    while len(found) < 6:
        try:
            found.append(frozen(next(running)))
        except ExampleError:
            pytest.fail("a failure was served from the queue")
    assert found == read(loader(Numbers(), 4))


def test_collator_that_raises_names_its_examples(loader):
    with pytest.raises(ExampleError, match=r"(?s)collate_fn failed.*examples \[0, 1, 2\].*equal size"):
        next(iter(loader(Words(), 3)))


@WRAPPERS
def test_skipped_examples_are_replaced_alike_from_within_the_sampler_and_counted(loader, wrap, caplog):
    runs = [
        loader(wrap(Numbers(99, bad=[0, 5, 6])), 4, sampler=range(12), bad_examples="skip", **options)
        for options in ({}, {"num_workers": 3, "batches_per_file": 1})
    ]
    assert read(runs[0], 2) == read(runs[1], 2)
    found = joined(indexes_of(runs[0]))
    assert [n for place, n in enumerate(found) if place not in (0, 5, 6)] == [1, 2, 3, 4, *range(7, 12)]
    assert set(found) == set(range(12)) - {0, 5, 6}
    assert runs[0].stats()["bad_examples"] == 9
    assert "Replaced example 0 (1 so far): OSError: picture 0" in caplog.text


def test_dataset_with_only_bad_examples_is_an_error_even_when_skipping(loader):
    with pytest.raises(ExampleError, match="like the 100 examples that were tried before it"):
        next(iter(loader(Numbers(bad=range(23)), bad_examples="skip")))


@WRAPPERS
@pytest.mark.parametrize("bad", [2, 161])
def test_segfault_names_its_example(loader, started, wrap, bad):
    with pytest.raises(ProviderError, match=f"killed by SIGSEGV on example {bad}, in batch {bad // 4} of"):
        read(loader(wrap(Numbers(200, [bad], "segfault")), 4, num_workers=2))
    assert not started()


@pytest.mark.parametrize("bad", [0, 90])
def test_hung_example_is_named(loader, monkeypatch, bad):
    monkeypatch.setattr("batchspool.producers.serving.loop.COMPILING_S", 1)
    with pytest.raises(ProviderError, match=f"hung for over .* s on example {bad}, in batch {bad // 4}"):
        read(loader(Numbers(200, [bad], "hang"), 4, timeout=0.3 if bad else 0.01))


def test_killed_workers_and_supervisors_change_nothing(loader, started):
    wanted = loader(Numbers(900), 3, shuffle=True)
    wanted, _ = read(wanted), wanted.close()
    found = []
    for step, batch in enumerate(loader(Numbers(900), 3, True, num_workers=2, batches_per_file=2)):
        found.append(frozen(batch))
        if step % 60 == 10:
            for process in started()[step not in (70, 190) :]:
                process.kill()
    assert found == wanted


def test_workers_and_queue_go_when_the_loader_is_closed_or_dropped(started, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    gc.disable()
    try:
        ours = SpoolLoader(Numbers(), num_workers=2)
        assert not started()
        for _ in range(2):
            read(ours)
            assert (len(started()), len(os.listdir(tmp_path))) == (3, 1)
            ours.close()
            assert (started(), os.listdir(tmp_path)) == ([], [])
        next(iter(ours))
        del ours
        assert (started(), os.listdir(tmp_path)) == ([], [])
    finally:
        gc.enable()


@pytest.mark.parametrize("size", ["10m", "40m"])
def test_small_disk_delivers_even_if_all_batches_are_kept(loader, mount, monkeypatch, size):
    disk = mount("disk", "mount", "-t", "tmpfs", "-o", f"size={size}", "none")
    monkeypatch.setattr("tempfile.tempdir", str(disk))
    dataset = [torch.full((250_000,), float(n)) for n in range(60)]
    kept = list(loader(dataset, 2, num_workers=2, batches_per_file=1))
    assert torch.cat(kept)[:, 7].tolist() == list(range(60))


TRAINER = """
import collections, os, signal, sys, time
from batchspool import SpoolLoader, spool
from batchspool.producers import DataProviderBase

for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
    signal.signal(number, lambda *arguments: print("signalled", flush=True))
Pair = collections.namedtuple("Pair", "a b")
class Mine(DataProviderBase):
    def __len__(self): return 6
    def __getitem__(self, index): return index * scale
    def sample_batch(self, split, rng): return {"x": rng.random(16)}
scale = 10
print("printed once")
if sys.argv[1] == "spool":
    loader = spool(Mine, workers=2)
else:
    collate = lambda examples: Pair(examples, 1)
    loader = SpoolLoader(Mine(), 3, num_workers=2, collate_fn=collate, multiprocessing_context=sys.argv[1])
    assert [(type(batch), batch.a) for batch in loader] == [(Pair, [0, 10, 20]), (Pair, [30, 40, 50])]
try:
    next(iter(loader))
    print("ready", flush=True)
    time.sleep(600)
except KeyboardInterrupt:
    for _ in range(600):
        next(iter(loader)) if sys.argv[1] == "spool" else list(loader)
    print("went on", flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("how", ["fork", "spawn", "spool"])
def test_main_modules_objects_work_and_all_goes_with_a_killed_trainer(command, tmp_path, how):
    (temporary := tmp_path / "temporary").mkdir()
    trainer = command(sys.executable, "-c", TRAINER, how, env=os.environ | {"TMPDIR": str(temporary)})
    until(lambda: len(trainer.says("ready").children) == 3)
    children = trainer.children
    trainer.ctrl_c()
    assert trainer.says("went on").children == children
    children[-1].terminate()
    until(lambda: len(set(trainer.children) - set(children)) == 1)
    children += trainer.children
    os.killpg(trainer.process.pid, signal.SIGKILL)
    until(lambda: all(map(gone, children)) and not list(temporary.glob("batchspool*")))
    assert (trainer.output.count("printed once"), "signalled" in trainer.output) == (1, False)


def test_queue_of_a_job_that_was_killed_as_a_whole_is_swept_by_the_next(
    command, loader, tmp_path, monkeypatch
):
    trainer = command(sys.executable, "-c", TRAINER, "fork", env=os.environ | {"TMPDIR": str(tmp_path)})
    children = trainer.says("ready").children
    (theirs,) = tmp_path.glob("batchspool-queue*")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    read(loader(Numbers()))
    assert theirs.exists()
    for process in [psutil.Process(trainer.process.pid), *children]:
        process.suspend()
    trainer.kill()
    until(lambda: all(map(gone, children)))
    until(lambda: PrivateQueue().remove() or not theirs.exists(), 10)
    assert len(list(tmp_path.glob("batchspool-queue*"))) == 1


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


def dataset_config(**settings):
    return Config("test", {"provider": "dataset", "dataset": f"{TESTS / 'user_data.py'}:make", **settings})


def test_dataset_provider_serves_the_same_stream_to_loaders_and_consumers(
    cli, loader, consumer, queue, tmp_path, started
):
    (tmp_path / "my_data.py").write_text((TESTS / "user_data.py").read_text())
    text = 'provider = "dataset"\ndataset = "my_data.py:make"\nbatch_size = 5\nshuffle = true\nseed = 3'
    (tmp_path / "mine.toml").write_text(text)
    cli("produce", "mine.toml", "--workers=2").says("Producing")
    alone = loader(Numbers(), 5, shuffle=True, seed=3)
    wanted, data = read(alone, 2), consumer()
    assert [frozen(data.get_batch()) for _ in wanted] == wanted
    assert data.epoch() == 2
    validation = read(loader(Numbers(7), 5, seed=3))
    before = started()
    train, val = (loader(Numbers(n), 5, shuffle=n > 7, seed=3, queue=queue, num_workers=0) for n in (23, 7))
    assert read(val) == validation
    train.load_state_dict(alone.state_dict())
    assert read(train) == read(alone)
    assert started() == before
    with pytest.raises(StreamMismatchError, match="examples is 24 in this loader but 23"):
        read(loader(Numbers(24), 5, shuffle=True, seed=3, queue=queue))
    shown = cli("inspect", "mine.toml", "--batch=4").succeeds()
    assert "batch['draws']: (3, 3) float32" in shown
    assert "batches of 5, " in cli("status").succeeds()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": f"{TESTS / 'user_data.py'}:mak"}, "no function called 'mak'. Did you mean 'make'"),
        ({"dataset": "make"}, "file.py:function"),
        ({"shufle": True}, "Did you mean 'shuffle'"),
    ],
)
def test_spool_refuses_bad_settings_before_it_starts_anything(started, settings, message):
    with pytest.raises(ConfigError, match=message):
        spool(dataset_config(), **settings)
    assert not started()


def test_spool_gives_a_consumer_with_its_own_producers(started, monkeypatch, caplog):
    monkeypatch.setattr("batchspool.consumer.waiting.QUIET_S", 0)
    source = config("causal_lm", block_size=32)
    with spool(config("causal_lm"), workers=2, block_size=32, expect={"block_size": 32}) as data:
        assert take(data, 30) == expected(source, range(30))
        until(lambda: len(started()) == 3)
    assert (started(), os.path.exists(data.queue)) == ([], False)
    assert "own workers are starting" in caplog.text


def test_spool_raises_its_producers_error():
    class Broken(DataProviderBase):
        def setup(self):
            raise RuntimeError("no such model")

    with spool(Broken) as data, pytest.raises(ProviderError, match="no such model"):
        data.get_batch()


def test_killed_example_ends_with_the_weights_of_an_unbroken_run(command, tmp_path):
    for name in ("unbroken", "killed"):
        (tmp_path / name).mkdir()
    program = (sys.executable, ROOT / "examples/train_images.py", 4)
    unbroken, killed = (command(*program, cwd=tmp_path / name) for name in ("unbroken", "killed"))
    checkpoint = tmp_path / "killed/out/images.pt"
    for epoch in (0, 2):
        until(
            lambda epoch=epoch: checkpoint.exists() and torch.load(checkpoint)["loader"]["epoch"] >= epoch
        )
        killed.process.kill()
        assert killed.process.wait() == -signal.SIGKILL
        killed = command(*program, cwd=tmp_path / "killed")
    assert "resuming in epoch" in killed.succeeds()
    assert int(re.search(r"(\d+)% of new", unbroken.succeeds())[1]) > 80
    weights = [frozen(torch.load(path)["model"]) for path in tmp_path.glob("*/out/images.pt")]
    assert weights[0] == weights[1]
