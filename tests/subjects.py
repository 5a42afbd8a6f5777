"""What tests run in processes of their own. A new process cannot import a test module."""

import errno
import fcntl
import itertools
import os
import signal
import stat
import time

import torch.utils.serialization  # noqa: F401  (Now, since it may be closed to another user later.)
from support import expected, take

from batchspool.common.format import files
from batchspool.consumer import DatasetConsumer
from batchspool.producers import load_provider, produce
from batchspool.producers.serving import scheduling


def die_at_write(count):
    """Make this process kill itself inside torch.save, or just before it publishes a file."""
    calls = itertools.count()

    def fatal(function):
        def call(first, second):
            if isinstance(first, files._Sink):
                first.target.flush()
            counts = not isinstance(second, str) or second.endswith(".pt")
            if counts and next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(first, second)

        return call

    def arm(self, original=scheduling.CursorWatcher.busy):  # Once it has published its first file.
        scheduling.CursorWatcher.busy = original
        files._Sink.write, os.rename = fatal(files._Sink.write), fatal(os.rename)

    scheduling.CursorWatcher.busy = arm


def stop_midway(queue, results):
    with DatasetConsumer(queue) as data:
        batches = take(data, 2)
        os.kill(os.getpid(), signal.SIGSTOP)
        results.put(batches + take(data, 30))


def with_quota(queue, most_files):
    """Fail to write more than so many queue files, on a disk that says it has room."""

    def write(sink, data, real=files._Sink.write):
        if len(list(queue.glob("*/*.pt"))) >= most_files and ".draft" in str(sink.target.name):
            sink.error = OSError(errno.EDQUOT, "Disk quota exceeded")
        real(sink, data)

    files._Sink.write = write


def unsupported_flock(*arguments):
    raise OSError(errno.ENOLCK, "No locks available")


def with_locks_only_on_folders(number):
    """As on NFS with no lock daemon, which still locks a folder locally."""

    def flock(file, operation, real=fcntl.flock):
        if not stat.S_ISDIR(os.fstat(file if isinstance(file, int) else file.fileno()).st_mode):
            raise OSError(number, os.strerror(number))
        real(file, operation)

    fcntl.flock = flock


def without_flock_and_with_clock_off_by(hours):
    true_time, true_time_ns = time.time, time.time_ns
    time.time = lambda: true_time() + 3600 * hours
    time.time_ns = lambda: true_time_ns() + 3600 * hours * 10**9
    fcntl.flock = unsupported_flock


def as_user(user, source, queue, *, trains):
    """Produce or train with a private umask, as a user whose only tie to the other is group 4000."""
    provider, wanted = load_provider(source), expected(source, range(30))
    stream = provider.stream(provider.config)  # This reads source files.
    provider.stream = lambda config: stream
    "".encode("cp437")  # zipfile loads this codec late.
    os.setgroups([4000])
    os.setgid(user)
    os.setuid(user)
    os.umask(0o077)
    if not trains:
        produce(provider, queue)
    with DatasetConsumer(queue, timeout_s=30) as data:
        assert take(data, 30) == wanted
