"""Epochs, saved states and ranks."""

import json
import pickle
import random
from collections import Counter
from itertools import islice

import pytest
from support import TESTS
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset
from user_data import Numbers, frozen, indexes_of, joined, read

from batchspool import SpoolLoader
from batchspool.consumer import StreamMismatchError
from batchspool.producers import ConfigError
from batchspool.producers.datasets.order import Order, Route
from batchspool.producers.datasets.recipe import Recipe


def test_every_state_resumes_to_the_unbroken_run(loader):
    unbroken, run, states = loader(Numbers(), 5, shuffle=True), [], []
    states.append((0, unbroken.state_dict()))
    for epoch in range(3):
        for batch in unbroken:
            run.append((epoch, frozen(batch)))
            states.append((len(run), unbroken.state_dict()))
        states.append((len(run), unbroken.state_dict()))
    resumed = loader(Numbers(), 5, shuffle=True, num_workers=2, batches_per_file=2)
    for done, state in reversed(states):
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert resumed.state_dict() | {"first_batch": None} == state | {"first_batch": None}
        assert [(e, frozen(batch)) for e in range(resumed.epoch, 3) for batch in resumed] == run[done:]


def test_stored_state_keeps_its_batches(loader):
    stored = json.loads((TESTS / "format_2/loader_state.json").read_text())
    resumed = loader(Numbers(), 5, shuffle=True, seed=7)
    resumed.load_state_dict(stored["state"])
    assert [{key: value.tolist() for key, value in batch.items()} for batch in resumed] == stored["rest"]
    with pytest.raises(ConfigError, match="loader version 99. Upgrade"):
        resumed.load_state_dict(stored["state"] | {"loader_version": 99})
    with pytest.raises(ConfigError, match="not the result of SpoolLoader.state_dict"):
        resumed.load_state_dict({"model": 1})


def test_loop_after_a_break_is_the_next_epoch_and_the_old_iterator_ends(loader):
    whole, broken = (loader(Numbers(), 5, shuffle=True) for _ in range(2))
    epochs = [read(whole), read(whole)]
    old = iter(broken)
    assert [frozen(next(old)), frozen(next(old))] == epochs[0][:2]
    assert read(broken) == epochs[1]
    with pytest.raises(ConfigError, match="make a second loader"):
        next(old)


def test_one_look_at_a_new_or_restored_loader_costs_no_batch(loader):
    plain, peeked = (loader(Numbers(), 5, shuffle=True) for _ in range(2))
    epochs = [read(plain) for _ in range(3)]
    next(iter(peeked))
    running = iter(peeked)
    assert [frozen(next(running)), frozen(next(running))] == epochs[0][:2]
    peeked.load_state_dict(peeked.state_dict())
    next(iter(peeked))
    peeked.set_epoch(0)
    assert read(peeked) == epochs[0][2:]
    assert [frozen(next(iter(peeked))) for _ in range(2)] == [epochs[1][0], epochs[2][0]]


def test_set_epoch_makes_zipped_and_shortened_epochs_resume_exactly(loader):
    def run(first, states=()):
        pair = [loader(Numbers(), 5, shuffle=True, seed=seed) for seed in (0, 1)]
        for own, state in zip(pair, states, strict=False):
            own.load_state_dict(state)
        for epoch in range(first, 3):
            for own in pair:
                own.set_epoch(epoch)
            steps = [*map(frozen, islice(zip(*pair, strict=False), 3 if epoch == 1 else None))]
            yield steps, [own.state_dict() for own in pair]

    unbroken = list(run(0))
    for epoch in (1, 2):
        assert [steps for steps, _ in run(epoch, unbroken[epoch - 1][1])] == [
            s for s, _ in unbroken[epoch:]
        ]


def test_distributed_samplers_drop_last_leaves_no_repeats(loader):
    samplers = [DistributedSampler(range(11), 2, rank, drop_last=True) for rank in range(2)]
    found = [joined(indexes_of(loader(Numbers(11), 2, sampler=sampler))) for sampler in samplers]
    assert (len(found[0]), len(found[1]), len({*found[0], *found[1]})) == (5, 5, 10)


def test_next_epoch_is_built_before_it_is_asked_for(loader, queue, tmp_path):
    ours = loader(Numbers(), 5, queue=queue, rank=1, world_size=3, batches_per_file=1)
    read(ours)
    (cursor,) = (queue / ".cursors").glob("*.*.train.*")
    read(ours, 3)
    assert [path.name.split(".")[:2] for path in (queue / ".cursors").glob("*.*.train.*")] == [
        cursor.name.split(".")[:2]
    ]


@pytest.mark.parametrize(
    ("dataset", "arguments", "message"),
    [
        (Numbers(24), {}, "examples is 23 in the saved state but 24 in this loader"),
        (Numbers(), {"seed": 1}, "seed is 0"),
        (Numbers(), {"batch_size": 3}, "batch_size is 4"),
        (Subset(Numbers(), range(22, -1, -1)), {}, "the first batch is not"),
    ],
)
def test_state_of_other_data_is_refused_unless_you_insist(loader, dataset, arguments, message):
    first, other = loader(Numbers(), 4), loader(dataset, **{"batch_size": 4} | arguments)
    next(iter(first))
    for _ in range(2):
        with pytest.raises(StreamMismatchError, match=message):  # noqa: PT012
            other.load_state_dict(first.state_dict())
            next(iter(other))
    other.load_state_dict(first.state_dict(), strict=False)
    assert len(indexes_of(other)) == len(other) - 1


def test_batch_size_may_change_where_the_examples_done_allow(loader):
    first, wider = loader(Numbers(), 3, shuffle=True), loader(Numbers(), 6, shuffle=True)
    running = iter(first)
    next(running), next(running)
    wider.load_state_dict(first.state_dict())
    assert joined(indexes_of(wider)) == joined(indexes_of(islice(running, 6)))
    wider.load_state_dict(first.state_dict())  # After the last batch.
    assert (indexes_of(wider), wider.epoch) == ([], 1)


def test_ranks_take_equal_steps_and_one_pass_from_any_position():
    """Against `DataLoader` with a `DistributedSampler`, for the shapes."""
    rng = random.Random(0)
    for _ in range(300):
        count, size, world = rng.randint(1, 60), rng.randint(1, 7), rng.randint(1, 6)
        drop_last, listed = rng.random() < 0.3 and count >= size * world, rng.random() < 0.5
        order = {"sampler": list(range(count))} if listed else {"shuffle": True}
        recipe = Recipe.of(
            range(count), seed=1, bad_examples="raise", batch_size=size, drop_last=drop_last, **order
        )
        plain, done = Order(recipe), rng.choice([0, rng.randrange(recipe.count_batches())])
        before = [plain.step(Route(start=(2, 0)), step).indexes for step in range(done)]
        left = recipe.count_steps(recipe.count_batches() - done, world)
        whole = recipe.count_steps(recipe.count_batches(), world)
        routes = [Route(rank=rank, world_size=world, start=(2, done)) for rank in range(world)]
        steps = [[Order(recipe).step(route, n) for route in routes] for n in range(left + whole + 1)]
        assert [{own.epoch.number for own in step} for step in steps] == [{2}] * left + [{3}] * whole + [
            {4}
        ]
        assert all(len({len(own.indexes) for own in step}) == 1 for step in steps)
        for earlier, part in ((before, steps[:left]), ([], steps[left:-1])):
            seen = Counter(n for batch in earlier + [own.indexes for s in part for own in s] for n in batch)
            if drop_last:
                assert max(seen.values(), default=1) == 1
                assert len(seen) > count - size * world
            else:
                assert len(seen) == count
                assert seen.total() < count + world
        if not drop_last:
            theirs = DataLoader(range(count), size, sampler=DistributedSampler(range(count), world, 0))
            assert [len(step[0].indexes) for step in steps[left:-1]] == [*map(len, theirs)]


def test_run_goes_on_at_another_world_size_with_the_same_batches(loader):
    wanted, found = read(loader(Numbers(200), 4, shuffle=True)), []
    state = loader(Numbers(200), 4, shuffle=True).state_dict()
    for world, steps in [(2, 4), (3, 3), (1, 3), (5, None)]:
        ranks = [loader(Numbers(200), 4, shuffle=True, rank=r, world_size=world) for r in range(world)]
        for own in ranks:
            own.load_state_dict(state)
        found += [frozen(batch) for step in islice(zip(*ranks, strict=True), steps) for batch in step]
        (state,) = map(json.loads, {json.dumps(own.state_dict()) for own in ranks})
        assert len(ranks[0]) == -(-50 // world)
    assert found == wanted


class EveryOther:
    def __init__(self, rank):
        self.rank, self.num_replicas = rank, 2

    def __iter__(self):
        return iter(range(self.rank, 24, 2))

    def __len__(self):
        return 12


@pytest.mark.parametrize("kind", ["distributed", "batched", "own"])
def test_sampler_that_shards_is_not_sharded_again(loader, monkeypatch, kind):
    dataset, batches = Numbers(24), []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        sampler = EveryOther(rank) if kind == "own" else DistributedSampler(dataset, 2, rank)
        batched = {"batch_sampler": BatchSampler(sampler, 4, False)}
        ours = loader(dataset, **batched if kind == "batched" else {"batch_size": 4, "sampler": sampler})
        batches += ours
        assert len(ours) == 3
    assert sorted(n for batch in batches for n in batch["index"].tolist()) == list(range(24))
    assert len({tuple(draws) for batch in batches for draws in batch["draws"].tolist()}) == 24


def test_set_epoch_is_heeded_on_the_loader_and_on_either_sampler(loader):
    wanted = loader(Numbers(), 5, shuffle=True)
    epochs = [read(wanted) for _ in range(6)]
    ours = loader(Numbers(), 5, sampler=(given := DistributedSampler(range(23), 1, 0)))
    for target, epoch in [(given, 4), (ours.sampler, 2), (ours, 2), (ours, 0), (given, 5)]:
        target.set_epoch(epoch)
        assert read(ours) == epochs[epoch]


def test_pickled_loader_goes_on_with_workers_of_its_own(loader):
    first = loader(Numbers(), 5, shuffle=True)
    read(first)
    with pickle.loads(pickle.dumps(first)) as copy:
        assert read(copy) == read(first)
    assert isinstance(copy, SpoolLoader)
