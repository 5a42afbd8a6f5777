"""The recipes in both trainers: their losses are as defined, they learn, and no model sees its targets."""

import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from corpora import json_lines, write
from small_tokenizers import ENGLISH
from student_run import train
from support import TESTS, config, provider_for, ranks, rows_of
from teachers import called_directly, make_teacher, write_chats
from tiny_models import tiny
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, TrainingArguments

from batchspool.consumer import diffusion_inputs, diffusion_loss, distillation_loss, loss_divisor
from batchspool.consumer.hugging_face import QueueTrainer
from batchspool.producers import ConfigError, load_config, load_provider
from batchspool.producers.serving.preflight import run_preflight
from batchspool.producers.sources import hub
from batchspool.trainer.settings import check_settings
from batchspool.trainer.tasks import build_task

BLOCKS = [{"type": "block_diffusion", "block_length": 4}]
DIFFUSION = [{"type": "diffusion"}]


@pytest.fixture
def sources(tmp_path, chat_model):
    text = {"corpus": "python_paragraphs", "tokenizer": chat_model, "block_size": 30, "val_fraction": 0.002}
    masked = text | {"mask_token": "<|im_start|>", "order": "epochs"}
    chats = {"corpus": write_chats(tmp_path / "a.jsonl"), "block_size": 96, "mask_token": "<|endoftext|>"}
    return {
        "causal": config("causal_lm", **text),
        "packed": config("causal_lm", packing="best_fit", **text),
        "diffusion": config(
            "char_diffusion", unmasking_stages=DIFFUSION, add_special_tokens=True, **masked
        ),
        "blocks": config("char_diffusion", unmasking_stages=BLOCKS, **masked),
        "chats": config("chat_diffusion", tokenizer=chat_model, **chats),
    }


def slow_loss(logits, batch):
    """As the objectives define it, a token at a time."""
    sums, counts = [], []
    for row, labels in enumerate(batch["y"].tolist()):
        t = batch["t"][row].expand(len(labels)) if "t" in batch else [1] * len(labels)
        sums.append(sum(-logits[row, n].log_softmax(0)[y] / t[n] for n, y in enumerate(labels) if y >= 0))
        own = batch.get("maskable", batch.get("length")) if "t" in batch else (batch["y"] >= 0).sum(1)
        counts.append(len(labels) if own is None else own[row])
    if "reply_length" in batch:
        return sum(own / length for own, length in zip(sums, batch["reply_length"], strict=True)) / len(
            sums
        )
    return sum(sums) / sum(counts)


def slow_logits(model, batch):
    """Call a causal model on each item alone, or on each block after the clean text before it."""
    if "t" not in batch:
        return called_directly.__wrapped__(model, batch)
    found = torch.zeros(*batch["x"].shape, model.config.vocab_size)
    clean, size = torch.where(batch["y"] < 0, batch["x"], batch["y"]), 4 if batch["t"].ndim > 1 else 999
    for row, x in enumerate(batch["x"]):
        length = int(batch["length"][row]) if "length" in batch else len(x)
        for start in range(0, length, size):
            ids = torch.cat([clean[row, :start], x[start : min(start + size, length)]])
            blocks = torch.arange(len(ids)) // size
            mask = torch.where(blocks[:, None] >= blocks, 0.0, -1e9)[None, None]
            found[row, start : len(ids)] = model(ids[None], attention_mask=mask).logits[0, start:]
    return found


@pytest.mark.parametrize("name", ["causal", "packed", "diffusion", "blocks", "chats"])
def test_queue_trainer_takes_the_steps_of_the_slow_version(
    sources, chat_model, producer, command, tmp_path, queue, name
):
    producer(sources[name]).serving()
    folder, provider = (
        str(make_teacher("llama", chat_model, tmp_path / "model")),
        load_provider(sources[name]),
    )
    model = AutoModelForCausalLM.from_pretrained(folder)
    for step, rate in enumerate([0.1, 0.05]):
        batch = {key: own[4 * step : 4 * step + 4] for key, own in rows_of(provider).items()}
        slow_loss(slow_logits(model, batch), batch).backward()
        torch.optim.SGD(model.parameters(), rate).step()
        model.zero_grad()
    count = provider.own_meta["rows_per_epoch"]["val"]
    val = {key: own[:count] for key, own in rows_of(provider, -(-count // 8), "val").items()}
    results = [train(folder, str(tmp_path / "one"), 1, 4, queue)]
    if name == "blocks":
        for rank in [
            command(sys.executable, TESTS / "student_run.py", folder, "two", 1, 2, env=e) for e in ranks(2)
        ]:
            rank.succeeds()
        results.append(torch.load(tmp_path / "two.pt"))
    for weights, eval_loss in results:
        torch.testing.assert_close(weights, model.state_dict(), atol=2e-4, rtol=1e-3)
        assert eval_loss == pytest.approx(slow_loss(slow_logits(model, val), val).item(), rel=1e-3)


@pytest.mark.parametrize("name", ["diffusion", "blocks", "chats"])
def test_diffusion_loss_is_as_defined_in_parts_and_with_a_teacher(sources, name):
    batch = rows_of(load_provider(sources[name]))
    logits = torch.randn(*batch["x"].shape, 602, generator=torch.Generator().manual_seed(0))
    wanted = slow_loss(logits, batch)
    torch.testing.assert_close(diffusion_loss(logits, batch), wanted)
    parts = [
        {key: own[rows] for key, own in (batch | {"z": logits}).items()} for rows in (slice(3), slice(3, 8))
    ]
    torch.testing.assert_close(
        sum(diffusion_loss(p["z"], p, divisor=loss_divisor(parts)) for p in parts), wanted
    )
    certain = {"teacher_ids": batch["y"].clamp(min=0)[..., None], "teacher_log_probs": logits[..., :1] * 0}
    torch.testing.assert_close(distillation_loss(logits, batch | certain), wanted)
    with pytest.raises(ConfigError, match="needs a batch with `t`"):
        diffusion_loss(logits, {"y": batch["y"]})


@pytest.mark.parametrize("order", ["random", "epochs"])
def test_strata_spread_t_evenly_over_each_batch_and_leave_it_uniform(order):
    stages = [{"type": "diffusion", "strata": 6}]
    settings = {"batch_size": 6, "batches_per_file": 500, "order": order}
    u = (1 - rows_of(provider_for("char_diffusion", unmasking_stages=stages, **settings))["t"]) / 0.999 * 6
    assert (u.view(-1, 6).floor().clamp(max=5).sort().values == torch.arange(6)).float().mean() > 0.999
    assert (u % 1).view(-1, 6).T.corrcoef().triu(1).abs().max() < 0.2
    mixed = rows_of(provider_for("char_diffusion", unmasking_stages=stages * 2, **settings))
    assert all(abs(mixed["t"][mixed["stage"] == n].mean() - 0.5) < 0.03 for n in (0, 1))


def test_short_pass_has_an_even_spread_of_t_whatever_the_strata():
    stages = [{"type": "diffusion", "strata": 64}]
    t = rows_of(provider_for("char_diffusion", unmasking_stages=stages, batch_size=64), 1, "val")["t"]
    assert all(abs(t[:rows].mean() - 0.5) < 1 / rows + 0.01 for rows in range(2, 65))


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_accumulation_is_exact_for_models_that_ignore_the_count(producer, consumer, tmp_path, kind):
    sizes = {"vocab_size": 32_128, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "bert":
        source, auto = config("char_diffusion", mask_probability=0.5), transformers.AutoModelForMaskedLM
        sizes |= {"intermediate_size": 8, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    else:
        try:
            hub.tokenizer_path("google-t5/t5-small")
        except ConfigError as error:
            pytest.skip(str(error))
        source = load_config(TESTS.parent / "examples/span_corruption.toml", ["block_size=32"])
        auto = transformers.AutoModelForSeq2SeqLM
        sizes |= {"d_ff": 8, "dropout_rate": 0, "decoder_start_token_id": 0}
    producer(source)
    weights = []
    for accumulation in (1, 4):
        torch.manual_seed(0)
        model = auto.from_config(transformers.AutoConfig.for_model(kind, **sizes))
        options = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.5, "save_strategy": "no"}
        options |= {"use_cpu": True, "max_steps": 1, "gradient_accumulation_steps": accumulation}
        data = consumer(batch_size=8 // accumulation)
        QueueTrainer(model, TrainingArguments(str(tmp_path), **options), data=data).train()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)


def test_block_diffusion_takes_no_teacher(sources, chat_model):
    taught = sources["blocks"].stream | {"teacher": {"model": str(chat_model)}}
    with pytest.raises(ConfigError, match="cannot teach block diffusion"):
        load_provider(replace(sources["blocks"], stream=taught))


def test_each_block_is_masked_at_a_rate_of_its_own():
    stages = [{"type": "block_diffusion", "block_length": 200}]
    rows = rows_of(provider_for("char_diffusion", unmasking_stages=stages, block_size=500, batch_size=100))
    rates = []
    for t, y in zip(rows["t"].split(200, 1), rows["y"].split(200, 1), strict=True):
        assert (t == t[:, :1]).all()
        assert ((y >= 0).float().mean(1) - t[:, 0]).abs().mean() < 0.04
        assert t.mean() == pytest.approx(0.5, abs=0.05)
        rates.append(t[:, 0])
    assert torch.stack(rates).corrcoef().triu(1).abs().max() < 0.2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma3_text", "bert", "modernbert"])
def test_a_block_sees_itself_and_clean_earlier_blocks_and_nothing_else(kind, attention):
    model, y = tiny(kind, attention), torch.arange(5, 17)[None]

    def middle(field=None, places=()):
        batch = {"x": torch.full_like(y, 3), "y": y.clone(), "length": torch.tensor([11])}
        batch.get(field, y)[0, list(places)] += 20
        return model(**diffusion_inputs(model, batch, 4)).logits[0, 4:8]

    assert torch.equal(middle(), middle("y", range(4, 12)))
    assert torch.equal(middle(), middle("x", [0, 3, 8, 11]))
    assert not torch.equal(middle()[0], middle("x", [6])[0])
    assert not torch.equal(middle()[0], middle("y", [3])[0])


def test_models_that_cannot_denoise_are_refused(sources, producer, consumer, tmp_path):
    batch = dict.fromkeys("xy", torch.arange(5, 17)[None])
    with pytest.raises(ConfigError, match="cannot be trained by diffusion"):
        diffusion_inputs(tiny("mamba", state_size=4), batch)
    producer(config("char_diffusion", unmasking_stages=DIFFUSION))
    with pytest.raises(ConfigError, match="resize_token_embeddings"):
        QueueTrainer(tiny("bert"), TrainingArguments(str(tmp_path), use_cpu=True), data=consumer())


RECIPES = {
    "packed": ("causal_lm", {"packing": "best_fit"}),
    "spans": ("fim", {"variant": "span", "tokenizer": "chars"}),
    "encoder": ("char_diffusion", {"order": "epochs", "unmasking_stages": [{"type": "whole_word"}]}),
    "diffusion": ("char_diffusion", {"unmasking_stages": [{"type": "diffusion", "strata": 48}]}),
    "blocks": ("char_diffusion", {"unmasking_stages": BLOCKS}),
    "chats": ("chat_diffusion", {"block_size": 48, "batch_size": 16}),
}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_reference_model_learns_english_and_cannot_learn_noise(tmp_path, chat_model, name):
    """Only a leak could take the loss on random letters below their entropy."""
    letters, rng, losses = np.array([*"bcdfgjkqvwxz"]), np.random.default_rng(0), []
    noise = ["".join(rng.choice(letters, 30)) for _ in range(4000)]
    for documents in ([ENGLISH[n : n + 30] for n in range(0, 120_000, 30)], noise):
        provider, settings = RECIPES[name]
        lines = json_lines(documents)
        if name == "chats":
            settings = settings | {"tokenizer": chat_model}
            roles = ("user", "assistant")
            turns = [
                [{"role": r, "content": c} for r, c in zip(roles, ("Go", d), strict=True)]
                for d in documents
            ]
            lines = json_lines(turns, "messages")
        corpus = write(tmp_path / str(len(losses)), {"a.jsonl": lines}) / "a.jsonl"
        provider = provider_for(provider, corpus=corpus, **{"block_size": 24, "batch_size": 48} | settings)
        meta, val = run_preflight(provider).meta.as_dict(), rows_of(provider, 2, "val")
        torch.manual_seed(0)
        task = build_task(meta, check_settings({"layers": 1, "width": 32, "heads": 4}))
        optimizer = torch.optim.AdamW(task.parameters(), 0.01, fused=True)
        for step in range(120 if name == "chats" else 400):
            optimizer.zero_grad()
            task(task.prepare(provider.batch("train", step))).backward()
            optimizer.step()
        # Of text alone, and not where BERT leaves the answer in view.
        is_scored = (val["y"] >= 0) & (val["x"] == meta["mask_token_id"] if name == "encoder" else True)
        if name == "diffusion":  # Where most of a row is masked, there is little to go by.
            is_scored &= val["t"][:, None] < 0.5
        ids = meta.get("stoi") or provider.corpus.vocabulary.ids_by_text
        is_scored &= torch.isin(val["y"], torch.tensor([n for text, n in ids.items() if text.isalpha()]))
        shares = val["y"][val["y"] >= 0].bincount() / (val["y"] >= 0).sum()
        loss = task._losses(task.prepare(val))[is_scored].mean().item()
        losses.append(
            (loss, F.nll_loss(shares.log().expand(is_scored.sum(), -1), val["y"][is_scored]).item())
        )
    (english, by_frequency), (random, _) = losses
    assert english < by_frequency - 0.05
    assert random > math.log(len(letters)) - 0.1
