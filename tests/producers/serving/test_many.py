"""Many producers, ranks and trainers on one queue, some of them killed or stopped."""

import os
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from subjects import die_at_write, stop_midway
from support import (
    PROCESSES,
    TINY_MODEL,
    TINY_STREAM,
    cli_options,
    config,
    expected,
    gone,
    indexes,
    metrics,
    plain,
    take,
    until,
)

from batchspool.consumer import QueueTimeoutError

STREAM = config()


def test_producers_join_and_leave_a_live_queue_and_share_the_work(producer, consumer):
    source = config(sleep_s=0.02, max_backlog_files=8)
    team = [producer(source).serving()]
    data = consumer()
    batches = take(data, 20)
    team += [producer(source).serving() for _ in range(3)]
    batches += take(data, 200)
    team[0].kill()
    assert batches + take(data, 100) == expected(STREAM, range(320))
    built = Counter(name for member in team for name in member.published)
    assert all(member.published for member in team)
    assert sum(built.values()) < 1.15 * len(built)


def test_producer_killed_at_any_point_of_a_write_leaves_nothing_wrong(producer, consumer, queue):
    data, halves = consumer(), 0
    for count in range(18):  # A file has about 13 parts.
        data.seek("train", count * 100)
        doomed = producer(STREAM, prelude=partial(die_at_write, count))
        doomed.process.join(60)
        assert doomed.process.exitcode == -signal.SIGKILL
        halves += any(path.stat().st_size for path in queue.glob(".drafts/*.*.*.*.draft"))
        for path in queue.glob("*/*.pt"):
            assert torch.load(path)["metadata"]["num_batches"] == 4
            path.unlink()
    assert halves > 10
    producer(STREAM)
    assert take(data, 12) == expected(STREAM, range(1700, 1712))
    until(lambda: not os.listdir(queue / ".drafts"))


@pytest.mark.parametrize("fault", ["stop", "hang", "die"])
def test_claim_of_a_stopped_hung_or_dead_producer_is_overtaken(producer, consumer, queue, fault):
    stuck, data = producer(config(bad_file=4, fault=fault)), consumer()
    batches = take(data, 12)
    until(lambda: any(queue.glob(".drafts/*.train.4.*")))
    producer(STREAM)
    batches += take(data, 30)
    if fault == "stop":
        stuck.signal(signal.SIGCONT)
    assert batches + take(data, 30) == expected(STREAM, range(72))


def test_workers_are_restarted_and_end_with_their_parent(cli, consumer, queue):
    parent = cli("produce", *cli_options(config(max_backlog_files=2)), "--workers=3").says("Producing")
    data, batches = consumer(), []
    for _ in range(4):
        batches += take(data, 20)
        until(lambda: len(os.listdir(queue / ".members")) == 3 and len(parent.children) == 3)
        (victim := parent.children[0]).kill()
        until(lambda victim=victim: gone(victim) and len(parent.children) == 3)
    parent.says("Set max_backlog_files to twice")
    workers = parent.children
    parent.process.kill()
    until(lambda: all(map(gone, workers)))
    cli("produce", *cli_options(STREAM))
    assert batches + take(data, 30) == expected(STREAM, range(110))


@pytest.mark.parametrize(("fault", "cause"), [("raise", "wrong phase"), ("die", "killed by SIGKILL")])
def test_broken_provider_is_not_restarted_for_ever(finished, fault, cause):
    output = finished("produce", *cli_options(config(bad_file=2, fault=fault)), "--workers=2", fails=True)
    assert "giving up after 3 failures on train/0000000002" in output
    assert cause in output


def test_run_stops_with_a_checkpoint_when_its_producers_give_up(finished, tmp_path):
    output = finished("run", *cli_options(config(bad_file=5)), *TINY_MODEL, "--out=out", fails=True)
    assert "wrong phase" in output
    assert torch.load(tmp_path / "out/checkpoint.pt")["step"] == 20


def test_workers_read_one_copy_of_the_corpus(cli):
    parent = cli("produce", "char_diffusion", "--workers=2").says("Producing")

    def shards():
        return [
            {f.path for f in w.open_files() if "/shards/" in f.path and f.mode == "r"}
            for w in parent.children
        ]

    one, other = until(lambda: all(shards()) and shards())
    assert one == other


@pytest.mark.parametrize("seed", range(5))
def test_global_stream_is_the_same_across_changes_of_world_size(producer, consumer, seed):
    producer(STREAM)
    rng, state, batches = np.random.default_rng(seed), None, []
    for world_size in rng.permutation([1, 2, 3, 5, 13]).tolist():  # A file has 4 batches, a window 12.
        ranks = [consumer(rank=rank, world_size=world_size) for rank in range(world_size)]
        for rank in ranks if state else []:
            rank.load_state_dict(state)
        batches += [plain(rank.get_batch("train")) for _ in range(rng.integers(1, 6)) for rank in ranks]
        state = ranks[0].state_dict()
        shares = [list(map(plain, rank.eval_batches("val", 7))) for rank in ranks]
        assert shares == [expected(STREAM, range(r, 7, world_size), "val") for r in range(world_size)]
        for rank in ranks:
            assert rank.state_dict() == state
            rank.close()
    assert batches == expected(STREAM, range(len(batches)))


def test_rank_and_world_size_come_from_the_environment(producer, consumer, monkeypatch):
    producer(STREAM)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert take(consumer(), 3) == expected(STREAM, [2, 5, 8])


def test_trainers_that_keep_pace_each_see_everything_and_files_are_built_once(producer, consumer):
    started = producer(config(max_backlog_files=8))
    trainers = [consumer() for _ in range(4)]
    seen = [[take(trainer, 1)[0] for trainer in trainers] for _ in range(120)]
    assert seen == [[batch] * 4 for batch in expected(STREAM, range(120))]
    assert max(Counter(started.published).values()) == 1


def test_stopped_trainer_pins_only_its_own_window_and_goes_on_later(producer, consumer, queue, cleanup):
    producer(STREAM)
    results = PROCESSES.Queue()
    stopped = PROCESSES.Process(target=stop_midway, args=(queue, results))
    stopped.start()
    cleanup.callback(stopped.kill)
    until(lambda: psutil.Process(stopped.pid).status() == psutil.STATUS_STOPPED)
    assert take(consumer(), 201) == expected(STREAM, range(201))
    until(lambda: indexes(queue) == [0, 1, 2, 50, 51, 52])
    os.kill(stopped.pid, signal.SIGCONT)
    assert results.get(timeout=60) == expected(STREAM, range(32))


@pytest.mark.slow
def test_trainer_says_why_it_waits_and_goes_on_with_a_repaired_producer(
    producer, consumer, caplog, tmp_path
):
    (trigger := tmp_path / "trigger").touch()
    data = consumer()
    with ThreadPoolExecutor(1) as pool:
        batches = pool.submit(take, data, 40)
        try:
            until(lambda: "no producer is running" in caplog.text)
            producer(config(bad_file=3, trigger=str(trigger))).failure()
            until(lambda: "the provider crashed" in caplog.text and "wrong phase" in caplog.text)
            assert "train/0000000003-" in caplog.text
            hung = producer(config(bad_file=3, trigger=str(trigger), fault="hang"))
            until(lambda: "is still building it." in caplog.text)
            hung.signal(signal.SIGSTOP)
            until(lambda: f"(pid {hung.process.pid} on " in caplog.text and "not respond" in caplog.text)
            hung.kill()
        finally:
            producer(STREAM)
        assert batches.result() == expected(STREAM, range(40))


def test_crash_on_the_very_first_file_reaches_a_waiting_trainer(producer, consumer):
    data = consumer(timeout_s=0.2)
    producer(config(bad_file=0)).failure()
    with pytest.raises(QueueTimeoutError, match="(?s)the provider crashed.*wrong phase"):
        data.get_batch("train")


def test_ddp_run_survives_a_killed_rank_and_resumes_at_another_world_size(cli, finished, command, tmp_path):
    cli("produce", "char_diffusion_complex", *TINY_STREAM, *TINY_MODEL, "--set=train.checkpoint_every=20")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
    ]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "batchspool.trainer"]
    ddp = partial(
        command, *torchrun, "--set=train.max_steps=200", env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    )
    ddp("--out=unbroken").succeeds()
    broken = ddp("--out=broken")
    until(lambda: len(metrics(tmp_path / "broken")) > 4, 120)
    broken.children[-1].kill()
    broken.fails()
    ddp("--out=broken").says("Resuming").succeeds()
    unbroken, resumed = (metrics(tmp_path / name)[-1] for name in ("unbroken", "broken"))
    assert (resumed["loss"], resumed["val_loss"]) == (unbroken["loss"], unbroken["val_loss"])
    finished("train", "--out=broken", "--set=train.max_steps=205")
    assert torch.load(tmp_path / "broken/checkpoint.pt")["data"]["positions"]["train"] == 405
