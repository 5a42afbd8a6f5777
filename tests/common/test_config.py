import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from support import provider_for

from batchspool.producers import ConfigError, CorpusError, load_config, load_provider
from batchspool.producers.registry import resolve
from batchspool.producers.sources import named


def test_overrides_are_toml_values_or_else_strings():
    overrides = [
        "seed=3",
        "corpus=a b=c.txt",
        "train.max_steps=200",
        "unmasking_stages.3.spans_count=5",
    ]
    config = load_config("char_diffusion_complex", overrides)
    assert (config.stream["seed"], config.stream["corpus"]) == (3, "a b=c.txt")
    assert config.stream["unmasking_stages"][3]["spans_count"] == 5
    assert config.train == {"max_steps": 200}


@pytest.mark.parametrize("name", ["1.10", "1_000", "0x10", "1e3", "+1", "2024-01-01", "true", "1#a", "12"])
def test_name_that_looks_like_a_number_or_a_date_is_read_as_typed(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    _, settings = resolve(load_config("causal_lm", [f"corpus={name}", f"text_field={name}"]))
    assert (settings.corpus, settings.text_field) == ((str(tmp_path / name),), name)
    _, settings = resolve(load_config("mixture", [f"sources.0.val_corpus={name}"]))
    assert settings.sources[0].settings.val_corpus == (str(tmp_path / name),)


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("char_difusion", [], "Did you mean 'char_diffusion'"),
        ("char_diffusion", ["batch_sise=3"], "Did you mean 'batch_size'"),
        ("char_diffusion", ["batch_size=0"], "batch_size: .* greater than or equal to 1, not 0"),
        ("char_diffusion", ["corpus=[1.10]"], "1.1 was not read as a name. Put it in quotes"),
        ("char_diffusion", ["tokenizer_revision=v1"], "only on a tokenizer that is named on the hub"),
        ("char_diffusion", ["batch_size"], "KEY=VALUE"),
        ("char_diffusion", ["batch_size.a=1"], "cannot set batch_size.a"),
        ("char_diffusion", ["provider=nothing.py:A"], "does not exist"),
        ("char_diffusion", ["provider=json:JSONDecoder"], "no subclass of DataProviderBase"),
        ("char_diffusion", ["provider=no_such_module:A"], "No module named"),
    ],
)
def test_bad_configs_are_named(source, overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_provider(load_config(source, overrides))


def test_config_saved_on_windows_reads_the_same_and_a_broken_one_gives_its_line(tmp_path):
    path = tmp_path / "My Config.TOML"
    path.write_bytes(b'\xef\xbb\xbfprovider = "char_diffusion"\r\nseed = 4\r\n')
    assert load_config(path).stream == {"provider": "char_diffusion", "seed": 4}
    path.write_text("seed = 4\nprovider = oops\n")
    with pytest.raises(ConfigError, match="line 2"):
        load_config(path)


def test_paths_in_a_file_are_beside_it_and_paths_in_overrides_are_in_the_working_directory(
    tmp_path, monkeypatch
):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/c.toml").write_text('provider = "char_diffusion"\nblock_size = 2\ncorpus = "a.txt"')
    (tmp_path / "sub/a.txt").write_text("s" * 50)
    (tmp_path / "a.txt").write_text("w" * 50)
    monkeypatch.chdir(tmp_path)
    assert load_provider(load_config("sub/c.toml")).own_meta["itos"][0] == "s"
    assert load_provider(load_config("sub/c.toml", ["corpus=a.txt"])).own_meta["itos"][0] == "w"


def test_named_corpus_is_downloaded_once_and_only_if_its_hash_is_right(tmp_path, monkeypatch, cleanup):
    text = b"to be or not to be " * 20
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    cleanup.callback(server.server_close)
    cleanup.callback(server.shutdown)
    url = f"http://127.0.0.1:{server.server_port}/input.txt"
    monkeypatch.setitem(named.DOWNLOADS, "tinyshakespeare", (url, hashlib.sha256(text).hexdigest()))
    load = partial(provider_for, "char_diffusion", corpus="tinyshakespeare")

    with pytest.raises(CorpusError, match="cannot download .*404"):
        load()
    (tmp_path / "input.txt").write_bytes(text[:-1])
    with pytest.raises(CorpusError, match="has SHA-256"):
        load()
    (tmp_path / "input.txt").write_bytes(text)
    assert load().own_meta["vocab_size"] == 8
    (tmp_path / "input.txt").unlink()
    assert load().own_meta["vocab_size"] == 8


def test_paths_inside_tables_stay_beside_the_config_whatever_else_is_set(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    for folder in (tmp_path, tmp_path / "job"):
        (folder / "a.txt").touch()
    (tmp_path / "job/mine.py").write_text(
        "from pathlib import Path\nfrom batchspool.producers import DataProviderBase as Base\n"
        "class Mine(Base):\n    class Config(Base.Config):\n        files: dict[str, list[Path]]\n"
    )
    (tmp_path / "job/a.toml").write_text(
        'provider = "mixture"\nsources = [{provider = "mine.py:Mine", files = {one = ["a.txt"]}}]'
    )
    monkeypatch.chdir(tmp_path)
    (source,) = resolve(load_config("job/a.toml", ["sources.0.weight=2"]))[1].sources
    assert source.settings.files == {"one": [tmp_path / "job/a.txt"]}
