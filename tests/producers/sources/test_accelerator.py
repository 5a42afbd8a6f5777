"""`tokenizers` defines the ids, whatever does the work."""

import sys
import unicodedata

import numpy as np
import pytest
from corpora import batches_of, json_lines, texts, write
from hypothesis import given, settings
from hypothesis import strategies as st
from small_tokenizers import ENGLISH, load
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from batchspool.common.errors import ConfigError
from batchspool.producers.sources import accelerator, hub
from batchspool.producers.sources.tokenizers import Subwords

ODD = [
    *" \n\r\t\x0b\x1c\x85\xa0\u2003\u3000\u200b\ufeff\0'’aSsé\u0301\u0323ﬁſ1٣²中😀\U0010ffff",
    "  ",
    "'ll",
    "'LL",
]
ODD += [
    "<|endoftext|>",
    "<tool>",
    "\u088f",
    "\U00010940",
    "\U00011de0",
    " " * 70,
    "1234",
    "\U00011935\U00011930",
]
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
QWEN += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.fixture(scope="module", params=["gpt2", "composing"])
def subwords(request, tmp_path_factory):
    """GPT-2's own, and one that is made like Qwen's: with NFC, another pattern, and an added token."""
    if request.param == "gpt2":
        try:
            path = hub.tokenizer_path("openai-community/gpt2")
        except ConfigError as error:
            pytest.skip(f"needs a download: {error}")
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.NFC()
        by_byte = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(QWEN), "isolated"), by_byte]
        )
        options = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": by_byte.alphabet()}
        lines = [*ENGLISH[:50_000].splitlines(), *(a + b for a in ODD for b in ODD)]
        tokenizer.train_from_iterator(
            lines, trainers.BpeTrainer(vocab_size=2000, show_progress=False, **options)
        )
        tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
        tokenizer.save(str(path := tmp_path_factory.mktemp("composing") / "tokenizer.json"))
    return Subwords(hub.as_loaded(path)[1])


def assert_same(subwords, texts):
    for text, ours, wanted in zip(
        texts, subwords.accelerator.encode(texts), subwords._reference(texts), strict=True
    ):
        assert ours.tolist() == wanted.tolist(), ascii(text)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.lists(st.sampled_from(ODD) | st.characters(codec="utf-8"), max_size=30).map("".join), max_size=8
    )
)
def test_odd_unicode_gives_the_ids_of_tokenizers(subwords, texts):
    assert_same(subwords, texts)


def test_characters_that_are_new_to_unicode_give_them_too(subwords):
    points = [
        chr(point) for point in [*range(0xD800), *range(0x10000, 0x12000), *range(0x32000, 0x33500, 50)]
    ]
    doubtful = [c for c in points if unicodedata.category(c) in ("Cn", "Mn", "Mc")]
    assert_same(subwords, [f"it{c}'s e\u0301{c}\u0323 {c}{c}9" for c in doubtful])


@pytest.mark.parametrize("kind", ["wordpiece", "prefixing"])
def test_tokenizer_that_it_cannot_load_does_without(tokenizers, kind):
    subwords = Subwords(hub.as_loaded(tokenizers[kind])[1])
    assert subwords.accelerator is None
    assert (
        subwords.encode([ENGLISH[:999]], [0]).tokens.tolist()
        == load(tokenizers[kind]).encode(ENGLISH[:999]).ids
    )


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_batches_are_the_same_if_it_is_missing_or_a_sample_shows_it_wrong(
    tmp_path, tokenizers, monkeypatch, caplog, fault
):
    folder = write(
        tmp_path / "data", {"a.jsonl": json_lines([*texts(50), *(f"tricky {n}" for n in range(999))])}
    )
    wanted, encode = batches_of(folder, tokenizer=tokenizers["byte_level"]), accelerator.Accelerator._encode

    def wrongly(self, texts):
        rows = zip(texts, encode(self, texts), strict=True)
        return [np.sort(row) if "tricky" in text or text.startswith("0.1,") else row for text, row in rows]

    monkeypatch.setenv("BATCHSPOOL_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr("batchspool.producers.sources.documents.BATCH_CHARS", 5000)
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "gigatoken", None)
    else:
        monkeypatch.setattr(accelerator.Accelerator, "_encode", wrongly)
    assert batches_of(folder, tokenizer=tokenizers["byte_level"]) == wanted
    assert ("gigatoken differs" in caplog.text) == (fault == "wrong")
