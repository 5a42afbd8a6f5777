"""Any interleaving of taking, seeking, resizing, restoring, damage and crashes gives the plain stream."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from support import Producer, config, plain, rows_at

from batchspool.consumer import DatasetConsumer
from batchspool.producers import load_provider

SOURCE = config()
SIZES = st.sampled_from([1, 2, 3, 8, 11, 37])  # A file has 8 rows, and the backlog 24.


class Queue(RuleBasedStateMachine):
    """The model is a row, a batch size and the controls. Row `i` is whatever the provider builds alone."""

    @initialize()
    def start(self):
        self.folder = Path(tempfile.mkdtemp())
        self.queue, self.provider = self.folder / "queue", load_provider(SOURCE)
        self.producers, self.ranks = [Producer(SOURCE, self.queue)], []
        self.position, self.size, self.controls = 0, 2, {}
        self.open_ranks(1)
        self.save()

    def open_ranks(self, count):
        for rank in self.ranks:
            rank.close()
        self.ranks = [
            DatasetConsumer(self.queue, rank=r, world_size=count, batch_size=self.size, timeout_s=30)
            for r in range(count)
        ]

    def teardown(self):
        self.open_ranks(0)
        for producer in self.producers:
            producer.kill()
        shutil.rmtree(self.folder)

    @rule(steps=st.integers(1, 9))
    def take(self, steps):
        self.producers = self.producers or [Producer(SOURCE, self.queue)]
        for _ in range(steps):
            for rank in self.ranks:
                wanted = rows_at(self.provider, self.position, self.size, controls=self.controls)
                assert plain(rank.get_batch()) == wanted
                self.position += self.size

    @rule(index=st.integers(0, 40) | st.integers(0, 10**12))
    def seek(self, index):
        self.position = index * self.size
        for rank in self.ranks:
            rank.seek("train", index)

    @rule(size=SIZES)
    def resize(self, size):
        self.size = size
        for rank in self.ranks:
            rank.set_batch_size(size)
        self.take(1)

    @rule(controls=st.sampled_from([{}, {"offset": 1}, {"offset": 2}]))
    def steer(self, controls):
        self.controls = controls
        for rank in self.ranks:
            rank.steer(controls)

    @rule()
    def save(self):
        self.take(1)
        self.saved = (json.dumps(self.ranks[-1].state_dict()), self.position, self.controls)

    @rule(count=st.integers(1, 5), size=SIZES)
    def restore(self, count, size):
        self.size = size
        self.open_ranks(count)
        state, self.position, self.controls = self.saved
        for rank in self.ranks:
            rank.load_state_dict(json.loads(state))
        self.take(1)

    @precondition(lambda self: len(self.producers) < 2)
    @rule()
    def add_producer(self):
        self.producers.append(Producer(SOURCE, self.queue))

    @precondition(lambda self: self.producers)
    @rule()
    def kill_producer(self):
        self.producers.pop(0).kill()

    @rule(
        which=st.integers(0, 99),
        place=st.integers(0, 10**4),
        how=st.sampled_from(["flip", "cut", "delete", "swap"]),
    )
    def damage(self, which, place, how):
        with suppress(OSError, ZeroDivisionError):  # The file may be taken meanwhile.
            files = sorted(self.queue.glob("train/*.pt"))
            file, other = files[which % len(files)], files[place % len(files)]
            data = bytearray(file.read_bytes())
            data[place % len(data)] ^= 1 << which % 8
            damaged = {"flip": data, "cut": data[: place % len(data)], "swap": other.read_bytes()}
            file.unlink() if how == "delete" else file.write_bytes(damaged[how])
        self.take(1)

    @rule()
    def delete_queue(self):
        shutil.rmtree(self.queue, ignore_errors=True)
        self.take(1)


Queue.TestCase.settings = settings(
    max_examples=12,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TestQueue = Queue.TestCase
