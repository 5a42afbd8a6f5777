"""A trainer's own producers: a supervisor process that starts them, and ends with the trainer.

The supervisor has a session of its own, so Ctrl-C and a notebook's interrupt leave it running, and it can
tidy up after the trainer's whole process group is killed. It never signals the trainer. If it gives up, its
error waits in a pipe until the trainer has to wait for a batch.
"""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

import cloudpickle
import torch

from ..common.errors import BatchspoolError, ConfigError, ProviderError
from ..common.filesystem import lock
from ..common.protocol.directory import SPARES, QueueDir
from ..common.protocol.members import Roster
from ..common.signals import Stopped
from ..producers.serving.supervisor import MAX_DEATHS, Source, end_with, supervise

STANDBY_S = 0.05
_OWNER = ".owner"
_FRESH = """
import os, sys
os.setsid()  # Not by posix_spawn, which cannot do it in some builds of Python.
from multiprocessing.connection import Connection
pipe = Connection(int(sys.argv[1]))
sys.path[:], job = pipe.recv()
from {module} import run_pickled
run_pickled(job, pipe)
"""


class PrivateQueue:
    """A temporary directory. Its owner holds a lock in it, so that the next finds those of the dead."""

    def __init__(self) -> None:
        prefix = f"batchspool-queue-{socket.gethostname()}-"
        for other in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
            with suppress(OSError):
                if other.lstat().st_uid == os.getuid() and _is_abandoned(other):
                    shutil.rmtree(other)
        self.path = tempfile.mkdtemp(prefix=prefix)
        os.mkdir(Path(self.path, SPARES))
        self._held = Path(self.path, f"{_OWNER}.draft").open("wb")  # noqa: SIM115
        if lock(self._held):
            os.rename(self._held.name, Path(self.path, _OWNER))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._held.close()


def _is_abandoned(queue: Path) -> bool:
    if not any(queue.glob(f"{_OWNER}*")):  # Its making or its removal was interrupted.
        return time.time() - queue.stat().st_mtime > 3600
    with (queue / _OWNER).open("r+b") as file:
        return bool(lock(file))


class Job(NamedTuple):
    source: Source
    queue: str
    workers: int
    is_private: bool
    """Whether the queue goes when the trainer does. Otherwise, other trainers may bring workers too."""
    trainer: int


class Crew:
    """The trainer's handle on its supervisor.

    Args:
        forks: Fork, which is instant, and shares the trainer's objects and memory.
            Otherwise start a new interpreter, which may use CUDA, and send it the job by cloudpickle.
    """

    def __init__(self, job: Job, *, forks: bool) -> None:
        self._job, self._forks = job, forks
        self._error: BatchspoolError | None = None
        self._deaths: list[float] = []
        self._pid: int | None = None
        self._start()

    def check(self) -> bool:
        """Say whether the supervisor runs, or raise why it gave up. Replace a killed one."""
        if self._error is None and self._pid is not None:
            has_ended = self._has_ended()
            with suppress(EOFError, OSError):
                self._error = self._pipe.recv() if self._pipe.poll() else None
            if has_ended and self._error is None:
                self._deaths = [at for at in self._deaths if at > time.monotonic() - 60] + [
                    time.monotonic()
                ]
                if len(self._deaths) > MAX_DEATHS:
                    self._error = ProviderError("the process that runs the workers dies again and again")
                else:
                    self._pipe.close()
                    self._start()
        if self._error is not None:
            raise self._error
        return self._pid is not None

    def stop(self) -> None:
        """End the supervisor and its workers, and wait for that."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            deadline = time.monotonic() + 3
            if self._pid is not None and not self._has_ended():
                os.kill(self._pid, number)
            while not self._has_ended() and time.monotonic() < deadline:
                time.sleep(0.002)
        self._pipe.close()

    def _has_ended(self) -> bool:
        try:
            if self._pid is not None and os.waitpid(self._pid, os.WNOHANG)[0]:
                self._pid = None
        except ChildProcessError:  # The trainer reaps its children by itself.
            self._pid = None
        return self._pid is None

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._pid = self._fork(theirs) if self._forks else self._spawn(theirs)

    def _fork(self, pipe: Connection) -> int:
        for stream in (sys.stdout, sys.stderr):  # Or the child would print it all again.
            with suppress(AttributeError, ValueError):
                stream.flush()
        # Held back until the child has put away the trainer's handlers, which may save a checkpoint.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pid = os.fork()
            if not pid:
                _run_forked(self._job, pipe)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid

    def _spawn(self, pipe: Connection) -> int:
        try:
            job = cloudpickle.dumps(self._job)
        except Exception as error:
            raise ConfigError(
                f"workers in a new interpreter need a copy of their objects, and one cannot be pickled: "
                f"{error}. Open files and connections when they are first used, not in __init__."
            ) from error
        program = [sys.executable, "-c", _FRESH.format(module=__name__), str(target := pipe.fileno() + 1)]
        handed = [(os.POSIX_SPAWN_DUP2, pipe.fileno(), target)]
        pid = os.posix_spawn(sys.executable, program, os.environ, file_actions=handed)
        pipe.close()
        with suppress(OSError):  # It has died at once, which `check` will find.
            self._pipe.send((sys.path, job))
        return pid


def _run_forked(job: Job, pipe: Connection) -> NoReturn:
    """Leave behind all that was the trainer's, and be the supervisor."""
    try:
        gc.freeze()  # Collecting the trainer's garbage would run its finalizers, and free CUDA tensors.
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)) or number == signal.SIGCHLD:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        multiprocessing.current_process().daemon = False  # A daemon may start no processes.
        torch.set_num_threads(1)  # OpenMP's threads have not come along.
        # Batches must not depend on where in the program the first was asked for.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            _run(job, pipe)
    finally:
        os._exit(1)


def run_pickled(job: bytes, pipe: Connection) -> NoReturn:
    try:
        loaded = pickle.loads(job)
    except Exception:
        pipe.send(ProviderError(f"the workers cannot load their objects:\n{traceback.format_exc()}"))
        os._exit(1)
    _run(loaded, pipe)


def _run(job: Job, pipe: Connection) -> NoReturn:
    try:
        end_with(job.trainer)
        if not job.is_private:
            _stand_by(QueueDir(job.queue))
        supervise(job.source, job.queue, job.workers, lambda: None)
    except Stopped:
        pass
    except BatchspoolError as error:
        pipe.send(error)
    except Exception:
        pipe.send(ProviderError(f"the workers could not be run:\n{traceback.format_exc()}"))
    finally:
        if job.is_private and os.getppid() != job.trainer:
            shutil.rmtree(job.queue, ignore_errors=True)
        os._exit(0)


def _stand_by(queue: QueueDir) -> None:
    """Return when nobody else has workers on the queue. The lock then stays with ours.

    Where locks do not reach, trainers that start together each run their workers, which only costs time.
    """
    roster, folder = Roster(queue, trainers=False), os.open(queue.root, os.O_RDONLY)
    while lock(folder) is False:
        time.sleep(STANDBY_S)
    while any(peer.alive is not False for peer in roster.look().values()):
        time.sleep(5 * STANDBY_S)
