"""A zip archive as `torch.load` reads them, written in one `writev` from where its parts lie.

`torch.save` takes a third of a millisecond however little it saves. The zip CRCs are left out: they would
double the time, and `torch.load` ignores them.
"""

import os
import struct
from collections.abc import Iterable
from typing import IO, Any

from .memory import check_file_size

ALIGNMENT = 64
_MOST_BUFFERS = 1024
"""In one `writev`."""


class Archive:
    """The arguments are of records that were laid out with `zip_record`, and reach to `end`."""

    def __init__(self, parts: Iterable[Any] = (), listings: Iterable[bytes] = (), end: int = 0) -> None:
        self._parts, self._listings, self._position = [*parts], [*listings], end

    def add(self, name: str, *parts: Any) -> int:
        """Add a record of these bytes, which are not copied, and return its offset."""
        offset, size = self._position + 2 * ALIGNMENT - self._position % ALIGNMENT, sum(map(len, parts))
        header, listing = zip_record(name, self._position, offset, size)
        self._parts += [header, *parts]
        self._listings.append(listing)
        self._position = offset + size
        return offset

    def add_pickle(self, *opcodes: bytes) -> int:
        """Add what `torch.load` is to return, and return the offset of the first opcode."""
        offset = self.add("data.pkl", b"".join([b"\x80\x02", *opcodes, b"."])) + 2
        self.add("version", b"3\n")
        self.add("byteorder", b"little")
        return offset

    def write(self, target: IO[bytes], comment: bytes = b"") -> None:
        _write_all(target, [*self._parts, _zip_end(self._listings, self._position, comment)])


def zip_record(name: str, position: int, offset: int, size: int) -> tuple[bytes, bytes]:
    """Return a record's header, which lies at `position` and is padded to `offset`, and its listing."""
    check_file_size(offset + size)
    path = f"b/{name}".encode()
    padding = offset - position - 30 - len(path)
    header = struct.pack("<4s14xIIHH", b"PK\3\4", size, size, len(path), padding)
    listing = struct.pack("<4s16xIIH12xI", b"PK\1\2", size, size, len(path), position)
    return header + path + struct.pack("<2sH", b"FB", padding - 4).ljust(padding, b"\0"), listing + path


def _zip_end(directory: list[bytes], position: int, comment: bytes) -> bytes:
    """In the form of zip64, since a file may have over 65,535 tensors."""
    listings, count = b"".join(directory), len(directory)
    sizes = (len(listings), position)
    return b"".join(
        [
            listings,
            struct.pack("<4sQHH8x4Q", b"PK\6\6", 44, 45, 45, count, count, *sizes),
            struct.pack("<4s4xQI", b"PK\6\7", sum(sizes), 1),
            struct.pack("<4s4xHHIIH", b"PK\5\6", *[min(count, 0xFFFF)] * 2, *sizes, len(comment)),
            comment,
        ]
    )


def _write_all(target: IO[bytes], parts: list[Any]) -> None:
    for first in range(0, len(parts), _MOST_BUFFERS):
        some = parts[first : first + _MOST_BUFFERS]
        written = os.writev(target.fileno(), some)
        if written < sum(map(len, some)):  # As on a full disk, where the next write raises.
            target.write(b"".join(some)[written:])
            target.flush()
