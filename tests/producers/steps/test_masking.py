"""The kernels against slow, obvious versions, and against the published statistics."""

import math
from fractions import Fraction
from itertools import count

import numpy as np
import pytest

from batchspool.common.kernels import word
from batchspool.producers import Windows, load_config
from batchspool.producers.registry import resolve
from batchspool.producers.steps import corruption, picking
from batchspool.producers.steps.selection import Diffusion, Span, Sticky


def slow_word(key, counter):
    z = (int(key) + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def slow_draw(key, first_word, position, bits):
    which, part = divmod(position, 64 // bits)
    return slow_word(key, first_word + which) >> bits * part & (1 << bits) - 1


def slow_chance(probability, key, first_word, position):
    bound = int(probability * 65536 + (slow_word(key, first_word) >> 32) / 2**32)
    return slow_draw(key, first_word + 1, position, 16) < bound


def slow_sticky(key, length, width, target, p1, p2):
    wanted, picked, counter = math.ceil(Fraction(str(target)) * length), set(), 0
    for _ in range(1000):
        beside = {j + side for j in picked for side in (-1, 1)}
        picked |= {j for j in range(length) if slow_chance(p2 if j in beside else p1, key, counter, j)}
        counter += 2 + width // 4
        stuck = p2 == 0 and all({j - 1, j, j + 1} & picked for j in range(length))
        if len(picked) >= wanted or stuck:
            break
    for number in count(counter):
        if len(picked) == wanted:
            return [j in picked for j in range(width)]
        position = (slow_word(key, number) >> 32) * length >> 32
        (picked.discard if len(picked) > wanted else picked.add)(position)


def case(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 2, 7, 33, 100, 131]))
    keys = rng.bit_generator.random_raw(4)
    return rng, np.full((4, width), 9, np.uint8), rng.integers(1, width + 1, 4), keys


def select(selector, rows, width, seed=0):
    windows = Windows(np.zeros((rows, width), np.int8), np.full(rows, width))
    return selector.select(windows, np.random.default_rng(seed))


def test_words_are_splitmix64():
    assert [word(np.uint64(0), n) for n in range(2)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize("seed", range(12))
def test_independent_picks_match_the_slow_version(seed):
    rng, picked, lengths, keys = case(seed)
    rates = np.array([0, 1, *rng.random(2)])
    picking.pick_independent(picked, lengths, keys, rates)
    for row, length, key, rate in zip(picked, lengths, keys, rates, strict=True):
        assert row.tolist() == [j < length and slow_chance(rate, key, 0, j) for j in range(len(row))]


@pytest.mark.parametrize("seed", range(30))
def test_sticky_matches_the_slow_version(seed):
    rng, picked, lengths, keys = case(seed)
    settings = [float(rng.choice(c)) for c in ([0.01, 0.55, 0.9, 1], [0.02, 0.3, 1], [0, 0.1, 0.9])]
    picking.pick_sticky(picked, lengths, keys, *settings)
    for row, length, key in zip(picked, lengths.tolist(), keys, strict=True):
        assert row.tolist() == slow_sticky(key, length, len(row), *settings)


@pytest.mark.parametrize("seed", range(8))
def test_spans_match_the_slow_version(seed):
    rng, picked, lengths, _ = case(seed)
    ends = np.sort(rng.integers(lengths[:, None], size=(4, 6)))
    picking.pick_spans(picked, ends)
    for row, pairs in zip(picked, ends.reshape(4, 3, 2), strict=True):
        assert row.tolist() == [any(a <= j <= b for a, b in pairs) for j in range(len(row))]


@pytest.mark.parametrize("seed", range(12))
def test_sparing_corrupting_and_labelling_match_the_slow_versions(seed):
    rng, picked, lengths, keys = case(seed)
    runs, special = np.array([[0, 1], [5, 3], [11, 1]]), {0, 5, 6, 7, 11}
    ordinary = [token for token in range(12) if token not in special]
    tokens = rng.integers(12, size=picked.shape).astype(rng.choice(["i1", "i2", "i4"]))
    picked[:] = chosen = rng.random(picked.shape) < 0.8
    x, y, bert = np.empty_like(tokens), np.empty_like(tokens), np.array([True, True, True, False])
    picking.spare(picked, tokens, lengths, runs)
    corruption._corrupt(x, tokens, picked, keys, bert, 11, 12, runs)
    corruption._label(y, tokens, picked)
    for (i, j), token in np.ndenumerate(tokens):
        draw = slow_draw(keys[i], 0, j, 32) / 2**32 if bert[i] else 0
        if not chosen[i, j] or j >= lengths[i] or token in special:
            assert (x[i, j], y[i, j]) == (token, -100)
        else:
            wanted = 11 if draw < 0.8 else ordinary[int((draw - 0.8) * 70)] if draw < 0.9 else token
            assert (x[i, j], y[i, j]) == (wanted, token)


@pytest.mark.parametrize("size", [66, 150_000])
def test_bert_corruption_is_80_10_10_with_uniform_replacements(size):
    tokens = np.full((2000, 1000), -1, np.int32)
    keys, x = np.random.default_rng(0).bit_generator.random_raw(2000), np.empty_like(tokens)
    runs = np.array([[size - 1, 1]])
    corruption._corrupt(
        x, tokens, np.ones(x.shape, np.uint8), keys, np.ones(2000, bool), size - 1, size, runs
    )
    assert ((x == size - 1).mean(), (x == -1).mean()) == pytest.approx((0.8, 0.1), abs=0.001)
    counts = np.bincount(x[(x >= 0) & (x < size - 1)], minlength=size - 1)
    chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert abs(chi_squared - size) < 4 * math.sqrt(2 * size)


COMPLEX = [(0.4004, 1.88), (0.6006, 3.55), (0.25, 1.50), (0.507, 27.5), (0.6006, 2.13)]
COMPLEX += [(0.6006, 3.55), (0.10, 1.15), (0.5508, 3.13), (0.9004, 15.1)]


@pytest.mark.parametrize(("stage", "reference"), list(enumerate(COMPLEX)))
def test_complex_stages_have_the_reference_share_and_run_length(stage, reference):
    selector = resolve(load_config("char_diffusion_complex"))[1].unmasking_stages[stage]
    picked = select(selector, 6000, 1024).picked
    runs = (np.diff(picked.astype(int), prepend=0) == 1).sum()
    assert (picked.mean(), picked.sum() / runs) == pytest.approx(reference, rel=0.02)


@pytest.mark.parametrize(
    ("target", "p1", "p2", "wanted"), [(0.55, 0.1, 0.6, 55), (0.9, 0.3, 0, 90), (0.5, 1e-9, 0.5, 50)]
)
def test_sticky_picks_the_exact_count_evenly_along_the_row(target, p1, p2, wanted):
    selector = Sticky(target_masked_ratio=target, p1_probability=p1, p2_probability=p2)
    picked = select(selector, 2000, 100).picked
    assert set(picked.sum(axis=1)) == {wanted}
    assert picked[:, :50].mean() == pytest.approx(picked[:, 50:].mean(), abs=0.015)


def test_span_can_reach_both_ends():
    assert select(Span(spans_count=1), 500, 5).picked.any(axis=0).all()


def test_diffusion_rows_are_masked_at_their_own_uniform_rate():
    picked, t = select(Diffusion(), 4000, 1024)
    assert 0.001 < t.min() < t.max() <= 1
    assert np.abs(np.sort(t) - np.linspace(0, 1, 4000)).max() < 0.03
    assert np.abs(picked.mean(axis=1) - t).max() < 0.07
    assert (picked.mean(axis=1) / t).mean() == pytest.approx(1, abs=0.01)
