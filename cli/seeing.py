"""`batchspool status`, `inspect`, `clean` and `configs`."""

import json
import sys
import time
from pathlib import Path

import click

from ..common.errors import ConfigError
from ..common.layout import SPLITS, QueueDir
from . import options

WATCH_EVERY_S = 1.0


@click.command()
@options.queue
@click.option("--watch", is_flag=True, help="Look again every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each look.")
def status(queue: str, watch: bool, as_json: bool) -> None:
    """Say who is using a queue, and who is waiting. It changes nothing."""
    from ..common.members import Roster
    from ..common.terminal import printable
    from ..tools.status import read_status, status_lines

    directory = QueueDir(queue)
    roster = Roster(directory)
    while True:
        found = read_status(directory, roster)
        if watch and not as_json:
            click.clear() if sys.stdout.isatty() else click.echo()
        click.echo(json.dumps(found) if as_json else printable("\n".join(status_lines(found))))
        if not watch:
            return
        time.sleep(WATCH_EVERY_S)


@click.command()
@click.argument("source")
@click.option(
    "--batch", "index", type=click.IntRange(0, 2**48), metavar="INDEX", help="By default, the first."
)
@click.option("--split", type=click.Choice(SPLITS), help="With a config.  [default: train]")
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
    from rich.console import Console

    from ..common.config import load_config
    from ..tools.inspection import inspect_config, inspect_file
    from ..tools.views import page_of, print_inspection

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


@click.command()
@options.queue
@click.option("--cache", is_flag=True, help="Clean the cache of corpora and tokenizers instead.")
def clean(queue: str, cache: bool) -> None:
    """Remove what batchspool made in a queue or the cache, unless it is in use."""
    from ..common.cache import cache_root
    from ..common.terminal import printable
    from ..tools.clean import clean_cache, clean_queue

    place, freed = (
        (cache_root(), clean_cache()) if cache else (QueueDir(queue), clean_queue(QueueDir(queue)))
    )
    click.echo(printable(f"Freed {freed / 1e6:,.1f} MB in {place}"))


@click.command()
@click.argument("name", required=False)
def configs(name: str | None) -> None:
    """List the bundled configs, or print one with every setting, to start from."""
    from ..tools.starters import starter, summaries

    if name:
        click.echo(starter(name), nl=False)
    else:
        click.echo("\n".join(f"{key:26} {summary}" for key, summary in summaries().items()))
