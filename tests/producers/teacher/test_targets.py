"""What a teacher stores is what the model says of each item alone."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from support import config, plain, provider_for
from teachers import called_directly, loader_of, make_teacher, targets_of, write_chats

from batchspool.consumer import distillation_loss
from batchspool.producers import ConfigError, ProviderError, load_config, load_provider, stream_of
from batchspool.producers.teacher import targets


@pytest.fixture
def streams(tmp_path, chat_model, masking_tokenizer):
    chats = {"corpus": write_chats(tmp_path / "chats.jsonl"), "tokenizer": chat_model, "block_size": 96}
    text = {"provider": "causal_lm", "tokenizer": chat_model, "block_size": 24}
    masked = {"provider": "char_diffusion", "tokenizer": masking_tokenizer, "block_size": 40}
    other = {"corpus": write_chats(tmp_path / "more.jsonl", 9), "train_on": "last"}
    each = {"provider": "chat_sft", "tokenizer": chat_model}
    return {
        "text": text,
        "documents": text | {"packing": "best_fit", "corpus": "python_paragraphs"},
        "packed": {"provider": "chat_sft", **chats},
        "padded": {"provider": "chat_sft", "packing": "none", **chats},
        "pairs": {"provider": "chat_dpo", **chats, "corpus": "example_preferences", "block_size": 256},
        "mixture": {
            "provider": "mixture",
            "block_size": 96,
            "each": each,
            "sources": [{"corpus": chats["corpus"]}, other],
        },
        "masked": masked,
        "wrapped": masked | {"order": "epochs", "add_special_tokens": True},
        "lines": masked | {"align_to_lines": True},
    }


def taught(stream, model, **teacher):
    return load_provider(config(**stream, batch_size=3, teacher={"model": str(model), **teacher}))


def model_for(kind, stream, tmp_path, **options):
    tokenizer = stream.get("tokenizer") or stream["each"]["tokenizer"]
    folder = make_teacher(kind, tokenizer, tmp_path / kind, **options)
    return folder, loader_of(kind).from_pretrained(folder)


CASES = [("llama", name) for name in ("text", "documents", "packed", "padded", "pairs", "mixture")]
CASES += [("gemma2", "packed"), ("cohere", "text"), ("mamba", "packed"), ("phi3", "packed")]
CASES += [("bert", "masked"), ("bert", "lines"), ("bert", "wrapped"), ("mobilebert", "lines")]


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_stored_targets_equal_a_direct_call_on_unpacked_items(streams, tmp_path, monkeypatch, kind, name):
    monkeypatch.setattr(targets, "CPU_LOGITS", 7000)
    folder, model = model_for(kind, streams[name], tmp_path, padding=7)
    for keep in ("top_k", "samples", "log_probs"):
        options = {} if keep == "log_probs" else {"k": 5}
        provider = taught(streams[name], folder, keep=keep, micro_batch_tokens=100, **options)
        batch, size = provider.batch("train", 5), provider.own_meta["vocab_size"]
        labels, logits = targets_of(batch), called_directly(model, batch)
        scored, stored = labels >= 0, batch["teacher_log_probs"]
        dense = logits[..., : size if keep == "samples" else None].log_softmax(-1)[scored]
        ids = batch.get("teacher_ids", batch.get("teacher_samples", labels[..., None]))[scored]
        assert scored.any()
        assert not stored[~scored].any()
        torch.testing.assert_close(
            stored[scored].float().view(ids.shape), dense.gather(1, ids), atol=1e-3, rtol=1e-3
        )
        if keep == "top_k":
            torch.testing.assert_close(
                dense.gather(1, ids), dense[:, :size].topk(5).values, atol=1e-3, rtol=1e-3
            )


@pytest.mark.parametrize(("kind", "name"), [("llama", "packed"), ("bert", "lines")])
def test_hidden_states_cover_prompts_too(streams, tmp_path, kind, name):
    folder, model = model_for(kind, streams[name], tmp_path)
    batch = taught(streams[name], folder, keep="hidden_states", layers=[1, -1]).batch("train", 2)
    wanted = called_directly(model, batch, lambda out: torch.stack(out.hidden_states[1:], 2))
    stored = batch["teacher_hidden_states"]
    is_stored = stored.flatten(2).any(2)
    assert stored.dtype == torch.bfloat16
    assert is_stored[targets_of(batch) >= 0].all()
    assert is_stored[targets_of(batch) < 0].any()
    torch.testing.assert_close(stored[is_stored].float(), wanted[is_stored], atol=0.01, rtol=0.01)


@pytest.mark.parametrize("name", ["text", "pairs", "mixture", "masked"])
def test_rows_are_those_of_the_stream_without_a_teacher_in_files_of_any_size(streams, tmp_path, name):
    folder, _ = model_for("bert" if name == "masked" else "llama", streams[name], tmp_path)
    alone = load_provider(config(**streams[name], batch_size=3))
    small, large = (taught(streams[name], folder, keep="samples", k=3) for _ in range(2))
    large.file_batches = 3
    for split, index in [("train", 0), ("train", 4), ("val", 5), ("train", 10**9)]:
        one, other, rows = (provider.batch(split, index) for provider in (small, large, alone))
        assert plain({k: one[k] for k in rows}) == plain({k: other[k] for k in rows}) == plain(rows)
        assert (one["teacher_samples"] == other["teacher_samples"]).float().mean() > 0.99
        assert large.origins(split, index) == alone.origins(split, index)


def test_head_runs_only_where_there_is_a_loss_and_on_a_few_positions_at_a_time(
    streams, tmp_path, monkeypatch
):
    provider = taught(
        streams["packed"], model_for("llama", streams["packed"], tmp_path)[0], micro_batch_tokens=96
    )
    monkeypatch.setattr(targets, "CPU_LOGITS", 10 * provider.own_meta["vocab_size"])
    frozen, heads, bodies = provider.teacher._model, [], []
    model, logits = frozen._model, frozen.logits
    frozen.logits = lambda vectors: heads.append(len(vectors)) or logits(vectors)
    model.lm_head.register_forward_hook(lambda _, given, out: heads.append(out.shape[:-1].numel()))
    model.model.embed_tokens.register_forward_hook(lambda _, given, out: bodies.append(given[0].numel()))
    labelled = int((provider.batch("train", 0)["labels"] >= 0).sum())
    assert (max(heads), sum(heads)) == (10, labelled + len(bodies))
    assert len(bodies) > 1
    assert max(bodies) <= 96


@pytest.mark.parametrize(("size", "k"), [(50257, 32), (1024, 4), (5000, 1), (100, 100)])
def test_largest_equals_topk(size, k):
    logits = torch.randn(9, size, generator=torch.Generator().manual_seed(size))
    logits[0, -k:] += 10
    logits[1, :k] += 10
    for own in (logits, logits.T.contiguous().T):
        assert torch.equal(targets._largest(own, k), logits.topk(k).indices)


@pytest.mark.parametrize("size", [5, 64, 128, 700])
def test_draws_invert_the_cumulative_weights(size):
    torch.manual_seed(size)
    weights = torch.randint(4, (9, size)).float().index_fill_(1, torch.tensor([1]), 1)
    draws = torch.cat([torch.rand(9, 500), torch.tensor([[0, 1 - 2**-24]] * 9)], 1)
    wanted = torch.searchsorted(weights.double().cumsum(1), (1 - draws) * weights.double().sum(1, True))
    assert torch.equal(targets._drawn(weights, draws)[0], wanted)


@pytest.mark.parametrize("temperature", [1, 2])
def test_mean_gradient_of_sampled_targets_converges_to_the_dense_one(tmp_path, chat_model, temperature):
    (corpus := tmp_path / "a.txt").write_text("the same few words, again and again and again.")
    stream = {
        "provider": "causal_lm",
        "tokenizer": chat_model,
        "corpus": corpus,
        "val_fraction": 0,
        "block_size": 4,
    }
    folder, model = model_for("llama", stream, tmp_path)
    provider = taught(stream, folder, keep="samples", k=16, temperature=temperature)
    provider.file_batches = 4000
    rows = provider.build_file("train", 0)
    rows = {k: v[(rows["x"] == rows["x"][0]).all(1)] for k, v in rows.items()}
    rows |= {k: rows[k].long() for k in ("x", "y", "teacher_samples")}
    theirs = called_directly(model, {"x": rows["x"][:1]})
    ours = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    scored = rows["y"][:1] >= 0
    dense = (
        torch.nn.functional.kl_div(
            (ours[scored] / temperature).log_softmax(-1),
            (theirs[scored] / temperature).softmax(-1),
            reduction="batchmean",
        )
        * temperature**2
    )
    (wanted,), errors = torch.autograd.grad(dense, ours), []
    for count in (8, 800):
        loss = distillation_loss(ours.expand(count, -1, -1), {k: v[:count] for k, v in rows.items()})
        errors.append((torch.autograd.grad(loss, ours)[0] - wanted).norm() / wanted.norm())
    assert errors[1] < errors[0] / 6  # A hundred times the draws leave a tenth of the error.
    assert loss.item() == pytest.approx(dense.item(), rel=0.02)


def test_weights_count_in_the_fingerprint_and_their_place_and_device_do_not(streams, tmp_path, chat_model):
    one, other = (make_teacher("llama", chat_model, tmp_path / str(n), seed=n) for n in range(2))
    moved = shutil.copytree(one, tmp_path / "moved")

    def named(**teacher):
        return stream_of(config(**streams["text"], teacher=teacher or None)).fingerprint

    assert named(model=one) == named(model=moved, device="cpu", dtype="bfloat16", micro_batch_tokens=9)
    assert len({named(), named(model=one), named(model=other), named(model=one, k=3)}) == 4


def test_model_is_found_beside_the_config(tmp_path, chat_model):
    make_teacher("llama", chat_model, tmp_path / "big")
    text = 'provider = "causal_lm"\ntokenizer = "big"\nblock_size = 8\n[teacher]\nmodel = "big"'
    (tmp_path / "a.toml").write_text(text)
    batch = load_provider(load_config(tmp_path / "a.toml", ["teacher.k=2"])).batch("train", 0)
    assert {k: (v.dtype, v.shape[1:]) for k, v in batch.items() if k.startswith("teacher")} == {
        "teacher_ids": (torch.int64, (8, 2)),
        "teacher_log_probs": (torch.float16, (8, 2)),
        "teacher_log_rest": (torch.float16, (8,)),
    }


def test_teacher_that_would_give_wrong_targets_is_refused(streams, tmp_path, chat_model, masking_tokenizer):
    llama, bert = (
        model_for(k, streams[n], tmp_path)[0] for k, n in [("llama", "text"), ("bert", "masked")]
    )
    headless, bare = (shutil.copytree(bert, tmp_path / name) for name in ("headless", "bare"))
    transformers.AutoModel.from_pretrained(bert).save_pretrained(headless)
    for file in bare.glob("token*"):
        file.unlink()
    text, masked = streams["text"], streams["masked"]
    for stream, model, options, cause in [
        (text, bert, {}, "does not share the stream's vocabulary: id 0 is"),
        (text | {"tokenizer": "chars"}, llama, {}, "does not share"),
        (text | {"tokenizer": "bytes"}, llama, {}, "does not share"),
        (text | {"tokenizer": "chars"}, bare, {}, "the stream has .* ids, and it has"),
        (masked | {"tokenizer": chat_model}, llama, {}, "'an added token' in the stream, and unknown"),
        (text | {"tokenizer": masking_tokenizer}, bert, {}, "sees later tokens"),
        (masked, headless, {}, "it lacks cls.*which would be random"),
        (masked | {"block_size": 600}, bert, {}, "takes up to 512 tokens"),
        (text | {"provider": "fim"}, llama, {}, "a teacher needs rows of token ids"),
        (text, llama, {"k": 10**6}, "the vocabulary has only"),
        (text, llama, {"keep": "hidden_states", "layers": [3]}, "has layers 0 to 2"),
        (text, llama, {"temperature": 2}, "temperature has no effect"),
        (text, llama, {"kep": "samples"}, "Did you mean 'keep'"),
        (text, llama, {"device": "gpu"}, "is not a device"),
        (text, llama, {"device": "cuda:99"}, "was given cuda:99"),
        (text, tmp_path / "missing", {}, "not a folder with a config.json"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            taught(stream, model, **options).batch("train", 0)
    assert taught(masked, bare).batch("train", 0)["teacher_ids"].any()
    assert taught(masked, headless, keep="hidden_states").batch("train", 0)["teacher_hidden_states"].any()
    with pytest.raises(ConfigError, match="belongs at the top"):
        provider_for("mixture", sources=[{"provider": "causal_lm", "teacher": {"model": str(llama)}}])


def test_confident_teacher_has_nothing_to_teach_itself_at_any_temperature(streams, tmp_path):
    folder, model = model_for("llama", streams["text"], tmp_path)
    model.lm_head.weight.data *= 12
    model.save_pretrained(folder)
    batch = taught(streams["text"], folder).batch("train", 0)
    for temperature in (1, 4):
        assert distillation_loss(called_directly(model, batch), batch, temperature=temperature) < 1e-3


def test_overflow_is_an_error(streams, tmp_path):
    folder, model = model_for("llama", streams["text"], tmp_path)
    model.model.layers[0].mlp.down_proj.weight.data *= 1e6
    model.save_pretrained(folder)
    with pytest.raises(ProviderError, match="not finite"):
        taught(streams["text"], folder, dtype="float16").batch("train", 0)


def test_own_provider_keeps_a_setting_called_teacher_or_gains_one(tmp_path, streams):
    assert provider_for("OwnTeacher", teacher="mine").config.teacher == "mine"
    folder, model = model_for("bert", streams["masked"], tmp_path)
    source = config("Renamed", **{k: v for k, v in streams["masked"].items() if k != "provider"})
    size = load_provider(source).own_meta["vocab_size"]
    batch = load_provider(
        replace(source, stream=source.stream | {"teacher": {"model": folder, "k": size}})
    ).batch("train", 0)
    logits = called_directly(model, batch)
    wanted = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
    torch.testing.assert_close(
        distillation_loss(logits, batch, hard_weight=0.5), wanted / 2, atol=1e-4, rtol=1e-4
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("keep", ["top_k", "samples", "log_probs", "hidden_states"])
def test_teacher_on_cuda_agrees_with_the_cpu(streams, tmp_path, keep):
    folder, _ = model_for("gemma2", streams["packed"], tmp_path)
    one, other = (
        taught(streams["packed"], folder, keep=keep, device=d).batch("train", 0) for d in ("cpu", "cuda")
    )
    for name in one:
        assert (
            torch.isclose(one[name].float(), other[name].float(), atol=0.02, rtol=0.02).float().mean()
            > 0.98
        )
