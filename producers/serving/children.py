"""Child processes that end with their parent, and tell it why they failed."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from ...common.errors import BatchspoolError, ProviderError
from ...common.signals import GRACE_S, Stopped, stop_on_signals

# Forking saves each worker the seconds and the memory of importing torch. It is safe here because a
# parent forks before it runs a provider or a model.
PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


def _run(parent: int, errors: Connection, target: Callable[..., None], *args: Any) -> None:
    """Be a child process that ends with its parent, and hands it any error to report."""

    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_S)
        os._exit(1)

    try:
        stop_on_signals()
        threading.Thread(target=watch_parent, daemon=True).start()
        target(*args)
    except Stopped as stop:
        sys.exit(stop.exit_code)
    except BatchspoolError as error:
        errors.send(error)
        sys.exit(1)


class Child:
    """A process that runs `target(*args)`."""

    def __init__(self, target: Callable[..., None], *args: Any) -> None:
        self._errors, sender = PROCESSES.Pipe(duplex=False)
        self.process: BaseProcess = PROCESSES.Process(
            target=_run, args=(os.getpid(), sender, target, *args)
        )
        self.process.start()
        sender.close()

    @property
    def endings(self) -> list[Any]:
        """For `wait`: one of these is ready once the child has ended or is about to."""
        return [self._errors, self.process.sentinel]

    def obituary(self) -> BatchspoolError:
        """Wait for the end, and return its cause."""
        wait(self.endings)
        try:
            error: BatchspoolError | None = self._errors.recv() if self._errors.poll() else None
        except (EOFError, OSError):
            error = None
        stop_children([self], ask=False)
        code = self.process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return error or ProviderError(f"producer process {self.process.pid} {how}")


def stop_children(children: list[Child], *, ask: bool = True, grace_s: float = 1.0) -> None:
    deadline = time.monotonic() + grace_s
    for child in children if ask else []:
        child.process.terminate()
    for child in children:
        child.process.join(max(0, deadline - time.monotonic()))
        child.process.kill()
        child.process.join()
