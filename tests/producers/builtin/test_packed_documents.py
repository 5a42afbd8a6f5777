"""`causal_lm` with `packing = "best_fit"`, and the choice of a separator."""

import logging
import tracemalloc
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from corpora import json_lines, texts, write
from small_tokenizers import changed, load
from support import provider_for, rows_of
from tiny_models import tiny

from batchspool.consumer import call_model
from batchspool.producers import ConfigError, steps

WIDTH = 48


def packed(tmp_path, documents, **settings):
    corpus = write(tmp_path, {"a.jsonl": json_lines(documents)}) / "a.jsonl"
    usual = {"tokenizer": "bytes", "packing": "best_fit", "val_fraction": 0, "block_size": WIDTH}
    return provider_for("causal_lm", corpus=corpus, batch_size=16, **usual | settings)


def epoch(provider, number=0):
    count = provider.own_meta["rows_per_epoch"]["train"]
    rows = rows_of(provider, -(-count * (number + 1) // 64))
    return {name: field[count * number :][:count] for name, field in rows.items()}


def pieces_in(rows):
    """Return each row's (inputs, labels) pieces, without its padding."""
    found = []
    for x, y, positions in zip(*(rows[name].tolist() for name in ("x", "y", "position_ids")), strict=True):
        spans = list(pairwise([*(n for n, position in enumerate(positions) if not position), len(x)]))
        assert positions == [n for a, b in spans for n in range(b - a)]
        found.append([(tuple(x[a:b]), tuple(y[a:b])) for a, b in spans if any(x[a:b]) or max(y[a:b]) >= 0])
    return found


@pytest.mark.parametrize("at_once", [3, 50, 2**20])
def test_every_epoch_has_each_piece_once_and_no_target_crosses_a_document(
    tmp_path, monkeypatch, as_if_large, at_once
):
    monkeypatch.setattr(steps.windows, "PIECES_AT_ONCE", at_once)
    documents = [*texts(150, longest=90), "a" * (WIDTH - 1), "b" * WIDTH, "c" * (9 * WIDTH - 1), "d"]
    wanted, provider = Counter(), packed(tmp_path, documents)
    for ids in ([*text.removesuffix("\n").encode(), 10] for text in documents):
        labels = [*ids[1:], -100]
        starts = range(0, len(ids), WIDTH)
        wanted.update((tuple(ids[n : n + WIDTH]), tuple(labels[n : n + WIDTH])) for n in starts)
    first, second = (pieces_in(epoch(provider, number)) for number in (0, 1))
    assert Counter(piece for row in first for piece in row) == wanted
    assert first != second
    assert sorted(first) == sorted(second)
    for row, origins in zip(first[:16], provider.origins("train", 0), strict=True):
        sources = [documents[own["record"] - 1].encode() + b"\n" for own in origins]
        assert all(any(bytes(x) in source for source in sources) for x, _ in row)
        assert len(origins) == len(row)


@pytest.mark.parametrize("seed", range(3))
def test_rows_are_those_of_trl_up_to_ties(tmp_path, seed):
    import datasets
    from trl import pack_dataset

    documents = [text.rstrip("\n") for text in texts(300, seed, 150)]
    data = datasets.Dataset.from_dict({"input_ids": [[*text.encode(), 10] for text in documents]})
    theirs = [
        [tuple(piece.tolist()) for piece in torch.tensor(row["input_ids"]).split(row["seq_lengths"])]
        for row in pack_dataset(data, WIDTH, "bfd_split")
    ]
    ours = [[x for x, _ in row] for row in pieces_in(epoch(packed(tmp_path, documents)))]
    assert sorted(x for row in ours for x in row) == sorted(x for row in theirs for x in row)
    assert sorted(sum(map(len, row)) for row in ours) == sorted(sum(map(len, row)) for row in theirs)


def test_batch_is_what_the_flattening_collator_makes_and_a_model_sees_each_piece_alone(tmp_path):
    from transformers import DataCollatorWithFlattening

    batch = packed(tmp_path, texts(80, longest=25), block_size=96).batch("train", 0)
    model, total = tiny("llama", vocab_size=256), 0
    for row, pieces in enumerate(pieces_in(batch)):
        theirs = DataCollatorWithFlattening()([{"input_ids": list(x)} for x, _ in pieces])
        size = theirs["input_ids"].shape[1]
        assert batch["x"][row, :size].tolist() == theirs["input_ids"][0].tolist()
        assert batch["position_ids"][row, :size].tolist() == theirs["position_ids"][0].tolist()
        assert batch["y"][row, :size].tolist() == [*theirs["labels"][0, 1:].tolist(), -100]
        for x, y in pieces:
            logits = model(torch.tensor([x])).logits[0]
            total += torch.nn.functional.cross_entropy(logits, torch.tensor(y), reduction="sum")
    torch.testing.assert_close(call_model(model, batch).loss, total / (batch["y"] >= 0).sum())


def test_planning_holds_only_some_pieces_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(steps.windows, "PIECES_AT_ONCE", 1000)
    monkeypatch.setattr("batchspool.producers.sources.cache.MAPPED_BYTES", 2**16)
    text = packed(tmp_path, ["ab" * 500_000, *texts(3000)], packing="none").text_of("train")
    steps.plan_pieces(text, 1000)  # Which loads the kernels.
    tracemalloc.start()
    plan = steps.plan_pieces(text, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.offsets[-1] == len(text)
    assert peak < plan.offsets.nbytes / 2


def test_a_text_of_ones_own_can_be_packed():
    text = steps.Text(np.arange(1, 11), np.array([0, 6, 7, 10]), steps.Vocabulary(11))
    plan = steps.plan_pieces(text, 4)
    rows, labels = steps.causal_pack(text, plan, range(plan.rows))
    assert rows.tokens.tolist() == [[1, 2, 3, 4], [8, 9, 10, 7], [5, 6, 0, 0]]
    assert labels.tolist() == [[2, 3, 4, 5], [9, 10, -100, -100], [6, -100, -100, -100]]


@pytest.mark.parametrize(
    ("tokenizer", "separator", "end"),
    [
        ("chat", None, "<|im_end|>"),
        ("chat", "<|endoftext|>", "<|endoftext|>"),
        ("chat", 0, "<|endoftext|>"),
        ("chat", "\n", "\n"),
        ("chat", "", ""),
        ("bytes", "|", "|"),
        ("chars", "§", "§"),
    ],
)
def test_separator_ends_each_document(tmp_path, chat_model, caplog, tokenizer, separator, end):
    from batchspool.consumer import TextCodec

    caplog.set_level(logging.INFO)
    tokenizer = chat_model if tokenizer == "chat" else tokenizer
    provider = packed(tmp_path, ["one", "two", "six"], tokenizer=tokenizer, separator=separator)
    assert TextCodec(provider.own_meta).decode(provider.tokens_of("train").tolist()) == end.join(
        ["one", "two", "six", ""]
    )
    assert ('set separator = "<|endoftext|>"' in caplog.text) == (separator is None)


def test_separator_finds_the_documents_of_a_bare_token_file(tmp_path):
    np.array([1, 2, 9, 3, 9, 4, 5, 6, 9], np.uint16).tofile(tmp_path / "a.bin")
    settings = {"vocab_size": 10, "separator": 9, "packing": "best_fit", "val_fraction": 0, "block_size": 5}
    rows = epoch(provider_for("causal_lm", corpus=tmp_path / "a.bin", **settings))
    assert sorted(rows["x"].tolist()) == [[1, 2, 9, 3, 9], [4, 5, 6, 9, 0]]


def test_bad_settings_are_named(tmp_path, tokenizers):
    path = changed(tokenizers["byte_level"], tmp_path, special=["<|x|>"])
    assert len(load(path).encode("<|y|>").ids) > 1
    for settings, message in [
        ({"tokenizer": path, "separator": "<|y|>"}, r"separator is '<\|y\|>'.*include .*'<\|x\|>'"),
        ({"separator": 256}, "separator is 256"),
        ({"drop_last": True}, "drop_last has no effect"),
    ]:
        with pytest.raises(ConfigError, match=message):
            packed(tmp_path, ["one", "two"], **settings)
