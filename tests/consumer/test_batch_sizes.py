"""A position is a row, so a trainer may cut any batches from a stream."""

import json
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, TINY_MODEL, config, indexes, metrics, plain, provider_for, rows_at, until

from batchspool.common.protocol.cursors import Share
from batchspool.consumer import StreamMismatchError
from batchspool.producers import ConfigError, load_provider, stream_of


def step(team):
    return [row for data in team for row in data.get_batch()["row"].tolist()]


@given(*[st.integers(1, 20)] * 4, st.integers(1, 5))
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
def test_share_names_exactly_the_files_that_hold_its_rows(size, per_file, start, cut, ranks):
    stride = size * ranks
    rows = [row for row in range(start + cut, 3000) if (row - start) % stride < size]
    share = Share(start, stride, size=size).after(start + cut)
    assert (share.start, share.offset) == (rows[0], (rows[0] - start) % stride)
    assert list(share.files(per_file, 6)) == sorted({row // per_file for row in rows})[:6]


@pytest.mark.parametrize("size", [1, 3, 8, 13, 50])
@pytest.mark.parametrize("name", ["Epochal", "Assorted"])
def test_batches_of_any_size_hold_the_streams_rows_in_their_types(producer, consumer, name, size):
    """At 50 rows, a batch is more than the whole backlog. From row 128 on, `row` is stored wider."""
    producer(source := config(name))
    team, provider = (
        [consumer(rank=r, world_size=2, batch_size=size) for r in range(2)],
        load_provider(source),
    )
    for number in range(max(6, 150 // size)):
        assert plain(team[number % 2].get_batch()) == rows_at(provider, number * size, size)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_run_that_changes_ranks_and_every_size_at_each_resume_equals_an_unbroken_one(
    producer, consumer, seed
):
    rng, state, seen = random.Random(seed), None, []
    for _ in range(5):
        sizes = {"batch_size": rng.randint(1, 9), "batches_per_file": rng.randint(1, 9)}
        served, count = producer(config("causal_lm", **sizes)), rng.randint(1, 4)
        size = rng.choice([None, 1, 5, 12])
        team = [consumer(rank=rank, world_size=count, batch_size=size) for rank in range(count)]
        for data in team if state else ():
            data.load_state_dict(json.loads(state))
        for _ in range(rng.randint(1, 9)):
            seen += [row for data in team for row in data.get_batch()["x"].tolist()]
        (state,) = {json.dumps(data.state_dict()) for data in team}
        for data in team:
            data.close()
        served.kill()
    assert seen == rows_at(provider_for("causal_lm"), 0, len(seen))["x"][1]


def test_batch_size_warms_up_on_every_rank_and_another_trainer_keeps_its_own(producer, consumer):
    producer(config("Epochal"))
    team, other, seen = [consumer(rank=rank, world_size=3) for rank in range(3)], consumer(), []
    for size in (1, 1, 2, 7, 7, 4):
        for data in team:
            data.set_batch_size(size)
        seen += step(team)
    assert seen == list(range(66))
    assert (team[0].row(), team[0].batch_size, step([other])) == (66, 4, [0, 1])
    state = team[1].state_dict()
    assert (state["positions"]["train"], state["extra_rows"]["train"]) == (16, 2)


def test_seek_counts_the_consumers_own_batches_even_before_there_is_a_producer(producer, consumer):
    early, sized = consumer(), consumer(batch_size=5)
    for data in (early, sized):
        data.seek("train", 10)
    early.set_batch_size(3)
    producer(config("Epochal"))
    assert (step([early]), step([sized])[0]) == ([20, 21, 22], 50)
    sized.seek("train", row=7)
    assert step([sized])[0] == 7


def test_files_are_deleted_as_a_trainer_of_another_size_passes_them(producer, consumer, queue):
    producer(config("Epochal"))
    data = consumer(batch_size=11)
    for _ in range(8):
        data.get_batch()
    until(
        lambda: indexes(queue) == [12, 13, 14]
    )  # File 11 is too short for a batch, and is held in memory.


def test_state_leaves_out_batches_that_were_fetched_ahead(producer, consumer):
    producer(config("Epochal"))
    data, resumed = consumer(), consumer()
    step([data] * 3)
    data.set_batch_size(5)
    step([data])
    for ahead, row in [(0, 11), (1, 6), (2, 4), (4, 0)]:
        resumed.load_state_dict(data.state_dict(ahead=ahead))
        assert step([resumed])[0] == row
    data.seek("train", 100)
    with pytest.raises(ConfigError, match="only 0 train batches"):
        data.state_dict(ahead=1)


@pytest.mark.parametrize(
    ("name", "settings", "is_free"),
    [
        *((name, {}, True) for name in ("causal_lm", "byte_words", "fim", "chat_sft")),
        ("fim", {"variant": "variable"}, True),
        ("fim", {"variant": "multi_gap"}, False),
        ("char_diffusion", {}, False),
    ],
)
def test_sizes_are_in_the_fingerprint_exactly_if_the_rows_depend_on_them(
    chat_model, name, settings, is_free
):
    chats = {"corpus": "example_chats", "tokenizer": chat_model, "block_size": 256}
    sources = [
        config(
            name, batch_size=size, batches_per_file=count, **settings, **chats if name == "chat_sft" else {}
        )
        for size, count in [(2, 4), (3, 5)]
    ]
    one, other = (rows_at(load_provider(source), 0, 60) for source in sources)
    assert (one == other) == (len({stream_of(source).fingerprint for source in sources}) == 1) == is_free


def test_refusal_says_how_to_get_the_size_and_a_lenient_load_keeps_the_row(producer, consumer, tmp_path):
    producer(config("InOrder"))
    producer(config("InOrder", batch_size=1), tmp_path / "other").serving()
    step([old := consumer()] * 5)
    new = consumer(tmp_path / "other")
    with pytest.raises(StreamMismatchError, match=r"batch_size is 2.*DatasetConsumer\(batch_size="):
        new.load_state_dict(old.state_dict())
    new.load_state_dict(old.state_dict(), strict=False)
    assert step([new]) == [10]


def test_trainer_with_a_config_gets_its_size_and_a_producer_cannot_refile_under_it(producer, consumer):
    producer(config("Epochal")).serving()
    assert step([consumer(stream=stream_of(wider := config("Epochal", batch_size=3)))]) == [0, 1, 2]
    assert "batch_size is 3 in this config but 2" in producer(wider).failure()


def test_reference_trainer_resumes_its_epochs_at_other_sizes(finished, tmp_path):
    (tmp_path / "a.txt").write_text("abcdefg\n" * 45)  # 41 rows of 8 in train.
    options = ["causal_lm", "--set=corpus=a.txt", "--set=block_size=8", *TINY_MODEL]
    finished("run", *options, "--set=batch_size=4", "--set=train.epochs=1.5")
    (out,) = (tmp_path / "out").iterdir()
    assert "Resuming after step 16" in finished(
        "run", *options, "--set=batch_size=9", "--set=train.epochs=2"
    )
    finished("run", *options, "--set=train.batch_size=20", "--set=train.epochs=3")
    evaluated = [
        (r["step"], round(41 * r["epoch"]), r["batch_size"]) for r in metrics(out) if "val_loss" in r
    ]
    assert evaluated == [(11, 44, 4), (16, 64, 4), (18, 82, 9), (21, 142, 20)]
    assert torch.load(out / "checkpoint.pt")["data"]["extra_rows"]["train"] == 2
    assert "has no epochs" in finished(
        "run", "char_diffusion", "--set=train.epochs=1", *TINY_MODEL, fails=True
    )


def test_mixture_steered_at_a_row_skips_and_repeats_nothing_at_another_batch_size(producer, consumer):
    producer(config("mixture", each={"provider": f"{TESTS}/providers.py:InOrder"}, sources=[{}, {}]))
    data = consumer(batch_size=7)
    batches = [data.get_batch() for _ in range(3)]
    data.steer({"schedule": [{"at_row": data.row(), "weights": {"1": 1}}]})
    batches += [data.get_batch() for _ in range(3)]
    rows, sources = (torch.cat([batch[name] for batch in batches]) for name in ("row", "source"))
    assert rows[sources == 0].tolist() == list(range(10))
    assert rows[sources == 1].tolist() == list(range(32))
