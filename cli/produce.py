"""`batchspool produce`, and its one line of status."""

import time
from contextlib import suppress

import click
from rich.live import Live

from ..common.format.meta import read_meta
from ..common.protocol.directory import TRAINERS, QueueDir
from ..common.signals import stop_on_signals
from ..common.terminal import console, printable
from . import options
from .options import checked_config, set_verbose


@click.command()
@click.argument("config")
@options.queue
@options.overrides
@options.workers(0, " With 0, produce in this process, as a debugger needs.")
@options.devices
@click.option("--ray", "address", metavar="ADDRESS", help="Run the workers on this Ray cluster, or `auto`.")
@click.option("--cpus-per-worker", type=click.FloatRange(0), help="What each asks Ray for.  [default: 1]")
@click.option("--gpus-per-worker", type=click.FloatRange(0), help="What each asks Ray for.  [default: 0]")
@options.verbose
def produce(
    config: str,
    queue: str,
    overrides: tuple[str, ...],
    workers: int | None,
    devices: tuple[str, ...],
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
    if devices and address:
        raise click.UsageError("Ray chooses the devices. Use --gpus-per-worker in place of --devices")
    loaded = checked_config(config, overrides)
    set_verbose(verbose)
    from ..producers.serving import loop
    from ..producers.serving.ray_workers import produce_on_ray
    from ..producers.serving.supervisor import supervise
    from ..producers.worker import give_device

    stop_on_signals()
    ticker = Ticker(queue, loaded.name)
    try:
        if address:
            produce_on_ray(loaded, queue, address, workers or 1, resources, ticker.tick)
        elif workers != 0:
            supervise(loaded, queue, workers or len(devices) or 1, ticker.tick, devices)
        else:
            if devices:
                give_device(devices[0])
            loop.produce(loaded, queue, report=ticker.tick)
    except KeyboardInterrupt:  # Not only `Stopped`: Ray replaces that with a plain one.
        console.print("Producer stopped.")
    finally:
        ticker.stop()


TERMINAL_EVERY_S = 1.5
LOG_EVERY_S = 30.0


class Ticker(Live):
    """Rewrites the line on a terminal. Anywhere else it prints it when it has changed, but seldom.

    It has no thread, since the supervisor forks.
    """

    def __init__(self, queue: str, name: str) -> None:
        super().__init__(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._queue, self._name = QueueDir(queue), name
        self._due: float | None = None
        self._line = ""

    def tick(self, *activity: str) -> None:
        now = time.monotonic()
        if self._due is None:
            console.print(printable(f"Producing {self._name} into {self._queue}. Ctrl-C stops it."))
            self._due = now + 0.5
            if meta := read_meta(self._queue):
                self._queue.splits = meta.split_names
        if now >= self._due:
            with suppress(OSError):
                old, self._line = self._line, self._describe()
                if console.is_terminal:
                    self.start()  # Not before, since preparing a corpus has a bar of its own.
                    self.update(self._line, refresh=True)
                elif self._line != old:
                    console.print(self._line)
            self._due = now + (TERMINAL_EVERY_S if console.is_terminal else LOG_EVERY_S)

    def _describe(self) -> str:
        parts = []
        for split in self._queue.splits:
            indexes = [file.file_idx for file in self._queue.files(split)]
            last = f" (to file {max(indexes):,})" if indexes else ""
            parts.append(f"{split}: {len(indexes)} ready{last}")
        trainers = len(self._queue.names(TRAINERS))
        parts.append(f"{trainers or 'no'} consumer{'s' * (trainers > 1)}")
        parts.append("building" if any(draft.file for draft in self._queue.drafts()) else "idle")
        return " | ".join(parts)
