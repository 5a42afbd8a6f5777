"""Run producers as Ray tasks. Ray places and restarts them; the queue is all that they share."""

import faulthandler
import logging
import os
import pickle
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.config import Config
from ...common.errors import BatchspoolError, ProviderError, QueueError
from ...common.extras import require
from ...common.protocol.directory import MEMBERS, QueueDir
from ...common.protocol.members import Member, Roster, State
from ..fingerprint import code_files
from ..registry import resolve
from ..worker import give_device
from .admission import JobWorker, retry_after_s
from .loop import produce
from .ray_cluster import MAX_RESTARTS, connect, environment_for, soon

log = logging.getLogger("batchspool")


def produce_on_ray(
    config: Config,
    queue: str,
    address: str,
    count: int,
    resources: dict[str, float],
    tick: Callable[[], None],
) -> None:
    """Keep `count` producers running on a cluster. Once one serves, `tick` is called now and then.

    An exception ends the job at once, unless it only keeps a worker from starting while others serve.
    """
    sources = {str(file): file.read_bytes() for file in code_files(*resolve(config))}
    directory = QueueDir(queue)
    ray = connect(address)
    member, roster = Member(directory, State.LAUNCHING), Roster(directory, trainers=False)
    store = require("ray.experimental.internal_kv", "ray")
    try:
        try:
            member.announce(State.LAUNCHING)
        except OSError as error:
            raise directory.unusable(error) from None
        task = ray.remote(max_retries=MAX_RESTARTS, max_calls=1, scheduling_strategy="SPREAD", **resources)(
            _work
        )
        settings = environment_for(config)
        job = (config, directory.root, member.id, sources, os.getcwd(), settings, log.getEffectiveLevel())
        workers = {task.remote(*job, 0): 0 for _ in range(count)}  # With its failed starts in a row.
        while True:
            ended = ray.wait(list(workers), timeout=0.5)[0]
            is_served = any(peer.serving and peer.alive for peer in roster.look().values())
            if is_served:
                tick()
            for worker in ended:
                try:
                    failure, had_served = ray.get(worker)
                except ray.exceptions.RayError as error:
                    raise ProviderError(f"Ray has given up on a worker: {error}") from None
                if had_served or not is_served:
                    raise failure
                pause_s = retry_after_s(failures := workers.pop(worker) + 1)
                log.warning("A worker cannot start, and is tried again in %g s: %s", pause_s, failure)
                workers[task.remote(*job, pause_s)] = failures
    finally:
        member.close()
        with suppress(Exception):  # The cluster may be gone.
            store._internal_kv_del(f"batchspool/{member.id}")
        ray.shutdown()


def _work(
    config: Config,
    queue: str,
    launcher: str,
    sources: dict[str, bytes],
    cwd: str,
    settings: dict[str, str],
    level: int,
    pause_s: float,
) -> tuple[BatchspoolError, bool]:
    """Be one producer. Return the error that ends it, and whether it had begun to serve."""
    log.addHandler(logging.StreamHandler())
    log.setLevel(level)
    log.propagate = False
    os.environ |= settings
    if os.path.isdir(cwd):
        os.chdir(cwd)
    time.sleep(pause_s)
    # Ray restarts a task with its first arguments, so what the job began with is kept in the cluster.
    store, key = require("ray.experimental.internal_kv", "ray"), f"batchspool/{launcher}"
    begun = store._internal_kv_get(key)
    worker = JobWorker(
        pickle.loads(begun) if begun else None,
        lambda job: store._internal_kv_put(key, pickle.dumps(job), overwrite=False),
        _die_if_hung,
    )
    try:
        _check_visible(QueueDir(queue), launcher)
        if not require("ray", "ray").get_gpu_ids():  # The node's GPUs are then somebody else's.
            give_device("cpu")
        with tempfile.TemporaryDirectory(prefix="batchspool-") as root:
            produce(_unpack(config, sources, root, cwd), queue, supervisor=worker)
    except BatchspoolError as error:
        return type(error)(f"on {socket.gethostname()}: {error}"), worker.is_serving
    raise AssertionError("produce() ends only with an exception")


def _die_if_hung(activity: str, limit_s: float) -> None:
    """Ray restarts a worker that dies. This timer needs no GIL, and prints where each thread was."""
    if limit_s:
        faulthandler.dump_traceback_later(limit_s, exit=True, file=sys.__stderr__ or 2)
    else:
        faulthandler.cancel_dump_traceback_later()


def _check_visible(queue: QueueDir, launcher: str) -> None:
    """A directory of the same name is not enough: the launcher's own entry must be in it."""
    if not soon(lambda: queue.exists() and any(name.startswith(launcher) for name in queue.names(MEMBERS))):
        raise QueueError(
            f"this node cannot see the queue {queue}. Put the queue on a filesystem that every "
            "node mounts at the same path."
        )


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
