"""How kernels are compiled, and the random bits that they expand from a row's key."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile on first use: single-threaded, cached on disk, and without the GIL, so heartbeats go on."""
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


@kernel
def word(key: np.uint64, counter: int) -> np.uint64:
    """Return word number `counter` of the SplitMix64 stream that starts at `key`."""
    z = key + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@kernel
def fill(words: NDArray[np.uint64], key: np.uint64, counter: int) -> None:
    """Fill `words` from `counter` on. Words are independent of each other, so this vectorizes."""
    for i in range(len(words)):
        words[i] = word(key, counter + i)
