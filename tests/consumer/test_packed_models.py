"""`call_model`: for every architecture, packed equals unpacked, or the model is refused."""

from itertools import pairwise

import pytest
import torch
import transformers
from tiny_models import CAUSAL, ENCODERS, EXPERTS, tiny
from torch.nn import functional as F
from transformers import modeling_flash_attention_utils as flash

from batchspool.consumer import call_model, model_inputs
from batchspool.producers import ConfigError

ROWS = [[7, 3, 14], [17, 2, 5], [24]]


def both_ways(rows=ROWS):
    """Return the same items packed and padded."""
    lengths = [length for row in rows for length in row]
    ids = torch.randint(1, 50, (sum(lengths),), generator=torch.Generator().manual_seed(0))
    flat = {"input_ids": ids, "position_ids": torch.cat([torch.arange(length) for length in lengths])}
    flat["labels"] = ids.masked_fill(flat["position_ids"] == 0, -100)

    def pad(values, filler):
        return torch.nn.utils.rnn.pad_sequence(values.split(lengths), True, filler)

    padded = {"input_ids": pad(ids, 0), "labels": pad(flat["labels"], -100)}
    padded["attention_mask"] = pad(torch.ones_like(ids), 0)
    return {name: field.view(len(rows), -1) for name, field in flat.items()}, padded


def outcome(model, batch):
    """Return the items' logits, the loss and its gradients."""
    output = call_model(model, batch)
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    gradients = torch.autograd.grad(output.loss, list(model.parameters()), materialize_grads=True)
    return output.logits[real], output.loss, gradients


def assert_same(one, other):
    torch.testing.assert_close(one, other, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", CAUSAL | ENCODERS)
def test_packed_equals_unpacked_in_either_direction_and_with_local_attention(kind, attention):
    model, (packed, padded) = tiny(kind, attention), both_ways()
    wanted = outcome(model, padded)
    leaking = model(**packed, attention_mask=torch.ones_like(packed["input_ids"]))
    assert abs(leaking.loss - wanted[1]) > 1e-4, "the plain call leaks, so this test can fail"
    assert_same(outcome(model, packed), wanted)


def dense(q, k, v, causal=False, softmax_scale=None, window_size=(-1, -1), dropout_p=0.0):
    """What `flash_attn_func` computes, on (rows, T, heads, size)."""
    visible, (left, right) = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool), window_size
    visible = visible.triu(-left) if left >= 0 else visible
    visible = visible.tril() if causal else visible.tril(right) if right >= 0 else visible
    heads_first = (part.transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, visible, scale=softmax_scale).transpose(1, 2)


def varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    causal=False,
    softmax_scale=None,
    window_size=(-1, -1),
    dropout_p=0.0,
):
    """What `flash_attn_varlen_func` computes, on (tokens, heads, size)."""
    assert (cu_seqlens_q.dtype, cu_seqlens_q[0], cu_seqlens_q[-1]) == (torch.int32, 0, len(q))
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
    items = ((part[None, a:b] for part in (q, k, v)) for a, b in pairwise(cu_seqlens_q))
    return torch.cat([dense(*item, causal, softmax_scale, window_size)[0] for item in items])


@pytest.fixture
def with_flash(monkeypatch):
    """Switch a model to transformers' flash attention path. Only its two kernels are replaced."""
    kernels = (dense, varlen, None, flash._pad_input, flash._unpad_input)
    monkeypatch.setattr(flash, "_lazy_imports", lambda *arguments, **options: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)

    def switch(model):
        model.config._attn_implementation = "flash_attention_2"
        return model

    return switch


@pytest.mark.parametrize("kind", ["llama", "opt", "mistral", "mixtral", "modernbert"])
def test_flash_attention_keeps_items_apart_in_one_row_and_in_several(with_flash, kind):
    reference, model = tiny(kind, "eager"), with_flash(tiny(kind))
    for rows in (ROWS[:1], ROWS):
        packed, padded = both_ways(rows)
        wanted = outcome(reference, padded)
        assert_same(outcome(model, packed), wanted)
    assert abs(model(**packed, use_cache=False).loss - wanted[1]) > 1e-4, "position_ids alone leak"


def test_flash_arguments_are_those_of_transformers_own_collator(with_flash):
    packed, padded = both_ways()
    items = [{"input_ids": ids[ids > 0].tolist()} for ids in padded["input_ids"]]
    wanted = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(items)
    found = model_inputs(with_flash(tiny("llama")), packed)
    for key in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"):
        assert type(found[key]) is type(wanted[key])
        torch.testing.assert_close(found[key], wanted[key])


def test_model_that_loses_the_flash_arguments_is_refused_at_the_shape_where_it_leaks(with_flash):
    model = with_flash(tiny("llama"))
    model.model.register_forward_pre_hook(
        lambda module, args, given: (args, given | {"cu_seq_lens_q": None}), with_kwargs=True
    )
    assert call_model(model, both_ways(ROWS[:1])[0]).loss > 0
    with pytest.raises(ConfigError, match="one item changes the outputs for another"):
        call_model(model, both_ways()[0])


@pytest.mark.parametrize("seed", range(6))
def test_rounding_among_experts_is_not_taken_for_a_leak(seed):
    model, (packed, padded) = tiny("mixtral", seed=seed, initializer_range=0.02).bfloat16(), both_ways()
    wanted = call_model(model, padded).loss

    def round_by_load(module, arguments, output):  # As kernels do that are chosen by an expert's load.
        return output * (1 + int(arguments[1].sum()) % 7 / 16)

    with model.model.layers[0].mlp.experts.register_forward_hook(round_by_load):
        model_inputs(model, packed)
    assert call_model(model, packed).loss.item() == pytest.approx(wanted.item(), abs=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mamba", {}),
        ("lfm2", {"full_attn_idxs": [1]}),
        ("minimax", EXPERTS),
        ("roberta", {"is_decoder": True, "initializer_range": 0.02}),
        ("blenderbot-small", {"decoder_layers": 1, "decoder_attention_heads": 4}),
    ],
)
def test_model_that_cannot_keep_items_apart_is_refused_and_left_as_it_was(kind, options, dtype):
    model, (packed, padded) = tiny(kind, **options).to(dtype), both_ways()
    before = call_model(model, padded).loss
    with pytest.raises(ConfigError, match='packing = "none"'):
        call_model(model.train(), packed)
    assert model.training
    assert call_model(model.eval(), padded).loss == before
