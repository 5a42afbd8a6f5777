"""Stop promptly and tidily on Ctrl-C and SIGTERM."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

GRACE_S = 1.5
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    """Raised in the main thread by the first stop signal."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


class _Stop:
    """This process's stop request."""

    number: int | None = None
    delayed = False
    delivered = False


def _deliver() -> None:
    if _Stop.number is not None and not _Stop.delayed and not _Stop.delivered:
        _Stop.delivered = True
        # Libraries sometimes swallow the exception. Dying at any point is safe, so insist.
        insist = threading.Timer(GRACE_S, _exit_unless_delayed, [128 + _Stop.number])
        insist.daemon = True
        insist.start()
        raise Stopped(_Stop.number)


def _exit_unless_delayed(code: int) -> None:
    while _Stop.delayed:
        threading.Event().wait(GRACE_S)
    os._exit(code)


def stop_on_signals() -> None:
    """Turn the first SIGINT or SIGTERM into `Stopped`, and end the process soon after in any case."""

    def handle(number: int, frame: FrameType | None) -> None:
        _Stop.number = _Stop.number or number
        _deliver()

    for number in _SIGNALS:
        signal.signal(number, handle)


def stopping() -> bool:
    return _Stop.number is not None


def stopped() -> Stopped:
    """Return the exception for this process's stop signal, or for SIGTERM if another process got it."""
    return Stopped(_Stop.number or signal.SIGTERM)


def die_on_signals() -> None:
    """End silently on either signal: right while importing, when there is nothing to tidy."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def uninterrupted(delayed: bool = True) -> Iterator[None]:
    """Delay the effect of `stop_on_signals` until the block ends. False allows it again within one."""
    outer, _Stop.delayed = _Stop.delayed, delayed
    try:
        _deliver()
        yield
    finally:
        _Stop.delayed = outer
    _deliver()
