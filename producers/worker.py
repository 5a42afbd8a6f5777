"""What a provider may know of the worker that runs it, and how it leaves word in case that crashes."""

import ctypes
from typing import Any, NamedTuple

import torch

from ..common.errors import ConfigError

NOTE_BYTES = 4096


class Place(NamedTuple):
    """One worker among those of its supervisor. The two buffers are memory that it shares with them."""

    number: int
    workers: int
    """0 if it has no supervisor."""
    doing: Any
    """What it is working on now, in words. Empty between such steps."""
    suspects: Any
    """What the last workers to die were doing. Whoever does that next can go more slowly, and say more."""
    device: str = ""
    """The one that it was given, if any."""

    def note(self, text: str) -> None:
        self.doing.value = text.encode(errors="replace")[: NOTE_BYTES - 1]

    def is_suspect(self) -> bool:
        """Say whether a worker has died on what this one is doing, or on a note that ends with it."""
        return self.doing.value + b"\n" in self.suspects.value

    def blame(self) -> str:
        """Return what a dead worker was doing, and warn the others."""
        if self.doing.value:
            self.suspects.value = (self.suspects.value + self.doing.value + b"\n")[1 - NOTE_BYTES :]
        return str(self.doing.value.decode(errors="replace"))


place = Place(0, 0, ctypes.create_string_buffer(NOTE_BYTES), ctypes.create_string_buffer(NOTE_BYTES))
"""This process's. A supervisor replaces it."""


def check_device(name: str) -> str:
    """Raise `ValueError` unless this names a device. It does not start CUDA, so the caller may fork."""
    try:
        return str(torch.device(name))
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device, such as cpu or cuda:1") from None


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def use_device(name: str) -> None:
    """Make a GPU this process's current one, so that `"cuda"` means it."""
    if (device := torch.device(name)).type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            raise ConfigError(f"a worker was given {name}, but PyTorch sees {count} CUDA devices there")
        if device.index is not None:
            torch.cuda.set_device(device)


def give_device(name: str) -> None:
    """Make a device this worker's own."""
    global place
    place = place._replace(device=name)
    use_device(name)
