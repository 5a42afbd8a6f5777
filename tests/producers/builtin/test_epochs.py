"""Exact epochs: the permutation, `causal_lm` and fill in the middle."""

from collections import Counter

import numpy as np
import pytest
import torch
from support import TINY_MODEL, metrics, provider_for, rows_of

from batchspool.consumer import TextCodec
from batchspool.producers import FileRequest
from batchspool.producers.steps import epoch_order


@pytest.mark.parametrize("count", [*range(1, 70, 4), 128, 1000, 65_536, 65_537])
def test_each_epoch_is_a_permutation_of_its_own(count):
    first, second = epoch_order(
        FileRequest("train", 0, 2 * count, count * 10**9, None, {}, 5), count
    ).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(count))
    assert count < 9 or (first != second).any()


@pytest.mark.parametrize("count", [5, 40])
def test_any_item_is_as_likely_as_any_other_to_follow_any(count):
    epochs = epoch_order(FileRequest("train", 0, count * 40_000, 0, None, {}, 1), count).reshape(-1, count)
    pairs = np.bincount(epochs[:, 0] * count + epochs[:, 1], minlength=count**2)
    pairs = pairs.reshape(count, count)[~np.eye(count, dtype=bool)]
    assert ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum() < len(pairs) + 5 * (2 * len(pairs)) ** 0.5


def test_causal_lm_makes_every_token_a_target_once_an_epoch(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(223))
    provider = provider_for("causal_lm", corpus=tmp_path / "a.npy", vocab_size=223)
    rows = rows_of(provider, 10)
    assert provider.own_meta["rows_per_epoch"]["train"] == 25
    scored = rows["y"] != -100
    assert torch.equal(rows["x"][scored] + 1, rows["y"][scored])
    for epoch in rows["y"][:75].view(3, -1):
        assert sorted(epoch[epoch != -100].tolist()) == list(range(1, 200))


@pytest.mark.parametrize("tokens", [223, 224, 230])
def test_drop_last_leaves_no_row_with_a_missing_label(tmp_path, tokens):
    np.save(tmp_path / "a.npy", np.arange(tokens))
    provider = provider_for("causal_lm", corpus=tmp_path / "a.npy", vocab_size=tokens, drop_last=True)
    for split, count in provider.own_meta["rows_per_epoch"].items():
        rows, ids = rows_of(provider, 10, split), provider.tokens_of(split).tolist()
        assert torch.equal(rows["x"] + 1, rows["y"])
        assert count == (len(ids) - 1) // 8
        assert sorted(rows["y"][:count].flatten().tolist()) == ids[1 : 1 + 8 * count]


def fim(folder, documents, **settings):
    folder.mkdir(exist_ok=True)
    for number, document in enumerate(documents):
        (folder / f"{number}.txt").write_text(document)
    (val := folder.with_name("val.txt")).write_text("held out text")
    return provider_for("fim", corpus=folder, val_corpus=val, **settings)


def spelled(provider, count, split="train"):
    """Return the first rows as in the worked examples: (x, y, causal, length)."""
    rows, codec = rows_of(provider, count // 8 + 1, split), TextCodec(provider.own_meta)
    short = {"[MASK]": "M", "[PAD]": "P", "<-100>": "-"}

    def spell(row):
        return " ".join(short.get(text := codec.decode([token]), text.strip("[]")) for token in row)

    fields = (rows[name][:count].tolist() for name in ("x", "y", "causal", "length"))
    return [(spell(x), spell(y), causal, length) for x, y, causal, length in zip(*fields, strict=True)]


@pytest.mark.parametrize(
    ("variant", "row"),
    [
        ("single_gap", ("W0 G0 M b c", "- a - - -", False, 5)),
        ("single_gap", ("W0 G2 a b M", "- - - c -", False, 5)),
        ("single_gap", ("W0 G3 a b c", "- - - - d", False, 5)),
        ("single_gap", ("W0 G4 a b c", "- a b c d", True, 5)),
        ("multi_gap", ("W0 a M c", "- b - -", False, 4)),
        ("multi_gap", ("W0 a b c", "a b c d", True, 4)),
        ("variable", ("W0 G0 M P P", "- a - - -", False, 3)),
    ],
)
def test_worked_examples(tmp_path, variant, row):
    assert row in spelled(
        fim(tmp_path / "c", ["abcd"], variant=variant, block_size=4, offset_stride=0), 100
    )


def slow_epoch(documents, size, offset, variant):
    for document in documents:
        cuts = {0, len(document), *(range(offset, len(document), size) if len(document) >= size else [])}
        for start, stop in zip(sorted(cuts), sorted(cuts)[1:], strict=False):
            w = f"W{min(start // 32, 1)}"
            for n in range(1, stop - start + 1) if variant == "variable" else [stop - start]:
                window, padding = list(document[start : start + n]), size - n
                for gap in [None] if variant == "multi_gap" else [*range(n), None]:
                    header = [w] if variant == "multi_gap" else [w, f"G{size if gap is None else gap}"]
                    x = (
                        header
                        + ["M" if j == gap else c for j, c in enumerate(window)][:-1]
                        + ["P"] * padding
                    )
                    y = header[1:] and ["-"]
                    y += [c if gap in (j, None) else "-" for j, c in enumerate(window)] + ["-"] * padding
                    yield " ".join(x), " ".join(y), gap is None, len(header) + n - 1


@pytest.mark.parametrize("variant", ["single_gap", "multi_gap", "variable"])
@pytest.mark.parametrize("seed", range(6))
def test_every_window_and_gap_appears_exactly_once_an_epoch(tmp_path, variant, seed):
    rng = np.random.default_rng(seed)
    size, stride = int(rng.integers(2, 8)), int(rng.integers(0, 12))
    lengths = [1, size - 1, size, size + 1, 2 * size, *rng.integers(1, 100, 2)]
    documents = ["".join(rng.choice(list("abcdefghij"), length)) for length in lengths]
    settings = {"variant": variant, "block_size": size, "offset_stride": stride, "max_window_token": 1}
    provider = fim(
        tmp_path / "c", documents, **settings, **{"geometric_p": 1} if variant == "multi_gap" else {}
    )
    epochs = [Counter(slow_epoch(documents, size, e * stride % size, variant)) for e in range(size + 2)]
    rows = iter(spelled(provider, sum(epoch.total() for epoch in epochs)))
    for number, epoch in enumerate(epochs):
        assert provider.rows_in_epoch("train", number) == epoch.total()
        assert Counter(next(rows) for _ in range(epoch.total())) == epoch
    val = list(slow_epoch(["held out text"], size, 0, variant))
    assert Counter(spelled(provider, 3 * len(val), "val")) == Counter(3 * val)


def test_multi_gap_draws_a_geometric_number_of_uniform_gaps(tmp_path):
    provider = fim(tmp_path / "c", ["abc"], variant="multi_gap", block_size=4, geometric_p=0.3)
    seen = Counter((x, y) for x, y, _, _ in spelled(provider, 20_000))
    chance = [0.7**k / sum(0.7**n for n in range(4)) / ways for k, ways in enumerate([1, 3, 3, 1])]
    wanted = {
        ("W0 a b P", "a b c -"): chance[0],
        ("W0 a b P", "- - c -"): chance[1],
        ("W0 a M P", "- b - -"): chance[1] + chance[2],  # The last token is not shown, gap or not.
        ("W0 M b P", "a - - -"): chance[1] + chance[2],
        ("W0 M M P", "a - - -"): chance[2] + chance[3],
    }
    assert {row: count / 20_000 for row, count in seen.items()} == pytest.approx(wanted, abs=0.01)


def test_header_tokens_have_ranges_of_their_own_after_pad(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(8190))
    provider = provider_for("fim", corpus=tmp_path / "a.npy", vocab_size=8190, block_size=512)
    meta, rows = provider.own_meta, rows_of(provider, 20)
    assert (meta["mask_token_id"], meta["pad_token_id"]) == (8190, 8191)
    assert 8192 <= rows["x"][:, 0].min() < rows["x"][:, 0].max() < rows["x"][:, 1].min()
    assert rows["x"].max() < meta["vocab_size"] == 8192 + 128 + 513
    variable = fim(tmp_path / "c", ["a" * 512], variant="variable", block_size=512)
    assert variable.rows_in_epoch("train", 0) == 131_840


def test_trainer_learns_a_gap_that_only_later_text_gives_away_and_not_an_unknowable_one(finished, tmp_path):
    """In `c=C;dddddd.`, only the capital tells the letter before it, and nothing tells the digits."""
    rng = np.random.default_rng(0)
    pairs = zip(
        rng.choice(list("abcd"), 4000), map("".join, rng.choice(list("0123"), (4000, 6))), strict=True
    )
    lines = [f'{{"text": "{letter}={letter.upper()};{digit}.", "n": 0}}' for letter, digit in pairs]
    for name in ("train", "val"):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines[name == "val" :: 2]))
    options = ["--set=corpus=train.jsonl", "--set=val_corpus=val.jsonl", "--set=block_size=12", *TINY_MODEL]
    options += ["--set=train.max_steps=400", "--set=train.width=32", "--set=train.eval_batches=50"]
    finished("run", "fim_single_gap", *options, "--out=out")
    last, chance = metrics(tmp_path / "out")[-1], np.log(4)
    # Of eleven gaps six stay at chance. From left to right seven do: the letter as well.
    assert last["val_gap_loss"] == pytest.approx(6 * chance / 11, abs=0.03)
    assert last["val_causal_loss"] == pytest.approx(7 * chance / 11, abs=0.03)
    assert finished("sample", "--prompt=_=C;130201", "--temperature=0") == "c=C;130201\n"
