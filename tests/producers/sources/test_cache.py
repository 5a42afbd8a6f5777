import os
import time

import numpy as np
import pytest
from corpora import batches_of, json_lines, texts, write
from small_tokenizers import ENGLISH
from support import config, plain, provider_for, rows_of, until

from batchspool.producers import CorpusError, CorpusProvider, stream_of
from batchspool.producers.sources import contents
from batchspool.producers.sources.checksums import checksums


def text_of(path, **settings):
    return bytes(provider_for("causal_lm", corpus=path, tokenizer="bytes", **settings).tokens_of("train"))


def test_warm_start_reads_nothing_yet_an_edit_that_hides_itself_is_seen(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "SETTLED_S", 0.05)
    (path := tmp_path / "a.txt").write_text("a" * 200)
    until(lambda: time.time() - path.stat().st_ctime > 0.05)
    first, before = text_of(path), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(contents.File, "open")
        assert text_of(path) == first
    path.write_text("b" * 200)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(path) == b"b" * 180


def test_cache_and_fingerprint_follow_content_and_settings_but_not_location(cache, tmp_path, tokenizers):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(ENGLISH[:5000])
    (copy := tmp_path / "copy.json").write_bytes(tokenizers["wordpiece"].read_bytes())

    def visit(name, **settings):
        provider_for("causal_lm", corpus=tmp_path / name, **settings)
        stream = stream_of(config("causal_lm", corpus=tmp_path / name, **settings))
        return stream.fingerprint, len(list(cache.glob("corpus-*/")))

    assert visit("a.txt", tokenizer=tokenizers["wordpiece"]) == (first := visit("b.txt", tokenizer=copy))
    copy.write_bytes(tokenizers["byte_level"].read_bytes())
    others = [visit("a.txt", tokenizer=copy), visit("a.txt"), visit("a.txt", val_fraction=0.2)]
    assert [entries for _, entries in others] == [2, 3, 4]
    assert len({fingerprint for fingerprint, _ in [first, *others]}) == 4


def spoil(path, how):
    """Damage a file, and hide that as well as a program can."""
    before, data = path.stat(), path.read_bytes()
    if how == "delete":
        return path.unlink()
    if how == "truncate":
        os.truncate(path, len(data) // 3)
    else:
        place = {"start": 0, "middle": len(data) // 2, "end": len(data) - 9}[how]
        with path.open("r+b") as file:
            file.seek(max(place, 0))
            file.write(bytes(byte ^ 1 for byte in data[place : place + 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def corpus_for(name, tmp_path, chat_model):
    if name == "chat_sft":
        return {"corpus": "example_chats", "tokenizer": chat_model, "block_size": 256}
    files = {f"{n}.jsonl": json_lines(texts(12, n)) for n in range(3)}
    own = {"align_to_lines": True} if name == "char_diffusion" else {}
    settings = {
        "val_corpus": write(tmp_path, {"val.jsonl": json_lines(texts(3) + texts(3, 9))}) / "val.jsonl"
    }
    return settings | own | {"corpus": write(tmp_path / "data", files), "block_size": 32}


@pytest.mark.parametrize("how", ["start", "middle", "end", "truncate", "delete"])
@pytest.mark.parametrize("name", ["causal_lm", "char_diffusion", "fim", "byte_words", "chat_sft"])
def test_damage_to_any_file_before_or_during_a_run_never_reaches_a_batch(
    cache, as_if_large, tmp_path, chat_model, name, how
):
    settings = corpus_for(name, tmp_path, chat_model) | {"batch_size": 200}
    running = provider_for(name, **settings)

    def rows(provider):
        return [plain(rows_of(provider, 1, split)) for split in ("train", "val")], provider.origins(
            "train", 0
        )

    wanted = rows(running)
    for next_provider in (lambda: running, lambda: provider_for(name, **settings)):
        for path in sorted(cache.rglob("*")):
            if path.is_file() and path.stat().st_size:
                spoil(path, how)
        assert rows(next_provider()) == wanted


@pytest.mark.parametrize("how", ["start", "truncate"])
def test_only_the_damaged_shard_is_made_again(cache, as_if_large, tokenized, tmp_path, caplog, how):
    folder = write(tmp_path / "data", {f"{n}.jsonl": json_lines(texts(30, n)) for n in range(3)})
    wanted = batches_of(folder)
    shard = max(cache.glob("shards/*/*"), key=lambda path: path.stat().st_size)
    sound = shard.read_bytes()
    spoil(shard, how)
    tokenized.clear()
    provider = provider_for("causal_lm", corpus=folder)
    assert not tokenized  # A warm start reads no tokens.
    assert batches_of(folder) == wanted
    assert (len(tokenized), shard.read_bytes()) == (1, sound)
    assert f"{tokenized[0]} is damaged or missing in the cache" in caplog.text

    (folder / tokenized[0]).write_text('{"text": "other"}')
    spoil(shard, how)
    with pytest.raises(CorpusError, match="cannot be made again: .*jsonl has changed"):
        rows_of(provider, 1000), rows_of(provider, 1000, "val")


def test_copy_for_tokens_of_is_mended_under_the_provider_that_holds_it(cache, as_if_large, tmp_path):
    class Own(CorpusProvider):
        def setup(self):
            self.ids = self.tokens_of("train")

        def sample_batch(self, split, rng):
            return {"x": self.ids[None].astype("int64")}

    provider = Own(corpus=write(tmp_path / "data", {"a.jsonl": json_lines(texts(30))}), batch_size=1)
    wanted = plain(rows_of(provider))
    for how in ("middle", "truncate"):
        spoil(next(cache.glob("tokens-*/tokens.bin")), how)
        assert plain(rows_of(provider)) == wanted


def test_damage_while_a_file_is_built_has_it_built_again(cache, as_if_large, tmp_path):
    class Own(CorpusProvider):
        def sample_file(self, request):
            ids = self.tokens_of("train")
            if accidents:
                spoil(next(cache.glob("tokens-*/tokens.bin")), accidents.pop())
            return {"x": ids[: request.rows].astype("int64")}

    accidents, provider = [], Own(corpus=write(tmp_path / "data", {"a.jsonl": json_lines(texts(30))}))
    wanted = plain(rows_of(provider))
    accidents.append("start")
    assert plain(rows_of(provider)) == wanted


@pytest.mark.parametrize("seed", range(5))
def test_checksum_notices_flipped_bits_swapped_words_and_zeros(seed):
    rng = np.random.default_rng(seed)
    block = rng.integers(1, 2**32, size=256, dtype=np.uint32)
    others = np.tile(block, (3, 8192, 1))
    rows, (first, second) = np.arange(8192), rng.integers([[0], [128]], [[128], [256]], (2, 8192))
    others[0, rows, rows // 32] ^= np.uint32(1) << (rows % 32).astype(np.uint32)
    others[1, rows, first], others[1, rows, second] = block[second], block[first]
    others[2, rows, first] = others[2, rows, second] = 0
    assert checksums(block)[0] not in checksums(others.ravel())


def test_unusable_cache_names_the_setting(cache, tmp_path):
    cache.write_text("a file")
    (tmp_path / "a.txt").write_text(ENGLISH[:1000])
    with pytest.raises(CorpusError, match="BATCHSPOOL_CACHE"):
        text_of(tmp_path / "a.txt")
