"""Fixtures that prepare chats, and show what a model would see of them."""

import json
from itertools import groupby

import pytest
from support import provider_for

END = "<|im_end|>"


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture
def prepared(tmp_path, chat_model):
    """Return a provider that trains on `records`, or on a file."""

    def prepare(records, **settings):
        if isinstance(records, list):
            (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
            records = tmp_path / "chats.jsonl"
        (tmp_path / "val.jsonl").write_text(json.dumps(chat("Held", "Out")))
        corpora = {"corpus": records, "val_corpus": tmp_path / "val.jsonl", "tokenizer": chat_model}
        return provider_for("chat_sft", **{"block_size": 600, "packing": "none", **corpora, **settings})

    return prepare


@pytest.fixture
def seen(prepared, tokenizer):
    """Return one record's text, and its stretches that carry a loss."""

    def look(record, **settings):
        batch = prepared([record] if isinstance(record, dict) else record, **settings).batch("train", 0)
        ids, labels = batch["input_ids"][0], batch["labels"][0]
        assert ((labels == ids) | (labels == -100)).all()
        runs = [list(run) for scored, run in groupby(labels.tolist(), lambda n: n != -100) if scored]
        return tokenizer.decode(ids[batch["attention_mask"][0] == 1]), list(map(tokenizer.decode, runs))

    return look
