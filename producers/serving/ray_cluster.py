"""What producing and preparing on Ray have in common, and the crew that prepares a corpus there."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from ...common.config import Config
from ...common.errors import BatchspoolError, ConfigError, CorpusError
from ...common.extras import require
from ...common.filesystem import cache_root, remove
from ...common.signals import stop_on_signals
from ..sources.cache import writing_cache
from ..sources.sharing import TICK_S, Crew, on_new_thread

MAX_RESTARTS = 50
"""For each worker or task, after a kill or the loss of its node."""
PASSED_ON = ("BATCHSPOOL_", "HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_", "TOKENIZERS_")
"""Workers get the launcher's environment variables that start with these."""
FOR_S3 = ("AWS_ACCESS_", "AWS_SE", "AWS_ENDPOINT_", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_EC2_")
"""And these, if the config has an s3:// address. A profile names a local file, so it stays behind."""
SEE_S = 3.0
"""How long a node may take to see what the launcher has just written."""


def connect(address: str) -> Any:
    """Return the module `ray`, connected to a cluster."""
    ray = require("ray", "ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(f"cannot reach a Ray cluster at {address}: {error}") from None
    stop_on_signals()  # Ray has installed a handler of its own.
    return ray


def environment_for(config: Config) -> dict[str, str]:
    prefixes = PASSED_ON + FOR_S3 * ("s3://" in repr(config.stream))
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def soon(is_true: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + SEE_S
    while not (answer := is_true()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return answer


class _RayCrew(Crew):
    """Tasks of one core each. Ray places them, and runs one again if its worker or its node is lost."""

    def __init__(self, ray: Any, size: int, environment: dict[str, str], mark: str) -> None:
        self._ray, self.size, self._place = ray, size, (environment, mark)
        self._call = ray.remote(num_cpus=1, max_retries=MAX_RESTARTS, scheduling_strategy="SPREAD")(_call)

    def run[T, R](self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[list[tuple[T, R]]]:
        waiting, running, shared = iter(tasks), dict[Any, T](), self._ray.put(function)
        while True:
            for task in islice(waiting, self.size - len(running)):
                running[self._call.remote(*self._place, shared, task)] = task
            if not running:
                return
            try:
                ended = [
                    (running.pop(own), self._ray.get(own))
                    for own in self._ray.wait(list(running), timeout=TICK_S)[0]
                ]
            except self._ray.exceptions.RayError as error:
                raise CorpusError(f"Ray has given up on a shard: {error}") from None
            for _, result in ended:
                if isinstance(result, BatchspoolError):
                    raise result
            yield ended


def _call[T, R](
    environment: dict[str, str], mark: str, function: Callable[[T], R], task: T
) -> R | BatchspoolError:
    os.environ |= environment
    try:
        if not soon(lambda: os.path.exists(mark)):
            raise CorpusError(
                f"this node cannot see the cache {cache_root()}. Set BATCHSPOOL_CACHE to a directory "
                "that every node mounts at the same path."
            )
        return on_new_thread(function, task)
    except BatchspoolError as error:
        return type(error)(f"on {socket.gethostname()}: {error}")


@contextmanager
def ray_crew(config: Config, address: str, size: int | None) -> Iterator[Crew]:
    """Yield a crew of `size` tasks at a time, or else of one for each of the cluster's CPUs."""
    ray, mark = connect(address), cache_root() / f"launcher-{secrets.token_hex(16)}"
    environment = environment_for(config) | {"BATCHSPOOL_CACHE": str(mark.parent)}
    try:
        with writing_cache():
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        size = size or max(int(ray.cluster_resources().get("CPU", 1)), 1)
        yield _RayCrew(ray, size, environment | {"TOKENIZERS_PARALLELISM": "false"}, str(mark))
    finally:
        remove(mark)
        ray.shutdown()
