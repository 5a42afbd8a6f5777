"""A `DatasetConsumer` that starts and stops its own producers."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..common.config import Config, load_config
from ..consumer import DatasetConsumer
from ..consumer.state import check_index
from ..producers import DataProviderBase
from ..producers.registry import resolve
from ..producers.serving.supervisor import Source
from .crew import Crew, Job, PrivateQueue

CONSUMER_OPTIONS = ("device", "rank", "world_size", "timeout_s", "expect")


class OwningConsumer(DatasetConsumer):
    """Its workers end when it is closed or collected, or when its process ends in any way.

    Args:
        queue: None for a private one. On a given one, the workers start only while no others serve it.
        workers: With 0 on a given queue, it relies on producers that somebody else runs.
    """

    def __init__(
        self,
        source: Source,
        queue: str | os.PathLike[str] | None,
        workers: int,
        *,
        forks: bool,
        **options: Any,
    ) -> None:
        with ExitStack() as undo:
            if is_private := queue is None:
                private = PrivateQueue()
                queue, workers = private.path, max(workers, 1)
                undo.callback(private.remove)
            self.stop_workers: Callable[[], None] = lambda: None
            helpers = undo.enter_context(ExitStack())
            super().__init__(queue, **options)
            undo.callback(self._finalizer)
            if workers:
                crew = Crew(
                    Job(source, self._session.queue.root, workers, is_private, os.getpid()), forks=forks
                )
                self._session.watch, self.stop_workers = crew.check, crew.stop
                helpers.callback(crew.stop)
            # The consumer first, or its heartbeat would put the directory back.
            self._finalizer = weakref.finalize(self, _close, os.getpid(), undo.pop_all())

    @property
    def queue(self) -> str:
        """The directory, for `batchspool status --queue` and `torch.load`."""
        return self._session.queue.root


def _close(pid: int, steps: ExitStack) -> None:
    if pid == os.getpid():
        steps.close()


def spool(
    config: str | Path | Config | type[DataProviderBase],
    workers: int = 1,
    *,
    queue: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> OwningConsumer:
    """Return a `DatasetConsumer` with producers of its own, which end with it or with its process.

    The producers run in a new interpreter, so they may use CUDA. This call does not wait for them. If they
    fail, their error is raised by the next call that has to wait.

        with spool("causal_lm", workers=2, corpus="books/", block_size=512) as data:
            batch = data.get_batch("train")

    Args:
        config: A bundled name, a TOML file, a loaded config, or a provider's class.
        workers: How many producer processes. With 0 and a `queue`, none are started.
        queue: By default a private temporary directory. Consumers that name the same one share one set of
            workers, as the ranks of a job should.
        settings: They replace the config's. `device`, `rank`, `world_size`, `timeout_s` and `expect` go to
            the consumer.

    Raises:
        ConfigError: If a setting is unknown or out of range.
    """
    options = {key: settings.pop(key) for key in CONSUMER_OPTIONS if key in settings}
    if isinstance(config, type):
        config = Config(config.__name__, {"provider": config})
    elif not isinstance(config, Config):
        config = load_config(config)
    folders = {key: folder for key, folder in config.folders.items() if key not in settings}
    config = replace(config, stream=config.stream | settings, folders=folders)
    cls, checked = resolve(config)
    if check_index(workers, "workers") > 4 and "max_backlog_files" not in config.stream:
        config = replace(config, stream=config.stream | {"max_backlog_files": 2 * workers})
    # Naming the stream hashes its files, and is needed only where others could serve another.
    stream = None if queue is None else cls.stream(checked)
    return OwningConsumer(config, queue, workers, forks=False, stream=stream, **options)
