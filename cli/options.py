"""Options that several commands share."""

import click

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
workers = click.option(
    "--workers",
    type=click.IntRange(1, 4096),
    metavar="N",
    help="Run N producer processes, and restart any that die.",
)
verbose = click.option("--verbose", "-v", is_flag=True, help="Log each file that is published.")
out = click.option(
    "--out",
    metavar="DIR",
    help="For the checkpoint and metrics.  [default: out/<config>-<fingerprint>]",
)
