"""A checksum for each kilobyte of tokens, cheap enough to be checked every time that they are read.

It is a sum of the block's words, each times a random number of its own, which the compiler vectorizes.
Damage goes unseen about once in 2^31 blocks.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.kernels import kernel

BLOCK_BYTES = 1024
BLOCK_WORDS = BLOCK_BYTES // 4
FACTORS = (np.random.PCG64(0).random_raw(BLOCK_WORDS) | np.uint64(1)).astype(np.uint32)


@kernel
def checksum(words: NDArray[np.uint32], factors: NDArray[np.uint32]) -> np.uint32:
    """Return the checksum of one block. A short one counts as if zeros followed it."""
    total = np.uint64(0)
    for i in range(len(words)):
        total += np.uint64(words[i]) * np.uint64(factors[i])
    return np.uint32(((total ^ (total >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32))


def checksums(tokens: NDArray[Any]) -> NDArray[np.uint32]:
    data = tokens.view(np.uint8)
    if len(data) % 4:
        data = np.concatenate([data, np.zeros(-len(data) % 4, np.uint8)])
    words = data.view(np.uint32)
    words.setflags(write=False)
    return _checksums(words, FACTORS)


@kernel
def _checksums(words: NDArray[np.uint32], factors: NDArray[np.uint32]) -> NDArray[np.uint32]:
    sums = np.empty(-(-len(words) // BLOCK_WORDS), np.uint32)
    for n in range(len(sums)):
        sums[n] = checksum(words[n * BLOCK_WORDS : (n + 1) * BLOCK_WORDS], factors)
    return sums
