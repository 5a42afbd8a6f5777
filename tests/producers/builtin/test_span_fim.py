"""Span fill in the middle: every row reassembles to its text, and each part is tokenized alone."""

import json
import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from corpora import json_lines, texts, write
from small_tokenizers import changed, load
from support import plain, provider_for, rows_of
from tokenizers import Regex, decoders, normalizers

from batchspool.consumer import TextCodec
from batchspool.producers import ConfigError

RUSSIAN = "Мы стояли в местечке. Жизнь армейского офицера известна. 日本語のテキスト。"


def spans(tmp_path, documents, **settings):
    corpus = write(tmp_path, {"a.jsonl": json_lines(documents)}) / "a.jsonl"
    usual = {"variant": "span", "val_fraction": 0, "block_size": 96, "batch_size": 16}
    return provider_for("fim", corpus=corpus, **usual | settings)


def lines_of(provider, epoch=0):
    """Return each row of an epoch as one list of ids, without its padding."""
    count = provider.rows_in_epoch("train", 0)
    rows, lines = rows_of(provider, -(-count * (epoch + 1) // 64)), []
    for x, y in zip(*(rows[name][count * epoch :][:count].tolist() for name in "xy"), strict=True):
        size = len(y) - y.count(-100)
        assert x[1:size] == y[: max(size - 1, 0)]
        lines.append([x[0], *y[:size]])
    return lines


def taken_apart(line, marks):
    """Yield a row's plain stretches, and the three stretches after the sentinels of each other piece."""
    while marks["prefix"] in line:
        edges = [line.index(marks["prefix"])]
        for part in ("suffix", "middle", "end"):
            edges.append(line.index(marks[part], edges[-1]))
        yield line[: edges[0]]
        yield tuple(line[a + 1 : b] for a, b in pairwise(edges))
        line = line[edges[-1] + 1 :]
    yield line


def reassembled(line, meta):
    parts = taken_apart(line, meta["fim_tokens"])
    ids = [n for p in parts for n in ([*p[0], *p[2], *p[1]] if isinstance(p, tuple) else p)]
    return TextCodec(meta).decode(n for n in ids if n != meta.get("eos_token_id"))


@pytest.fixture
def named(tokenizers, tmp_path):
    prefixing = load(tokenizers["prefixing"])
    prefixing.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    prefixing.save(str(tmp_path / "prefixing.json"))
    return {"byte_level": tokenizers["byte_level"], "prefixing": tmp_path / "prefixing.json"}


@pytest.mark.parametrize("name", ["bytes", "chars", "byte_level", "prefixing"])
def test_every_row_reassembles_to_its_stretch_of_the_text(tmp_path, named, as_if_large, name):
    documents = [*texts(60, longest=500), "a", RUSSIAN * 9]
    if name == "prefixing":  # It knows only these characters.
        documents = [re.sub("[^a-z ]", "", text) or "a" for text in documents]
    settings = {"tokenizer": named.get(name, name)}
    untouched, provider = (spans(tmp_path, documents, fim_rate=rate, **settings) for rate in (0, 0.9))
    meta, codec = provider.own_meta, TextCodec(provider.own_meta)
    wanted = lines_of(untouched)
    assert Counter(n for line in wanted for n in line) == Counter(provider.tokens_of("train").tolist())
    whole = reassembled(provider.tokens_of("train").tolist(), meta)
    lines = lines_of(provider)
    for line, original in zip(lines, wanted, strict=True):
        assert reassembled(line, meta) == reassembled(original, meta)
        assert reassembled(line, meta) in whole
    assert sum(meta["fim_tokens"]["middle"] in line for line in lines) > 0.8 * len(lines)
    assert sum(map(len, lines)) > 0.85 * 96 * len(lines)
    assert {*map(tuple, lines)} != {*map(tuple, lines_of(provider, 1))}
    assert "\ufffd" not in "".join(map(codec.decode, lines))


def test_parts_are_tokenized_apart_and_cut_uniformly_by_characters(tmp_path, tokenizers):
    backend = load(tokenizers["byte_level"])
    provider = spans(tmp_path, ["the été"], tokenizer=tokenizers["byte_level"], fim_rate=0.7, spm_rate=0.25)
    marks, text = provider.own_meta["fim_tokens"], "the été"
    assert marks["end"] == backend.token_to_id("<|endoftext|>")
    wanted = Counter({(*backend.encode(text).ids, marks["end"]): 0.3})
    for a, b in np.sort(np.mgrid[:8, :8].reshape(2, -1).T):
        p, m, s = (backend.encode(part).ids for part in (text[:a], text[a:b], text[b:]))
        wanted[marks["prefix"], *p, marks["suffix"], *s, marks["middle"], *m, marks["end"]] += 0.525 / 64
        wanted[marks["prefix"], marks["suffix"], *s, marks["middle"], *p, *m, marks["end"]] += 0.175 / 64
    rows = rows_of(provider, 100)
    found = Counter((int(x[0]), *y[y >= 0].tolist()) for x, y in zip(rows["x"], rows["y"], strict=True))
    assert found.keys() == wanted.keys()
    chi_square = sum((found[row] - 6400 * p) ** 2 / (6400 * p) for row, p in wanted.items())
    assert chi_square < 1.7 * len(wanted)


@pytest.mark.parametrize(
    "names",
    [
        ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
        ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
        ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
        ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"],
    ],
)
@pytest.mark.parametrize("kind", ["added", "special"])
def test_tokenizers_own_sentinels_are_used_and_text_cannot_spell_them(tmp_path, tokenizers, names, kind):
    path = changed(tokenizers["byte_level"], tmp_path, **{kind: names[::-1]})
    backend, text = load(path), f"x = '{names[0]}{names[2]}'"
    provider = spans(tmp_path, [text], tokenizer=path)
    meta = provider.own_meta
    assert list(meta["fim_tokens"].values()) == [*map(backend.token_to_id, names), 0][:4]
    assert meta["vocab_size"] == backend.get_vocab_size()
    for line in (lines_of(provider, epoch)[0] for epoch in range(12)):
        assert reassembled(line, meta) == text
        assert line[-1] == 0


def test_piece_that_outgrows_its_row_or_changes_when_cut_stays_plain(tmp_path, tokenizers, monkeypatch):
    monkeypatch.setattr("batchspool.producers.steps.spans.GROWTH", -3)
    backend = load(tokenizers["byte_level"])
    backend.normalizer = normalizers.Replace(Regex("^z"), "y")
    backend.save(str(tmp_path / "odd.json"))
    documents = [f"{text} {'az' * 20}" for text in texts(30)]
    plain_rows, provider = (
        spans(tmp_path, documents, tokenizer=tmp_path / "odd.json", fim_rate=rate) for rate in (0, 1)
    )
    lines, meta = lines_of(provider), provider.own_meta
    assert [reassembled(own, meta) for own in lines] == [
        reassembled(own, meta) for own in lines_of(plain_rows)
    ]
    assert 0 < sum(meta["fim_tokens"]["middle"] in line for line in lines) < len(lines)


def test_rows_do_not_depend_on_the_sizes_and_name_their_documents(tmp_path):
    documents = texts(40)
    one, other = spans(tmp_path, documents), spans(tmp_path, documents, batch_size=4, batches_per_file=3)
    assert plain(rows_of(one, 3)) == plain(rows_of(other, 16))
    for line, origins in zip(lines_of(one)[:16], one.origins("train", 0), strict=True):
        sources = "".join(documents[own["record"] - 1].removesuffix("\n") + "\n" for own in origins)
        assert reassembled(line, one.own_meta) in sources


def test_what_cannot_work_is_refused(tmp_path, tokenizers):
    for settings, message in [
        ({"tokenizer": tokenizers["wordpiece"]}, "can spell any part of a text"),
        ({"block_size": 8}, "Set block_size to 11 or more"),
        ({"offset_stride": 1}, "offset_stride has an effect only"),
        ({"variant": "single_gap", "fim_rate": 1}, 'only with variant = "span"'),
    ]:
        with pytest.raises(ConfigError, match=message):
            spans(tmp_path, ["Some words, and then some other words."], **settings)
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": [1, 2, 3]}))
    with pytest.raises(ConfigError, match="needs the text of each token"):
        provider_for("fim", variant="span", corpus=tmp_path / "ids.jsonl", vocab_size=9, block_size=64)


def test_sample_fills_a_span(finished, tmp_path):
    records = [f"{n:03} def add(a, b): return a + b" for n in range(300)]
    write(tmp_path, {"a.jsonl": json_lines(records)})
    options = ["corpus=a.jsonl", "block_size=48", "fim_rate=1", "spm_rate=0", "batch_size=32"]
    options += ["train.layers=2", "train.width=32", "train.max_steps=60", "train.device=cpu"]
    finished("run", "fim_span", *(f"--set={option}" for option in options), "--out=out")
    said = finished("sample", "--prompt=123 def a_b<FILL>: return a + b", "--length=30")
    assert re.fullmatch(r"123 def a_b.*: return a \+ b\n", said, re.DOTALL)
    assert "FIM" not in said
    assert "has '_' in 2 places" in finished("sample", "--prompt=a_b ___ c", "--blank=_", fails=True)
