"""Run producers as Ray tasks. Ray places and restarts them; the queue is all that they share."""

import logging
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.config import Config
from ...common.errors import BatchspoolError, ConfigError, ProviderError, QueueError
from ...common.extras import require
from ...common.layout import MEMBERS, QueueDir
from ...common.members import Member, Roster, State
from ...common.signals import stop_on_signals
from ..identity import code_files
from ..loading import resolve
from .loop import produce

log = logging.getLogger("batchspool")

MAX_RESTARTS = 50
"""For each worker, after a kill or the loss of its node. An exception ends the job at once."""
SEE_QUEUE_S = 3.0


def produce_on_ray(
    config: Config,
    queue: str,
    address: str,
    count: int,
    resources: dict[str, float],
    tick: Callable[[], None],
) -> None:
    """Keep `count` producers running on a cluster. Once one serves, `tick` is called now and then."""
    ray = require("ray", "ray")
    sources = {str(file): file.read_bytes() for file in code_files(*resolve(config))}
    directory = QueueDir(queue)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(f"cannot reach a Ray cluster at {address}: {error}") from None
    stop_on_signals()  # Ray has installed a handler of its own.
    member, roster = Member(directory, State.LAUNCHING), Roster(directory)
    try:
        try:
            member.announce(State.LAUNCHING)
        except OSError as error:
            raise directory.unusable(error) from None
        task = ray.remote(max_retries=MAX_RESTARTS, max_calls=1, scheduling_strategy="SPREAD", **resources)(
            _work
        )
        cache = os.environ.get("BATCHSPOOL_CACHE")
        job = (config, directory.root, member.id, sources, os.getcwd(), cache, log.getEffectiveLevel())
        workers = [task.remote(*job) for _ in range(count)]
        while not (ended := ray.wait(workers, timeout=0.25)[0]):
            if any(peer.serving and peer.alive for peer in roster.look().values()):
                tick()
        try:
            failure = ray.get(ended[0])
        except ray.exceptions.RayError as error:
            failure = ProviderError(f"Ray has given up on a worker: {error}")
        raise failure
    finally:
        member.close()
        ray.shutdown()


def _work(
    config: Config,
    queue: str,
    launcher: str,
    sources: dict[str, bytes],
    cwd: str,
    cache: str | None,
    level: int,
) -> BatchspoolError:
    """Be one producer, and return the error that ends it."""
    log.addHandler(logging.StreamHandler())
    log.setLevel(level)
    log.propagate = False
    if cache:
        os.environ["BATCHSPOOL_CACHE"] = cache
    if os.path.isdir(cwd):
        os.chdir(cwd)
    try:
        _check_visible(QueueDir(queue), launcher)
        with tempfile.TemporaryDirectory(prefix="batchspool-") as root:
            produce(_unpack(config, sources, root, cwd), queue)
    except BatchspoolError as error:
        return type(error)(f"on {socket.gethostname()}: {error}")
    raise AssertionError("produce() ends only with an exception")


def _check_visible(queue: QueueDir, launcher: str) -> None:
    """A directory of the same name is not enough: the launcher's own entry must be in it."""
    deadline = time.monotonic() + SEE_QUEUE_S
    while not any(name.startswith(launcher) for name in queue.names(MEMBERS)):
        if time.monotonic() > deadline:
            raise QueueError(
                f"this node cannot see the queue {queue}. Put the queue on a filesystem that every "
                "node mounts at the same path."
            )
        time.sleep(0.1)


def _unpack(config: Config, sources: dict[str, bytes], root: str, cwd: str) -> Config:
    """Write the user's code under `root`, at its own paths, and return a config that names the copies."""
    for name, source in sources.items():
        copy = Path(root + name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source)
    sys.path += [f"{root}{folder}" for folder in {cwd, *config.folders.values()}]

    def redirect(value: Any, folder: Path | None) -> Any:
        if isinstance(value, dict):
            return {key: redirect(item, folder) for key, item in value.items()}
        if isinstance(value, list):
            return [redirect(item, folder) for item in value]
        if isinstance(value, str) and ".py:" in value:
            file, _, name = value.rpartition(":")
            for base in (folder, cwd):
                if base and (path := str(Path(base, Path(file).expanduser()))) in sources:
                    return f"{root}{path}:{name}"
        return value

    stream = {key: redirect(value, config.folders.get(key)) for key, value in config.stream.items()}
    return replace(config, stream=stream)
