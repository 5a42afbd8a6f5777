"""The backlog fits its limit and its disk, and a file that cannot fit is an error and no endless wait."""

import errno
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from subjects import with_quota
from support import config, expected, indexes, provider_for, take, until

from batchspool.consumer import QueueError, QueueTimeoutError
from batchspool.producers import DataProviderBase, ProviderError, base
from batchspool.producers.serving import preflight

FILE_BYTES = 8 * 4 * 25_000
LARGE = config("Floats", max_backlog_files=8)


def first_values(data, count, split="train"):
    return [data.get_batch(split)["x"][0, 0].item() for _ in range(count)]


def wanted(indexes, split="train"):
    provider = provider_for("Floats")
    return [provider.batch(split, index)["x"][0, 0].item() for index in indexes]


@pytest.fixture
def disk(mount):
    return lambda files: mount(
        "disk", "mount", "-t", "tmpfs", "-o", f"size={int(files * FILE_BYTES)}", "none"
    )


def test_backlog_keeps_the_nearest_files_that_fit_max_backlog_bytes(producer, consumer, queue):
    started, data = producer(config("Floats", max_backlog_files=8, max_backlog_bytes="3.5 MB")), consumer()
    assert first_values(data, 21) == wanted(range(21))
    until(lambda: (indexes(queue), indexes(queue, "val")) == ([5, 6, 7], [0]))
    assert len(started.published) < 14


def test_limit_below_one_file_still_serves_what_is_needed(producer, consumer):
    producer(config(max_backlog_bytes=1))
    data = consumer()
    assert take(data, 9) + take(data, 5, "val") == expected(config(), range(9)) + expected(
        config(), range(5), "val"
    )


def test_default_limit_is_two_gib_or_three_files(monkeypatch):
    assert preflight.run_preflight(provider_for("Floats")).meta.max_backlog_bytes == 2**31
    monkeypatch.setattr(base, "BACKLOG_BYTES", FILE_BYTES)
    assert preflight.run_preflight(provider_for("Floats")).meta.max_backlog_bytes == pytest.approx(
        3 * FILE_BYTES, rel=0.01
    )


@pytest.mark.parametrize("files", [1.3, 3.5])
@pytest.mark.parametrize("limit", ["disk", "quota"])
def test_far_files_make_room_for_the_one_that_a_trainer_waits_for(
    disk, producer, consumer, queue, limit, files
):
    queue = disk(files) / "queue" if limit == "disk" else queue
    prelude = partial(with_quota, queue, int(files)) if limit == "quota" else None
    started = producer(LARGE, queue, prelude=prelude)
    until(lambda: len(started.published) >= int(files))
    data, other = consumer(queue), consumer(queue)
    other.seek("train", 400)
    for turn in range(2):
        assert first_values(data, 10) == wanted(range(10 * turn, 10 * turn + 10))
        assert [batch["x"][0, 0].item() for batch in data.eval_batches("val", 6)] == wanted(range(6), "val")
        assert first_values(other, 3) == wanted(range(400 + 3 * turn, 403 + 3 * turn))
    assert len(started.published) < 50


def test_disk_smaller_than_one_file_is_an_error_on_both_sides(disk, producer, consumer, caplog):
    queue, message = disk(0.5) / "queue", "one queue file takes 0.8 MB, but the whole disk"
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(consumer(queue, timeout_s=None).get_batch)
        until(lambda: "no producer is running" in caplog.text)
        assert message in producer(LARGE, queue).failure()
        with pytest.raises(QueueError, match=message):
            waiting.result(60)
    with pytest.raises(QueueTimeoutError, match=message):
        consumer(queue, timeout_s=0.2).get_batch()
    later = consumer(queue)
    producer(config(), queue)
    assert take(later, 2) == expected(config(), range(2))


def test_wait_on_a_disk_that_others_have_filled_times_out_and_loses_nothing(disk, producer, consumer):
    folder = disk(3)
    (folder / "filler").write_bytes(bytes(int(2.5 * FILE_BYTES)))
    producer(LARGE, folder / "queue").serving()
    data = consumer(folder / "queue", timeout_s=2)
    with pytest.raises(QueueTimeoutError, match="the disk is full"):
        data.get_batch()
    (folder / "filler").unlink()
    assert first_values(consumer(folder / "queue"), 6) == wanted(range(6))


def test_producer_joins_a_disk_that_an_old_backlog_has_filled_to_the_brim(disk, producer, consumer):
    queue = disk(2) / "queue"
    (queue / "train").mkdir(parents=True)
    for index in range(3):
        with suppress(OSError):
            (queue / f"train/{index:010d}-{'a' * 12}.pt").write_bytes(bytes(FILE_BYTES))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (queue / "proof").write_text("full")
    producer(config(), queue)
    assert take(consumer(queue), 9) == expected(config(), range(9))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Floats", {"batches_per_file": 20_000}),
        ("causal_lm", {"batches_per_file": 10**6, "block_size": 600}),
        ("byte_words", {"batches_per_file": 10**6, "block_size": 64}),
    ],
)
def test_oversized_file_is_refused_before_memory_is_asked_for_it(name, settings):
    provider = provider_for(name, **settings)
    tracemalloc.start()
    try:
        with pytest.raises(ProviderError, match="Lower batches_per_file"):
            provider.build_file("train", 0)
        assert tracemalloc.get_traced_memory()[1] < 2**28
    finally:
        tracemalloc.stop()


def test_provider_with_no_tokens_is_not_judged_by_block_size():
    class Labels(DataProviderBase):
        def sample_file(self, request):
            return {"label": np.arange(request.rows) % 10}

    assert Labels(batch_size=32_768).batch("train", 1)["label"].shape == (32_768,)
