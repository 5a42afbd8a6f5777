import logging
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from chats import prepared, seen, tokenizer  # noqa: F401
from small_tokenizers import make_chat_model, train_tokenizers
from support import Command, Producer, can, finish

from batchspool.consumer import DatasetConsumer
from batchspool.producers.sources import hub, preparing, shards


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"command", "finished"} & {*item.fixturenames}:
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["BATCHSPOOL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    os.environ["PYTHONPATH"] = os.path.dirname(__file__)


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    """Paths of small tokenizers of the three common kinds, trained here."""
    return train_tokenizers(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory, tokenizers):
    """A folder with a tiny random model, and its tokenizer with a ChatML template."""
    return make_chat_model(tokenizers["byte_level"], tmp_path_factory.mktemp("chat_model"))


@pytest.fixture(scope="session")
def masking_tokenizer(tmp_path_factory, tokenizers):
    """A folder with a tokenizer that has a mask of its own."""
    hub.load_tokenizer(tokenizers["wordpiece"]).save_pretrained(
        folder := tmp_path_factory.mktemp("masking")
    )
    return folder


@pytest.fixture(autouse=True)
def _plain_log(monkeypatch):
    """A command that is called in this process takes the log over."""
    log = logging.getLogger("batchspool")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def queue(tmp_path):
    return tmp_path / "queue"


@pytest.fixture
def producer(cleanup, queue):
    """Start `produce` in a process of its own."""

    def start(config, queue=queue, **options):
        started = Producer(config, queue, **options)
        cleanup.callback(started.kill)
        return started

    return start


@pytest.fixture
def consumer(cleanup, queue):
    def start(queue=queue, **options):
        return cleanup.enter_context(DatasetConsumer(queue, **{"timeout_s": 60, **options}))

    return start


@pytest.fixture
def command(cleanup, tmp_path):
    """Start a program in the test's directory."""

    def start(*arguments, **options):
        started = Command(arguments, **{"cwd": tmp_path, "logs": tmp_path, **options})
        cleanup.callback(started.kill)
        return started

    return start


@pytest.fixture
def cli(command):
    return lambda *arguments, **options: command(sys.executable, "-m", "batchspool", *arguments, **options)


@pytest.fixture
def finished(tmp_path):
    return partial(finish, tmp_path)


@pytest.fixture
def mount(cleanup, tmp_path):
    def make(name, *command):
        (target := tmp_path / name).mkdir()
        if not can(*command, target):
            pytest.skip(f"needs `{command[0]}` and the right to mount")
        cleanup.callback(subprocess.run, ["umount", "--lazy", target], check=True)
        return target

    return make


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of this test's own."""
    monkeypatch.setenv("BATCHSPOOL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def as_if_large(monkeypatch):
    """Treat a few kilobytes as a large corpus is treated: in many shards, and never held in memory."""
    for name, size in {
        "readers.PART_BYTES": 2000,
        "view.MEMORY_BYTES": 0,
        "view.CHUNK_DOCUMENTS": 7,
        "view.CHUNK_TOKENS": 500,
        "leaks.SCANNED_TOKENS": 700,
        "cache.MAPPED_BYTES": 1,
    }.items():
        monkeypatch.setattr(f"batchspool.producers.sources.{name}", size)


@pytest.fixture
def tokenized(monkeypatch):
    """The name of the file of each shard that this process makes."""
    names, write = [], shards.write_shard

    def write_shard(path, recipe, file, *rest):
        names.append(file.name)
        write(path, recipe, file, *rest)

    for module in (shards, preparing):
        monkeypatch.setattr(module, "write_shard", write_shard)
    return names
