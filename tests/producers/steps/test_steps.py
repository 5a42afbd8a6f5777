"""The public steps as a user puts them together, and subclasses of the built-in providers."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from support import TESTS, TINY_MODEL, config, provider_for, rows_of

from batchspool.cli.inspection.report import inspect_config
from batchspool.producers import (
    CausalLM,
    CharDiffusion,
    CorpusProvider,
    FileRequest,
    FillInTheMiddle,
    ProviderError,
    fingerprint,
    steps,
)
from batchspool.producers.serving.preflight import run_preflight

SMALL = {"batch_size": 2, "block_size": 8, "batches_per_file": 4}
VOCABULARY = steps.Vocabulary(100).with_roles(("mask",))


def request(rows, first_row=0):
    return FileRequest("train", 0, rows, first_row, np.random.default_rng(0), {})


def random_text(rng, width):
    documents = np.cumsum([0, *rng.integers(1, width + 1, rng.integers(1, 40))])
    tokens = rng.integers(100, size=documents[-1], dtype=np.uint8)
    return steps.Text(tokens, documents, VOCABULARY, trainable=rng.random(len(tokens)) < 0.7)


@pytest.mark.parametrize("packing", ["none", "greedy", "best_fit"])
@pytest.mark.parametrize("seed", range(10))
def test_an_epoch_of_packed_rows_holds_each_document_once_and_selects_only_what_may_train(seed, packing):
    text = random_text(rng := np.random.default_rng(seed), 12)
    plan = steps.plan_rows(text, 12, packing)
    rows = steps.pack(text, plan, steps.epoch_order(request(plan.rows, 7 * plan.rows), plan.rows))
    found = [
        (rows.tokens[i, a:b].tolist(), rows.trainable[i, a:b].tolist())
        for i, length in enumerate(rows.lengths)
        for a, b in pairwise([*np.flatnonzero(rows.positions[i, :length] == 0), length])
    ]
    wanted = [
        (text.tokens[a:b].tolist(), text.trainable[a:b].tolist()) for a, b in pairwise(text.documents)
    ]
    assert sorted(found) == sorted(wanted)
    assert packing != "none" or plan.rows == len(wanted)
    chosen = steps.select(rows, steps.Fixed(mask_probability=1), rng, VOCABULARY)
    x, y = steps.corrupt(chosen, rng, VOCABULARY), steps.label(chosen)
    assert np.array_equal(x, np.where(rows.trainable, 100, rows.tokens))
    assert np.array_equal(y, np.where(rows.trainable, rows.tokens, -100))


@pytest.mark.parametrize("seed", range(10))
def test_windows_and_next_tokens_stop_at_the_end_of_the_text(seed):
    text = random_text(np.random.default_rng(seed), 12)
    tokens = text.tokens.tolist()
    rows = steps.cut_windows(text, range(len(tokens) + 1), 5, pad_id=99)
    for start, (x, y) in enumerate(zip(rows.tokens, steps.next_tokens(rows, text), strict=True)):
        assert x.tolist() == [*tokens[start:], *[99] * 5][:5]
        assert y.tolist() == [*tokens[start + 1 :], *[-100] * 5][:5]


def test_misuse_of_a_step_is_named_before_a_kernel_runs():
    text = random_text(rng := np.random.default_rng(0), 12)
    rows, plan = steps.cut_windows(text, [0], 4), steps.plan_rows(text, 12)
    for misuse, message in [
        (lambda: steps.cut_windows(text, [-1], 4), "starts from 0"),
        (lambda: steps.pack(text, plan, [plan.rows]), "row numbers below"),
        (lambda: steps.select(rows, steps.Diffusion(), rng, VOCABULARY, np.ones(1, int)), "from 0 to 0"),
        (lambda: steps.label(rows), "Call `select` first"),
        (lambda: steps.corrupt(rows, rng, steps.Vocabulary(100)), "needs_tokens"),
        (lambda: steps.next_tokens(steps.pack(text, plan, [0]), text), "cut from the text"),
        (lambda: steps.epoch_order(request(1), 0), "at least one item"),
    ]:
        with pytest.raises(ProviderError, match=message):
            misuse()


def test_a_users_steps_give_the_rows_of_the_built_in():
    class Mine(CorpusProvider):
        needs_tokens = ("mask",)

        def sample_file(self, request):
            text = self.text_of(request.split)
            rows = steps.random_windows(text, request, self.config.block_size)
            rows = steps.select(rows, steps.Fixed(mask_probability=0.15), request.rng, text.vocabulary)
            return {
                "x": steps.corrupt(rows, request.rng, text.vocabulary, bert=True),
                "y": steps.label(rows),
            }

    mine, built_in = (rows_of(cls(**SMALL), 3) for cls in (Mine, CharDiffusion))
    assert all(torch.equal(mine[name].long(), built_in[name]) for name in "xy")


@pytest.mark.parametrize("base", [CausalLM, CharDiffusion, FillInTheMiddle])
def test_subclass_gets_the_tokens_that_it_needs_and_may_add_a_field(base):
    class Mine(base):
        needs_tokens = ("sep", "mask")

        def sample_file(self, request):
            return super().sample_file(request) | {
                "weight": request.rng.random((request.rows, 2), np.float32)
            }

    mine, plain = Mine(**SMALL), base(**SMALL)
    ids = mine.corpus.vocabulary.ids
    assert ids.items() > plain.corpus.vocabulary.ids.items()
    assert ids["sep"] < mine.own_meta["vocab_size"]
    meta = run_preflight(mine).meta
    assert meta.batch_schema[-1] == {"name": "weight", "dtype": "float32", "shape": [2]}
    assert meta.stream["batch_size"] == 2
    assert torch.equal(mine.batch("train", 5)["y"], plain.batch("train", 5)["y"])


def test_provider_that_wrongly_claims_to_be_size_independent_is_refused():
    class Mine(CharDiffusion):
        size_independent = True

    with pytest.raises(ProviderError, match="sets size_independent"):
        run_preflight(Mine(**SMALL))


def test_mixture_keeps_bfloat16_fields():
    each = {"provider": f"{TESTS / 'providers.py'}:Epochal"}
    rows = rows_of(provider_for("mixture", each=each, sources=[{}, {"count": 500}]), 5)
    assert rows["half"].dtype == torch.bfloat16
    assert torch.equal(rows["half"][:, 0].long(), rows["row"])


def test_fields_of_any_name_are_trained_on_and_inspected_by_their_roles(finished, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from batchspool.producers import CausalLM\n"
        "class Mine(CausalLM):\n"
        "    def build_meta(self):\n"
        "        roles = {'source_ids': 'inputs', 'target_ids': 'labels'}\n"
        "        return super().build_meta() | {'batch_schema': [], 'field_roles': roles}\n"
        "    def sample_file(self, request):\n"
        "        x, y = super().sample_file(request).values()\n"
        "        return {'source_ids': x, 'target_ids': y, 'length': x[:, 0] * 0}\n"
    )
    options = ["--set=provider=mine.py:Mine", "--set=block_size=8", "--set=train.max_steps=1"]
    assert "val_loss" in finished("run", "causal_lm", *options, *TINY_MODEL)
    mine, built_in = (
        inspect_config(config(name), "train", 0, {}, 2).rows
        for name in (f"{tmp_path}/mine.py:Mine", "causal_lm")
    )
    assert list(mine.values()) == list(built_in.values())


@pytest.mark.parametrize(("file", "counts"), [("serving/loop.py", False), ("steps/order.py", True)])
def test_only_code_that_makes_rows_discards_queue_files(tmp_path, monkeypatch, file, counts):
    monkeypatch.setattr(fingerprint, "PACKAGE", tmp_path)
    for path in (tmp_path / "common/kernels.py", edited := tmp_path / "producers" / file):
        path.parent.mkdir(parents=True)
        path.touch()
    before = fingerprint._own_code.__wrapped__()
    edited.write_text("# A comment.")
    assert (fingerprint._own_code.__wrapped__() != before) == counts
