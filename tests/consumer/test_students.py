"""The trainers use a teacher's targets, with the same result however a step's rows are divided."""

import math
import sys

import pytest
import torch
from student_run import train
from support import ROOT, TESTS, config, metrics, ranks, rows_of
from teachers import called_directly, make_teacher, targets_of, write_chats
from transformers import AutoModelForCausalLM, TrainingArguments

from batchspool.consumer import call_model, distillation_loss, preference_loss
from batchspool.consumer.hugging_face import QueueTrainer
from batchspool.producers import ConfigError, load_provider
from batchspool.trainer.settings import with_preset
from batchspool.trainer.tasks import build_task


@pytest.fixture
def models(tmp_path, chat_model):
    return [
        str(make_teacher("llama", chat_model, tmp_path / name, seed=len(name))) for name in ("big", "small")
    ]


@pytest.fixture
def source(tmp_path, models):
    def make(provider, **teacher):
        own = {
            "causal_lm": {"corpus": ROOT / "LICENSE"},
            "chat_sft": {"corpus": write_chats(tmp_path / "a.jsonl"), "block_size": 96},
            "chat_dpo": {"corpus": "example_preferences", "block_size": 280},
        }[provider]
        return config(provider, tokenizer=models[0], teacher={"model": models[0], **teacher}, **own)

    return make


@pytest.mark.parametrize("provider", ["causal_lm", "chat_sft", "chat_dpo"])
def test_queue_trainer_takes_the_step_of_one_large_batch(
    source, models, producer, command, tmp_path, queue, provider
):
    producer(source := source(provider)).serving()
    model, rows = AutoModelForCausalLM.from_pretrained(models[1]), load_provider(source)
    for step, rate in enumerate([0.1, 0.05]):
        batch = {name: own[4 * step : 4 * step + 4] for name, own in rows_of(rows, 4).items()}
        logits = (model(batch["x"]) if "x" in batch else call_model(model, batch, loss=False)).logits
        if provider == "chat_dpo":
            preference_loss(logits, batch, beta=0.01).backward()
        else:
            distillation_loss(logits, batch, hard_weight=0.25).backward()
        torch.optim.SGD(model.parameters(), rate).step()
        model.zero_grad()
    count = rows.own_meta["rows_per_epoch"]["val"]
    val = {name: own[:count] for name, own in rows_of(rows, count, "val").items()}
    logits = called_directly(model, val)
    wanted = (
        preference_loss(logits, val, beta=0.01)
        if provider == "chat_dpo"
        else torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets_of(val).flatten())
    )
    results = [train(models[1], str(tmp_path / "one"), 1, 4, queue)]
    if provider != "causal_lm":
        program = [sys.executable, TESTS / "student_run.py", models[1], "two", "1", "2"]
        for rank in [command(*program, env=env) for env in ranks(2)]:
            rank.succeeds()
        results.append(torch.load(tmp_path / "two.pt"))
    for weights, eval_loss in results:
        torch.testing.assert_close(weights, model.state_dict(), atol=2e-4, rtol=1e-3)
        assert eval_loss == pytest.approx(wanted.item(), rel=1e-3)


def test_student_keeps_its_router_loss_loses_its_dropout_and_must_share_the_vocabulary(
    source, chat_model, masking_tokenizer, producer, consumer, tmp_path
):
    def first_loss(folder):
        arguments = TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True, save_strategy="no")
        model = AutoModelForCausalLM.from_pretrained(folder)
        return QueueTrainer(model, arguments, data=consumer(queue)).train().training_loss

    for kind, least, most in [("opt", 0, 1e-4), ("mixtral", 3, 20)]:
        folder, queue = str(make_teacher(kind, chat_model, tmp_path / kind)), tmp_path / f"{kind}-queue"
        producer(source("chat_dpo", model=folder), queue)
        assert least <= abs(first_loss(folder) - math.log(2)) < most
    with pytest.raises(ConfigError, match="the student .* does not share the stream's vocabulary"):
        first_loss(make_teacher("llama", masking_tokenizer, tmp_path / "other", padding=200))


def test_targets_that_a_trainer_cannot_use_are_not_ignored(source, models, producer, consumer, tmp_path):
    producer(source("chat_sft", keep="hidden_states")).serving()
    data, arguments = consumer(), TrainingArguments(str(tmp_path), use_cpu=True)
    with pytest.raises(ConfigError, match="no loss for a teacher's hidden_states"):
        QueueTrainer(AutoModelForCausalLM.from_pretrained(models[1]), arguments, data=data)
    with pytest.raises(ConfigError, match="keeps top_k or samples"):
        build_task(data.meta, with_preset({}, "SFT", on_cuda=False))


@pytest.mark.parametrize("name", ["causal_lm", "chat_sft", "masked", "diffusion"])
@pytest.mark.slow
def test_reference_trainer_learns_from_the_teacher_and_with_hard_weight_1_from_the_labels(
    source, masking_tokenizer, producer, consumer, tmp_path, name
):
    if name in ("masked", "diffusion"):
        teacher = {"model": make_teacher("bert", masking_tokenizer, tmp_path / "bert"), "keep": "samples"}
        stages = {"unmasking_stages": [{"type": "diffusion"}]} if name == "diffusion" else {}
        producer(
            config("char_diffusion", tokenizer=masking_tokenizer, block_size=32, teacher=teacher, **stages)
        )
    else:
        producer(source(name))
    batch, losses = (data := consumer()).get_batch(), []
    for meta, weight in [(data.meta | {"stream": {}}, 0), (data.meta, 1), (data.meta, 0)]:
        torch.manual_seed(0)
        task = build_task(meta, with_preset({"hard_weight": weight, "context": 4}, None, on_cuda=False))
        losses.append(task(task.prepare(batch)).item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert losses[0] != pytest.approx(losses[2], rel=0.01)


def test_dpo_starts_at_log_2_and_learns_the_preference(cli, command, chat_model, tmp_path):
    options = [f"--set={key}={chat_model}" for key in ("tokenizer", "teacher.model")]
    cli("produce", "chat_dpo", *options)
    steps = ["--set=train.learning_rate=0.003", "--set=train.log_every=1"]
    assert "Sample:" in cli("train", "chat_dpo", *options, *steps, "--out=out").succeeds()
    first, *_, last = metrics(tmp_path / "out")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)  # Though the model has dropout.
    assert (last["val_loss"] < 0.6, last["val_accuracy"]) == (True, 1)
    said = command(sys.executable, ROOT / "examples/train_lora.py", "30").succeeds()
    assert float(said.rpartition("'eval_loss': ")[2].split(",")[0].strip("'")) < math.log(2) - 1e-4
    assert (tmp_path / "out/lora/adapter_model.safetensors").exists()
