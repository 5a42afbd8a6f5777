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

from batchspool.consumer import DatasetConsumer
from batchspool.producers import load_provider, produce
from batchspool.producers.serving import scheduling


def die_at_write(count):
    """Make this process kill itself after `count` parts of files, or just before it publishes one."""
    calls, writev, rename = itertools.count(), os.writev, os.rename

    def go_on():
        if next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    def fatal_writev(descriptor, parts):
        return sum(go_on() or writev(descriptor, [part]) for part in parts)

    def fatal_rename(draft, path):
        if str(path).endswith(".pt"):
            go_on()
        rename(draft, path)

    def arm(self, original=scheduling.CursorWatcher.busy):  # Once it has published its first file.
        scheduling.CursorWatcher.busy = original
        os.writev, os.rename = fatal_writev, fatal_rename

    scheduling.CursorWatcher.busy = arm


def stop_midway(queue, results):
    with DatasetConsumer(queue) as data:
        batches = take(data, 2)
        os.kill(os.getpid(), signal.SIGSTOP)
        results.put(batches + take(data, 30))


def with_quota(queue, most_files):
    """Fail to write more than so many queue files, on a disk that says it has room."""

    def writev(descriptor, parts, real=os.writev):
        if len(list(queue.glob("*/*.pt"))) >= most_files:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return real(descriptor, parts)

    os.writev = writev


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
