"""Providers for tests: one sound one that can be made to misbehave, and several faulty ones."""

import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch

from batchspool.producers import NOT_CONTENT, CharDiffusion, DataProviderBase, steps
from batchspool.producers.serving import sizing


class Numbered(DataProviderBase):
    """Each row says which batch it belongs to. While the file `trigger` exists, `bad_file` goes wrong."""

    class Config(DataProviderBase.Config):
        top: int = 100
        sleep_s: Annotated[float, NOT_CONTENT] = 0
        trigger: Annotated[str, NOT_CONTENT] = ""
        bad_file: Annotated[int, NOT_CONTENT] = -1
        fault: Annotated[Literal["raise", "hang", "hang_once", "die", "stop"], NOT_CONTENT] = "raise"

    def build_meta(self):
        return {"training_type": "MLM", "vocab_size": self.config.top}

    def sample_file(self, request):
        config = self.config
        request.accept_controls("offset")
        if config.sleep_s:
            time.sleep(config.sleep_s)
        if (request.split, request.file_idx) == ("train", config.bad_file):
            self.misbehave()
        x = request.rng.integers(config.top, size=(request.rows, config.block_size))
        index = (request.first_row + np.arange(request.rows)) // config.batch_size
        return {"x": x, "y": x + int(request.controls.get("offset", 0)), "index": index}

    def misbehave(self):
        trigger, fault = self.config.trigger, self.config.fault
        if trigger and not os.path.exists(trigger):
            return
        if fault == "raise":
            raise RuntimeError("the moon is in the wrong phase")
        if fault == "hang_once":
            os.unlink(trigger)
        if fault.startswith("hang"):
            time.sleep(3600)
        os.kill(os.getpid(), signal.SIGKILL if fault == "die" else signal.SIGSTOP)


class Assorted(DataProviderBase):
    """Every kind of field, some drawn from the global generators, one from a reused buffer."""

    def setup(self):
        self.buffer = np.zeros((self.config.batch_size, 3), np.int32)
        self.table = np.random.rand(self.config.batch_size)  # noqa: NPY002

    def sample_batch(self, split, rng):
        rows = self.config.batch_size
        self.buffer[:] = rng.integers(-(2**31), 2**31, self.buffer.shape)
        return {
            "image": rng.integers(256, size=(rows, 3, 2, 2), dtype=np.uint8),
            "half": torch.randn(rows, 5, requires_grad=True).to(torch.bfloat16),
            "flag": np.random.rand(rows) < self.table,  # noqa: NPY002
            "weight": [random.random() for _ in range(rows)],
            "reused": self.buffer,
            "backwards": rng.integers(40_000, size=(rows, 4))[:, ::-1],
            "huge": rng.integers(2**64, size=rows, dtype=np.uint64),
        }


class Counting(DataProviderBase):
    calls = 0

    def sample_batch(self, split, rng):
        self.calls += 1
        return {"x": np.full(self.config.batch_size, self.calls)}


class Inexact(DataProviderBase):
    reproducible = False

    def sample_batch(self, split, rng):
        return {"x": np.random.default_rng().random(self.config.batch_size)}


class UnseededTable(DataProviderBase):
    def setup(self):
        self.table = np.random.default_rng().random(self.config.batch_size)

    def sample_batch(self, split, rng):
        return {"x": self.table}


class OneRowShort(DataProviderBase):
    def sample_batch(self, split, rng):
        return {"x": np.zeros((self.config.batch_size - 1, 4))}


class OtherShapeInVal(DataProviderBase):
    def sample_batch(self, split, rng):
        return {"x": np.zeros((self.config.batch_size, 4 + (split == "val")))}


class ArrayInMeta(Numbered):
    def build_meta(self):
        return {"counts": np.arange(3)}


class Epochal(DataProviderBase):
    """Each row holds its own number, and which of `count` items it is. The stored types vary by file."""

    size_independent = True

    class Config(DataProviderBase.Config):
        count: int = 23

    def build_meta(self):
        return {"rows_per_epoch": dict.fromkeys(self.split_names, self.config.count)}

    def sample_file(self, request):
        rows = request.first_row + np.arange(request.rows)
        items = steps.epoch_order(request, self.config.count)
        half = torch.from_numpy(rows % 200).bfloat16()[:, None].repeat(1, 3)
        return {"row": rows, "item": items, "y": items[:, None] + [0, 1], "half": half}


class InOrder(DataProviderBase):
    def sample_file(self, request):
        request.accept_controls()
        return {"row": request.first_row + np.arange(request.rows)}


class Hangable(CharDiffusion):
    """It hangs in its next build once the folder `triggers` has a file named after its process."""

    class Config(CharDiffusion.Config):
        triggers: Annotated[str, NOT_CONTENT] = ""

    def sample_file(self, request):
        with suppress(FileNotFoundError):
            if request.file_idx > 1:  # Not while it starts.
                os.rename(trigger := f"{self.config.triggers}/{os.getpid()}", f"{trigger}.hung")
                time.sleep(3600)
        return super().sample_file(request)


class Floats(DataProviderBase):
    """A row has `width` float32 values, and nothing to do with `block_size`."""

    class Config(DataProviderBase.Config):
        width: int = 25_000

    def sample_file(self, request):
        return {"x": request.rng.random((request.rows, self.config.width), np.float32)}


class Steered(DataProviderBase):
    """It has two bugs: one at file 50, and one at file 40 that only shows with a `stage`."""

    def sample_file(self, request):
        controls, rows = request.controls, request.first_row + np.arange(request.rows)
        offset = int(Path(controls["file"]).read_text()) if "file" in controls else 0
        stage = [0, 1][controls.get("stage", 0)]
        return {"x": rows + offset + [stage][request.file_idx == 50 or (stage and request.file_idx == 40)]}


class OnAnotherDevice(DataProviderBase):
    def setup(self):
        torch.set_default_device("meta")

    def sample_batch(self, split, rng):
        x = rng.integers(100, size=(self.config.batch_size, 3))
        return {"x": x, "half": torch.from_numpy(x).bfloat16()}


class Ragged(DataProviderBase):
    def sample_batch(self, split, rng):
        lengths = rng.integers(1, 9, self.config.batch_size)
        x = rng.integers(100, size=(len(lengths), lengths.max()))
        about = {"names": [f"{split} {n}" for n in lengths], "longest": int(lengths.max()), "none": None}
        return {"x": x, "y": x.copy(), "about": about, "parts": (torch.randn(3).bfloat16(), [x[0], 0.5])}


class RarelyShort(DataProviderBase):
    """Its first files are rows of one shape, and its fourth is not."""

    def sample_file(self, request):
        rows, size = request.first_row + np.arange(request.rows), self.config.batch_size
        if request.file_idx != 3:
            return {"x": np.tile(rows[:, None], 4).astype(np.int32), "row": rows.tolist()}
        return [{"x": np.tile(own[:, None], 2), "row": own.tolist()} for own in rows.reshape(-1, size)]


class Captioned(CharDiffusion):
    def sample_file(self, request):
        return super().sample_file(request) | {"caption": [f"row {n}" for n in range(request.rows)]}


class Images(DataProviderBase):
    def sample_batch(self, split, rng):
        return {"x": np.full((self.config.batch_size, 3, 224, 224), rng.random(), np.float32)}


def want_quick_files():
    sizing.FILE_S = 0.1


class Slow(InOrder):
    """Each worker is slow by another amount."""

    size_independent = True

    def sample_file(self, request):
        time.sleep(request.rows / self.config.batch_size * 0.0011 * (1 + os.getpid() % 2))
        return super().sample_file(request)


class Swelling(DataProviderBase):
    collated = True

    def sample_file(self, request):
        return [{"x": rng.random(10 if request.file_idx < 2 else 100_000)} for rng in request.rng.spawn(4)]


class Costly(InOrder):
    """Any file costs the same, as when it opens a shard."""

    size_independent = True

    def sample_file(self, request):
        time.sleep(0.15)
        return super().sample_file(request)


class Repeating(DataProviderBase):
    size_independent = True

    def sample_file(self, request):
        return {"x": np.arange(request.rows)}


class Named(Epochal):
    size_independent = True

    def sample_file(self, request):
        return super().sample_file(request) | {"name": ["a"] * request.rows}


class OwnTeacher(Numbered):
    class Config(Numbered.Config):
        teacher: str = ""


class Renamed(CharDiffusion):
    """Masked rows under the names that chats have, whose labels are shifted."""

    def build_meta(self):
        return {key: value for key, value in super().build_meta().items() if key != "batch_schema"}

    def sample_file(self, request):
        rows = super().sample_file(request)
        return {"input_ids": rows["x"].astype("int64"), "labels": rows["y"].astype("int64")}


class OnDevice(Numbered):
    class Config(Numbered.Config):
        log: str

    def setup(self):
        with open(self.config.log, "a") as file:
            print(self.device, file=file)
