"""`DataProviderBase`: seeding, checking, narrowing and fingerprints."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import config, needs_cuda, plain, provider_for, take

from batchspool.producers import (
    ConfigError,
    DataProviderBase,
    ProviderError,
    produce,
    randomness,
    stream_of,
)


def returning(batches, schema=None):
    """Return a provider whose file is `batches`."""

    class Fixed(DataProviderBase):
        rng = None

        def build_meta(self):
            return {"batch_schema": schema} if schema else {}

        def sample_batch(self, split, rng):
            self.place = self.place + 1 if rng is self.rng else 0
            self.rng = rng
            return batches[self.place % len(batches)]

    return Fixed(batch_size=2, batches_per_file=len(batches))


@pytest.mark.parametrize("seed", range(40))
def test_integers_are_stored_in_the_narrowest_type_that_fits_and_never_wrap(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]))
    limits = np.iinfo(dtype)
    edges = [
        sign * 2**bits + step for bits in (0, 7, 8, 15, 31, 63) for sign in (1, -1) for step in (0, -1)
    ]
    edges = [edge for edge in edges if limits.min <= edge <= limits.max]
    values = [[edges[i] for i in rng.integers(len(edges), size=2)] for _ in range(3)]
    stored = returning([{"x": np.array(pair, dtype)} for pair in values]).build_file("train", 0)["x"]
    flat = [value for pair in values for value in pair]
    assert stored.tolist() == flat
    fitting = [n for n in (1, 2, 4, 8) if all(-(256**n) // 2 <= v < 256**n // 2 for v in flat)]
    assert stored.element_size() == min([*fitting, dtype.itemsize])


def test_fields_keep_their_types_and_a_reused_buffer_is_copied():
    provider = provider_for("Assorted")
    batch = provider.batch("train", 0)
    assert [tensor.dtype for tensor in batch.values()] == [
        *(torch.uint8, torch.bfloat16, torch.bool, torch.float64),
        *(torch.int32, torch.int64, torch.uint64),
    ]
    assert len({str(provider.batch("train", i)["reused"]) for i in range(4)}) == 4


def test_overriding_sample_file_gets_full_width_values_from_the_base():
    class Scaled(DataProviderBase):
        def sample_batch(self, split, rng):
            return {"x": np.array([100, 101])}

        def sample_file(self, request):
            return {"x": super().sample_file(request)["x"] * 1000}

    assert Scaled(batch_size=2).batch("train", 7)["x"].tolist() == [100_000, 101_000]


def test_files_differ_by_seed_split_and_index_and_by_nothing_else():
    batches = [
        str(plain(provider_for("Assorted", seed=seed).batch(split, index)))
        for _ in range(2)
        for seed in (0, 1)
        for split in ("train", "val")
        for index in (0, 4)
    ]
    assert batches[:8] == batches[8:]
    assert len(set(batches)) == 8


def test_use_without_a_queue_leaves_the_callers_generators_alone():
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()  # noqa: NPY002

    assert draws(lambda: provider_for("Assorted").batch("train", 3)) == draws(lambda: None)


@pytest.mark.parametrize("starts_cuda", [False, True])
def test_callers_seed_for_a_cuda_that_has_not_started_is_kept(monkeypatch, starts_cuda):
    """torch's own queue of seeds is used. Only the device behind it is made up."""
    generator, started = torch.Generator(), []
    monkeypatch.setattr(randomness, "_has_cuda", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(started))
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 1)

    def start_cuda():
        started.append(True)
        for apply_seed, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
            apply_seed()

    class Starting(DataProviderBase):
        def setup(self):
            if starts_cuda:
                start_cuda()

    torch.cuda.manual_seed_all(1234)
    Starting()
    if not starts_cuda:
        start_cuda()
    assert generator.initial_seed() == 1234


@needs_cuda
def test_callers_seed_reaches_a_real_device(command):
    program = (
        "import support, torch; torch.manual_seed(7); support.provider_for('Assorted').batch('val', 0)"
    )
    assert command(sys.executable, "-c", f"{program}; print(torch.cuda.initial_seed())").succeeds() == "7\n"


ROW = {"x": np.zeros((2, 3), np.int64)}


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([None], "must return a batch, such as a dict of tensors, not NoneType"),
        ([{}], "not an empty one"),
        ([{"x": [ROW, {1}]}], r"batch\['x'\]\[1\] is a set"),
        ([{"x": np.zeros((3, 2))}], r"shape \(3, 2\), but every field needs 2 rows"),
        ([ROW, {"x": np.zeros((2, 3))}], "float64 in 'x', but the stream has int64"),
        ([ROW, {"y": ROW["x"]}], "same fields"),
        ([{"x": np.zeros(2, np.int8)}, {"x": np.array([0, 300])}], "values from 0 to 300"),
        ([{"x": np.broadcast_to(np.zeros(1), (2, 2**28))}], "the limit is 2,147,483,648"),
    ],
)
def test_what_is_not_a_batch_is_refused_with_the_cause(batches, message):
    with pytest.raises(ProviderError, match=message):
        returning(batches).build_file("train", 0)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": 5}, "needs 2 rows"),
        ({"x": [[1], [1, 2]]}, "different lengths"),
        ({"x": ["a", "b"]}, "fields hold numbers"),
        ({"x": np.zeros((2, 4), np.int64)}, r"rows of shape \(4,\)"),
        (("a", "b"), "returned no 'x'"),
    ],
)
def test_declared_field_must_fit_its_schema(batch, message):
    with pytest.raises(ProviderError, match=message):
        returning([ROW, batch], [{"name": "x", "dtype": "int64", "shape": [3]}]).build_file("train", 0)


def test_declared_schema_sets_the_delivered_type():
    provider = returning([{"x": np.int8([1, 2])}], [{"name": "x", "dtype": "int64", "shape": []}])
    assert plain(provider.batch("val", 0)) == {"x": (torch.int64, [1, 2])}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Counting", "not reproducible"),
        ("OneRowShort", "needs 2 rows"),
        ("ArrayInMeta", "'counts'"),
    ],
)
def test_faulty_provider_is_refused_before_the_queue_exists(producer, queue, name, message):
    assert message in producer(config(name)).failure()
    assert not queue.exists()


def test_provider_may_declare_itself_inexact(producer, consumer):
    producer(config("Inexact"))
    assert len(set(map(str, take(consumer(), 20)))) == 20


def test_fingerprint_follows_a_paths_content_and_not_its_location(tmp_path):
    class Reading(DataProviderBase):
        class Config(DataProviderBase.Config):
            table: Path

    def fingerprint(name, text):
        (tmp_path / name).write_text(text)
        return Reading.stream(Reading.Config(table=tmp_path / name)).fingerprint

    assert fingerprint("a", "one") == fingerprint("b", "one") != fingerprint("a", "two")


def test_spelling_out_a_default_is_the_same_stream():
    assert stream_of(config(top=100, seed=0, sleep_s=1)) == stream_of(config()) != stream_of(config(top=9))


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "uint8", "uint16"])
@pytest.mark.parametrize("method", ["sample_batch", "sample_file"])
def test_one_large_value_anywhere_in_a_file_is_never_wrapped(dtype, method):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    for _ in range(40):
        values = rng.integers(min(10 ** rng.integers(1, 5), limits.max), size=(24, 3)).astype(dtype)
        values[rng.integers(24), rng.integers(3)] = rng.choice([limits.min, limits.max]) >> rng.integers(20)
        parts = iter(np.split(values, 4 if method == "sample_batch" else 1))
        members = {
            method: lambda *arguments, parts=parts: {"x": next(parts)},
            "build_meta": lambda self: {"batch_schema": [{"name": "x", "dtype": "int64", "shape": [3]}]},
        }
        provider = type("Given", (DataProviderBase,), members)(batch_size=6, batches_per_file=4)
        assert provider.build_file("train", 0)["x"].tolist() == values.tolist()


def test_code_is_hashed_as_it_was_loaded_with_helpers_in_plain_folders(tmp_path):
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits/part.py").write_text("A = 1")
    (tmp_path / "mine.py").write_text(
        "import bits.part\nfrom batchspool.producers import DataProviderBase\n"
        "class Mine(DataProviderBase):\n    def setup(self): open(bits.part.__file__, 'w').write('A = 2')\n"
        "class Twin(Mine): pass"
    )
    during, after = (provider_for(f"{tmp_path}/mine.py:{name}") for name in ("Mine", "Twin"))
    assert during.stream(during.config).code != after.stream(after.config).code


def test_producing_on_a_thread_is_refused(queue):
    with ThreadPoolExecutor() as threads, pytest.raises(ConfigError, match="a process of its own"):
        threads.submit(produce, config(), queue).result(30)
