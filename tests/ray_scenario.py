"""Producers on a real two-node Ray cluster. test_ray.py runs this where there is only loopback."""

import fcntl
import os
import secrets
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from corpora import json_lines, texts, write
from support import TESTS, Command, config, expected, gone, provider_for, take, until
from user_data import Words, pad, read

from batchspool import SpoolLoader
from batchspool.common.protocol.directory import QueueDir
from batchspool.common.protocol.members import Roster
from batchspool.consumer import DatasetConsumer

assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
ADDRESS = "127.0.0.2:6379"
BIN, here = Path(sys.executable).parent, Path.cwd()
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0"}
os.environ |= {"RAY_TMPDIR": "/dev/shm", "RAY_health_check_initial_delay_ms": "0"}
os.environ |= {"RAY_health_check_period_ms": "500", "RAY_health_check_failure_threshold": "4"}
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
del os.environ["PYTHONPATH"]

for folder in ("code", "private"):
    (here / folder).mkdir()
(here / "code/helper.py").write_text((TESTS / "providers.py").read_text())
(here / "code/mine.py").write_text(
    "import os, helper\nclass Mine(helper.Numbered):\n"
    "    def setup(self): assert os.environ['HF_HOME'] == '/models' and not os.path.exists('no_starts')"
)
settings = "".join(f"{key} = {value}\n" for key, value in config().stream.items() if key != "provider")
(here / "code/job.toml").write_text(f'provider = "mine.py:Mine"\n{settings}')


def node(*options):
    """Start a node that sees neither code/ nor private/."""
    hide = 'mount -t tmpfs none code && mount -t tmpfs none private && exec "$@"'
    start = [BIN / "ray", "start", "--block", "--disable-usage-stats", "--num-cpus=2"]
    start += ["--node-ip-address=127.0.0.2", "--object-store-memory=100000000", *options]
    return Command(["unshare", "--mount", "sh", "-c", hide, "sh", *start], logs=here).says("started")


def launch(*options, config="job"):
    return Command(
        [BIN / "batchspool", "produce", f"code/{config}.toml", f"--ray={ADDRESS}", *options],
        logs=here,
        env=os.environ | {"HF_HOME": "/models"},
    )


def serving(roster=Roster(QueueDir("queue"))):  # noqa: B008
    return {p.info["pid"] for p in roster.look().values() if p.serving and p.alive and p.info}


head, other = node("--head", "--port=6379", "--include-dashboard=false"), node(f"--address={ADDRESS}")

shards = write(here / "shards", {f"{n}.jsonl": json_lines(texts(1200, n, 8000)) for n in range(4)})
(here / "code/text.toml").write_text(f'provider = "causal_lm"\ncorpus = "{shards}"')


def prepare(cache):
    command = [BIN / "batchspool", "prepare", "code/text.toml", f"--ray={ADDRESS}", "--set=tokenizer=bytes"]
    return Command(command, logs=here, env=os.environ | {"BATCHSPOOL_CACHE": str(here / cache)})


def killed_a_worker():
    """One that is about to take a shard, whose lock we hold."""
    for process in head.children + other.children:
        with suppress(psutil.Error):
            if any(file.path == str(held) for file in process.open_files()):
                process.kill()
                return True
    return False


assert "cannot see the cache" in prepare("private/cache").fails()
prepare("first").succeeds()
held = here / "cache" / f"{next((here / 'first').glob('shards/*/*')).relative_to(here / 'first')}.lock"
held.parent.mkdir(parents=True)
with held.open("w") as claim:
    fcntl.flock(claim, fcntl.LOCK_EX)
    job = prepare("cache")
    until(killed_a_worker)
job.succeeds()
os.environ["BATCHSPOOL_CACHE"] = str(here / "alone")
provider_for("causal_lm", corpus=shards, tokenizer="bytes")
made = [{p.name: p.read_bytes() for p in (here / own).glob("shards/*/*")} for own in ("cache", "alone")]
assert len(made[0]) == 4
assert made[0] == made[1]

assert "cannot see the queue" in launch("--queue=private/queue").fails()
assert "wrong phase" in launch("--queue=broken", "--set=bad_file=2").fails()

(here / "hang").touch()
hanging = [
    "--set=bad_file=50",
    "--set=fault=hang_once",
    f"--set=trigger={here}/hang",
    "--set=max_build_s=3",
]
job = launch(*hanging, "--workers=2", "--cpus-per-worker=1", "--gpus-per-worker=0").says("Producing")
until(lambda: len(serving()) == 2)
with DatasetConsumer("queue") as data:
    batches = take(data, 50)
    (here / "no_starts").touch()
    lost = serving() & {process.pid for process in other.children}
    assert lost
    for process in [psutil.Process(other.process.pid), *other.children]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.says("A worker cannot start")
    batches += take(data, 50)
    (here / "no_starts").unlink()
    until(lambda: len(serving() - lost) == 2, 120)
    before = serving() - lost
    assert batches + take(data, 150) == expected(config(), range(250))
    until(lambda: len(now := serving() - lost) == 2 and now != before, 120)  # The hung one is replaced.

workers = [psutil.Process(pid) for pid in serving()]
said = len(job.output)
job.ctrl_c()
assert "Traceback" not in job.succeeds()[said:]
until(lambda: all(map(gone, workers)))

(here / "code/user_data.py").write_text((TESTS / "user_data.py").read_text())
(here / "code/words.toml").write_text(
    'provider = "dataset"\ndataset = "user_data.py:make_words"\ncollate_fn = "user_data.py:pad"\n'
    "shuffle = true"
)
job = launch("--queue=words", "--workers=2", config="words").says("Producing")
ours, alone = (
    SpoolLoader(Words(), 16, shuffle=True, collate_fn=pad, **options)
    for options in ({"queue": "words", "num_workers": 0}, {})
)
assert read(ours, 300) == read(alone, 300)
job.ctrl_c()
job.succeeds()
print("The stream survived the loss of a node.")
