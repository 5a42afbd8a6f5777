"""`batchspool train`, `run` and `sample`."""

from pathlib import Path
from typing import Any

import click

from ..common.config import apply_override
from ..common.errors import ConfigError
from ..common.signals import stop_on_signals
from ..common.terminal import printable
from . import options
from .options import checked_config, set_verbose


@click.command()
@click.argument("config", required=False)
@options.queue
@options.overrides
@options.out
def train(config: str | None, queue: str, overrides: tuple[str, ...], out: str | None) -> None:
    """Train the reference model on a queue, or resume.

    Without CONFIG, the settings are those of the live producers, which must agree.
    """
    stream = name = None
    if config:
        loaded = checked_config(config, overrides)
        from ..producers import stream_of

        table, stream, name = loaded.train, stream_of(loaded), loaded.name
    else:
        table = _train_table(overrides)
    from ..trainer.train import train

    stop_on_signals()
    _print_sample(train(queue, Path(out) if out else None, table, stream, name=name))


def _train_table(overrides: tuple[str, ...]) -> dict[str, Any]:

    values: dict[str, Any] = {"train": {}}
    for override in overrides:
        if (key := apply_override(values, override)) != "train" or not isinstance(values[key], dict):
            raise ConfigError(
                f"without a CONFIG, only train.KEY can be set here, not {key}. The stream's settings "
                "belong to the producer."
            )
    return dict(values["train"])


@click.command()
@click.argument("config")
@options.queue
@options.overrides
@options.out
@options.workers(1)
@options.devices
@options.verbose
def run(
    config: str,
    queue: str,
    overrides: tuple[str, ...],
    out: str | None,
    workers: int | None,
    devices: tuple[str, ...],
    verbose: bool,
) -> None:
    """Produce and train at once, in one terminal."""
    loaded = checked_config(config, overrides)
    set_verbose(verbose)
    from ..producers.serving.supervisor import in_background
    from ..trainer.train import train

    stop_on_signals()
    with in_background(loaded, queue, workers or len(devices) or 1, devices):
        run_dir = train(queue, Path(out) if out else None, loaded.train, name=loaded.name)
    _print_sample(run_dir)


def _print_sample(run_dir: Path | None) -> None:
    from ..trainer.sample import Sampling, sample

    if run_dir is not None:
        try:
            click.echo(f"Sample:\n{printable(sample(run_dir, Sampling()))}")
        except ConfigError as error:
            click.echo(f"No sample: {error}", err=True)


@click.command()
@click.argument("checkpoint", default="out")
@click.option("--prompt", default="", help="Text to go on from, or with blanks to fill.")
@click.option(
    "--blank", help="Stands for one token in the prompt, or for a span.  [default: _, or <FILL> for spans]"
)
@click.option(
    "--length", type=click.IntRange(1, 100_000), default=200, show_default=True, help="Tokens to add."
)
@click.option(
    "--temperature",
    type=click.FloatRange(0, 100),
    default=0.8,
    show_default=True,
    help="0 takes the likeliest.",
)
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, show_default=True)
def sample(checkpoint: str, **settings: Any) -> None:
    """Generate text. CHECKPOINT is a file or a directory, by default the newest run under out/."""
    if settings["blank"] == "":
        raise ConfigError("--blank cannot be empty")
    from ..trainer.sample import Sampling, sample

    settings["blank"] = settings["blank"] or ""
    click.echo(printable(sample(Path(checkpoint), Sampling(**settings))))
