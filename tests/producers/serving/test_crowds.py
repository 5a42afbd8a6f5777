"""What a process asks of the filesystem does not grow with the number of ranks, or of files."""

import os
from collections import Counter
from contextlib import contextmanager

import pytest
from support import config, expected, indexes, provider_for, take, until

from batchspool.common.format import records
from batchspool.common.format.meta import read_meta
from batchspool.common.protocol.cursors import Cursor, Share
from batchspool.common.protocol.directory import CURSORS, TRAINERS, QueueDir
from batchspool.common.protocol.members import Roster, lock_domain
from batchspool.producers.serving.preflight import run_preflight
from batchspool.producers.serving.scheduling import Scheduler


def add_ranks(queue, count):
    """Leave the entries that so many ranks would have."""
    directory = QueueDir(queue)
    meta = read_meta(directory)
    info = {"meta": meta.as_dict(brief=True)} | {
        "host": "elsewhere",
        "pid": 1,
        "lock_domain": f"not {lock_domain(directory)}",
    }
    for rank in range(count):
        (queue / TRAINERS / f"{rank:020x}.{1:012d}.bound.0-0").write_bytes(records.encode(info))
        cursor = Cursor(f"{rank:020x}", 0, "train", Share(2 * rank, 2 * count, size=2), meta.tag({}))
        (queue / CURSORS / cursor.name).touch()


@contextmanager
def touched():
    """Count the names that this process lists and the files that it opens, by folder."""
    counts, listdir, read = Counter(), os.listdir, records.read

    def counting_listdir(path):
        counts["listed", os.path.basename(path)] += len(names := listdir(path))
        return names

    def counting_read(path):
        counts["read", os.path.basename(os.path.dirname(path))] += 1
        return read(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "listdir", counting_listdir)
        patch.setattr(records, "read", counting_read)
        yield counts


def test_rank_of_a_large_job_never_looks_at_the_other_ranks(producer, consumer, queue):
    for _ in range(3):
        producer(config()).serving()
    add_ranks(queue, 511)
    with touched() as counts, consumer(rank=511, world_size=512) as data:
        assert take(data, 5) == expected(config(), range(511, 5 * 512, 512))
    assert not [kind for kind, folder in counts if folder in (TRAINERS, CURSORS)]
    assert counts["read", ".members"] <= 2


def test_producer_opens_few_of_a_crowds_entries_yet_respects_them_and_sweeps_the_dead(producer, queue):
    producer(config()).serving().kill()
    add_ranks(queue, 512)
    with touched() as counts:
        assert len(Roster(QueueDir(queue)).look()) == 513
    assert counts["read", TRAINERS] == 2
    producer(config(seed=1)).serving()  # Once their heartbeats have stood still.
    until(lambda: not os.listdir(queue / TRAINERS))


def test_producers_delete_what_the_ranks_of_a_large_job_have_passed(producer, consumer, queue):
    producer(config(batches_per_file=24))
    team = [consumer(rank=rank, world_size=12) for rank in range(12)]
    for _ in range(11):
        batches = [take(rank, 1)[0] for rank in team]
    assert batches == expected(config(batches_per_file=24), range(120, 132))
    until(lambda: indexes(queue) == [5, 6, 7])
    assert "another stream" in producer(config(seed=1)).failure()


def test_long_backlog_is_filled_and_then_surveyed_only_now_and_then(producer, consumer, queue):
    started, data = producer(config(max_backlog_files=1000)), consumer()
    assert take(data, 1) == expected(config(), [0])
    until(lambda: len(indexes(queue)) == len(indexes(queue, "val")) == 1000)
    assert len(started.published) == 2000
    started.kill()
    directory = QueueDir(queue)
    demand = Scheduler(
        directory, Roster(directory), run_preflight(provider_for("Numbered", max_backlog_files=1000)).meta
    )
    assert not demand.survey().missing
    with touched() as counts:
        take(data, 4 * 50)
    assert counts["listed", "train"] < 2000
    until(lambda: indexes(queue)[0] == 50)
    assert not demand.has_moved()
    take(data, 4 * 50)
    until(demand.has_moved)
    demand.survey()
    data.seek("train", 0)
    assert demand.has_moved()
