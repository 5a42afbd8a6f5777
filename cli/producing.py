"""`batchspool produce`."""

import logging
from typing import TYPE_CHECKING

import click

from ..common.signals import Stopped, stop_on_signals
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
@options.workers
@options.verbose
def produce(
    config: str, queue: str, overrides: tuple[str, ...], workers: int | None, verbose: bool
) -> None:
    """Keep a queue filled until stopped. CONFIG is a bundled name or a TOML file."""
    loaded = checked_config(config, overrides)
    set_verbose(verbose)
    from ..producers.serving import loop
    from ..producers.serving.workers import supervise
    from .ticker import Ticker

    stop_on_signals()
    try:
        with Ticker(queue, loaded.name) as ticker:
            if workers:
                supervise(loaded, queue, workers, ticker.tick)
            else:
                loop.produce(loaded, queue, report=lambda activity: ticker.start())
    except Stopped:
        click.echo("Producer stopped.", err=True)
