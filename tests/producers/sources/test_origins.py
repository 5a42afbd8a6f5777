"""From a row back to the files and records that it was made of."""

import gzip
import json
import re

import pytest
from corpora import forms, json_lines, parquet, write
from small_tokenizers import load
from support import cli_options, config, provider_for

from batchspool.consumer import TextCodec
from batchspool.producers import ProviderError


def marked(folder, letter):
    """Write documents that each repeat a character of their own, and return each character's origin."""
    characters = [chr(ord(letter) + n) for n in range(90)]
    documents = [own * (1 + n * 7 % 40) for n, own in enumerate(characters)]
    files = {
        "a.jsonl": b"\n" + json_lines(["", *documents[:40]]),
        "b.jsonl.gz": gzip.compress(json_lines(documents[40:70])),
        "c.parquet": parquet(text=documents[70:89]),
        "d.txt": documents[89] * 99,
    }
    places = [
        ("a.jsonl", range(3, 43)),
        ("b.jsonl.gz", range(1, 31)),
        ("c.parquet", range(1, 20)),
        ("d.txt", [1]),
    ]
    origins = [{"file": str(write(folder, files) / name), "record": n} for name, own in places for n in own]
    return dict(zip(characters, origins, strict=True))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("name", ["causal_lm", "char_diffusion", "fim", "mixture"])
def test_origins_are_the_documents_that_a_row_shows(tmp_path, request, name, is_large):
    if is_large:
        request.getfixturevalue("as_if_large")
    known = marked(tmp_path / "one", "一") | marked(tmp_path / "two", "가")
    settings = {"corpus": tmp_path / "one", "tokenizer": "chars"}
    if name == "mixture":
        sources = [
            settings,
            {"corpus": tmp_path / "two", "val_corpus": tmp_path / "one/c.parquet", "weight": 2},
        ]
        settings = {"each": {"provider": "char_diffusion"}, "sources": sources}
    provider = provider_for(name, **settings, block_size=24, batch_size=16)
    itos = provider.own_meta["itos"]
    for split, index in [("train", 0), ("train", 6), ("train", 10**6), ("val", 3)]:
        batch = provider.batch(split, index)
        for x, y, origins in zip(batch["x"], batch["y"], provider.origins(split, index), strict=True):
            ids = [*x, *y] if name in ("causal_lm", "fim") else y.where(y != -100, x)
            text = [itos.get(int(token)) for token in ids]
            shown = [known[own] for own in dict.fromkeys(text) if own in known]
            # A row may also have no more of a document than its separator, or a gap that hides it.
            assert shown in (origins, origins[1:])
            assert origins


def test_every_form_counts_its_records_from_one(tmp_path, tokenizers, as_if_large):
    documents = [f"<{n}> {'word ' * (n % 9)}" for n in range(1, 400)]
    for name, files in forms(documents, load(tokenizers["byte_level"])).items():
        if len({file.partition(".")[0] for file in files} - {"README"}) == 1:
            folder = write(tmp_path / name, files)
            provider = provider_for(
                "fim", corpus=folder, tokenizer=tokenizers["byte_level"], block_size=64, batch_size=50
            )
            codec = TextCodec(provider.own_meta)
            rows = zip(provider.batch("train", 0)["x"], provider.origins("train", 0), strict=True)
            found = [(re.match(r"<(\d+)>", codec.decode(x[2:].tolist())), origins) for x, origins in rows]
            assert {int(n[1]) - own["record"] for n, (own,) in found if n} == {0}, name


def test_packed_row_names_each_of_its_chats_past_those_that_were_skipped(tmp_path, chat_model, as_if_large):
    lines = [json.dumps({"prompt": f"<{n}>", "completion": "A" * (n % 9 + 1)}) for n in range(1, 201)]
    lines[149] = lines[170] = "{bad"
    path = write(tmp_path, {"a.jsonl": "\n".join(lines)}) / "a.jsonl"
    provider = provider_for(
        "chat_sft", corpus=path, tokenizer=chat_model, block_size=128, bad_records="skip", batch_size=40
    )
    codec = TextCodec(provider.own_meta)
    for row, origins in zip(
        provider.batch("train", 1)["input_ids"], provider.origins("train", 1), strict=True
    ):
        numbers = map(int, re.findall(r"<(\d+)>", codec.decode(row.tolist())))
        assert origins == [{"file": str(path), "record": number} for number in numbers]
    assert provider.own_meta["preparation"]["first_skipped"].startswith(f"{path}, line 150: not valid JSON")


def test_inspect_names_them_and_a_provider_without_a_corpus_says_that_it_cannot(tmp_path, finished):
    marked(tmp_path / "data", "一")
    source = config("byte_words", corpus=tmp_path / "data/a.jsonl", block_size=2)
    first, *others = provider_for(
        **{"name": "byte_words"} | {k: v for k, v in source.stream.items() if k != "provider"}
    ).origins("train", 5)[0]
    output = " ".join(finished("inspect", *cli_options(source), "--batch=5").split())
    assert re.search(rf"row 0, .*?a.jsonl record{'s' * bool(others)} {first['record']}\b", output)
    with pytest.raises(ProviderError, match="cannot say where its rows come from"):
        provider_for("Numbered").origins("train", 0)
