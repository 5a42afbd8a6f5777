"""Full disks, network filesystems, missing kernel features, wrong clocks and other users."""

import errno
import fcntl
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from subjects import as_user, unsupported_flock, without_flock_and_with_clock_off_by
from support import (
    PROCESSES,
    TINY_MODEL,
    TINY_STREAM,
    can,
    cli_options,
    config,
    expected,
    indexes,
    take,
    until,
)

from batchspool.consumer import DatasetConsumer, QueueError, QueueTimeoutError

STREAM = config()
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
def hosts(mount, tmp_path):
    """One queue as three hosts see it: no events or locks cross, and lookups are cached."""
    (tmp_path / "server").mkdir()
    caching = "attr_timeout=30,entry_timeout=30,negative_timeout=30"
    return [mount(f"host{n}", "bindfs", "-o", caching, tmp_path / "server") / "queue" for n in range(3)]


def test_full_disk_is_reported_leaves_no_draft_and_passes(mount, producer, consumer):
    disk = mount("disk", "mount", "-t", "tmpfs", "-o", "size=2m", "none")
    source, queue = config(block_size=4096), disk / "queue"
    started, data = producer(source, queue), consumer(queue)
    batches = take(data, 1)
    until(lambda: len(indexes(queue)) == len(indexes(queue, "val")) == 3)
    for path in queue.glob("*/*.pt"):
        os.link(path, disk / f"{path.parent.name}-{path.name}")  # So that deleting it frees nothing.
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(2**21))
    batches += take(data, 11)
    until(lambda: "the disk is full" in started.log)
    until(lambda: not os.listdir(queue / ".drafts") and any(queue.glob(".members/*.full.*")))
    (disk / "filler").unlink()
    assert batches + take(data, 30) == expected(source, range(42))
    until(lambda: "again" in started.log)


def test_read_only_queue_is_refused_by_both_sides(mount, producer):
    queue = mount("disk", "mount", "-t", "tmpfs", "-o", "ro", "none") / "queue"
    assert "Read-only file system" in producer(STREAM, queue).failure()
    with pytest.raises(QueueError, match="Read-only file system"):
        DatasetConsumer(queue)


def test_file_in_the_queues_place_is_refused_by_both_sides(producer, queue):
    queue.write_text("mine")
    assert "cannot use" in producer(STREAM).failure()
    with pytest.raises(QueueError, match="cannot use"):
        DatasetConsumer(queue)
    assert queue.read_text() == "mine"


def test_stream_flows_between_hosts_and_producers_share_the_work(hosts, producer, consumer):
    source = config(sleep_s=0.03, max_backlog_files=8)
    team = [producer(source, host).serving() for host in hosts[:2]]
    data = consumer(hosts[2])
    batches = take(data, 200)
    built = Counter(name for member in team for name in member.published)
    assert all(member.published for member in team)
    assert sum(built.values()) < 1.15 * len(built)
    team[0].kill()
    batches += take(data, 60)
    shutil.rmtree(hosts[0], ignore_errors=True)
    assert batches + take(data, 100) == expected(STREAM, range(360))
    data.seek("train", 0)
    assert take(data, 20) == expected(STREAM, range(20))


def test_another_hosts_producer_is_respected_while_it_lives_and_replaced_after(hosts, producer, consumer):
    old = producer(config(seed=1), hosts[0]).serving()
    assert "seed is 0 in this config but 1" in producer(STREAM, hosts[1]).failure()
    old.kill()
    data = consumer(hosts[2])
    producer(STREAM, hosts[1])
    assert take(data, 20) == expected(STREAM, range(20))


def test_no_flock_and_wrong_clocks_cost_only_time(producer, consumer, queue, monkeypatch):
    def start(seed, hours):
        return producer(config(seed=seed), prelude=partial(without_flock_and_with_clock_off_by, hours))

    monkeypatch.setattr(fcntl, "flock", unsupported_flock)
    old = start(1, 5).serving()
    assert "another stream" in start(0, -5).failure()
    old.kill()
    for path in queue.rglob("*"):
        os.utime(path, (time.time() + 18_000,) * 2)
    data = consumer(timeout_s=0.5)
    with pytest.raises(QueueTimeoutError):
        data.get_batch("train")
    start(0, -5)
    assert take(consumer(), 40) == expected(STREAM, range(40))


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_queue_cache_and_trainer_work_where_files_cannot_be_locked(command, tmp_path, number):
    program = (
        f"import subjects, batchspool.cli as c; subjects.with_locks_only_on_folders({number}); c.main()"
    )
    env = os.environ | {"BATCHSPOOL_CACHE": str(tmp_path / "cache")}
    run = ["run", "causal_lm", *TINY_STREAM, *TINY_MODEL, "--workers=2", "--set=train.max_steps=20"]
    assert "Sample:" in command(sys.executable, "-c", program, *run, env=env).succeeds()


@pytest.mark.parametrize("limit", ["max_inotify_watches", "max_inotify_instances"])
def test_producer_works_with_no_inotify_left(command, consumer, queue, limit):
    script = f'echo 0 > /proc/sys/user/{limit} && exec "$@"'
    limited = ["unshare", "--user", "--map-root-user", "sh", "-c", script, "sh"]
    if not can(*limited, "true"):
        pytest.skip("needs user namespaces")
    started = command(*limited, sys.executable, "-m", "batchspool", "produce", *cli_options(STREAM))
    started.says("idle")
    assert take(consumer(), 40) == expected(STREAM, range(40))
    assert "Traceback" not in started.output


@as_root
def test_two_users_share_a_queue_through_its_group(cleanup):
    queue = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
    os.chown(queue, 0, 4000)
    queue.chmod(0o770)
    for producing, training in [(4001, 4002), (4002, 4001)]:
        server = PROCESSES.Process(
            target=as_user, args=(producing, STREAM, queue), kwargs={"trains": False}
        )
        trainer = PROCESSES.Process(target=as_user, args=(training, STREAM, queue), kwargs={"trains": True})
        for process in (server, trainer):
            process.start()
            cleanup.callback(process.kill)
        trainer.join(60)
        assert trainer.exitcode == 0
        until(lambda: indexes(queue) == [7, 8, 9])
        server.kill()
        server.join()
    assert {(path.stat().st_gid, path.stat().st_mode & 0o7) for path in queue.rglob("*")} == {(4000, 0)}
