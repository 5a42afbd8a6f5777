"""`char_diffusion` for encoders: exact epochs, wrapped rows, whole words, and a mask of one's choice."""

from collections import Counter

import numpy as np
import pytest
import torch
from corpora import json_lines, texts, write
from small_tokenizers import ENGLISH, changed, load
from support import ROOT, plain, provider_for, rows_of

from batchspool.consumer import TextCodec
from batchspool.producers import ConfigError, load_config, load_provider, steps, stream_of

WHOLE_WORDS = [{"type": "whole_word", "mask_probability": 0.3}]
EVERY_KIND = [
    *WHOLE_WORDS,
    {"type": "diffusion", "strata": 4},
    {"type": "span", "spans_count": 2},
    {"type": "block_diffusion", "block_length": 5},
    {"type": "sticky", "target_masked_ratio": 0.4, "p1_probability": 0.1, "p2_probability": 0.5},
]


@pytest.fixture
def bert(tmp_path, tokenizers):
    return changed(tokenizers["wordpiece"], tmp_path, special=["[CLS]"], wrapping="[CLS] $A [SEP]")


@pytest.fixture
def masked(tmp_path, bert):
    corpus = write(tmp_path, {"a.jsonl": json_lines(texts(40))}) / "a.jsonl"
    usual = {"corpus": corpus, "tokenizer": bert, "block_size": 32, "batch_size": 16, "order": "epochs"}
    return lambda **settings: provider_for("char_diffusion", **usual | settings)


def originals(rows):
    return torch.where(rows["y"] < 0, rows["x"], rows["y"])


@pytest.mark.parametrize("by_line", [False, True])
@pytest.mark.parametrize("wraps", [False, True])
def test_each_token_is_in_one_row_an_epoch_with_fresh_masks(masked, bert, monkeypatch, by_line, wraps):
    monkeypatch.setattr(steps.windows, "PIECES_AT_ONCE", 70)
    provider, backend = masked(align_to_lines=by_line, add_special_tokens=wraps), load(bert)
    text, count = provider.text_of("train"), provider.own_meta["rows_per_epoch"]["train"]
    rows, epochs = rows_of(provider, -(-count // 32)), [{}, {}]
    ends = [text.tokens[: stop - 1].tolist() for stop in text.documents[1:]]
    for n, (row, y, length) in enumerate(
        zip(originals(rows), rows["y"], rows["length"].tolist(), strict=True)
    ):
        assert (y[length:] == -100).all()
        assert (row[length:] == backend.token_to_id("[PAD]")).all()
        if wraps:
            assert row[[0, length - 1]].tolist() == backend.encode("").ids
            assert y[[0, length - 1]].tolist() == [-100, -100]
        own = row[wraps : length - wraps].tolist()
        if wraps and by_line:  # A row that ends a document has one [SEP], which serves for both.
            assert own[-1:] != [row[length - 1]]
            own += [int(row[length - 1])] * any(own == end[len(end) - len(own) :] for end in ends)
        if n < 2 * count:
            epochs[n // count].setdefault(tuple(own), []).append(y.tolist())
    for epoch in epochs:
        assert Counter(n for row, own in epoch.items() for n in row * len(own)) == Counter(
            text.tokens.tolist()
        )
    assert sum(epochs[0][row] != epochs[1][row] for row in epochs[0]) > 0.8 * count
    cuts, start = steps.short_lines(text.lines, 32 - 2 * wraps).tolist() if by_line else None, 0
    while start < len(text):  # The rows tile the text, each from a line's start if they are aligned.
        fits = (row for row in epochs[0] if row == tuple(text.tokens[start : start + len(row)].tolist()))
        start += len(max(fits, key=len))
        assert not by_line or start in cuts


def test_wrapping_is_never_masked_but_the_end_of_a_document_is(masked):
    rows = rows_of(masked(add_special_tokens=True, unmasking_stages=[{"type": "diffusion"}]), 3)
    assert torch.equal(rows["maskable"], rows["length"] - 2)
    assert (rows["y"][:, 0] == -100).all()
    assert (rows["y"].gather(1, rows["length"][:, None] - 1) == -100).all()
    assert (rows["y"] == masked().own_meta["eos_token_id"]).any()


@pytest.mark.parametrize("stages", [[], EVERY_KIND])
def test_epochs_do_not_depend_on_the_sizes(masked, stages):
    settings = {"add_special_tokens": True, "unmasking_stages": stages}
    one, other = masked(**settings), masked(**settings, batch_size=1, batches_per_file=2)
    assert plain(rows_of(one)) == plain(rows_of(other, 32))
    assert one.loaded_stream().fingerprint == other.loaded_stream().fingerprint


def test_users_selector_keeps_the_files_generator_and_its_sizes(masked):
    own = [{"type": f"{ROOT}/examples/whole_words.py:WholeWords"}]
    provider = masked(tokenizer="chars", unmasking_stages=own)
    assert (provider.batch("train", 0)["y"] >= 0).any()
    assert "batch_size" in provider.loaded_stream().settings


def starts_of_words(provider, ids):
    seen = []

    class Spy(steps.WholeWord):
        def select(self, windows, rng):
            seen.append(windows.word_starts[0].tolist())
            return super().select(windows, rng)

    rows = steps.Rows(np.array([ids], np.int32), np.array([len(ids)]))
    steps.select(rows, Spy(), np.random.default_rng(0), provider.corpus.vocabulary)
    return seen[0]


def test_words_are_those_of_wordpiece_and_of_transformers_collator(masked, bert):
    from transformers import DataCollatorForLanguageModeling

    provider, backend = masked(unmasking_stages=WHOLE_WORDS), load(bert)
    whole = backend.encode(ENGLISH[:20_000], add_special_tokens=False)
    assert starts_of_words(provider, whole.ids) == (np.diff(whole.word_ids, prepend=-1) > 0).tolist()
    # The collator goes by spaces alone, so it joins a word to the punctuation beside it.
    letters = backend.encode(" ".join(filter(str.isalpha, ENGLISH[:20_000].split())))
    theirs, _ = DataCollatorForLanguageModeling._calc_word_ids_and_prob_mask(
        np.array([letters.offsets]), np.array([letters.special_tokens_mask])
    )
    assert (
        starts_of_words(provider, letters.ids)[1:-1] == (np.diff(theirs[0, 1:-1], prepend=0) > 0).tolist()
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("byte_level", ["Unzipped", " жизнь", ",", " été", "\n\n", "(", "xq7", ")", " 日", "本"]),
        ("chars", ["Unzipped", " ", "жизнь", ",", " ", "été", "\n\n", "(", "xq7", ")", " ", "日", "本"]),
        ("bytes", ["Unzipped", " ", "жизнь", ",", " ", "été", "\n\n", "(", "xq7", ")", " ", "日", "本"]),
    ],
)
def test_words_in_other_tokenizers(masked, tokenizers, name, words):
    settings = {"alphabet": "".join(words)} if name == "chars" else {}
    provider = masked(tokenizer=tokenizers.get(name, name), **settings)
    ids = (codec := TextCodec(provider.own_meta)).encode("".join(words))
    found = np.split(ids, np.flatnonzero(starts_of_words(provider, ids))[1:])
    assert [codec.decode(word.tolist()) for word in found] == words


@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai-community/gpt2"])
def test_words_in_public_tokenizers_are_nearly_all_their_own(masked, name):
    try:
        provider = masked(tokenizer=name)
    except ConfigError as error:
        pytest.skip(str(error))
    whole = TextCodec(provider.own_meta)._subwords.encode(ENGLISH[:20_000], add_special_tokens=False)
    agrees = np.equal(starts_of_words(provider, whole.ids), np.diff(whole.word_ids, prepend=-1) > 0)
    assert agrees[~np.isin(whole.ids, provider.corpus.vocabulary.special)].mean() > 0.95


def test_a_word_is_picked_whole_at_its_rate(masked, bert):
    rows = rows_of(masked(unmasking_stages=WHOLE_WORDS, add_special_tokens=True), 12)
    backend, picked = load(bert), rows["y"] >= 0
    tokens = [backend.id_to_token(n) for n in range(backend.get_vocab_size())]
    goes_on = torch.tensor([token.startswith("##") for token in tokens])[originals(rows)]
    is_word = torch.tensor([token[0] != "[" or len(token) == 1 for token in tokens])[originals(rows)]
    assert (picked[:, 2:] == picked[:, 1:-1])[goes_on[:, 2:]].all()
    assert picked[is_word & ~goes_on].float().mean() == pytest.approx(0.3, abs=0.02)
    assert picked[goes_on].float().mean() == pytest.approx(0.3, abs=0.03)
    assert not picked[~is_word].any()


@pytest.mark.parametrize("token", ["<|im_start|>", 600])
def test_mask_token_adds_no_id(masked, chat_model, token):
    provider = masked(tokenizer=chat_model, mask_token=token, align_to_lines=True)
    rows, meta = rows_of(provider), provider.own_meta
    assert (meta["vocab_size"], meta["mask_token_id"]) == (602, 600)
    assert (rows["x"][rows["y"] >= 0] == 600).float().mean() == pytest.approx(0.8, abs=0.1)


def test_bad_settings_are_named(masked, chat_model):
    diffusion = {"tokenizer": chat_model, "unmasking_stages": [{"type": "diffusion"}]}
    for settings, message in [
        ({"mask_token": "<mask>"}, "mask_token is '<mask>', which is not one token"),
        ({"mask_token": "<|im_end|>", **diffusion}, "could never learn to end"),
        ({"add_special_tokens": True, "block_size": 2}, "no room"),
    ]:
        with pytest.raises(ConfigError, match=message):
            masked(**settings)


def test_changelogs_overrides_give_the_former_bert_mlm(bert):
    former = {"align_to_lines": True, "batch_size": 64, "block_size": 128, "batches_per_file": 100}
    wanted = provider_for("char_diffusion", tokenizer=bert, **former).loaded_stream()
    config = load_config("bert_mlm", [f"tokenizer={bert}", "order=random", "add_special_tokens=false"])
    assert stream_of(config).fingerprint == wanted.fingerprint


def test_span_corruption_example_is_t5s(tmp_path, tokenizers):
    example, names = ROOT / "examples/span_corruption.py", [f"<extra_id_{n}>" for n in range(30)]
    backend = load(path := changed(tokenizers["byte_level"], tmp_path, special=names[::-1]))
    provider = load_provider(load_config(example.with_suffix(".toml"), [f"tokenizer={path}"]))
    rows, sentinels = rows_of(provider), [*map(backend.token_to_id, names[:28])]
    assert len(example.read_text().splitlines()) < 40
    assert (rows["input_ids"].shape[1], rows["labels"].shape[1]) == (512, 114)
    tokens, firsts = provider.tokens_of("train"), []
    windows = {*map(tuple, tokens[: len(tokens) // 568 * 568].reshape(-1, 568).tolist())}
    for x, y in zip(rows["input_ids"].numpy(), rows["labels"].numpy(), strict=True):
        assert x[x >= 600].tolist() == y[y >= 600].tolist() == sentinels
        assert x[-1] == y[-1] == 0
        clean = [part[:-1] for part in np.split(x[:-1], np.flatnonzero(x >= 600)[:-1] + 1)]
        noise = [part[1:] for part in np.split(y[:-1], np.flatnonzero(y >= 600)[1:])]
        assert min(map(len, clean + noise)) > 0
        assert (
            tuple(np.concatenate([p for pair in zip(clean, noise, strict=True) for p in pair])) in windows
        )
        firsts.append(len(noise[0]))
    assert np.mean(firsts) == pytest.approx(85 / 28, abs=0.25)


def test_every_partition_is_as_likely():
    found = Counter(map(tuple, steps.partition(np.random.default_rng(0), 10_000, 6, 3).tolist()))
    assert found.keys() == {(a, b, 6 - a - b) for a in range(1, 5) for b in range(1, 6 - a)}
    assert 900 < min(found.values()) < max(found.values()) < 1100
