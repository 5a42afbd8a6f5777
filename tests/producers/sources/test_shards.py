"""The table of shards: what is tokenized when, by whom, and what a stop costs."""

import fcntl
import gzip
import pickle
import resource
from contextlib import suppress

import numpy as np
import psutil
import pytest
from corpora import batches_of, json_lines, megatron, texts, write
from small_tokenizers import ENGLISH
from support import gone, plain, provider_for, rows_of, until

from batchspool.producers import CorpusError
from batchspool.producers.sources import sharing
from batchspool.producers.sources.holding_out import hold_out

SHARDS = {f"{n}.jsonl": json_lines(texts(20, n)) for n in range(6)}


def shards_in(cache):
    return {path.name: path.read_bytes() for path in cache.glob("shards/*/*") if not path.suffix}


@pytest.mark.parametrize("kind", ["chars", "byte_level", "chats"])
def test_new_shard_alone_is_tokenized_and_a_new_split_tokenizes_nothing(
    tmp_path, cache, tokenized, tokenizers, chat_model, kind
):
    name, settings = "causal_lm", {"tokenizer": tokenizers.get(kind, kind)}
    files = {f"{n}.jsonl": json_lines([*texts(20), str(n)]) for n in range(4)}
    if kind == "chats":
        name, settings = "chat_sft", {"tokenizer": chat_model, "block_size": 64}
        chats = [
            [{"role": "user", "content": "Q"}, {"role": "assistant", "content": str(n)}] for n in range(80)
        ]
        files = {f"{n}.jsonl": json_lines(chats[n::4], "messages") for n in range(4)}
    added = {"0.jsonl": files.pop("0.jsonl")}
    provider_for(name, corpus=(folder := write(tmp_path / "data", files)), **settings)
    assert sorted(tokenized) == sorted(files)
    tokenized.clear()
    provider_for(name, corpus=write(folder, added), **settings)
    for split in ({"val_fraction": 0.3}, {"val_fraction": 0}, {"val_corpus": folder / "2.jsonl"}):
        provider_for(
            name, corpus=folder, **settings, **split, **{"block_size": 2} if kind != "chats" else {}
        )
    assert tokenized == ["0.jsonl"]


def test_second_text_file_and_another_objective_reuse_the_shard(tmp_path, cache, tokenized):
    folder = write(tmp_path / "data", {"a.txt": ENGLISH[:999]})
    provider_for("causal_lm", corpus=folder, tokenizer="bytes")
    provider_for("fim", corpus=folder)
    provider_for("causal_lm", corpus=write(folder, {"b.txt": ENGLISH[999:1200]}), tokenizer="bytes")
    assert tokenized == ["a.txt", "b.txt"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.txt"])
def test_one_huge_file_is_divided_and_any_crew_makes_the_same_shards(
    tmp_path, as_if_large, monkeypatch, tokenizers, name
):
    data = ENGLISH[:300_000].encode() if name == "a.txt" else json_lines(texts(200))
    folder = write(tmp_path / "data", {name: gzip.compress(data) if name.endswith("gz") else data})
    found, tasks = [], []

    class Counting(sharing.Processes):
        def run(self, function, own):
            tasks.append(len(own))
            return super().run(function, own)

    monkeypatch.setattr(sharing, "BUNDLE_BYTES", 1)
    for number, crew in enumerate([sharing.Crew(1), sharing.Crew(4), Counting(3)]):
        monkeypatch.setenv("BATCHSPOOL_CACHE", str(cache := tmp_path / str(number)))
        with sharing.working_with(crew):
            found.append((batches_of(folder, tokenizer=tokenizers["byte_level"]), shards_in(cache)))
    assert found[0] == found[1] == found[2]
    assert (len(found[0][1]) > 5, tasks) == (True, [3])


@pytest.fixture
def stalled(tmp_path, cache, monkeypatch, cleanup):
    """A config's arguments, its shards, and an open lock on one, as if another worker had it in hand."""
    arguments = ["causal_lm", f"--set=corpus={write(tmp_path / 'data', SHARDS)}", "--set=tokenizer=bytes"]
    with monkeypatch.context() as patch:
        patch.setenv("BATCHSPOOL_CACHE", str(tmp_path / "alone"))
        provider_for("causal_lm", corpus=tmp_path / "data", tokenizer="bytes")
    name = min(wanted := shards_in(tmp_path / "alone"))
    (cache / "shards" / name[:2]).mkdir(parents=True)
    claim = cleanup.enter_context((cache / "shards" / name[:2] / f"{name}.lock").open("w"))
    fcntl.flock(claim, fcntl.LOCK_EX)
    return arguments, wanted, claim


def waiting_for(claim, job, cache):
    def find():
        with suppress(psutil.Error):
            return [p for p in job.children if claim.name in str(p.open_files())]

    until(lambda: len(shards_in(cache)) == 5)
    return until(find)


@pytest.mark.parametrize("how", ["kill", "ctrl_c"])
def test_stopped_preparation_leaves_no_worker_and_loses_only_the_shard_in_hand(cache, cli, stalled, how):
    arguments, wanted, claim = stalled
    job = cli("prepare", *arguments, "--workers=2")
    waiting_for(claim, job, cache)
    assert "in use" in cli("clean", "--cache").fails()
    workers = waiting_for(claim, job, cache)
    job.process.kill() if how == "kill" else job.ctrl_c()
    assert "Traceback" not in job.fails()
    until(lambda: all(map(gone, workers)))
    claim.close()
    assert "Tokenizing: 1 file," in cli("prepare", *arguments).succeeds()
    assert shards_in(cache) == wanted
    assert len(list(cache.glob("shards/*/*"))) == len(wanted)


def test_killed_worker_is_replaced(cache, cli, stalled):
    arguments, wanted, claim = stalled
    job = cli("prepare", *arguments, "--workers=2")

    waiting_for(claim, job, cache)[0].kill()
    job.says("A worker has died")
    claim.close()
    assert "Tokens: " in job.succeeds()
    assert shards_in(cache) == wanted


def test_producers_that_start_together_take_the_shards_that_nobody_has(cache, cli, stalled):
    arguments, wanted, claim = stalled
    job = cli("produce", *arguments, "--workers=2")
    until(lambda: len(shards_in(cache)) == 5)
    made = {path: path.stat().st_ino for path in cache.glob("shards/*/*") if not path.suffix}
    assert "Producing" not in job.output
    claim.close()
    job.says("Producing")
    assert shards_in(cache) == wanted
    assert made == {path: path.stat().st_ino for path in made}


def test_prepare_makes_a_shard_that_has_gone_missing(cache, tmp_path, tokenized):
    provider_for("causal_lm", corpus=write(tmp_path / "data", SHARDS))
    wanted = shards_in(cache)
    next(cache.glob("shards/*/*")).unlink()
    with sharing.working_with(sharing.Crew()):
        provider_for("causal_lm", corpus=tmp_path / "data")
    assert (shards_in(cache), len(tokenized)) == (wanted, 7)


def test_file_that_changes_while_it_is_read_leaves_no_shard(cache, tmp_path):
    class Meddling(sharing.Crew):
        def run(self, function, tasks):
            write(tmp_path / "data", {"a.jsonl": SHARDS["1.jsonl"]})
            return super().run(function, tasks)

    with sharing.working_with(Meddling()), pytest.raises(CorpusError, match="a.jsonl has changed"):
        provider_for("fim", corpus=write(tmp_path / "data", {"a.jsonl": SHARDS["0.jsonl"]}))
    assert not shards_in(cache)


@pytest.mark.parametrize("name", ["causal_lm", "char_diffusion", "fim"])
def test_token_files_are_used_in_place_and_a_change_to_them_is_refused(cache, tmp_path, monkeypatch, name):
    monkeypatch.setattr("batchspool.producers.sources.view.MEMORY_BYTES", 0)
    rows = np.random.default_rng(0).integers(50_000, size=(100, 5000))
    folder = write(tmp_path / "data", megatron(rows))
    provider = provider_for(name, corpus=folder, vocab_size=50_000, block_size=512)
    rows_of(provider, 20)
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 0.03 * 2 * rows.size
    write(folder, megatron(rows[::-1]))
    with pytest.raises(CorpusError, match="a.bin is gone or has changed"):
        rows_of(provider, 20)


def test_tokens_of_maps_a_plain_token_file_and_copies_nothing(cache, tmp_path, as_if_large):
    (ids := np.arange(50_000, dtype=np.uint16)).tofile(tmp_path / "a.bin")
    provider = provider_for("causal_lm", corpus=tmp_path / "a.bin", vocab_size=50_000)
    assert np.array_equal(np.concatenate([provider.tokens_of("train"), provider.tokens_of("val")]), ids)
    assert not provider.tokens_of("val").flags.writeable
    assert not list(cache.glob("tokens-*"))


def test_more_shards_than_open_files_and_a_pickled_provider_give_the_same_rows(
    tmp_path, request, monkeypatch
):
    folder = write(tmp_path, {f"{n}.txt": text for n, text in enumerate(texts(300, longest=9))})
    wanted = plain(rows_of(provider_for("causal_lm", corpus=folder, block_size=400)))
    request.getfixturevalue("as_if_large")
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (20, 20))
    monkeypatch.setattr(resource, "setrlimit", lambda kind, limits: None)
    provider = provider_for("causal_lm", corpus=folder, block_size=400)
    assert plain(rows_of(provider)) == plain(rows_of(pickle.loads(pickle.dumps(provider)))) == wanted
    assert (provider.corpus.view.table._descriptors >= 0).sum() <= 10


@pytest.mark.parametrize("name", ["causal_lm", "char_diffusion", "lines", "fim", "byte_words", "mixture"])
@pytest.mark.parametrize("seed", range(3))
def test_large_corpus_gives_the_batches_of_one_that_fits_in_memory(tmp_path, request, name, seed):
    pool = texts(40, seed, 3000)
    files = {
        "a/1.jsonl": json_lines(pool[:25]),
        "a/2.txt": "".join(pool[20:30]),
        "b.jsonl": json_lines(pool[22::3] + texts(20, 9)),
    }
    write(tmp_path, files)
    settings = [{}, {"val_corpus": tmp_path / "b.jsonl"}, {"val_fraction": 0.4}][seed] | {
        "corpus": tmp_path / "a"
    }
    if name == "mixture":
        sources = [settings, {"corpus": [tmp_path / "b.jsonl", "python_docs"]}]
        settings = {"each": {"provider": "causal_lm"}, "sources": sources}
    elif name == "lines":
        name, settings = "char_diffusion", settings | {"align_to_lines": True}

    def rows():
        provider = provider_for(name, **settings, batch_size=100, block_size=40)
        return [plain(rows_of(provider, 2, split)) for split in ("train", "val")], provider.own_meta

    wanted = rows()
    request.getfixturevalue("as_if_large")
    assert rows() == wanted


def slowly_held_out(hashes, lengths, fraction):
    _, group = np.unique(hashes, return_inverse=True)
    sizes = np.bincount(group, lengths)
    target = fraction * sizes.sum()
    fitting = np.flatnonzero(sizes < 2 * target) if (sizes < 2 * target).any() else [np.argmin(sizes)]
    count = np.argmin(np.abs(np.cumsum(sizes[fitting]) - target)) + 1
    return np.isin(group, fitting[: min(count, len(sizes) - 1)])


@pytest.mark.parametrize("seed", range(10))
def test_documents_are_held_out_as_if_all_their_hashes_were_sorted(seed):
    rng = np.random.default_rng(seed)
    for count in (2, 3, 5, 40, 3000):
        for fraction in (1e-6, 0.01, 0.1, 0.5, 0.99):
            picks = np.concatenate([[0, 1], rng.zipf(1.3, count - 2) % count])
            hashes = rng.integers(2**64, size=count, dtype=np.uint64)[picks]
            lengths = rng.zipf(1.5, count).clip(max=10**6)[picks]
            pieces = list(zip(np.array_split(hashes, 3), np.array_split(lengths, 3), strict=True))
            found = hold_out(pieces.__iter__, count, fraction)(hashes)
            assert np.array_equal(found, slowly_held_out(hashes, lengths, fraction))
