"""One producer and its consumers, with nothing going wrong."""

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from support import config, expected, file_of, indexes, needs_cuda, plain, take, until

from batchspool.consumer import BatchspoolError, ControlsError, QueueTimeoutError, StreamMismatchError

STREAM = config()


def test_producer_alone_fills_one_window_and_stops(producer, queue):
    started = producer(STREAM)
    until(lambda: indexes(queue) == indexes(queue, "val") == [0, 1, 2])
    until(lambda: len(started.published) == 6)
    assert sorted(os.listdir(queue / "train")) == [file_of(queue, i).name for i in range(3)]


def test_files_and_meta_open_without_batchspool(producer, queue):
    producer(STREAM)
    script = (
        "import sys, pickle, torch; sys.modules['batchspool'] = None\n"
        f"file = torch.load({str(file_of(queue, 1))!r}); meta = file['metadata']\n"
        f"assert pickle.load(open({str(queue / 'meta.pkl')!r}, 'rb'))['vocab_size'] == 100\n"
        "print(meta['file_idx'], meta['split'], meta['num_batches'], meta['batch_size'])\n"
        "print(file['tensors']['x'].dtype, file['tensors']['index'].tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "1 train 4 2\ntorch.int8 [4, 4, 5, 5, 6, 6, 7, 7]\n"


@pytest.mark.parametrize("source", [STREAM, config("Assorted"), config(max_backlog_files=1)])
def test_consumer_receives_what_the_provider_builds_without_a_queue(producer, consumer, source):
    data = consumer()
    producer(source)
    assert take(data, 30) == expected(source, range(30))
    assert take(data, 5, "val") == expected(source, range(5), "val") != expected(source, range(5))


def test_passed_files_are_deleted_and_the_window_moves_on(producer, consumer, queue):
    producer(STREAM)
    data = consumer()
    take(data, 9)
    until(lambda: indexes(queue) == [2, 3, 4])


def test_consumer_deletes_what_it_has_passed_even_with_no_producer(producer, consumer, queue):
    started, data = producer(STREAM), consumer()
    take(data, 1)
    until(lambda: indexes(queue) == [0, 1, 2])
    started.kill()
    take(data, 4)
    until(lambda: indexes(queue) == [1, 2])


def test_window_stays_where_the_last_consumer_left_it(producer, consumer, queue):
    first = producer(STREAM)
    with consumer() as data:
        take(data, 21)
    first.kill()
    for index in indexes(queue):
        file_of(queue, index).unlink()
    producer(STREAM)
    until(lambda: indexes(queue) == [5, 6, 7])


@pytest.mark.parametrize("stop_at", [0, 1, 4, 7])
def test_resumed_run_sees_the_same_batches_as_an_unbroken_one(producer, consumer, stop_at):
    producer(STREAM)
    with consumer() as first:
        before = take(first, stop_at)
        state = json.loads(json.dumps(first.state_dict()))
    second = consumer()
    second.load_state_dict(state)
    assert before + take(second, 12 - stop_at) == expected(STREAM, range(12))


def test_seek_goes_anywhere(producer, consumer):
    producer(STREAM)
    data = consumer()
    for index in (10**9 + 1, 3, 2, 10**15):
        data.seek("train", index)
        assert take(data, 3) == expected(STREAM, range(index, index + 3))
        assert data.state_dict()["positions"] == {"train": index + 3, "val": 0}


@pytest.mark.parametrize("count", [0, 1, 6, 30])
def test_every_evaluation_sees_the_same_batches_and_changes_no_state(producer, consumer, count):
    producer(STREAM)
    data = consumer()
    take(data, 2, "val")
    state = data.state_dict()
    next(data.eval_batches("val", 5))  # Abandoned.
    for _ in range(2):
        assert list(map(plain, data.eval_batches("val", count))) == expected(STREAM, range(count), "val")
    assert data.state_dict() == state
    assert take(data, 1, "val") == expected(STREAM, [2], "val")


def test_evaluation_that_fits_the_window_needs_no_producer_the_second_time(producer, consumer):
    started, data = producer(STREAM), consumer(timeout_s=10)
    started.serving()
    first = list(map(plain, data.eval_batches("val", 12)))
    started.kill()
    assert list(map(plain, data.eval_batches("val", 12))) == first


def test_a_batch_is_the_callers_to_keep_and_change(producer, consumer):
    source = config("Assorted")
    producer(source)
    data = consumer()
    kept, changed = data.get_batch("train"), data.get_batch("train")
    for tensor in changed.values():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.zero_()
    assert take(data, 20) == expected(source, range(2, 22))
    assert [plain(kept)] == expected(source, [0])


def test_large_batches_arrive_the_same(producer, consumer):
    source = config(batch_size=40, block_size=1000, top=40_000)
    producer(source)
    assert take(consumer(), 2) == expected(source, range(2))


def test_stats_count_batches_files_and_waiting(producer, consumer):
    producer(config(sleep_s=0.05, max_backlog_files=1))
    data = consumer()
    take(data, 9)
    stats = data.stats()
    assert (stats["batches"], stats["files_read"], stats["damaged_files"]) == (9, 3, 0)
    assert stats["bytes_read"] == 3 * 8 * (8 + 8 + 1)
    assert 0 < stats["wait_s"] <= stats["elapsed_s"]


def test_expect_names_what_differs(producer, consumer):
    producer(STREAM)
    assert consumer(expect={"block_size": 8, "seed": 0}).meta["vocab_size"] == 100
    with pytest.raises(StreamMismatchError, match="expects block_size = 1024.* has 8"):
        consumer(expect={"block_size": 1024}).get_batch("train")


def test_timeout_says_that_no_producer_runs_and_loses_nothing(producer, consumer):
    data = consumer(timeout_s=0.2)
    with pytest.raises(QueueTimeoutError, match="no producer is running"):
        data.get_batch("train")
    source = config(sleep_s=0.5)  # Slower than the timeout, but alive.
    producer(source).serving()
    assert take(data, 9) == expected(STREAM, range(9))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda data: data.get_batch("../test"), "cannot name a split"),
        (lambda data: data.seek("train", -1), "whole number"),
        (lambda data: data.seek("train", 1.5), "whole number"),
        (lambda data: data.eval_batches("val", -1), "count must be"),
        (lambda data: data.load_state_dict({"step": 3}), "not the result of"),
        (lambda data: data.load_state_dict({"format_version": 99}), "Upgrade"),
        (lambda data: data.steer({"a": object()}), "JSON"),
        (lambda data: data.steer({"a": "x" * 100_000}), "limit"),
        (lambda data: (data.close(), data.get_batch("train")), "closed"),
    ],
)
def test_misuse_is_refused_without_blocking(consumer, use, message):
    with pytest.raises(BatchspoolError, match=message):
        use(consumer())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_use_after_a_fork_raises_and_leaves_the_parent_alone(producer, consumer):
    producer(STREAM)
    data = consumer()
    take(data, 1)
    if (child := os.fork()) == 0:
        try:
            data.get_batch("train")
        except BatchspoolError as error:
            data.close()
            os._exit(0 if "fork" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert take(data, 20) == expected(STREAM, range(1, 21))
    with pytest.raises(TypeError):
        pickle.dumps(data)


def test_steering_holds_from_the_next_batch_is_saved_and_disturbs_nobody(producer, consumer):
    producer(STREAM)
    steered, other = consumer(), consumer()
    assert take(steered, 2) == take(other, 2)
    steered.steer({"offset": 1000})
    assert take(steered, 7) == expected(STREAM, range(2, 9), controls={"offset": 1000})
    assert take(other, 7) == expected(STREAM, range(2, 9))
    assert take(steered, 1, "val") == expected(STREAM, [0], "val")
    resumed = consumer()
    resumed.load_state_dict(steered.state_dict())
    assert take(resumed, 5) == expected(STREAM, range(9, 14), controls={"offset": 1000})


def test_rejected_controls_fail_only_the_consumer_that_sent_them(producer, consumer):
    producer(STREAM)
    steered, other = consumer(), consumer()
    steered.steer({"ofset": 1})
    with pytest.raises(ControlsError, match="ofset"):
        steered.get_batch("train")
    assert take(other, 20) == expected(STREAM, range(20))
    steered.steer({})
    assert take(steered, 3) == expected(STREAM, range(3))


def test_importing_the_consumer_loads_no_producer_and_no_heavy_library():
    script = "import sys, batchspool.consumer; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numba", "transformers", "lightning", "batchspool.producers"} & set(loaded)


@needs_cuda
@pytest.mark.parametrize("source", [config(batch_size=16, block_size=1024), config("Assorted")])
def test_batches_on_a_busy_gpu_equal_those_on_the_cpu(producer, consumer, source):
    producer(source)
    data, work, batches = consumer(device="cuda"), torch.randn(4096, 4096, device="cuda"), []
    for _ in range(60):
        work = (work @ work).tanh()
        batches.append(data.get_batch("train"))
    assert all(tensor.is_cuda for tensor in batches[0].values())
    assert list(map(plain, batches)) == expected(source, range(60))
