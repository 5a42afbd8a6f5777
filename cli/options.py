"""Options that several commands share, and what they do with them."""

import logging
from collections.abc import Callable

import click

from ..common.config import Config, load_config

queue = click.option(
    "--queue", default="queue", show_default=True, metavar="DIR", help="The queue directory."
)
overrides = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a setting, as in train.max_steps=200. May be repeated.",
)
verbose = click.option("--verbose", "-v", is_flag=True, help="Log each file that is published.")
out = click.option(
    "--out",
    metavar="DIR",
    help="For the checkpoint and metrics.  [default: out/<config>-<fingerprint>]",
)


def _devices(context: click.Context, option: click.Parameter, text: str | None) -> tuple[str, ...]:
    if text is None:
        return ()
    from ..producers.worker import check_device

    try:
        return tuple(check_device(name.strip()) for name in text.split(","))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


devices = click.option(
    "--devices",
    callback=_devices,
    metavar="LIST",
    help="For a teacher or a provider's own model, as in cuda:1,cuda:2. Workers take them in turn.",
)


def workers(least: int, more_help: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--workers",
        type=click.IntRange(least, 4096),
        metavar="N",
        help=f"Run N producer processes, and replace any that die or hang.{more_help}  "
        "[default: 1, or one a device]",
    )


def checked_config(source: str, overrides: tuple[str, ...]) -> Config:
    from ..trainer.settings import check_settings

    config = load_config(source, overrides)
    check_settings(config.train)
    return config


def set_verbose(verbose: bool) -> None:
    if verbose:
        logging.getLogger("batchspool").setLevel(logging.DEBUG)
