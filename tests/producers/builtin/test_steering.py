import signal
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    TESTS,
    TINY_MODEL,
    TINY_STREAM,
    config,
    indexes,
    metrics,
    provider_for,
    rows_of,
    until,
)

from batchspool.consumer import ControlsError, TextCodec
from batchspool.producers import ConfigError, load_config, stream_of
from batchspool.producers.builtin.mixture import deal
from batchspool.trainer.train import Curriculum


def test_curriculum_moves_on_after_its_patience_and_stays_at_the_last_stage():
    stages, state, seen = [{"val_loss_stale_count": n} for n in (2, 1, 1)], Curriculum(), []
    for loss in [3, 4, 2, 2, float("nan"), 9, 8, 8, 9, 9, 9]:
        state = state.after(loss, stages)
        seen.append(state.stage)
    assert seen == [0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize("ranks", [1, 2])
def test_curriculum_run_killed_after_a_stage_change_ends_like_an_unbroken_one(
    cli, command, tmp_path, ranks
):
    patience = [f"--set=unmasking_stages.{n}.val_loss_stale_count=2" for n in range(9)]
    pace = {"max_steps": 80, "eval_every": 2, "checkpoint_every": 20, "learning_rate": 0.05}
    settings = [*TINY_STREAM, *TINY_MODEL, *patience, *(f"--set=train.{k}={v}" for k, v in pace.items())]
    cli("produce", "char_diffusion_curriculum", *settings)
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        "--standalone",
        "-m",
    ]
    train = [sys.executable, "-m", *launcher * (ranks - 1), "batchspool.trainer"]
    command(*train, "--out=whole").succeeds()
    killed = command(*train, "--out=parts")
    until(lambda: any(record["step"] > 44 for record in metrics(tmp_path / "parts")))
    killed.kill()
    assert killed.process.returncode == -signal.SIGKILL
    assert torch.load(tmp_path / "parts/checkpoint.pt")["data"]["controls"]["stage"] > 0
    assert "Resuming" in command(*train, "--out=parts").succeeds()
    whole, parts = (
        [(r["stage"], r["loss"]) for r in metrics(tmp_path / out)] for out in ("whole", "parts")
    )
    assert whole == parts
    assert (tmp_path / "parts/loss.png").read_bytes().startswith(b"\x89PNG")


def test_dealing_from_any_row_continues_the_same_evenly_spaced_sequence():
    rng = np.random.default_rng(0)
    for _ in range(100):
        shares, start = [*rng.integers(0, 9, rng.integers(4)).tolist(), 1, 0], int(rng.integers(200))
        whole, (before, rest) = deal(shares, 0, 200)[1], deal(shares, start, 200 - start)
        assert before == np.bincount(whole[:start], minlength=len(shares)).tolist()
        assert rest.tolist() == whole[start:].tolist()
        assert np.allclose(before, start * np.array(shares) / sum(shares), rtol=0, atol=len(shares))
    assert sum(deal([999_999, 1], 10**25, 5)[0]) == 10**25


NUMBERS = {"each": {"provider": f"{TESTS / 'providers.py'}:InOrder"}, "batches_per_file": 5}
NUMBERS["sources"] = [{"name": "a", "weight": 3}, {"name": "b"}, {"name": "c", "weight": 0}]


def test_schedule_and_steering_change_the_weights_at_a_batch_and_skip_or_repeat_no_row():
    provider = provider_for("mixture", **NUMBERS, schedule=[{"at_batch": 8, "weights": {"b": 1, "c": 1}}])
    rows = rows_of(provider, 5, controls={"schedule": [{"at_batch": 17, "weights": {"a": 1}}]})
    counts = [Counter(part.tolist()) for part in rows["source"].tensor_split([16, 34])]
    assert counts == [{0: 12, 1: 4}, {1: 9, 2: 9}, {0: 16}]
    for source in range(3):
        own = rows["row"][rows["source"] == source].tolist()
        assert own == list(range(len(own)))
    assert rows_of(provider, controls={"weights": {"c": 0.1}})["source"].unique().tolist() == [2]
    assert rows_of(provider, 3, "val")["source"].bincount().tolist() == [10, 10, 10]


@pytest.mark.parametrize("rows", [1, 4, 10])
def test_source_with_few_rows_in_a_file_gets_every_stage_equally_often(rows):
    stages = load_config("char_diffusion_complex").stream["unmasking_stages"]
    sources = [{"name": "rare", "weight": rows}, {"name": "usual", "weight": 200 - rows}]
    each = {"provider": "char_diffusion", "unmasking_stages": stages}
    found = rows_of(provider_for("mixture", each=each, sources=sources, batches_per_file=100), 9)
    assert found["stage"][found["source"] == 0].bincount().tolist() == [rows] * 9


@pytest.mark.parametrize(("second", "keeps_its_order"), [(1000, False), (1100, False), (3000, True)])
def test_sources_of_about_one_length_are_shuffled_differently(tmp_path, second, keeps_its_order):
    sources = [{"corpus": tmp_path / f"{n}.npy"} for n in range(2)]
    np.save(sources[0]["corpus"], np.arange(1000))
    np.save(sources[1]["corpus"], 1000 + np.arange(second))
    mixed = provider_for("mixture", each={"provider": "causal_lm", "vocab_size": 4000}, sources=sources)
    rows = rows_of(mixed, 20)
    starts = [rows["x"][rows["source"] == n, 0] for n in range(2)]
    alone = [
        rows_of(provider_for("causal_lm", **source, vocab_size=4000), 10)["x"][:, 0] for source in sources
    ]
    assert (starts[0] == starts[1] - 1000).float().mean() < 0.1
    assert [torch.equal(*pair) for pair in zip(starts, alone, strict=True)] == [True, keeps_its_order]


def test_bad_weights_fail_only_the_trainer_that_sent_them(producer, consumer):
    producer(config("mixture", **NUMBERS))
    data = consumer()
    for weights, message in [
        ({"aa": 1}, "Did you mean"),
        ({"a": 0}, "above 0"),
        ({"a": -1}, "or equal to 0"),
    ]:
        data.steer({"weights": weights})
        with pytest.raises(ControlsError, match=message):
            data.get_batch()
    data.steer({"weights": {"b": 1}})
    assert data.get_batch()["source"].tolist() == [1, 1]


def test_sources_with_different_characters_share_one_vocabulary(tmp_path):
    (tmp_path / "a.txt").write_text("abc" * 50)
    (tmp_path / "b.txt").write_text("где" * 50)
    sources = [{"name": name, "corpus": tmp_path / f"{name}.txt"} for name in "ab"]
    source = {
        "each": {"provider": "char_diffusion", "unmasking_stages": [{"type": "diffusion"}]},
        "sources": sources,
    }
    provider = provider_for("mixture", **source)
    rows, codec = rows_of(provider), TextCodec(provider.own_meta)
    for x, y, number in zip(rows["x"], rows["y"], rows["source"], strict=True):
        assert codec.decode(torch.where(y >= 0, y, x).tolist()) in ("abc" * 9, "где" * 9)[number]
    before = stream_of(config("mixture", **source)).fingerprint
    (tmp_path / "b.txt").write_text("где" * 51)
    assert stream_of(config("mixture", **source)).fingerprint != before


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"name": "a"}, "a name of its own"),
        ({"tokenizer": "bytes"}, "differ in vocab_size"),
        ({"corpos": "x"}, "source 1: unknown key 'corpos'"),
        ({"block_size": 4}, "belongs at the top"),
    ],
)
def test_bad_mixture_is_named(second, message):
    with pytest.raises(ConfigError, match=message):
        provider_for(
            "mixture", each={"provider": "causal_lm"}, sources=[{"name": "a"}, second]
        ).build_meta()


def test_controls_that_name_a_missing_file_stop_nobody_else_then_or_later(producer, consumer, queue):
    source = load_config(ROOT / "examples/own_guesses.toml")
    first, data = producer(source), consumer()
    data.steer({"checkpoint": "none.pt"})
    with pytest.raises(ControlsError, match="none.pt"):
        data.get_batch()
    data.close()
    first.kill()
    second = producer(source)
    until(lambda: len(indexes(queue)) == 8)
    assert second.process.is_alive()
