"""Real processes for tests, and what an undisturbed stream looks like."""

import json
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from batchspool.common.config import Config
from batchspool.producers import load_provider, produce

TESTS = Path(__file__).parent
ROOT = TESTS.parent
TINY_MODEL = ["--set=train.layers=1", "--set=train.width=16", "--set=train.heads=2"]
TINY_MODEL += ["--set=train.eval_batches=2", "--set=train.device=cpu"]
TINY_STREAM = ["--set=batch_size=4", "--set=block_size=32", "--set=batches_per_file=5"]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# Forked from a process that has done the imports and nothing else.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["batchspool.producers", "batchspool.consumer", "torch._dynamo", "matplotlib.figure"]
)


def cli_options(source):
    """Return the arguments that give a command the stream of `source`."""
    return [TESTS / "empty.toml", *(f"--set={key}={value}" for key, value in source.stream.items())]


def ranks(count):
    """Return each rank's environment, as torchrun sets it."""
    if count == 1:
        return [os.environ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free.getsockname()[1],
            "TORCHELASTIC_RUN_ID": 0,
        }
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0}
    places = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
    return [os.environ | {key: str(value) for key, value in place.items()} for place in places]


def can(*arguments):
    """Say whether this machine lets a command such as `unshare` or `mount` work."""
    with suppress(FileNotFoundError):
        return subprocess.run(arguments, capture_output=True).returncode == 0
    return False


def config(provider="Numbered", **settings):
    """Return a config with small shapes. A capitalised `provider` is one of providers.py."""
    if provider[0].isupper():
        provider = f"{TESTS / 'providers.py'}:{provider}"
    small = {"batch_size": 2, "block_size": 8, "batches_per_file": 4, "max_backlog_files": 3}
    return Config("test", {"provider": provider, **small, **settings})


def provider_for(name, **settings):
    return load_provider(config(name, **settings))


def plain(batch):
    return {name: (tensor.dtype, tensor.tolist()) for name, tensor in batch.items()}


def expected(source, indexes, split="train", controls=None):
    provider = load_provider(source)
    return [plain(provider.batch(split, index, controls)) for index in indexes]


def take(data, count, split="train"):
    return [plain(data.get_batch(split)) for _ in range(count)]


def rows_of(provider, files=1, split="train", controls=None):
    """Return the first files' rows as one batch."""
    built = [provider.build_file(split, index, controls) for index in range(files)]
    return {f.name: torch.cat([file[f.name].to(f.dtype) for file in built]) for f in provider.fields}


def rows_at(provider, first, count, split="train", controls=None):
    """Return rows as `plain` would show them in one batch, from the batches that the provider builds."""
    size = provider.config.batch_size
    batches = [
        provider.batch(split, n, controls) for n in range(first // size, -(-(first + count) // size))
    ]
    return plain({key: torch.cat([b[key] for b in batches])[first % size :][:count] for key in batches[0]})


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def indexes(queue, split="train"):
    with suppress(FileNotFoundError):
        return sorted(int(name.partition("-")[0]) for name in os.listdir(queue / split) if "-" in name)
    return []


def file_of(queue, index, split="train"):
    return until(lambda: next((queue / split).glob(f"{index:010d}-*.pt"), None))


def snapshot(folder):
    return {
        str(p): p.read_bytes()
        for p in folder.rglob("*")
        if p.is_file() and not {".members", ".trainers"} & {*p.parts}
    }


def metrics(out):
    with suppress(FileNotFoundError):
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().split("\n")[:-1]]
    return []


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def _produce(source, queue, log, serving, prelude):
    logging.basicConfig(filename=log, format="%(message)s")
    logging.getLogger("batchspool").setLevel(logging.DEBUG)
    try:
        if prelude:
            prelude()
        produce(source, queue, report=lambda activity: setattr(serving, "value", 1))
    except Exception as error:
        logging.error("%s: %s", type(error).__name__, error)
        raise SystemExit(1) from None


class Producer:
    def __init__(self, source, queue, prelude=None):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._serving = PROCESSES.RawValue("b", 0)
        self.process = PROCESSES.Process(
            target=_produce, args=(source, str(queue), self._log.name, self._serving, prelude)
        )
        self.process.start()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def published(self):
        return [line.split()[1] for line in self.log.splitlines() if line.startswith("Published")]

    def settled(self):
        """Wait until it serves or has failed, and say which."""
        until(lambda: self._serving.value or not self.process.is_alive())
        return bool(self._serving.value)

    def serving(self):
        assert self.settled(), self.log
        return self

    def failure(self):
        self.process.join(60)
        assert self.process.exitcode == 1, self.log
        return self.log

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()


class Command:
    def __init__(self, arguments, *, logs, **options):
        self._log = tempfile.NamedTemporaryFile(dir=logs, prefix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, arguments)),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
            **options,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @property
    def children(self):
        return [p for p in psutil.Process(self.process.pid).children(recursive=True) if not gone(p)]

    def says(self, text):
        until(lambda: text in self.output or self.process.poll() is not None, 120)
        assert text in self.output, self.output
        return self

    def succeeds(self, timeout_s=300):
        assert self.process.wait(timeout_s) == 0, self.output
        return self.output

    def fails(self):
        assert self.process.wait(120) not in (0, None), self.output
        return self.output

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            for child in self.children if self.process.poll() is None else []:
                child.kill()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _call(arguments, cwd, log):
    from batchspool.cli import main

    os.chdir(cwd)
    with open(log, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    main(list(map(str, arguments)))


def finish(cwd, *arguments, fails=False):
    """Run a batchspool command to its end in a process that is spared the imports. Return its output."""
    with tempfile.NamedTemporaryFile("r") as log:
        process = PROCESSES.Process(target=_call, args=(arguments, cwd, log.name))
        process.start()
        process.join(300)
        process.kill()
        output = log.read()
    assert process.exitcode == fails, output
    return output
