"""Where every random number comes from.

A file's generator depends only on the seed, the split and the file index. Built-in providers use only
its raw 64-bit words, which NumPy keeps stable across releases; its distributions are not.
"""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

_has_cuda = cache(torch.cuda.is_available)


def seed_sequence(seed: int, purpose: str, index: int) -> np.random.SeedSequence:
    # hash(purpose) changes between processes; seed + index would let nearby seeds share files.
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), index))


def seed_all(seed: int, purpose: str, index: int) -> np.random.Generator:
    """Return the generator of one file, and seed the global ones for providers that use those."""
    sequence = seed_sequence(seed, purpose, index)
    words = sequence.generate_state(12)[8:]  # PCG64 takes the first eight.
    seed_globals(int.from_bytes(words.tobytes(), "little"))
    return np.random.Generator(np.random.PCG64(sequence))


def seed_globals(value: int) -> None:
    """Seed the generators of `random`, NumPy and torch with 128 bits."""
    random.seed(value)
    words = np.frombuffer(value.to_bytes(16, "little"), np.uint32)
    np.random.seed(words[::-1].copy())  # noqa: NPY002  (The same words would repeat `random`.)
    torch.default_generator.manual_seed(value % 2**63)  # torch.manual_seed costs 80 us more.
    if _has_cuda():
        torch.cuda.manual_seed_all(value % 2**63)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Undo `seed_all` afterwards, for callers that have a use of their own for the global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    started = torch.cuda.is_initialized()
    devices = range(torch.cuda.device_count()) if started else []
    try:
        with (
            torch.random.fork_rng(devices=devices),
            nullcontext() if started else _pending_cuda_seed_kept(),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def _pending_cuda_seed_kept() -> Iterator[None]:
    """Until CUDA starts it has no state to save. torch only notes the latest seed, in private."""
    pending = copy(torch.cuda._lazy_seed_tracker)
    try:
        yield
    finally:
        torch.cuda._lazy_seed_tracker = pending
        if torch.cuda.is_initialized():  # It has started meanwhile, from our seed.
            torch.cuda.seed_all()
            for apply_seed, _ in filter(None, pending.get_calls()):
                apply_seed()


def keys(rng: np.random.Generator, shape: int | tuple[int, ...]) -> NDArray[np.uint64]:
    return rng.bit_generator.random_raw(shape)


def uniform(rng: np.random.Generator, shape: int | tuple[int, ...]) -> NDArray[np.float64]:
    """Return numbers in [0, 1)."""
    return (keys(rng, shape) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def below(
    rng: np.random.Generator, limit: int | NDArray[np.int64], shape: int | tuple[int, ...]
) -> NDArray[np.int64]:
    """Return whole numbers in [0, limit). The bias is under limit / 2**64."""
    return (keys(rng, shape) % np.asarray(limit, np.uint64)).astype(np.int64)


def shuffled(rng: np.random.Generator, count: int) -> NDArray[np.int64]:
    """Return a uniform permutation of `range(count)`."""
    # The low bits hold the position, so there are no ties for an unstable sort to break.
    low = np.uint64((1 << count.bit_length()) - 1)
    marked = (keys(rng, count) & ~low) | np.arange(count, dtype=np.uint64)
    marked.sort()
    return np.asarray(marked & low, np.int64)
