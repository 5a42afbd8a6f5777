"""The commands, as users run them."""

import signal

import pytest
import torch
from support import ROOT, TINY_MODEL, TINY_STREAM, gone, indexes, metrics, snapshot, until

from batchspool.common.config import bundled_names

TINY = [*TINY_STREAM, *TINY_MODEL]
ENDLESS = "--set=train.max_steps=1000000"


def losses(out):
    return [{k: v for k, v in line.items() if "loss" in k or k == "step"} for line in metrics(out)]


def test_two_terminals_work_in_either_order_on_a_fresh_and_on_a_used_queue(cli, tmp_path):
    producer = cli("produce", "char_mdlm", *TINY, "--set=train.max_steps=3", "-v").says("Published")
    assert "Sample:" in cli("train").succeeds()
    producer.process.terminate()
    producer.succeeds()

    trainer = cli("train", "--set=train.max_steps=4", "--set=train.eval_batches=5").says(
        "no producer is running"
    )
    cli("produce", "char_diffusion_complex", *TINY, "--set=block_size=256", "--set=train.max_steps=9")
    assert "by stage" in trainer.succeeds()
    (first,), (second,) = tmp_path.glob("out/char_mdlm-*"), tmp_path.glob("out/*complex-*")
    assert (metrics(first)[-1]["step"], metrics(second)[-1]["step"]) == (3, 4)
    assert {"loss", "val_loss", "data_wait_share"} <= metrics(second)[-1].keys()
    assert sum(key.startswith("val_loss_stage_") for key in metrics(second)[-1]) == 14
    assert (
        "seed is 5 in this config" in cli("train", "char_diffusion_complex", *TINY, "--set=seed=5").fails()
    )


def test_trainer_with_no_config_follows_the_live_producers_and_never_picks_among_them(
    cli, finished, tmp_path
):
    cli("produce", "char_diffusion", *TINY, "--set=train.max_steps=2").says("Producing")
    late = cli("produce", "char_diffusion", *TINY, "--set=train.max_steps=5").says("Producing")
    assert "the producers disagree: train.max_steps is 2" in finished("train", fails=True)
    finished("train", "--set=train.max_steps=3", "--out=settled")
    assert metrics(tmp_path / "settled")[-1]["step"] == 3
    late.kill()
    finished("train", "--out=alone")
    assert metrics(tmp_path / "alone")[-1]["step"] == 2

    (tmp_path / "mine.toml").write_text('provider = "char_diffusion"')
    cli("produce", "mine.toml", *TINY, "--set=train.max_steps=2").says("Producing")
    assert "called char_diffusion and mine" in finished("train", fails=True)
    assert "in out/char_diffusion-" in finished("train", "char_diffusion", *TINY, "--set=train.max_steps=1")


def test_trainer_that_is_killed_or_stopped_ends_like_an_unbroken_one(cli, finished, tmp_path):
    cli("produce", "char_diffusion_complex", *TINY)
    options = [
        "--set=train.max_steps=400",
        "--set=train.checkpoint_every=37",
        "--set=train.log_every=1",
    ]
    finished("train", "--out=unbroken", *options)
    for number, step in [(signal.SIGKILL, 60), (signal.SIGTERM, 150), (signal.SIGKILL, 240)]:
        trainer = cli("train", "--out=broken", *options)
        until(lambda step=step: len(metrics(tmp_path / "broken")) > step)
        trainer.process.send_signal(number)
        trainer.fails()
    assert "Resuming after step" in finished("train", "--out=broken", *options)
    assert losses(tmp_path / "broken") == losses(tmp_path / "unbroken")
    assert len(losses(tmp_path / "broken")) == 400


def test_checkpoint_is_never_resumed_on_another_stream_or_model_by_accident(finished, tmp_path):
    run = ["run", "char_diffusion", *TINY, "--out=out", "--set=train.max_steps=2"]
    finished(*run)
    before = snapshot(tmp_path / "out")
    assert "seed is 0 in the saved state but 1" in finished(*run, "--set=seed=1", fails=True)
    assert "train.width was 16 and is now 32" in finished(*run, "--set=train.width=32", fails=True)
    assert snapshot(tmp_path / "out") == before
    finished(*run, "--set=seed=1", "--set=train.allow_new_stream=true", "--set=train.max_steps=3")
    assert torch.load(tmp_path / "out/checkpoint.pt")["data"]["positions"]["train"] == 3


def test_new_stream_names_the_run_that_it_could_go_on_from(cli, tmp_path):
    run = ["run", "char_diffusion", *TINY, "--set=train.max_steps=1"]
    assert "afresh" not in cli(*run).succeeds()
    (first,) = (tmp_path / "out").iterdir()
    assert f"--out out/{first.name} --set train.allow_new_stream" in cli(*run, "--set=seed=1").succeeds()


def test_model_learns_and_fills_blanks(finished, tmp_path):
    (tmp_path / "input.txt").write_text("the quick brown fox jumps over a lazy dog\x1b. " * 100)
    options = ["--set=corpus=input.txt", "--set=train.max_steps=250", "--set=train.width=48"]
    finished("run", "char_diffusion", *TINY, "--set=batch_size=16", *options, "--out=out")
    assert metrics(tmp_path / "out")[-1]["val_mask_loss"] < 0.5
    filled = finished("sample", "--temperature=0", "--prompt=n fox j_mps ov_r a la_y dog_. the")
    assert filled == "n fox jumps over a lazy dog\\x1b. the\n"
    assert "the vocabulary has no 'Z'" in finished("sample", "--prompt=Z_", fails=True)


@pytest.mark.parametrize("how", ["ctrl_c", "terminate"])
@pytest.mark.parametrize(
    ("arguments", "ready"),
    [
        (["produce", "char_diffusion"], "Producing"),
        (["produce", "char_diffusion", "--workers=2"], "Producing"),
        (["train"], "no producer is running"),
        (["run", "char_diffusion", *TINY, ENDLESS], "tokens/s"),
    ],
)
def test_signals_stop_every_command_without_a_traceback_or_a_process_left(
    cli, queue, arguments, ready, how
):
    started = cli(*arguments).says(ready)
    children = started.children
    started.ctrl_c() if how == "ctrl_c" else started.process.terminate()
    started.process.wait(20)
    assert "Traceback" not in started.output
    assert "Error" not in started.output
    assert all(map(gone, children))
    assert not [*queue.glob(".members/*"), *queue.glob(".trainers/*")]


def test_bad_input_gets_one_message_and_leaves_a_used_queue_as_it_is(cli, finished, queue, tmp_path):
    producer = cli("produce", "char_diffusion", *TINY_STREAM)
    until(lambda: len(indexes(queue)) == len(indexes(queue, "val")) == 8)
    producer.kill()
    before = snapshot(queue)
    (tmp_path / "latin.txt").write_bytes("one\ncafé".encode("latin-1"))
    for arguments, message in [
        (["produce", "nothing"], "neither a bundled config nor a file"),
        (["produce", "char_diffusion", "--set=train.max_step=1"], "Did you mean 'max_steps'"),
        (["run", "char_diffusion", "--workers=3", "--set=corpus=latin.txt"], "latin.txt, line 2"),
        (["train", "--set=seed=1"], "only train.KEY"),
        (["sample"], "there is no checkpoint"),
    ]:
        output = finished(*arguments, fails=True)
        assert message in output
        assert output.count("Error") == 1
        assert "Traceback" not in output
    assert snapshot(queue) == before


@pytest.mark.parametrize(
    "source",
    [
        *bundled_names(),
        *(str(p) for p in sorted(ROOT.glob("examples/*.toml")) if p.stem != "span_corruption"),
    ],
)
def test_every_shipped_config_trains(finished, tmp_path, tokenizers, chat_model, source):
    taught = [f"--set={key}={chat_model}" for key in ("tokenizer", "teacher.model")]
    offline = {
        "bert_mlm": [f"--set=tokenizer={tokenizers['wordpiece']}"],
        "bert_whole_word": [f"--set=tokenizer={tokenizers['wordpiece']}"],
        "chat_diffusion": [f"--set=tokenizer={chat_model}", "--set=block_size=192"],
        "chat_sft": [f"--set=tokenizer={chat_model}", "--set=block_size=128"],
        "chat_dpo": [*taught, "--set=block_size=256"],
        "distill": taught,
    }.get(source, [])
    output = finished("run", source, *TINY, *offline, "--set=train.max_steps=3", "--out=out")
    assert "Sample:" in output
    assert metrics(tmp_path / "out")[-1]["val_loss"] > 0


@pytest.mark.parametrize("corpus", ["my corpus [1].txt", 'it\'s $(HOME) `id`; "x".txt'])
def test_make_hands_its_variables_on_as_text(command, tmp_path, corpus):
    (tmp_path / "batchspool").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "batchspool").chmod(0o755)
    make = ["make", "-s", "-C", ROOT, "-o", "env-run", f"BIN={tmp_path}", "ARGS="]
    output = command(*make, "produce", "CONFIG=char_mdlm", f"CORPUS={corpus}").succeeds()
    assert output.splitlines() == ["produce", "char_mdlm", f"--set=corpus={corpus}"]
    assert command(*make, "train").succeeds() == "train\n"


@pytest.mark.parametrize("text", ['{"step": 1}\n', '{"step": 1}'])
def test_someone_elses_metrics_are_not_replaced(finished, tmp_path, text):
    (tmp_path / "metrics.jsonl").write_text(text)
    assert "is not from batchspool" in finished("run", "causal_lm", *TINY, "--out=.", fails=True)
    assert (tmp_path / "metrics.jsonl").read_text() == text
