"""A run never goes on, or begins, with other data than its fingerprint and its state say."""

import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from small_tokenizers import CHATML, ENGLISH
from support import config, expected, provider_for, take
from tokenizers import pre_tokenizers

from batchspool.common import extras
from batchspool.common.format.stream import digest
from batchspool.consumer import QueueTimeoutError, StreamMismatchError
from batchspool.producers import (
    CausalLM,
    ConfigError,
    CorpusError,
    DataProviderBase,
    ProviderError,
    stream_of,
)
from batchspool.producers.serving.preflight import run_preflight

SOURCE = """
from batchspool.producers import DataProviderBase

class Mine(DataProviderBase):
    class Config(DataProviderBase.Config):
        top: int = {top}
        bad_file: int = {bad_file}

    def sample_file(self, request):
        assert request.file_idx != self.config.bad_file
        return {{"x": request.rng.integers(self.config.top, size=(request.rows, 3))}}
"""


@pytest.fixture
def edit(tmp_path):
    def write(top=100, bad_file=-1):
        (tmp_path / "mine.py").write_text(SOURCE.format(top=top, bad_file=bad_file))
        return config(f"{tmp_path / 'mine.py'}:Mine")

    return write


def saved_after(count, started, consumer):
    with consumer() as data:
        take(data, count)
        started.kill()
        return json.loads(json.dumps(data.state_dict()))


def test_state_is_refused_after_an_edited_default_changed_the_batches(edit, producer, consumer):
    state = saved_after(5, producer(edit()), consumer)
    new = producer(source := edit(top=50)).serving()
    with consumer() as data:
        with pytest.raises(StreamMismatchError, match="a default that is written in it.*strict=False"):
            data.load_state_dict(state)
        data.load_state_dict(state, strict=False)
        assert take(data, 1) == expected(source, [5])
    new.kill()
    alone = consumer(timeout_s=0.3)
    alone.load_state_dict(state)
    with pytest.raises(QueueTimeoutError):  # Nor does it take the files that are left.
        alone.get_batch()


def test_state_resumes_after_a_crash_was_mended(edit, producer, consumer):
    state = saved_after(5, producer(edit(bad_file=9)), consumer)
    producer(source := edit()).serving()
    data = consumer()
    data.load_state_dict(state)
    assert take(data, 40) == expected(source, range(5, 45))


@pytest.fixture
def upgrade(monkeypatch):
    """Act as a release of transformers that loads the same files as a tokenizer that splits otherwise."""
    load, version = transformers.AutoTokenizer.from_pretrained, extras._version

    def load_otherwise(*arguments, **options):
        tokenizer = load(*arguments, **options)
        steps = [pre_tokenizers.Split("e", "isolated"), tokenizer.backend_tokenizer.pre_tokenizer]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        return tokenizer

    def apply(*, changes_ids):
        release = f"99.{changes_ids:d}"
        monkeypatch.setattr(
            extras, "_version", lambda name: release if name == "transformers" else version(name)
        )
        if changes_ids:
            monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", load_otherwise)

    return apply


@pytest.mark.parametrize(("name", "corpus"), [("causal_lm", "python_docs"), ("chat_sft", "example_chats")])
def test_cache_and_state_follow_the_tokenizer_that_was_loaded(
    producer, consumer, chat_model, upgrade, caplog, name, corpus
):
    settings = {"corpus": corpus, "tokenizer": chat_model, "block_size": 256}
    first = provider_for(name, **settings)
    meta = run_preflight(first).meta
    upgrade(changes_ids=False)
    with caplog.at_level("INFO", "batchspool"):
        assert run_preflight(provider_for(name, **settings)).meta.first_files == meta.first_files
    assert "Tokenizing" not in caplog.text

    upgrade(changes_ids=True)
    second = provider_for(name, **settings)
    assert not torch.equal(*(next(iter(p.batch("train", 0).values())) for p in (first, second)))
    upgraded = {
        key: run_preflight(second).meta.as_dict()[key] for key in ("stream", "first_files", "made_with")
    }
    producer(config(name, **settings)).serving()
    data = consumer()
    with pytest.raises(StreamMismatchError, match='load as another tokenizer; transformers is "99.1"'):
        data.load_state_dict(data.state_dict() | upgraded)


@pytest.fixture
def hub(tmp_path, monkeypatch, chat_model):
    """A folder for each revision of the tokenizer `org/name`."""
    monkeypatch.setenv("BATCHSPOOL_CACHE", str(tmp_path / "cache"))

    def download(name, allow_patterns, revision=None):
        source, snapshot = tmp_path / (revision or "main"), tmp_path / f"snapshot-{revision}"
        names = [str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()]
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, snapshot / name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return lambda revision="main": Path(shutil.copytree(chat_model, tmp_path / revision))


def test_every_chat_template_is_fetched_used_and_hashed_at_its_revision(hub, seen):
    for revision in ("main", "v2"):
        (more := hub(revision) / "additional_chat_templates").mkdir()
        (more / "tool_use.jinja").write_text(f"{revision} {{{{ tools | tojson }}}}{CHATML}")
    legacy = hub("legacy")
    (legacy / "chat_template.jinja").unlink()
    (legacy / "chat_template.json").write_text(
        json.dumps({"chat_template": f"legacy {{{{ tools }}}}{CHATML}"})
    )
    record, fingerprints = {"prompt": "Q", "completion": "A", "tools": [{"name": "f"}]}, set()
    for revision in ("", "v2", "legacy"):
        named = {"tokenizer": "org/name"} | ({"tokenizer_revision": revision} if revision else {})
        assert seen(record, **named)[0].startswith(revision or "main")
        fingerprints.add(stream_of(config("causal_lm", **named)).fingerprint)
    assert len(fingerprints) == 3


def test_tokenizer_that_format_1_fetched_stays_though_the_hub_has_moved_on(hub, tmp_path, chat_model):
    shutil.copytree(chat_model, tmp_path / "cache" / f"tokenizer-{digest('org/name')}")
    (hub() / "chat_template.jinja").write_text(f"Newer {CHATML}")
    assert stream_of(config("causal_lm", tokenizer="org/name")) == stream_of(
        config("causal_lm", tokenizer=chat_model)
    )


def test_sentencepiece_model_is_fetched_and_a_tokenizer_without_its_vocabulary_is_refused(
    hub, tmp_path, monkeypatch
):
    fingerprints = set()
    for revision, model in {"main": None, "one": b"1", "two": b"2"}.items():
        (folder := tmp_path / revision).mkdir()
        (folder / "config.json").write_text('{"model_type": "xlm-roberta"}')
        if model:
            (folder / "sentencepiece.bpe.model").write_bytes(model)
        fingerprints.add(
            stream_of(config("causal_lm", tokenizer="org/name", tokenizer_revision=revision)).fingerprint
        )
    assert len(fingerprints) == 3
    with pytest.raises(ConfigError, match="loads with no vocabulary"):
        provider_for("causal_lm", tokenizer="org/name")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ConfigError, match="this needs sentencepiece"):
        provider_for("causal_lm", tokenizer="org/name", tokenizer_revision="one")


def test_data_that_is_edited_during_start_up_is_never_served(tmp_path):
    class SlowText(CausalLM):
        def setup(self):
            super().setup()
            path.write_text(ENGLISH[1000:2000])

    class SlowTable(DataProviderBase):
        class Config(DataProviderBase.Config):
            table: Path

        def sample_batch(self, split, rng):
            path.write_text("Edited")
            return {"x": rng.random(16)}

    (path := tmp_path / "a.txt").write_text(ENGLISH[:1000])
    for start in (lambda: SlowText(corpus=path, block_size=8), lambda: SlowTable(table=path)):
        with pytest.raises(CorpusError, match="the data changed while the provider was starting"):
            run_preflight(start())
        assert run_preflight(start())


ITERATORS = """
import itertools, numpy as np
from batchspool.producers import DataProviderBase

class Inexact(DataProviderBase):
    reproducible = False

class Generator(Inexact):
    def setup(self):
        self.rows = (np.arange(n, n + 2) for n in itertools.count())
    def sample_batch(self, split, rng):
        return {"x": next(self.rows)}

class Counter(Inexact):
    calls = 0
    def sample_batch(self, split, rng):
        self.calls += 1
        return {"x": np.full(2, self.calls)}

class NoisyCounter(Counter):
    def sample_batch(self, split, rng):
        x = super().sample_batch(split, rng)["x"] * 2 + np.arange(2)
        return {"x": x, "noise": np.random.default_rng().random((2, 99))}

class OwnGenerator(Inexact):
    def setup(self):
        self.rng = np.random.default_rng(0)
    def sample_batch(self, split, rng):
        return {"x": self.rng.random(2)}

class FileLines(Inexact):
    def setup(self):
        self.file = open(__file__, "rb")
    def sample_batch(self, split, rng):
        return {"x": list(self.file.read(2))}

class Shared(Inexact):
    rows = itertools.count()
    def sample_batch(self, split, rng):
        return {"x": np.full(2, next(self.rows))}

class SharedCursor(Inexact):
    at = 0
    def sample_batch(self, split, rng):
        SharedCursor.at += 1
        return {"x": np.full(2, self.at)}

class BySplit(Inexact):
    rows = {"train": itertools.count(), "val": itertools.count()}
    def sample_batch(self, split, rng):
        return {"x": np.full(2, next(self.rows[split]))}

class NearTies(Inexact):
    def setup(self):
        self.calls = 0
    def sample_batch(self, split, rng):
        self.calls += 1
        return {"x": rng.integers(99, size=(2, 99)) + (np.arange(99) == self.calls)}

class ByBatch(DataProviderBase):
    def sample_file(self, request):
        return {"x": (request.first_row // 2 + np.arange(request.rows) // 2) % 2}

class Restarting(DataProviderBase):
    def sample_file(self, request):
        return {"x": np.arange(request.rows)}

class Rounding(Inexact):
    starts = []
    def setup(self):
        self.starts.append(1)
        assert len(self.starts) == 1, "a model would be loaded twice"
    def sample_batch(self, split, rng):
        return {"x": rng.random(2) * (1 + 1e-6 * np.random.default_rng().random())}

class FreshDraws(Inexact):
    def sample_batch(self, split, rng):
        return {"x": np.random.default_rng().integers(3, size=(2, 99))}

class WholeEpochs(DataProviderBase):
    def sample_file(self, request):
        return {"x": (request.first_row + np.arange(request.rows)) % 4}

class OneBatch(DataProviderBase):
    def sample_batch(self, split, rng):
        return {"x": np.arange(2)}
"""


@pytest.fixture
def tried(tmp_path):
    (tmp_path / "kinds.py").write_text(ITERATORS)

    def attempt(name, mixed=False):
        spec = f"{tmp_path}/kinds.py:{name}"
        return run_preflight(
            provider_for("mixture", sources=[{"provider": spec}]) if mixed else provider_for(spec)
        )

    return attempt


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "Generator",
        "Counter",
        "NoisyCounter",
        "OwnGenerator",
        "FileLines",
        "Shared",
        "SharedCursor",
        "BySplit",
    ],
)
def test_provider_that_ignores_its_address_is_refused_whatever_it_declares(tried, name, mixed):
    with pytest.raises(ProviderError, match="whichever file it is asked for"):
        tried(name, mixed)


def test_provider_that_starts_afresh_in_every_file_is_refused(tried):
    with pytest.raises(ProviderError, match="the same rows for train files 0 and 1"):
        tried("Restarting")


@pytest.mark.parametrize(
    "name", ["Rounding", "NearTies", "ByBatch", "FreshDraws", "WholeEpochs", "OneBatch"]
)
def test_provider_that_only_looks_like_those_is_served(tried, name):
    assert np.shape(tried(name).firsts["train"]["x"])[0] == 8
