import numpy as np
import pytest
import torch
from support import ROOT, provider_for, rows_of

from batchspool.consumer import TextCodec
from batchspool.producers import (
    BatchspoolError,
    CharDiffusion,
    ProviderError,
    Selector,
    load_config,
    load_provider,
)


def restored(rows):
    return torch.where(rows["y"] == -100, rows["x"], rows["y"])


@pytest.mark.parametrize("size", [100, 127, 128, 32_767, 32_768, 40_000])
def test_rows_are_windows_of_their_own_split_at_any_vocabulary_size(tmp_path, size):
    text = "".join(chr(0x10000 + n) for n in range(size))
    (tmp_path / "corpus.txt").write_text(text)
    provider = provider_for("char_diffusion", corpus=tmp_path / "corpus.txt", batches_per_file=1000)
    meta, cut = provider.own_meta, int(0.9 * size)
    assert (meta["vocab_size"], meta["mask_token_id"], meta["itos"][size]) == (size + 1, size, "[MASK]")
    assert meta["stoi"][text[5]] == 5
    for split, (first, last) in {"train": (0, cut - 1), "val": (cut, size - 1)}.items():
        rows = rows_of(provider, split=split)
        windows = restored(rows)
        assert (windows.diff() == 1).all()
        assert first <= windows.min() < windows.max() <= last
        assert size > 128 or (windows.min(), windows.max()) == (first, last)
        assert (rows["y"] != -100).float().mean() == pytest.approx(0.15, abs=0.01)
        assert (rows["x"] == size).float().mean() == pytest.approx(0.12, abs=0.01)
        assert rows["x"].min() >= 0


def test_stages_share_a_file_evenly_with_the_remainder_going_to_the_earliest():
    provider = load_provider(load_config("char_diffusion_complex"))
    rows = rows_of(provider)
    assert rows["stage"].bincount().tolist() == [178] * 7 + [177] * 2
    assert rows_of(provider, split="val")["stage"].bincount().tolist() == [115] * 4 + [114] * 10
    assert 0.07 < (rows["stage"].diff() == 0).float().mean() < 0.15  # Shuffled.
    picked = rows["y"] != -100
    assert set(picked[rows["stage"] == 8].sum(1).tolist()) == {922}
    masked = rows["x"] == provider.own_meta["mask_token_id"]
    assert torch.equal(masked[rows["stage"] == 3], picked[rows["stage"] == 3])
    assert not (masked & ~picked).any()


def test_mdlm_rows_carry_their_rate_and_are_only_ever_masked():
    provider = load_provider(load_config("char_mdlm"))
    rows = rows_of(provider)
    masked = rows["x"] == provider.own_meta["mask_token_id"]
    assert torch.equal(masked, rows["y"] != -100)
    assert (masked.float().mean(1) - rows["t"]).abs().max() < 0.07


@pytest.mark.parametrize(
    "stage",
    [
        {"type": "diffusion"},
        {"type": "random", "max_masked_ratio": 1},
        {"type": "span", "spans_count": 3},
        {"type": "sticky", "target_masked_ratio": 0.5, "p1_probability": 0.1, "p2_probability": 0.1},
    ],
)
def test_unmasking_models_learn_the_end_of_text_like_any_token_and_bert_does_not(
    tmp_path, tokenizers, stage
):
    for n in range(100):
        (tmp_path / f"{n}.txt").write_text(f"the name {n}" + " of the class" * (n % 3))
    stages = [stage, {"type": "fixed", "mask_probability": 0.5}]
    settings = {"corpus": tmp_path, "tokenizer": tokenizers["byte_level"], "block_size": 32}
    provider = provider_for("char_diffusion", **settings, unmasking_stages=stages)
    rows, meta = rows_of(provider, 100), provider.own_meta
    picked, is_end, own = rows["y"] != -100, restored(rows) == meta["eos_token_id"], rows["stage"] == 0
    assert abs(picked[own][is_end[own]].float().mean() - picked[own].float().mean()) < 0.05
    assert not picked[~own][is_end[~own]].any()


def test_curriculum_follows_the_controls_in_train_only():
    provider = load_provider(load_config("char_diffusion_complex", ["use_all_stages_for_training=false"]))
    assert rows_of(provider)["stage"].unique().tolist() == [0]
    assert rows_of(provider, controls={"stage": 3})["stage"].unique().tolist() == [3]
    assert len(rows_of(provider, split="val")["stage"].unique()) == 14
    with pytest.raises(ValueError, match="from 0 to 8"):
        provider.batch("train", 0, {"stage": 9})


def test_a_users_selector_plugs_into_the_built_in_provider():
    provider = load_provider(load_config(ROOT / "examples/whole_words.toml", ["batches_per_file=2"]))
    rows, codec = rows_of(provider), TextCodec(provider.own_meta)
    words = [word for row in rows["x"][rows["stage"] == 0] for word in codec.decode(row.tolist()).split()]
    hidden = [word for word in words if "[MASK]" in word]
    assert len(hidden) / len(words) == pytest.approx(0.1, abs=0.03)
    assert all(not word.replace("[MASK]", "") for word in hidden)


def test_selector_that_picks_with_the_wrong_shape_is_refused():
    class Short(Selector):
        def select(self, windows, rng):
            return np.ones((1, 3), bool)

    with pytest.raises(ProviderError, match="Short.select must pick with a bool array"):
        CharDiffusion(unmasking_stages=[Short()]).batch("train", 0)


STICKY = {"type": "sticky", "target_masked_ratio": 0.5, "p1_probability": 0.1, "p2_probability": 0.1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unmasking_stages": [STICKY, {**STICKY, "p1_probability": 0}]}, "stage 1: p1_probability"),
        ({"unmasking_stages": [{**STICKY, "spans_count": 3}]}, "unknown key 'spans_count'"),
        ({"unmasking_stages": [{"type": "stiky"}]}, "Did you mean 'sticky'"),
        ({"unmasking_stages": [STICKY], "mask_probability": 0.3}, "has no effect"),
        ({"unmasking_stages": [STICKY] * 9}, "cannot hold all 9 stages"),
        ({"mask_probability": 1.5}, "mask_probability: .* less than or equal to 1, not 1.5"),
        ({"mask_probability": float("nan")}, "mask_probability"),
        ({"block_size": 100_000}, "the val split has .* tokens, but block_size = 100,000"),
        ({"batches_per_file": 10**6, "block_size": 4096}, "lower batches_per_file"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(BatchspoolError, match=message):
        provider_for("char_diffusion", **settings)
