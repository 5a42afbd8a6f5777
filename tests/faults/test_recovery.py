"""A job goes on, with the same stream, after its workers, its data or its controls have gone wrong."""

import shutil
import signal
import sys

import pytest
import torch
from small_tokenizers import ENGLISH
from support import (
    TESTS,
    TINY_MODEL,
    TINY_STREAM,
    cli_options,
    config,
    expected,
    gone,
    metrics,
    provider_for,
    ranks,
    take,
    until,
)

from batchspool.common.protocol.directory import QueueDir
from batchspool.common.protocol.members import Roster
from batchspool.consumer import ControlsError
from batchspool.producers import ProviderError
from batchspool.producers.registry import build


def serving(queue):
    peers = Roster(QueueDir(queue)).look().values()
    return {peer.info["pid"] for peer in peers if peer.serving and peer.alive}


@pytest.mark.parametrize("change", ["append", "move", "add a file"])
def test_replacement_serves_the_corpus_that_the_job_began_with(cli, consumer, queue, tmp_path, change):
    (folder := tmp_path / "job/texts").mkdir(parents=True)
    (folder / "a.txt").write_text(ENGLISH[:5000])
    source = config("causal_lm", corpus=folder)
    wanted = expected(source, range(60))
    (tmp_path / "job/a.toml").write_text('corpus = "texts"')
    parent = cli("produce", "job/a.toml", *cli_options(config("causal_lm"))[1:], "--workers=2")
    until(lambda: len(serving(queue)) == 2)
    if change == "move":
        shutil.move(folder, tmp_path / "elsewhere")
    else:
        with (folder / ("a.txt" if change == "append" else "b.txt")).open("a") as file:
            file.write(ENGLISH[5000:9000])
    for victim in parent.children:
        victim.kill()
        until(lambda victim=victim: len(serving(queue) - {victim.pid}) == 2)
    assert take(consumer(), 60) == wanted


READS_A_TABLE = """
from pathlib import Path
from batchspool.producers import DataProviderBase

class Mine(DataProviderBase):
    class Config(DataProviderBase.Config):
        table: Path

    def setup(self):
        self.top = int(self.config.table.read_text())

    def sample_batch(self, split, rng):
        return {"x": rng.integers(self.top, size=2)}
"""


@pytest.mark.parametrize("edit", ["50", "not a number"])
def test_worker_that_cannot_start_never_stops_the_healthy_ones(cli, consumer, queue, tmp_path, edit):
    (tmp_path / "mine.py").write_text(READS_A_TABLE)
    (table := tmp_path / "table").write_text("100")
    source = config(f"{tmp_path}/mine.py:Mine", table=table)
    wanted, parent = expected(source, range(40)), cli("produce", *cli_options(source), "--workers=2")
    until(lambda: len(serving(queue)) == 2)
    table.write_text(edit)
    (victim := parent.children[0]).kill()
    parent.says("A worker cannot start, and is tried again in 2 s")
    assert take(consumer(), 40) == wanted
    table.write_text("100")
    until(lambda: len(serving(queue) - {victim.pid}) == 2)
    table.write_text(edit)
    for worker in parent.children:  # With none left, the job ends. It does not turn into another stream.
        worker.kill()
    assert "giving up" in parent.fails()


@pytest.mark.parametrize("fault", ["hang_once", "stop"])
def test_hung_worker_is_replaced_even_when_it_is_the_only_one(cli, consumer, tmp_path, fault):
    (trigger := tmp_path / "trigger").touch()
    parent = cli("produce", *cli_options(config(bad_file=4, fault=fault, trigger=trigger, max_build_s=2)))
    data = consumer()
    batches, (worker,) = take(data, 12), parent.children
    if fault == "stop":
        until(lambda: worker.status() == "stopped")
        trigger.unlink()
    assert batches + take(data, 30) == expected(config(), range(42))
    assert gone(worker)
    assert "hung for over 2 s on train/0000000004" in parent.output
    assert fault == "stop" or "in misbehave" in parent.output


def test_provider_that_always_hangs_ends_the_job(finished):
    output = finished(
        "produce", *cli_options(config(bad_file=2, fault="hang", max_build_s=0.5)), fails=True
    )
    assert "giving up after 3 failures on train/0000000002" in output
    assert "raise max_build_s" in output


def test_controls_that_name_a_file_work_as_soon_as_it_is_there(producer, consumer, tmp_path):
    producer(config("Steered"))
    data, checkpoint = consumer(), tmp_path / "checkpoint"
    take(data, 2)
    data.steer({"file": str(checkpoint)})
    for _ in range(2):
        with pytest.raises(ControlsError, match="No such file"):
            data.get_batch()
    checkpoint.write_text("7")
    assert take(data, 9) == expected(config("Steered"), range(2, 11), controls={"file": str(checkpoint)})


@pytest.mark.parametrize(
    ("file_idx", "controls", "blamed"),
    [
        (50, {"stage": 1}, ProviderError),
        (40, {"stage": 1}, ProviderError),
        (3, {"stage": 9}, ControlsError),
    ],
)
def test_bug_in_a_steered_run_is_not_blamed_on_the_controls_and_keeps_its_traceback(
    file_idx, controls, blamed
):
    with pytest.raises(blamed, match=f'(?s){TESTS / "providers.py"}", line .*IndexError'):
        build(provider_for("Steered"), "train", file_idx, controls)


def test_lenient_load_undoes_an_earlier_strict_one(producer, consumer):
    old = producer(config(seed=1))
    with consumer() as first:
        take(first, 5)
        state = first.state_dict()
    old.kill()
    data = consumer()
    data.load_state_dict(state)
    data.load_state_dict(state, strict=False)
    producer(config())
    assert take(data, 2) == expected(config(), [5, 6])


@pytest.mark.parametrize(("signalled", "starved"), [([1], False), ([0], False), ([0, 1], True)])
def test_ranks_stop_after_the_same_step_whichever_gets_the_signal(
    cli, command, tmp_path, signalled, starved
):
    settings = [
        *TINY_STREAM,
        *TINY_MODEL,
        "--set=train.max_steps=1000000",
        "--set=train.checkpoint_every=1000000",
    ]
    served = cli("produce", "char_diffusion", *settings)
    team = [command(sys.executable, "-m", "batchspool.trainer", "--out=out", env=env) for env in ranks(2)]
    until(lambda: metrics(tmp_path / "out"), 120)
    if starved:
        served.kill()
        until(lambda: any("Waiting" in rank.output for rank in team))
    for rank in signalled:
        team[rank].process.terminate()
    assert [rank.process.wait(60) for rank in team] == [128 + signal.SIGTERM] * 2
    assert not any("Traceback" in rank.output for rank in team)
    checkpoint = torch.load(tmp_path / "out/checkpoint.pt")
    assert checkpoint["data"]["positions"]["train"] == 2 * checkpoint["step"] > 0
