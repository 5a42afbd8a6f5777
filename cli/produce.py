"""`batchspool produce`, and its one line of status."""

import threading
import time
from contextlib import suppress
from typing import Self

import click

from ..common.protocol.directory import SPLITS, TRAINERS, QueueDir
from ..common.signals import stop_on_signals
from ..common.terminal import console, printable
from . import options
from .options import checked_config, set_verbose


@click.command()
@click.argument("config")
@options.queue
@options.overrides
@options.workers(0, " With 0, produce in this process, as a debugger needs.")
@click.option("--ray", "address", metavar="ADDRESS", help="Run the workers on this Ray cluster, or `auto`.")
@click.option("--cpus-per-worker", type=click.FloatRange(0), help="What each asks Ray for.  [default: 1]")
@click.option("--gpus-per-worker", type=click.FloatRange(0), help="What each asks Ray for.  [default: 0]")
@options.verbose
def produce(
    config: str,
    queue: str,
    overrides: tuple[str, ...],
    workers: int | None,
    address: str | None,
    cpus_per_worker: float | None,
    gpus_per_worker: float | None,
    verbose: bool,
) -> None:
    """Keep a queue filled until stopped. CONFIG is a bundled name or a TOML file."""
    asked = {"num_cpus": cpus_per_worker, "num_gpus": gpus_per_worker}
    resources = {key: value for key, value in asked.items() if value is not None}
    if resources and not address:
        raise click.UsageError("--cpus-per-worker and --gpus-per-worker need --ray")
    loaded = checked_config(config, overrides)
    set_verbose(verbose)
    from ..producers.serving import loop
    from ..producers.serving.ray_workers import produce_on_ray
    from ..producers.serving.supervisor import supervise

    stop_on_signals()
    try:
        with Ticker(queue, loaded.name) as ticker:
            if address:
                produce_on_ray(loaded, queue, address, workers or 1, resources, ticker.tick)
            elif workers != 0:
                supervise(loaded, queue, workers or 1, ticker.tick)
            else:
                loop.produce(loaded, queue, report=lambda activity: ticker.start())
    except KeyboardInterrupt:  # Not only `Stopped`: Ray replaces that with a plain one.
        click.echo("Producer stopped.", err=True)


TERMINAL_EVERY_S = 1.5
LOG_EVERY_S = 30.0


class Ticker:
    """Rewrites the line on a terminal. Anywhere else it prints it when it has changed, but seldom."""

    def __init__(self, queue: str, name: str) -> None:
        self._queue, self._name = QueueDir(queue), name
        self._due: float | None = None
        self._line = ""
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        if self._thread is not None:
            self._thread.join()
        self._rewrite("")

    def start(self) -> None:
        """Tick on a thread from now on."""
        if self._thread is None:
            self.tick()
            self._thread = threading.Thread(target=self._keep_ticking, daemon=True)
            self._thread.start()

    def tick(self) -> None:
        now = time.monotonic()
        if self._due is None:
            console.print(printable(f"Producing {self._name} into {self._queue}. Ctrl-C stops it."))
            self._due = now + 0.5
        if now >= self._due:
            with suppress(OSError):
                line = self._describe()
                if console.is_terminal:
                    self._rewrite(line)
                elif line != self._line:
                    console.print(line)
                self._line = line
            self._due = now + (TERMINAL_EVERY_S if console.is_terminal else LOG_EVERY_S)

    def _keep_ticking(self) -> None:
        while not self._done.wait(TERMINAL_EVERY_S):
            self.tick()

    def _rewrite(self, line: str) -> None:
        if console.is_terminal:
            # The cursor goes back to the start, so that a log line simply overwrites this one.
            console.file.write(f"\x1b[K{line[: console.width - 1]}\r")
            console.file.flush()

    def _describe(self) -> str:
        parts = []
        for split in SPLITS:
            indexes = [file.file_idx for file in self._queue.files(split)]
            last = f" (to file {max(indexes):,})" if indexes else ""
            parts.append(f"{split}: {len(indexes)} ready{last}")
        trainers = len(self._queue.names(TRAINERS))
        parts.append(f"{trainers or 'no'} consumer{'s' * (trainers > 1)}")
        parts.append("building" if any(draft.file for draft in self._queue.drafts()) else "idle")
        return " | ".join(parts)
