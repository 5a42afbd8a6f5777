"""`batchspool inspect`."""

import json
from pathlib import Path

import click
from rich.console import Console

from ..common.config import load_config
from ..common.errors import ConfigError
from . import options


@click.command()
@click.argument("source")
@click.option(
    "--batch", "index", type=click.IntRange(0, 2**48), metavar="INDEX", help="By default, the first."
)
@click.option("--split", metavar="NAME", help="With a config.  [default: train]")
@click.option("--controls", metavar="JSON", help="With a config: what the trainer had set with `steer`.")
@options.overrides
@click.option("--rows", type=click.IntRange(1), default=4, show_default=True, help="How many to decode.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Write a page to this file.")
def inspect(
    source: str,
    index: int | None,
    split: str | None,
    controls: str | None,
    overrides: tuple[str, ...],
    rows: int,
    html: Path | None,
) -> None:
    """Show a batch. SOURCE is a queue file (.pt), or a config, which needs no queue."""
    is_file = source.lower().endswith(".pt")
    if is_file and (split or controls or overrides):
        raise click.UsageError("--split, --controls and --set go with a config, not with a queue file")
    try:
        steered = dict(json.loads(controls or "{}"))
    except (TypeError, ValueError):
        raise ConfigError(
            f'--controls takes a JSON object, such as {{"stage": 3}}, not {controls}'
        ) from None

    from .inspection.report import inspect_config, inspect_file
    from .inspection.views import page_of, print_inspection

    if is_file:
        found = inspect_file(Path(source), index, rows)
    else:
        found = inspect_config(load_config(source, overrides), split or "train", index or 0, steered, rows)
    if html is None:
        print_inspection(found, Console(markup=False, highlight=False, emoji=False))
        return
    try:
        html.write_text(page_of(found), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {html}: {error.strerror}") from None
    click.echo(f"Wrote {html}", err=True)
