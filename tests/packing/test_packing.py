import numpy as np
import pytest
import torch
from support import needs_cuda, provider_for, rows_of

from batchspool.packing import WordPacking, pack_sequences, plan_packing
from batchspool.producers import ConfigError
from batchspool.trainer.tasks.words import ByteDecoder, spelled

STRATEGIES = ["greedy", "best_fit"]


def slow_room(sizes, row_length, strategy):
    """Return the room left in each row."""
    rooms = []
    for size in filter(None, sorted(sizes, reverse=True) if strategy == "best_fit" else sizes):
        open_rows = range(len(rooms)) if strategy == "best_fit" else range(len(rooms))[-1:]
        fitting = [row for row in open_rows if rooms[row] >= size]
        if fitting:
            rooms[min(fitting, key=rooms.__getitem__)] -= size
        else:
            rooms.append(row_length - size)
    return rooms


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_items_come_back_whole_from_rows_as_full_as_the_slow_version_makes(strategy):
    rng = np.random.default_rng(0)
    for _ in range(200):
        width = int(rng.integers(1, 200))
        lengths = rng.integers(0, rng.integers(1, width + 1) + 1, rng.integers(60))
        tokens = np.arange(1, lengths.sum() + 1)
        packed = pack_sequences(tokens, lengths, width, strategy)
        items = packed.unpack(packed.tokens)
        assert [len(item) for item in items] == lengths.tolist()
        assert [token for item in items for token in item] == tokens.tolist()
        assert [p.tolist() for p in packed.unpack(packed.position_ids)] == [list(range(n)) for n in lengths]
        assert all((ids == n).all() for n, ids in enumerate(packed.unpack(packed.segment_ids)))
        assert ((packed.tokens == 0) == (packed.segment_ids == -1)).all()
        assert sorted((packed.tokens == 0).sum(1)) == sorted(slow_room(lengths.tolist(), width, strategy))


def test_tensors_unpack_with_their_gradients_and_ragged_lists_are_refused():
    assert (
        pack_sequences([1, 2, 3], [2, 1], 4)
        .unpack(torch.ones(1, 4, 5, requires_grad=True))[0]
        .requires_grad
    )
    with pytest.raises(ConfigError, match="one flat array"):
        pack_sequences([[1, 2], [3]], [2, 1], 4)


def test_item_longer_than_a_row_follows_the_policy_and_is_counted():
    with pytest.raises(ConfigError, match="item 1 needs 9 slots"):
        plan_packing([3, 8], 8, extra=1)
    cut, dropped = (plan_packing([3, 8], 8, extra=1, too_long=policy) for policy in ("truncate", "drop"))
    assert (cut.slots.tolist(), cut.truncated, cut.dropped) == ([4, 8], 1, 0)
    assert (dropped.slots.tolist(), dropped.truncated, dropped.dropped) == ([4, 0], 0, 1)


@pytest.mark.parametrize(
    ("count", "shares", "tokens_saved", "rows_saved", "best_rows"),
    [
        (65536, {2: 25, 3: 20, 4: 15, 5: 15, 6: 10, 8: 8, 10: 5, 15: 2}, 82.9, 91.0, 5649),
        (16384, {1: 40, 2: 35, 3: 15, 4: 10}, 90.8, 95.3, 759),
        (16384, {15: 30, 18: 25, 20: 20, 25: 15, 30: 10}, 35.2, 61.5, 5732),
    ],
)
def test_reference_figures(count, shares, tokens_saved, rows_saved, best_rows):
    lengths = np.random.default_rng(0).choice(list(shares), count, p=np.array(list(shares.values())) / 100)
    greedy, best = (plan_packing(lengths, 64, strategy, extra=1) for strategy in STRATEGIES)
    assert 100 * (1 - greedy.slots.sum() / (count * 32)) == pytest.approx(tokens_saved, abs=0.3)
    assert 100 * (1 - greedy.rows / count) == pytest.approx(rows_saved, abs=0.3)
    assert 100 * best.rows / count == pytest.approx(100 * best_rows / count, abs=0.3)


def assert_same(model, one, other, *inputs):
    """Compare two (logits, loss) pairs, and the gradients of the losses."""
    gradients = [torch.autograd.grad(loss, [*model.parameters(), *inputs]) for _, loss in (one, other)]
    torch.testing.assert_close([*one, *gradients[0]], [*other, *gradients[1]], rtol=0, atol=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_packed_byte_decoder_agrees_with_the_padded_one(strategy, device):
    torch.manual_seed(0)
    decoder = ByteDecoder(2, 32, 4).to(device)
    words, lengths = torch.randint(256, (3, 20, 8), device=device), torch.randint(9, (3, 20), device=device)
    latents = torch.randn(3, 20, 32, device=device, requires_grad=True)
    packing = WordPacking.for_lengths(lengths, 8, strategy=strategy)
    padded = decoder.padded(words, latents) * spelled(words, lengths)[..., None]
    packed = packing.unpack(decoder.packed(words, latents, packing))
    losses = [
        decoder.losses(words, lengths, latents, plan).sum() / lengths.sum() for plan in (None, packing)
    ]
    assert_same(decoder, (padded, losses[0]), (packed, losses[1]), latents)


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2, 0)])
def test_empty_words_and_empty_batches_give_zeros(shape):
    words, latents = torch.ones(*shape, 4, 6), torch.ones(*shape, 6, requires_grad=True)
    packing = WordPacking.for_lengths(torch.zeros(shape, dtype=torch.long), 4)
    outputs = packing.unpack(packing.pack(words, latents))
    outputs.sum().backward()
    assert torch.equal(outputs, torch.zeros_like(words))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_byte_words_spell_the_corpus_once_an_epoch_with_a_sound_plan(tmp_path, strategy):
    text = "".join(f"{n} wörd{'x' * (n % 23)}  \n" for n in range(300))
    (tmp_path / "text.txt").write_text(text)
    (tmp_path / "val.txt").write_text("held out")
    corpora = {"corpus": tmp_path / "text.txt", "val_corpus": tmp_path / "val.txt"}
    provider = provider_for("byte_words", **corpora, word_size=8, packing=strategy, batches_per_file=150)
    count = provider.own_meta["rows_per_epoch"]["train"]
    batch = {name: field[:count] for name, field in rows_of(provider).items()}
    words, lengths = batch["words"], batch["lengths"]
    rows = [bytes(row[kept].tolist()) for row, kept in zip(words, spelled(words, lengths), strict=True)]
    assert sorted(b"".join(rows)) == sorted(text.encode())
    assert all(row in text.encode() for row in rows)
    packing = WordPacking.for_batch(batch, provider.own_meta)
    assert torch.equal(packing.unpack(packing.targets(words)), words.long())
