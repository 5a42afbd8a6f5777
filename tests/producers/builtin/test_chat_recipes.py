"""Chats packed afresh, split by reply, and masked for diffusion."""

from collections import Counter

import pytest
import torch
from chats import END, chat
from corpora import json_lines, texts, write
from support import TESTS, plain, provider_for, rows_of
from teachers import items_in, write_chats

from batchspool.producers import ConfigError


def epochs_of(provider, epochs):
    """Return each epoch's rows, each as a sorted tuple of its chats."""
    count = provider.own_meta["rows_per_epoch"]["train"]
    rows = rows_of(provider, -(-count * epochs // provider.config.rows_per_file))
    found = [[] for _ in rows["labels"]]
    for row, item in items_in(rows):
        if (rows["labels"][row, item] >= 0).any():
            found[row].append(tuple(rows["labels"][row, item].tolist()))
    return [[tuple(sorted(row)) for row in found[count * n :][:count]] for n in range(epochs)]


@pytest.mark.parametrize(("count", "packing"), [(30, "best_fit"), (30, "greedy"), (1500, "best_fit")])
def test_repacking_keeps_every_chat_and_the_row_count_and_changes_the_neighbours(
    prepared, tmp_path, count, packing
):
    settings = {"packing": packing, "block_size": 200, "batch_size": 16}
    path = write_chats(tmp_path / "many.jsonl", count)
    fixed, provider = prepared(path, **settings), prepared(path, **settings, repack=True)
    (wanted, again), epochs = epochs_of(fixed, 2), epochs_of(provider, 3)
    assert sorted(wanted) == sorted(again)
    assert provider.own_meta["rows_per_epoch"] == fixed.own_meta["rows_per_epoch"]
    for rows in epochs:
        assert Counter(own for row in rows for own in row) == Counter(own for row in wanted for own in row)
    assert len({*epochs[1]} & {*epochs[2]}) <= len(wanted) * (0.3 if count == 30 else 0.05)
    small = prepared(path, **settings | {"batch_size": 2}, repack=True)
    assert plain(rows_of(small, 16)) == plain(rows_of(provider, 2))
    assert plain(provider.batch("val", 0)) == plain(fixed.batch("val", 0))
    assert list(map(len, provider.origins("train", 0)))[: len(wanted)] == list(map(len, epochs[0][:16]))


def test_preference_pairs_stay_together_when_repacked(chat_model):
    settings = {"corpus": "example_preferences", "tokenizer": chat_model, "block_size": 900}
    pairs = []
    for repack in (False, True):
        rows = rows_of(provider_for("chat_dpo", repack=repack, **settings), 4)
        sides = [rows["labels"][row, item] for row, item in items_in(rows)]
        sides = [tuple(side.tolist()) for side in sides if (side >= 0).any()]
        assert len(sides) == 2 * rows["pairs"].sum()
        pairs.append({*zip(sides[::2], sides[1::2], strict=True)})
    assert pairs[0] == pairs[1]


def test_each_reply_is_trained_with_its_reasoning_and_without_the_earlier(prepared, tokenizer):
    record = chat("Q1", "A1", "Q2", "A2", "Q3")
    for number in (1, 2):
        record["messages"][2 * number - 1]["reasoning_content"] = f"R{number}"
    template = TESTS / "chat_cases/last_reasoning.jinja"
    provider = prepared([record], train_on="each", chat_template=template)
    batch, report = provider.batch("train", 0), provider.own_meta["preparation"]
    labelled = [tokenizer.decode(row[row >= 0]) for row in batch["labels"]]
    assert sorted(labelled) == [f"<think>R{n}</think>A{n}{END}" for n in (1, 2)]
    assert sorted(tokenizer.decode(row).count("<think>") for row in batch["input_ids"]) == [1, 1]
    assert (provider.own_meta["rows_per_epoch"]["train"], report["earlier_reasoning"]) == (2, 0)


def test_a_split_chat_stays_in_one_split_and_loses_only_replies_that_do_not_fit(
    chat_model, tmp_path, tokenizer
):
    records = [chat(f"Q{n}", f"<{n}>", "And?", f"<{n}>", "x " * 90, "lost")["messages"] for n in range(60)]
    corpus = write(tmp_path, {"a.jsonl": json_lines(records, "messages")}) / "a.jsonl"
    settings = {"corpus": corpus, "tokenizer": chat_model, "train_on": "each", "block_size": 80}
    provider, found = provider_for("chat_sft", val_fraction=0.3, **settings), {}
    for split, count in provider.own_meta["rows_per_epoch"].items():
        labels = rows_of(provider, count, split)["labels"][:count]
        found[split] = Counter(tokenizer.decode(labels[labels >= 0]).split(END)[:-1])
        assert {*found[split].values()} == {2}
    assert sorted([*found["train"], *found["val"]]) == sorted(f"<{n}>" for n in range(60))
    assert provider.own_meta["preparation"]["too_long"] == 60


def test_diffusion_masks_the_reply_and_its_padding_and_never_the_prompt(chat_model, tmp_path, tokenizer):
    words = [text.strip() for text in texts(8, longest=30)]
    chats = [chat(*words[:2]), chat(*words[2:7])]
    corpus = (
        write(tmp_path, {"a.jsonl": json_lines([c["messages"] for c in chats], "messages")}) / "a.jsonl"
    )
    settings = {"corpus": corpus, "tokenizer": chat_model, "val_fraction": 0, "block_size": 200}
    provider = provider_for("chat_diffusion", batch_size=60, strata=60, **settings)
    rows, mask, wanted = rows_of(provider), provider.own_meta["mask_token_id"], {}
    for messages in (chats[0]["messages"], chats[1]["messages"][:2], chats[1]["messages"][:4]):
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        ids = tokenizer.apply_chat_template(messages, return_dict=False)[:-1]  # Without its last newline.
        wanted[*ids, *[tokenizer.eos_token_id] * (200 - len(ids))] = len(prompt)
    assert torch.equal(rows["x"] == mask, rows["y"] >= 0)
    clean = torch.where(rows["y"] >= 0, rows["y"], rows["x"])
    prompts = torch.tensor([wanted[tuple(row)] for row in clean.tolist()])
    assert torch.equal(rows["reply_length"], 200 - prompts)
    assert (rows["y"][torch.arange(200) < prompts[:, None]] == -100).all()
    assert ((rows["y"] >= 0).sum(1) / rows["reply_length"] - rows["t"]).abs().max() < 0.2
    assert (rows["y"][:, -1] == tokenizer.eos_token_id).float().mean() == pytest.approx(0.5, abs=0.1)
    assert len({*map(tuple, clean[:3].tolist())}) == 3
    assert plain(rows) == plain(rows_of(provider_for("chat_diffusion", strata=60, **settings), 30))
    with pytest.raises(ConfigError, match="could never learn to end"):
        provider_for("chat_diffusion", mask_token=END, **settings)


def test_report_counts_the_replies_that_validation_takes(chat_model, tmp_path):
    chats = [chat(*(f"{turn} of {n}" for turn in "abcdef"))["messages"] for n in range(20)]
    write(
        tmp_path, {"a.jsonl": json_lines(chats, "messages"), "b.jsonl": json_lines(chats[:5], "messages")}
    )
    files = {"corpus": tmp_path / "a.jsonl", "val_corpus": tmp_path / "b.jsonl"}
    meta = provider_for("chat_diffusion", tokenizer=chat_model, block_size=200, **files).own_meta
    assert meta["rows_per_epoch"] == {"train": 45, "val": 15}
    assert (meta["preparation"]["kept"], meta["preparation"]["in_validation"]) == (60, 15)
