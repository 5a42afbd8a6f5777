"""Bad examples, dying workers and dying trainers."""

import gc
import os
import re
import signal
import sys
from itertools import islice

import psutil
import pytest
import torch
from support import ROOT, gone, until
from torch.utils.data import Subset
from user_data import Numbers, Words, frozen, indexes_of, joined, read

from batchspool import SpoolLoader
from batchspool.consumer import ExampleError
from batchspool.loader.crew import PrivateQueue
from batchspool.producers import ProviderError

WRAPPERS = pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(d, range(len(d)))], ids=["each", "bulk"]
)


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
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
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
