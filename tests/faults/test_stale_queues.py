"""Files of another stream, or of other code, are never served."""

import pickle

import pytest
from support import config, expected, file_of, indexes, snapshot, take, until

from batchspool.consumer import QueueTimeoutError, StreamMismatchError
from batchspool.producers import stream_of

OLD, NEW = config(seed=1), config(seed=2, top=50)

SOURCE = """
import numpy as np
from batchspool.producers import DataProviderBase
from helper import LATE

class Mine(DataProviderBase):
    def sample_file(self, request):
        return {{"x": np.full((request.rows, {width}), LATE if request.file_idx else {first})}}
"""


@pytest.fixture
def used(producer, queue):
    """A queue that a killed producer of OLD has left full."""
    old = producer(OLD)
    until(lambda: indexes(queue) == indexes(queue, "val") == [0, 1, 2])
    old.kill()


@pytest.fixture
def edit(tmp_path):
    def write(first=1, late=1, width=2):
        (tmp_path / "mine.py").write_text(SOURCE.format(first=first, width=width))
        (tmp_path / "helper.py").write_text(f"LATE = {late}" + " " * late)
        return config(f"{tmp_path / 'mine.py'}:Mine")

    return write


def test_consumer_that_starts_first_takes_nothing_from_a_used_queue(used, producer, consumer, queue):
    before = indexes(queue)
    data = consumer(timeout_s=0.5)
    with pytest.raises(QueueTimeoutError):
        data.get_batch("train")
    assert indexes(queue) == before
    producer(NEW).serving()
    assert take(data, 20) == expected(NEW, range(20))


def test_consumer_that_names_the_stream_needs_no_producer(used, consumer):
    assert take(consumer(stream=stream_of(OLD), timeout_s=5), 12) == expected(OLD, range(12))
    with pytest.raises(QueueTimeoutError):
        consumer(stream=stream_of(NEW), timeout_s=0.3).get_batch("train")


def test_producer_refuses_while_another_stream_is_live_and_names_the_settings(producer, consumer, queue):
    old, data = producer(OLD), consumer()
    take(data, 1)
    until(lambda: indexes(queue) == indexes(queue, "val") == [0, 1, 2])
    before = snapshot(queue)
    assert "seed is 2 in this config but 1 in the queue; top is 50" in producer(NEW).failure()
    old.kill()
    assert "a trainer (pid" in producer(NEW).failure()
    assert snapshot(queue) == before
    data.close()
    producer(NEW).serving()


def test_of_rivals_that_race_on_a_fresh_queue_exactly_one_serves(producer, consumer):
    sources = [config(seed=seed) for seed in range(4)]
    rivals = [producer(source) for source in sources]
    (winner,) = [source for source, rival in zip(sources, rivals, strict=True) if rival.settled()]
    assert take(consumer(), 10) == expected(winner, range(10))


def test_speed_settings_do_not_make_another_stream(producer, consumer, queue):
    producer(config(max_backlog_files=2)).serving()
    producer(config(max_backlog_files=5)).serving()
    until(lambda: indexes(queue) == [0, 1, 2, 3, 4])


def test_restarted_producer_keeps_the_files_of_its_own_stream(used, producer, queue):
    before = file_of(queue, 1).stat()
    producer(OLD).serving()
    assert file_of(queue, 1).stat().st_ctime_ns == before.st_ctime_ns


def test_state_of_another_stream_is_refused_with_a_way_on(producer, consumer):
    old = producer(OLD)
    with consumer() as data:
        take(data, 5)
        state = data.state_dict()
    old.kill()
    early = consumer()
    early.load_state_dict(state)
    producer(NEW).serving()
    message = "seed is 1 in the saved state but 2 in the queue.*strict=False"
    with pytest.raises(StreamMismatchError, match=message):
        early.get_batch("train")
    data = consumer()
    with pytest.raises(StreamMismatchError, match=message):
        data.load_state_dict(state)
    data.load_state_dict(state, strict=False)
    assert take(data, 3) == expected(NEW, range(5, 8))


def test_edited_code_discards_the_files_and_the_trainer_carries_on(edit, producer, consumer, queue):
    old, data = producer(edit()), consumer()
    take(data, 1)
    until(lambda: indexes(queue) == [0, 1, 2])
    assert "another version of the provider's code" in producer(edit(late=7)).failure()
    old.kill()
    producer(edit(late=7)).serving()
    data.seek("train", 8)
    assert data.get_batch("train")["x"].unique().tolist() == [7]


def test_edit_that_changes_the_first_files_is_refused_under_a_running_trainer(edit, producer, consumer):
    old, data = producer(edit()), consumer()
    take(data, 1)
    old.kill()
    assert "the same settings gave other batches" in producer(edit(first=7)).failure()


def test_config_does_not_bind_to_files_of_older_code(edit, producer, consumer):
    old = producer(edit()).serving()
    old.kill()
    with pytest.raises(QueueTimeoutError):
        consumer(stream=stream_of(edit(first=2)), timeout_s=0.3).get_batch("train")


def test_changed_schema_is_refused_only_under_a_running_trainer(edit, producer, consumer):
    old, data = producer(edit()), consumer()
    take(data, 1)
    old.kill()
    assert "schema or the vocabulary has changed" in producer(edit(width=3)).failure()
    data.close()
    producer(edit(width=3))
    assert consumer().get_batch("train")["x"].shape == (2, 3)


def test_provider_that_differs_between_processes_cannot_join_itself(producer):
    producer(config("UnseededTable")).serving()
    assert "the code is the same, so the provider depends on" in producer(config("UnseededTable")).failure()


def test_someone_elses_meta_pkl_is_kept(producer, queue):
    queue.mkdir()
    (queue / "meta.pkl").write_bytes(theirs := pickle.dumps({"vocab_size": 65}))
    producer(OLD).serving()
    assert [kept.read_bytes() for kept in queue.glob("meta.pkl.*")] == [theirs]
