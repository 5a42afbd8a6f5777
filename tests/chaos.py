"""`make chaos`: deliver a long stream while killing, stopping and damaging everything in reach.

One trainer and one producer live throughout, so that leaks show. A second job, of several ranks, is
killed again and again and resumes from its saved state at another world size and batch size. Every
batch that anyone receives is compared with the one that the provider builds without a queue.
"""

import errno
import faulthandler
import itertools
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

import click
import psutil
import torch
from support import PROCESSES, Producer, can, config, gone, until

from batchspool.consumer import DatasetConsumer
from batchspool.producers import load_provider
from batchspool.producers.serving.supervisor import supervise

WINDOW, PER_FILE, ROWS, MOST_RANKS = 6, 10, 4, 3
STREAM = config(
    "Hangable", batch_size=ROWS, block_size=64, batches_per_file=PER_FILE, max_backlog_files=WINDOW
)
DISK_KB = 200
"""Less than the windows ask for: beside the queue's own entries, it holds about twenty files."""


def receive(queue, rank, world_size, size, start, allowed, position):
    """Check every batch, up to the index in `allowed`. A wrong one ends the process with an error."""
    torch.set_num_threads(1)
    build = lru_cache(2)(load_provider(STREAM).build_file)
    with DatasetConsumer(queue, rank=rank, world_size=world_size, batch_size=size) as data:
        silence()
        data.load_state_dict(data.state_dict() | {"positions": {}, "extra_rows": {"train": start}})
        for row in itertools.count(start, world_size * size):
            while row >= allowed.value * ROWS:
                time.sleep(0.002)
            index, first = divmod(row + rank * size, PER_FILE * ROWS)
            files = [build("train", index + n) for n in range(1 + (first + size > PER_FILE * ROWS))]
            for name, tensor in data.get_batch("train").items():
                wanted = torch.cat([file[name] for file in files])[first : first + size]
                assert torch.equal(tensor, wanted.long()), f"the batch at row {row} is wrong"
            position.value = data.row()
            assert position.value == row + world_size * size


@contextmanager
def suppress_full():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


def silence():
    logging.getLogger("batchspool").setLevel(logging.ERROR)


def run_workers(queue, triggers):
    silence()
    faulthandler.register = lambda *arguments: signal.signal(
        signal.SIGUSR2, signal.SIG_IGN
    )  # No tracebacks.
    impatient = config(**STREAM.stream | {"triggers": str(triggers), "max_build_s": 1})
    supervise(impatient, str(queue), 2, lambda: None)


class Job:
    def __init__(self, queue, world_size, state, allowed, size=ROWS):
        self.positions = [PROCESSES.RawValue("q", state) for _ in range(world_size)]
        self.ranks = [
            PROCESSES.Process(
                target=receive, args=(queue, rank, world_size, size, state, allowed, position)
            )
            for rank, position in enumerate(self.positions)
        ]
        for rank in self.ranks:
            rank.start()

    @property
    def position(self):
        """In the stream's batches."""
        return self.row // ROWS

    @property
    def row(self):
        """What a checkpoint would hold now."""
        assert all(rank.is_alive() for rank in self.ranks), "a trainer failed"
        return min(position.value for position in self.positions)

    def kill(self):
        for rank in self.ranks:
            rank.kill()
            rank.join()


class Chaos:
    def __init__(self, folder, is_small, seed):
        queue = self.queue = folder / "disk/queue"
        self.triggers, self.is_small, self.random = folder / "triggers", is_small, random.Random(seed)
        self.triggers.mkdir()
        self.replaced, self.recent = 0, []
        self.allowed = PROCESSES.RawValue("q", 0)
        other = Producer(config(seed=1), folder / "other")
        self.foreign = until(lambda: next(folder.glob("other/train/*.pt"), None)).read_bytes()
        other.kill()
        self.lasting, self.passing = Producer(STREAM, queue).serving(), Producer(STREAM, queue)
        self.start_workers()
        self.trainer, self.job = Job(queue, 1, 0, self.allowed), Job(queue, 2, 0, self.allowed)

    def start_workers(self):
        self.parent = PROCESSES.Process(target=run_workers, args=(self.queue, self.triggers))
        self.parent.start()

    def close(self):
        for part in (self.trainer, self.job, self.lasting, self.passing, self.parent):
            part.kill()

    def pick(self, pattern):
        """Raises `IndexError` if there is nothing to damage just now."""
        return self.random.choice(sorted(self.queue.glob(pattern)))

    def flip(self, pattern):
        with suppress_full(), self.pick(pattern).open("r+b") as file:
            data = file.read() or b"\0"
            file.seek(place := self.random.randrange(len(data)))
            file.write(bytes([data[place] ^ 1 << self.random.randrange(8)]))

    def overwrite(self, data):
        with suppress_full(), self.pick("train/*.pt").open("r+b") as file:
            file.write(data)
            file.truncate()

    def pause(self, process):
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(self.random.choice([0.05] * 9 + [6]))  # Now and then, longer than any patience.
        os.kill(process.pid, signal.SIGCONT)

    def kill_producer(self):
        self.passing.kill()
        self.passing = Producer(STREAM, self.queue)

    def worker(self):
        return self.random.choice(psutil.Process(self.parent.pid).children())

    def kill_worker(self):
        self.await_replacements()
        self.worker().kill()

    def await_replacements(self):
        """Only its supervisor may end a hung worker."""
        for trigger in list(self.triggers.iterdir()):
            trigger.unlink(missing_ok=True)
            if trigger.suffix == ".hung":
                with suppress(psutil.NoSuchProcess):
                    until(partial(gone, psutil.Process(int(trigger.stem))))
                self.replaced += 1

    def fill_disk(self):
        filler = self.queue.with_name("filler")
        with suppress(OSError):
            filler.write_bytes(bytes(DISK_KB << 10))
        time.sleep(self.random.choice([0.05] * 9 + [2]))
        filler.unlink()

    def kill_parent(self):
        self.await_replacements()
        self.parent.kill()
        self.start_workers()

    def kill_ranks(self):
        saved = self.job.row
        self.job.kill()
        self.job = Job(
            self.queue,
            self.random.randint(1, MOST_RANKS),
            saved,
            self.allowed,
            self.random.choice([3, ROWS, 7]),
        )

    def faults(self):
        return {
            "kill a producer": self.kill_producer,
            "kill a worker": self.kill_worker,
            "kill the workers' parent": self.kill_parent,
            "hang a worker": lambda: (self.triggers / str(self.worker().pid)).touch(),
            **({"fill the disk": self.fill_disk} if self.is_small else {}),
            "kill and resize a job": self.kill_ranks,
            "stop a producer": lambda: self.pause(self.lasting.process),
            "stop a rank": lambda: self.pause(self.job.ranks[0]),
            "flip a bit in a file": lambda: self.flip("train/*.pt"),
            "flip a bit in meta.pkl": lambda: self.flip("meta.pkl"),
            "flip a bit in a private entry": lambda: self.flip(".[cmt]*/*"),
            "truncate a file": lambda: os.truncate(self.pick("train/*.pt"), self.random.randrange(4000)),
            "empty a file": lambda: self.overwrite(b""),
            "swap in another index": lambda: self.overwrite(self.pick("*/*.pt").read_bytes()),
            "swap in another stream": lambda: self.overwrite(self.foreign),
            "delete a file": lambda: self.pick("train/*.pt").unlink(),
            "delete a private entry": lambda: self.pick(".*/*").unlink(),
            "rm -rf queue": lambda: shutil.rmtree(self.queue, ignore_errors=True),
        }

    def footprint(self):
        """Megabytes, threads and descriptors of the two processes that live throughout."""
        processes = [psutil.Process(p.pid) for p in (self.trainer.ranks[0], self.lasting.process)]
        return [(p.memory_info().rss / 1e6, p.num_threads(), p.num_fds()) for p in processes]

    def describe(self):
        """Say what a stuck run looks like."""
        places = [[own.value for own in job.positions] for job in (self.trainer, self.job)]
        commands = (
            ["df", self.queue],
            ["ls", "-AlR", self.queue],
            [sys.executable, "-m", "batchspool", "status", f"--queue={self.queue}"],
        )
        shown = [subprocess.run(command, capture_output=True, text=True).stdout for command in commands]
        return "\n".join([f"At {places} after {self.recent[-8:]}", *shown, self.lasting.log[-1000:]])

    def run(self, batches, count):
        injected, footprints, most_files = Counter(), [], 0
        faults = list(self.faults().items())
        turns = (fault for _ in itertools.count() for fault in self.random.sample(faults, len(faults)))
        while (done := injected.total()) < count:
            # Each fault lands while batches are flowing.
            start, self.allowed.value = batches * done // count, batches * (done + 1) // count
            time.sleep(self.random.random() * 0.02)
            name, inject = next(turns)
            with suppress(IndexError, FileNotFoundError, psutil.NoSuchProcess):
                inject()
                injected[name] += 1
                self.recent.append(name)
            until(lambda start=start: self.trainer.position > (start + self.allowed.value) // 2)
            until(lambda start=start: self.job.position >= start)
            footprints.append(self.footprint())
            most_files = max(most_files, len(list(self.queue.glob("train/*.pt"))))
        until(lambda: self.trainer.position == batches and self.job.position >= batches)
        return injected, footprints, most_files


def chaos(batches, faults, seed):
    """Return a report, or raise `AssertionError`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (disk := Path(folder, "disk")).mkdir()
        is_small = can("mount", "-t", "tmpfs", "-o", f"size={DISK_KB}k", "none", disk)
        try:
            with closing(Chaos(Path(folder), is_small, seed)) as world:
                try:
                    injected, footprints, most_files = world.run(batches, faults)
                except AssertionError as error:
                    error.add_note(world.describe())
                    raise
        finally:
            if is_small:
                subprocess.run(["umount", "--lazy", disk], check=True)
    lines = [
        f"Two jobs took {batches:,} batches each through {faults} faults: none wrong, missing or repeated."
    ]
    lines += [f"{count:6}  {name}" for name, count in sorted(injected.items())]
    lines.append(f"The disk held {DISK_KB} KiB." if is_small else "A small disk needs the right to mount.")
    lines.append(f"The supervisor replaced {world.replaced} hung workers.")
    # Each of four producers can finish one file that is no longer wanted.
    bound = WINDOW * (1 + MOST_RANKS) + 4
    lines.append(f"At most {most_files} train files on disk; the windows allow {bound}.")
    assert most_files <= bound, lines[-1]
    quarter = len(footprints) // 4
    for who, samples in zip(("Trainer", "Producer"), zip(*footprints, strict=True), strict=True):
        for unit, slack, values in zip(
            ("MB", "threads", "descriptors"), (10, 3, 6), zip(*samples, strict=True), strict=True
        ):
            early, late = max(values[quarter : 2 * quarter]), max(values[-quarter:])
            lines.append(f"{who}: {early:.0f} {unit} in the second quarter, {late:.0f} in the last.")
            assert late <= early + slack, lines[-1]
    return "\n".join(lines)


@click.command()
@click.option("--batches", default=1_000_000)
@click.option("--faults", default=3000)
@click.option("--seed", default=0)
def main(batches, faults, seed):
    click.echo(chaos(batches, faults, seed))


if __name__ == "__main__":
    main()
