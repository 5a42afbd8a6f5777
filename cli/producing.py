"""`batchspool produce`."""

import logging
from typing import TYPE_CHECKING

import click

from ..common.signals import stop_on_signals
from . import options

if TYPE_CHECKING:
    from ..common.config import Config


def checked_config(source: str, overrides: tuple[str, ...]) -> "Config":
    from ..common.config import load_config
    from ..trainer.settings import check_settings

    config = load_config(source, overrides)
    check_settings(config.train)
    return config


def set_verbose(verbose: bool) -> None:
    if verbose:
        logging.getLogger("batchspool").setLevel(logging.DEBUG)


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
    from ..producers.serving.cluster import produce_on_ray
    from ..producers.serving.workers import supervise
    from .ticker import Ticker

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
