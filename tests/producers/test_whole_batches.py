"""Batches that are not rows of one shape, and files whose size is chosen for them."""

import os

import psutil
import pytest
import torch
from providers import want_quick_files
from support import TESTS, config, expected, file_of, indexes, provider_for, take, until
from user_data import frozen, make_words, pad

from batchspool.common.config import Config
from batchspool.common.format.meta import read_meta
from batchspool.common.protocol.directory import QueueDir
from batchspool.producers import ConfigError, ProviderError, load_provider
from batchspool.producers.serving.preflight import run_preflight


def unsized(name, **settings):
    source = config(name, **settings)
    del source.stream["batches_per_file"]
    return source


def test_ragged_nested_batches_reach_every_rank_and_resume(producer, consumer, queue, finished):
    producer(config("Ragged"))
    provider, ranks = provider_for("Ragged"), [consumer(rank=r, world_size=3) for r in range(3)]
    found = [data.get_batch() for _ in range(5) for data in ranks]
    alone = consumer()
    alone.load_state_dict(ranks[0].state_dict())
    found += [alone.get_batch() for _ in range(5)]
    assert [*map(frozen, found)] == [frozen(provider.batch("train", n)) for n in range(20)]
    assert len({batch["x"].shape for batch in found}) > 2
    assert found[0]["about"]["names"][0].startswith("train ")
    loaded = torch.load(path := file_of(queue, 0, "val"))
    assert frozen(loaded["batches"]) == frozen([provider.batch("val", n) for n in range(4)])
    shown = finished("inspect", path, "--batch=2")
    assert "sound" in shown
    assert repr(provider.batch("val", 2)["about"]["names"]) in shown
    assert "batch['parts'][0]: (3,) bfloat16" in shown
    with pytest.raises(ConfigError, match="cannot be cut"):
        alone.set_batch_size(3)
    with pytest.raises(ConfigError, match="cannot be cut"):
        consumer(batch_size=1).get_batch()


def test_shape_may_first_vary_deep_in_the_stream(producer, consumer):
    producer(source := config("RarelyShort"))
    found = take(consumer(), 20)
    assert found == expected(source, range(20))
    assert [batch["row"][1][0] for batch in found] == list(range(0, 40, 2))
    assert [len(batch["x"][1][0]) for batch in found] == [4] * 12 + [2] * 4 + [4] * 4
    assert {batch["x"][0] for batch in found} == {torch.int32}
    assert expected(source, [12]) == found[12:13]
    take(other := consumer(batch_size=3), 8)
    with pytest.raises(ConfigError, match="the batches in train/0000000003"):
        other.get_batch()
    assert provider_for("OtherShapeInVal").batch("val", 0)["x"].shape == (2, 5)


def test_subclass_of_a_built_in_may_add_strings():
    batch, plain = (
        provider_for("Captioned").batch("train", 5),
        provider_for("char_diffusion").batch("train", 5),
    )
    assert frozen(batch) == frozen(plain | {"caption": ["row 2", "row 3"]})


def test_mixture_says_why_it_cannot_take_whole_batches():
    with pytest.raises(ConfigError, match="made row by row"):
        provider_for("mixture", sources=[{"provider": f"{TESTS / 'providers.py'}:Ragged"}])


def test_full_pass_evens_the_ranks_out_with_a_whole_marked_batch(producer, consumer):
    names = {
        key: f"{TESTS / 'user_data.py'}:{own}"
        for key, own in [("dataset", "make_words"), ("collate_fn", "pad")]
    }
    producer(Config("words", {"provider": "dataset", "batch_size": 5, **names}))
    ranks = [list(consumer(rank=rank, world_size=2).full_pass("train")) for rank in range(2)]
    *real, filler = (batch for step in zip(*ranks, strict=True) for batch in step)
    assert not any(batch.pop("is_filler").any() for batch in real)
    wanted = torch.utils.data.DataLoader(make_words("train"), 5, collate_fn=pad)
    assert frozen(real) == frozen(list(wanted))
    assert filler["is_filler"].tolist() == [True] * 5
    assert filler["labels"].unique().tolist() == [-100]


def test_full_pass_marks_the_rows_of_a_whole_batch_that_belong_to_the_next_epoch(producer, consumer):
    producer(config("Named", count=10, batch_size=4))
    batches = list(consumer().full_pass("val"))
    assert sorted(n for b in batches for n in b["item"][~b["is_filler"]].tolist()) == list(range(10))
    assert batches[-1]["y"][2:].unique().tolist() == [-100]


@pytest.mark.parametrize(
    ("source", "batches"),
    [
        (unsized("Images", batch_size=64), 1),
        (unsized("Images", batch_size=1), 100),  # Stored states rely on that.
        (unsized("Ragged"), 100),
        (unsized("causal_lm"), 100),
        (unsized("Costly"), 100),
        (unsized("causal_lm", batch_size=256, block_size=4096, tokenizer="bytes"), 4),
    ],
)
def test_file_size_is_chosen_where_it_was_left_open(monkeypatch, source, batches):
    monkeypatch.setattr(
        "batchspool.producers.serving.sizing.FILE_S", 0.1 if "Costly" in str(source) else 60
    )
    assert run_preflight(load_provider(source)).meta.batches_per_file == batches


def test_provider_that_repeats_itself_is_refused_whatever_size_is_chosen():
    with pytest.raises(ProviderError, match="would repeat its first 100 batches"):
        run_preflight(load_provider(unsized("Repeating")))


def test_large_batches_are_mapped_from_a_local_disk_only(producer, consumer, mount, tmp_path):
    def is_mapped(queue):
        batch = consumer(queue).get_batch()
        assert torch.equal(batch["x"], wanted)
        batch["x"] += 1
        assert torch.equal(consumer(queue).get_batch()["x"], wanted)
        return any(region.path.startswith(f"{queue}/") for region in psutil.Process().memory_maps(False))

    (server := tmp_path / "server").mkdir()
    producer(source := config("Images", batch_size=4, batches_per_file=1), server / "queue")
    wanted = load_provider(source).batch("train", 0)["x"]
    assert is_mapped(server / "queue")
    assert not is_mapped(mount("host", "bindfs", server) / "queue")


def test_workers_that_measure_other_speeds_agree_on_one_size(producer, consumer, queue):
    started = [producer(unsized("Slow"), prelude=want_quick_files) for _ in range(3)]
    assert all(one.settled() for one in started)
    assert [batch["row"][1][0] for batch in take(consumer(), 40)] == list(range(0, 80, 2))
    assert 1 < read_meta(QueueDir(queue)).batches_per_file < 100
    assert all(one.process.is_alive() for one in started)
    assert not list(queue.glob(".drafts/*.size"))


def test_backlog_stays_within_its_bytes_when_batches_outgrow_the_first(producer, consumer, queue):
    started = producer(config("Swelling", max_backlog_files=50, max_backlog_bytes=20_000_000))
    take(data := consumer(), 60)
    until(lambda: len(indexes(queue)) >= 2)
    take(data, 1, "val")
    started.kill()
    assert 6e6 < sum(os.path.getsize(path) for path in queue.glob("*/*.pt")) <= 20e6 + 2 * 3.3e6
