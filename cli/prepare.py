"""`batchspool prepare`."""

import os
import time
from contextlib import nullcontext

import click

from ..common.filesystem import cache_root
from ..common.signals import stop_on_signals
from ..common.terminal import printable
from . import options


@click.command()
@click.argument("config")
@options.overrides
@click.option(
    "--workers",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="How many processes.  [default: one for each core]",
)
@click.option("--ray", "address", metavar="ADDRESS", help="Run the workers on this Ray cluster, or `auto`.")
@options.verbose
def prepare(
    config: str, overrides: tuple[str, ...], workers: int | None, address: str | None, verbose: bool
) -> None:
    """Tokenize a config's corpus into the cache ahead of time. Stopped, it goes on where it was."""
    loaded = options.checked_config(config, overrides)
    options.set_verbose(verbose)
    from ..producers.registry import load_provider
    from ..producers.serving.ray_cluster import ray_crew
    from ..producers.sources.sharing import Processes, working_with

    stop_on_signals()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    started = time.monotonic()
    hired = ray_crew(loaded, address, workers) if address else nullcontext(Processes(workers or cores))
    with hired as crew, working_with(crew):
        tokens = load_provider(loaded).own_meta.get("corpus_tokens", {})
    sizes = ", ".join(f"{count:,} {split}" for split, count in tokens.items())
    found = f"Tokens: {sizes}, in {cache_root()}" if sizes else f"{loaded.name} has no corpus to tokenize"
    click.echo(printable(f"Ready after {time.monotonic() - started:,.1f} s. {found}"))
