"""Between files and memory: large parts are mapped where that is safe, and the rest is read.

Mapping saves the one copy that reading makes. But touching a mapped file that another host has deleted
kills the process, so only files on this host's own disks are mapped.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DamagedFileError, ProviderError
from ..filesystem import lock

MAX_FILE_BYTES = 2**31
LARGE_BYTES = 1 << 20
MOST_PINNED = 8
"""A part is handed over in place if it keeps at most this many times its own size alive."""
LOCAL_FILESYSTEMS = {"ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"}

MOST_MAPPED = 32
"""Each mapping holds a descriptor and a deleted file. If a trainer keeps more, the rest are read."""

_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ProviderError(
            f"a queue file would take at least {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}. "
            "Lower batches_per_file, or the batch size."
        )


def read_spans(descriptor: int, spans: Sequence[Sequence[int]]) -> list[NDArray[np.uint8]]:
    """Return the bytes from each start to each stop, in arrays that are the caller's to change.

    Raises `DamagedFileError` if the file ends too soon.
    """
    size = os.fstat(descriptor).st_size
    if not all(0 <= start <= stop <= size for start, stop in spans):
        raise DamagedFileError("it is cut short")
    arrays, runs, end = [], list[tuple[int, list[Any]]](), -1
    for start, stop in spans:
        is_large = stop - start >= max(LARGE_BYTES, size / MOST_PINNED)
        array = _map(descriptor, start, stop) if is_large else None
        if array is None:
            array = np.empty(stop - start, np.uint8)
            if start != end or len(runs[-1][1]) == 1024:
                runs.append((start, []))
            runs[-1][1].append(array)
            end = stop
        arrays.append(array)
    for offset, run in runs:  # Neighbours in one call, since each call has to win the GIL back.
        if os.preadv(descriptor, run, offset) < sum(map(len, run)):
            for array in run:
                fill(descriptor, array, offset)
                offset += len(array)
    return arrays


def fill(descriptor: int, array: NDArray[Any], offset: int) -> None:
    rest = array.data.cast("B")
    while rest:
        count = os.preadv(descriptor, [rest], offset)
        if not count:
            raise DamagedFileError("it is cut short")
        rest, offset = rest[count:], offset + count


def _map(descriptor: int, start: int, stop: int) -> NDArray[np.uint8] | None:
    """Map copy-on-write. A shared lock lasts as long as the mapping, so the file is not reused."""
    if len(_mapped) >= MOST_MAPPED or _filesystem(descriptor) not in LOCAL_FILESYSTEMS:
        return None
    disk = os.fstatvfs(descriptor)  # A kept batch also keeps its file's space, which producers may need.
    has_room = disk.f_bavail * disk.f_frsize > MOST_PINNED * os.fstat(descriptor).st_size
    if not has_room or lock(descriptor, shared=True) is False:
        return None
    skipped = start % mmap.ALLOCATIONGRANULARITY
    try:
        mapping = mmap.mmap(
            descriptor, stop - start + skipped, access=mmap.ACCESS_COPY, offset=start - skipped
        )
    except OSError:
        return None
    _mapped.add(mapping)
    return np.frombuffer(mapping, np.uint8, offset=skipped)


def preallocate(descriptor: int, size: int) -> None:
    """Give a large new file its blocks at once, which saves ext4 a third of the time to write it."""
    if size >= LARGE_BYTES and _filesystem(descriptor) == "ext4" and not os.fstat(descriptor).st_size:
        with suppress(OSError):  # The write will say so again.
            os.posix_fallocate(descriptor, 0, size)


_filesystems: dict[int, str] = {}


def _filesystem(descriptor: int) -> str:
    """Ask Linux for the type of an open file's mount. Anywhere else, return nothing."""
    device = os.fstat(descriptor).st_dev
    if device not in _filesystems:
        _filesystems[device] = ""
        with suppress(OSError, IndexError):
            mount = Path(f"/proc/self/fdinfo/{descriptor}").read_text().split("mnt_id:")[1].split()[0]
            lines = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
            line = [line for line in lines if line.startswith(f"{mount} ")][:1]
            _filesystems[device] = line[0].partition(" - ")[2].split()[0]
    return _filesystems[device]


def reuse_large_buffers() -> None:
    """Make glibc keep freed blocks of up to 30 MB instead of faulting in new pages for every file.

    It raises its threshold for that to the size of the largest block freed so far (see mallopt(3)).
    The block here is never touched, so it costs no memory; other allocators ignore it.
    """
    np.empty(30 << 20, np.uint8)


def reuse_all_buffers(file_bytes: int) -> None:
    """Do the same for blocks of any size. It changes the allocator for good, so it is for producers."""
    if file_bytes > LARGE_BYTES and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_max = -1, -4
        mallopt(trim_threshold, min(6 * file_bytes + (64 << 20), MAX_FILE_BYTES - 1))
        mallopt(mmap_max, 0)
