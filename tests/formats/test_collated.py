"""Files of whole batches: what goes in comes out, through our reader and through `torch.load`."""

import os
import pickle
import random

import numpy as np
import pytest
import torch
from support import TESTS
from user_data import frozen

from batchspool.common.errors import DamagedFileError
from batchspool.common.format import trees
from batchspool.common.format.collated import PackedBatches
from batchspool.common.format.files import FileFormat
from batchspool.common.protocol.directory import FileId

FILE = FileId("train", 3, "0123456789ab")
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.uint32, torch.bfloat16, torch.float16]
DTYPES += [torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn]
PLAIN = [
    None,
    True,
    0,
    -1,
    255,
    2**16,
    2**31,
    -(2**70),
    0.5,
    float("nan"),
    "",
    "a\né\U0001f600\udc80",
    b"",
    b"\xff",
]


def any_batch(rng, depth=3):
    kind = rng.randrange(6 if depth else 2)
    if kind == 0:
        return rng.choice(PLAIN)
    if kind == 1:
        shape = [rng.choice([0, 1, 2, 3, 5]) for _ in range(rng.randrange(4))]
        values = torch.arange(int(np.prod(shape))).add(rng.randrange(9)).view(shape).to(rng.choice(DTYPES))
        return values.transpose(0, -1) if rng.random() < 0.3 else values
    items = [any_batch(rng, depth - 1) for _ in range(rng.randrange(5))]
    keys = rng.sample(["a", "b", "", 1, None, (1, "x"), 2.5], len(items))
    return [items, tuple(items), dict(zip(keys, items, strict=True)), items * 2][kind - 2]


def written(path, batches):
    layout = FileFormat("fingerprint", [], 1, len(batches))
    with path.open("wb") as target:
        layout.write(target, FILE, PackedBatches(batches, len(batches)), {})
    return lambda rows, file=FILE: [batch.unpack() for batch in layout.read(str(path), file, rows)]


def test_any_nesting_comes_back_equal(tmp_path):
    rng, path = random.Random(0), tmp_path / "file.pt"
    for _ in range(100):
        batches = [any_batch(rng) for _ in range(rng.randint(1, 6))]
        read = written(path, batches)
        assert frozen(read(range(len(batches)))) == frozen(torch.load(path)["batches"]) == frozen(batches)
        some = sorted(rng.sample(range(len(batches)), rng.randint(1, len(batches))))
        assert frozen(read(np.array(some))) == frozen([batches[n] for n in some])


def test_file_may_have_more_tensors_than_a_plain_zip_has_room_for(tmp_path):
    batches = [list(torch.arange(22_000) + n) for n in range(3)]
    read = written(tmp_path / "file.pt", batches)
    for found in (read(range(2, 3))[0], torch.load(tmp_path / "file.pt")["batches"][2]):
        assert torch.equal(torch.stack(found), torch.arange(22_000) + 2)


def test_maker_may_fill_one_buffer_again_and_again(tmp_path):
    buffer = torch.zeros(3)
    packed = PackedBatches((buffer.fill_(n) for n in range(3)), 3)
    assert [packed[n].unpack()[0] for n in range(3)] == [0, 1, 2]


def test_no_flipped_bit_cut_or_other_name_changes_a_batch(tmp_path):
    batches = [{"x": torch.arange(9) + n, "text": f"batch {n}", "weight": 0.5} for n in range(2)]
    read, caught = written(path := tmp_path / "file.pt", batches), 0
    with pytest.raises(DamagedFileError):
        read(range(2), FILE._replace(file_idx=4))
    sound = path.read_bytes()
    flips = [sound[:n] + bytes([sound[n] ^ 1 << n % 8]) + sound[n + 1 :] for n in range(len(sound))]
    for damaged in flips + [sound[:n] for n in range(0, len(sound), 7)]:
        path.write_bytes(damaged)
        try:
            assert frozen(read(range(2))) == frozen(batches)
        except DamagedFileError:
            caught += 1
    assert caught > 700


def test_batch_that_names_code_is_refused_without_running_it(tmp_path, monkeypatch):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with monkeypatch.context() as patched:
        patched.setattr(trees._Encoder, "_visit_rare", lambda self, value: pickle.dumps(value, 2)[2:-1])
        read = written(tmp_path / "file.pt", [Hostile()])
    with pytest.raises(DamagedFileError, match="may name no code"):
        read(range(1))
    assert not (tmp_path / "ran").exists()


def test_stored_file_opens():
    path, wanted = TESTS / "format_2/collated.pt", {"x": torch.arange(6).view(2, 3), "names": ["a", None]}
    (batch,) = FileFormat("fingerprint", [], 1, 1).read(str(path), FILE, range(1))
    assert frozen(batch.unpack()) == frozen(torch.load(path)["batches"][0]) == frozen(wanted)
