"""The `batchspool` command. Commands import torch only when they run, so that `--help` is quick."""

import logging
import sys
from collections.abc import Sequence

import click

from ..common.errors import BatchspoolError
from ..common.signals import Stopped, die_on_signals
from ..common.terminal import console, printable
from . import clean, configs, inspect, prepare, produce, status, train


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except BatchspoolError as error:
            raise click.ClickException(printable(str(error))) from None
        except Stopped as stop:
            sys.exit(stop.exit_code)


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if console.is_terminal:
            console.file.write("\r\x1b[K")  # A producer's status line may be there.
        console.print(printable(record.getMessage()))


@click.group(
    cls=_Commands,
    commands=[
        prepare.prepare,
        produce.produce,
        train.train,
        train.run,
        train.sample,
        status.status,
        inspect.inspect,
        clean.clean,
        configs.configs,
    ],
)
@click.version_option(package_name="batchspool")
def commands() -> None:
    """Producers write ready-made training batches into a directory; the trainer takes them out."""
    log = logging.getLogger("batchspool")
    log.handlers, log.propagate = [_Log()], False
    log.setLevel(logging.INFO)


def main(arguments: Sequence[str] | None = None) -> None:
    die_on_signals()
    commands(arguments, prog_name="batchspool")
