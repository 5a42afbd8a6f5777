"""Choose how many batches go into a file, where the config leaves that open, by timing some builds."""

import math
import statistics
import time

from ...common.errors import ExampleError
from ...common.format.collated import PackedBatches
from ...common.format.files import Contents
from ..base import USUAL_FILE_BYTES, DataProviderBase, batches_within, size_of
from ..teacher.provider import Taught

FILE_S, DATASET_FILE_S = 1.0, 0.1
"""How long a file may take to build. A dataset gains little from long ones."""


def first_file(provider: DataProviderBase, split: str) -> Contents:
    """Return a copy, since a provider may build every file in the same buffers."""
    contents = provider.build_file(split, 0)
    if not isinstance(contents, PackedBatches):
        return {name: tensor.clone() for name, tensor in contents.items()}
    if failure := contents.failure():
        raise ExampleError(failure)
    return contents.detached()


def choose_by_time(provider: DataProviderBase) -> int:
    """Return how many batches keep a file quick, unless most of its time goes on what any file costs."""
    most, seconds = provider.file_batches, []
    for count in (1, most):  # Again, since the first file may have paid for compiling.
        provider.file_batches = count
        seconds.append(_timed_build(provider, 2)[0])
    batch_s = max(seconds[1] - seconds[0], 1e-9) / max(most - 1, 1)
    return min(most, batches_within(max(FILE_S, 10 * (seconds[0] - batch_s)) / batch_s))


def choose_by_trial(provider: DataProviderBase) -> tuple[int, Contents, float]:
    """Return how many batches keep a file quick and small, and the last first file tried with its seconds.

    Files grow from one batch, so this takes about a second, or else as long as one batch does.
    """
    config, provider.file_batches = provider.config, 1
    most_bytes = min(USUAL_FILE_BYTES, (config.max_backlog_bytes or math.inf) / config.max_backlog_files)
    if isinstance(provider, Taught):
        _ = provider.teacher  # Loading it is no part of a file's time.
    while True:
        started, first = time.perf_counter(), first_file(provider, "train")
        spent_s, count = time.perf_counter() - started, provider.file_batches
        fitting = batches_within(count * min(FILE_S / spent_s, most_bytes / size_of(first)))
        if (batches := min(fitting, config.batches_per_file)) <= 4 * count:
            return batches, first, spent_s
        provider.file_batches = 4 * count


def choose_by_samples(provider: DataProviderBase, first_bytes: int) -> tuple[int, int]:
    """Return how many batches of a dataset keep a file small and quick, and the bytes of a large one.

    They are sampled from all over the epoch, which may be sorted by length.
    """
    rows = provider.own_meta["rows_per_epoch"].get("train", 0)
    last = max(rows // provider.config.batch_size - 2, 5)
    seconds, most_bytes = list[float](), first_bytes
    for index in (last, last // 2, 1, last // 4, 3 * last // 4):
        if most_bytes < USUAL_FILE_BYTES / 2 and sum(seconds) < DATASET_FILE_S / 2:
            spent_s, size = _timed_build(provider, index)
            seconds, most_bytes = [*seconds, spent_s], max(most_bytes, size)
    quick = DATASET_FILE_S / statistics.median_low(seconds or [DATASET_FILE_S])
    return batches_within(min(quick, USUAL_FILE_BYTES / most_bytes)), most_bytes


def _timed_build(provider: DataProviderBase, file_idx: int) -> tuple[float, int]:
    started = time.perf_counter()
    size = size_of(provider.build_file("train", file_idx))
    return time.perf_counter() - started, size
