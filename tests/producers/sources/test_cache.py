import os
import time

import pytest
from small_tokenizers import ENGLISH
from support import config, provider_for, until

from batchspool.producers import CorpusError, stream_of
from batchspool.producers.sources import contents
from batchspool.producers.sources.readers import Reader


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHSPOOL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def text_of(path, **settings):
    return bytes(provider_for("causal_lm", corpus=path, tokenizer="bytes", **settings).tokens_of("train"))


def test_warm_start_reads_nothing_yet_an_edit_that_hides_itself_is_seen(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "SETTLED_S", 0.05)
    (path := tmp_path / "a.txt").write_text("a" * 200)
    until(lambda: time.time() - path.stat().st_ctime > 0.05)
    first, before = text_of(path), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(contents, "_hash")
        patch.delattr(Reader, "text")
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


@pytest.mark.parametrize("name", ["tokens.bin", "index.pkl"])
def test_entry_that_was_cut_short_is_built_again(cache, tmp_path, name):
    (path := tmp_path / "a.txt").write_text(ENGLISH[:1000])
    first = text_of(path)
    os.truncate(next(cache.glob(f"corpus-*/{name}")), 20)
    assert text_of(path) == first


def test_one_of_several_producers_builds_it_even_after_one_was_killed_doing_so(
    cache, cli, tmp_path, tokenizers
):
    (tmp_path / "a.txt").write_text(ENGLISH * 12)
    arguments = [
        "produce",
        "causal_lm",
        "--set=corpus=a.txt",
        f"--set=tokenizer={tokenizers['byte_level']}",
    ]
    doomed = cli(*arguments)
    until(lambda: any(cache.glob("corpus-*.draft/tokens.bin")))
    doomed.kill()
    assert [folder.suffix for folder in cache.glob("corpus-*/")] == [".draft"]
    team = [cli(*arguments) for _ in range(3)]
    assert sum("Tokenizing" in member.says("Producing").output for member in team) == 1
    assert [folder.suffix for folder in cache.glob("corpus-*/")] == [""]


def test_unusable_cache_names_the_setting(cache, tmp_path):
    cache.write_text("a file")
    (tmp_path / "a.txt").write_text(ENGLISH[:1000])
    with pytest.raises(CorpusError, match="BATCHSPOOL_CACHE"):
        text_of(tmp_path / "a.txt")
