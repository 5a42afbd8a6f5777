"""No stream trains on text that it validates on."""

import json
import logging
from itertools import pairwise

import numpy as np
import pytest
from chats import chat
from small_tokenizers import ENGLISH
from support import provider_for, rows_of

from batchspool.consumer import TextCodec
from batchspool.producers import CorpusError

DOCUMENTS = [f"<{n}>{'word ' * (n % 9)}</{n}>" for n in range(60)]


def save(path, documents):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


def documents_of(provider, split):
    text, codec = provider.corpus.splits[split], TextCodec(provider.own_meta)
    return [codec.decode(text.tokens[a:b].tolist()) for a, b in pairwise(text.documents)]


@pytest.mark.parametrize("name", ["causal_lm", "char_diffusion", "fim", "byte_words"])
def test_documents_of_the_val_corpus_are_left_out_of_train_and_counted(tmp_path, name, caplog):
    val, rest = (
        save(tmp_path / "val.jsonl", DOCUMENTS[::4]),
        [d for d in DOCUMENTS if d not in DOCUMENTS[::4]],
    )
    settings = {"val_corpus": val} | ({"align_to_lines": True} if name == "char_diffusion" else {})
    with caplog.at_level(logging.INFO, "batchspool"):
        leaky = provider_for(name, corpus=save(tmp_path / "all.jsonl", DOCUMENTS), **settings)
    clean = provider_for(name, corpus=save(tmp_path / "rest.jsonl", rest), **settings)
    for split in ("train", "val"):
        assert str(rows_of(leaky, 9, split)) == str(rows_of(clean, 9, split))
        assert documents_of(leaky, split) == documents_of(clean, split)
    assert [p.own_meta["left_out_of_train"]["documents"] for p in (leaky, clean)] == [15, 0]
    assert "tokens of 15 documents" in caplog.text


def test_copy_of_the_whole_corpus_is_refused(tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(ENGLISH[:100])
    with pytest.raises(CorpusError, match="all the train text of the corpus is also validation text"):
        provider_for("causal_lm", corpus=tmp_path / "a.txt", val_corpus=tmp_path / "b.txt")


@pytest.mark.parametrize("tokenizer", ["chars", "byte_level"])
@pytest.mark.parametrize("start", [0, 4001, 9000])
def test_stretch_of_one_long_text_is_cut_out_of_train(tmp_path, tokenizers, tokenizer, start):
    text = "".join(f"Line {n} of it.\n" for n in range(1000))[:10_000]
    (tmp_path / "all.txt").write_text(text)
    (tmp_path / "val.txt").write_text(text[start : start + 1000])
    corpora = {"corpus": tmp_path / "all.txt", "val_corpus": tmp_path / "val.txt"}
    provider = provider_for("causal_lm", **corpora, tokenizer=tokenizers.get(tokenizer, tokenizer))
    train = "".join(documents_of(provider, "train"))
    assert len(train) == pytest.approx(9000, abs=8)
    assert train.startswith(text[: max(start - 4, 0)])
    assert train.endswith(text[start + 1004 :])
    assert documents_of(provider, "val") == [text[start : start + 1000]]


def test_several_stretches_and_one_that_only_overlaps_are_cut_out_too(tmp_path):
    ids = np.arange(40_000)
    np.save(tmp_path / "all.npy", ids[:30_000])
    np.save(
        tmp_path / "val.npy", held_out := np.concatenate([ids[1000:4000], ids[9000:12_000], ids[27_000:]])
    )
    corpora = {"corpus": tmp_path / "all.npy", "val_corpus": tmp_path / "val.npy"}
    provider = provider_for("causal_lm", **corpora, vocab_size=len(ids))
    assert provider.tokens_of("train").tolist() == np.setdiff1d(ids, held_out).tolist()


@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_documents_that_equal_or_lie_in_validation_are_left_out(tmp_path, seed):
    rng, licence = np.random.default_rng(seed), ENGLISH[:300]
    texts = ["".join(rng.choice(list("abcdef"), rng.choice([12, 130, 400]))) for _ in range(40)]
    texts = [licence * (len(text) > 200) + text for text in texts]
    val = [*texts[:5], " and ".join(texts[5:15]), licence + "".join(rng.choice(list("xyz"), 99))]
    corpora = {"corpus": save(tmp_path / "a.jsonl", texts), "val_corpus": save(tmp_path / "b.jsonl", val)}
    wanted = [text for text in texts[5:15] if len(text) < 100] + texts[15:]
    assert documents_of(provider_for("fim", **corpora), "train") == wanted


def mixed_text(sources, **each):
    """Return all that a mixture trains on and validates on, as sets of ids."""
    provider = provider_for("mixture", each={"provider": "causal_lm", **each}, sources=sources)
    return provider, *(
        set(rows_of(provider, 200, split)["y"].unique().tolist()) for split in ("train", "val")
    )


@pytest.mark.parametrize("number", range(5))
def test_mixture_of_a_folder_with_any_of_its_files_keeps_the_splits_apart(tmp_path, number):
    for n in range(5):
        np.save(tmp_path / f"{n}.npy", np.arange(100) + 100 * n)
    sources = [{"corpus": tmp_path}, {"corpus": tmp_path / f"{number}.npy"}]
    sources.append(sources[1] | {"val_fraction": 0.3})
    provider, train, val = mixed_text(sources, vocab_size=500)
    assert train & val <= {-100}
    assert len(train | val) > 490
    assert provider.own_meta["left_out_of_train"]["tokens"] > 0


def test_mixture_of_a_folder_with_one_of_its_shards_keeps_the_splits_apart(tmp_path):
    for n in range(3):
        np.save(tmp_path / f"{n}.npy", np.arange(300).reshape(30, 10) + 300 * n)
    sources = [{"corpus": tmp_path}, {"corpus": tmp_path / "1.npy", "val_fraction": 0.3}]
    _, train, val = mixed_text(sources, vocab_size=900)
    assert train & val <= {-100}
    assert len(train | val) > 890


def test_chats_of_the_val_corpus_or_of_another_sources_validation_are_left_out(
    prepared, tmp_path, chat_model
):
    records = [chat(f"Q{n}", f"A{n}") for n in range(30)]
    provider = prepared([*records, chat("Held", "Out")], block_size=40)
    assert provider.own_meta["preparation"]["in_validation"] == 1
    assert provider.own_meta["rows_per_epoch"] == {"train": 30, "val": 1}
    each = {"provider": "chat_sft", "corpus": tmp_path / "chats.jsonl", "tokenizer": chat_model}
    mixed = provider_for(
        "mixture", each=each | {"packing": "none"}, sources=[{}, {"val_fraction": 0.4}], block_size=40
    )
    train, val = (
        set(map(tuple, rows_of(mixed, 10, split)["input_ids"].tolist())) for split in ("train", "val")
    )
    assert not train & val
    assert len(train | val) == 31
