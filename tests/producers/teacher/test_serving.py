"""A slow teacher behind a real queue: its workers, its files, and the students that share it."""

import re
from collections import Counter
from functools import partial

import pytest
import torch
from support import cli_options, config, indexes, plain, until
from teachers import hasty, make_teacher, slowed

from batchspool.cli.status import _more_workers, read_status
from batchspool.common.protocol.directory import QueueDir
from batchspool.common.protocol.members import Roster
from batchspool.producers import load_provider
from batchspool.producers.serving.preflight import run_preflight


@pytest.fixture
def source(tmp_path, chat_model):
    folder = str(make_teacher("llama", chat_model, tmp_path / "teacher"))
    return lambda **more: config("causal_lm", tokenizer=folder, teacher={"model": folder, "k": 4}, **more)


def passes(notes):
    lines = (line.split() for line in notes.read_text().splitlines())
    return Counter(
        int(first) + n for split, first, rows in lines if split == "train" for n in range(int(rows))
    )


def assert_is_batch(found, wanted):
    assert plain({k: found[k] for k in "xy"}) == plain({k: wanted[k] for k in "xy"})
    torch.testing.assert_close(
        found["teacher_log_probs"], wanted["teacher_log_probs"], atol=0.01, rtol=0.01
    )


def test_slow_teacher_gets_small_files_and_makes_one_batch_before_it_serves(source, tmp_path, monkeypatch):
    slowed(0.3, notes := tmp_path / "notes", monkeypatch.setattr)
    preflight = run_preflight(load_provider(source(batches_per_file=100)))
    assert notes.read_text() == "train 0 2\n"
    assert (preflight.meta.batches_per_file, list(preflight.firsts)) == (1, ["train"])
    assert preflight.meta.reproducible == "within_rounding"


def test_killed_worker_changes_no_row_and_a_resumed_student_gets_the_same(
    source, cli, consumer, tmp_path, queue
):
    source, wanted = source(), load_provider(source())
    options = [option for option in cli_options(source) if "teacher=" not in str(option)]
    options += [f"--set=teacher.{key}={value}" for key, value in source.stream["teacher"].items()]
    running = cli("produce", *options, "--devices=cpu,cpu")
    data = consumer()
    for index in range(60):
        assert_is_batch(data.get_batch(), wanted.batch("train", index))
        if index == 20:
            assert len(running.children) == 2
            for worker in running.children:
                worker.kill()
    state = data.state_dict()
    data.close()
    running.kill()
    cli("produce", *options, "--set=batches_per_file=1", "--queue=other")
    (data := consumer(tmp_path / "other")).load_state_dict(state)
    assert_is_batch(data.get_batch(), wanted.batch("train", 60))


def test_students_far_apart_share_one_pass_within_the_budget(source, producer, consumer, tmp_path, queue):
    notes = tmp_path / "notes"
    source = source(batches_per_file=1, max_backlog_bytes=200_000, val_fraction=0)
    producer(source, prelude=partial(slowed, 0, notes)).serving()
    students = [consumer() for _ in range(4)]
    for count in (1, 25):
        for data in students:
            for _ in range(count):
                data.get_batch()
    assert {times for row, times in passes(notes).items() if row >= 2} == {1}  # Three came late for file 0.
    for _ in range(150):  # The others have stalled.
        students[0].get_batch()
        assert len(indexes(queue)) * students[0].meta["file_bytes"] <= 200_000
    assert len(indexes(queue)) > 20
    assert_is_batch(students[1].get_batch(), load_provider(source).batch("train", 26))


def test_quick_worker_leaves_a_slow_ones_claim_alone(source, producer, consumer, tmp_path):
    notes = tmp_path / "notes"
    for seconds in (0.75, 0):
        producer(
            source(batches_per_file=1, val_fraction=0), prelude=partial(hasty, seconds, notes)
        ).serving()
    data = consumer()
    for _ in range(12):
        data.get_batch()
    assert {times for row, times in passes(notes).items() if row >= 2} == {1}


def test_status_says_how_many_more_workers_would_keep_up(source, producer, consumer, tmp_path, queue):
    def needed(waits, *busy):
        producers = [{"state": "serving", "busy_share": share} for share in busy]
        return _more_workers({"producers": producers, "trainers": [{"wait_share": waits}]})

    assert [needed(0.5, 1), needed(0.75, 1, 1), needed(0.1, 1, 1), needed(0.5, 1, 0.5), needed(1, 1)] == [
        1,
        6,
        1,
        1,
        99,
    ]
    producer(source(batches_per_file=1, val_fraction=0), prelude=partial(slowed, 0.1, tmp_path / "notes"))
    data, roster = consumer(), Roster(QueueDir(queue))

    def says_so():
        data.get_batch()
        status = read_status(QueueDir(queue), roster)
        return re.search(
            f"producers are the bottleneck.* {status['more_workers']} more would", status["verdict"]
        )

    until(says_so)


def test_each_worker_gets_its_device(cli, consumer, tmp_path):
    cli(
        "produce",
        *cli_options(config("OnDevice", log=str(tmp_path / "devices"))),
        "--devices=cpu,meta",
        "--workers=3",
    )
    until(lambda: (tmp_path / "devices").exists() and len((tmp_path / "devices").read_text().split()) == 3)
    assert sorted((tmp_path / "devices").read_text().split()) == ["cpu", "cpu", "meta"]
    assert "was given cuda:99" in cli("produce", "causal_lm", "--devices=cuda:99", "--queue=other").fails()
    assert "'gpu' is not a device" in cli("produce", "causal_lm", "--devices=gpu").fails()
