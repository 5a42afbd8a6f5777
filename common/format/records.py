"""Small checksummed pickles of builtin values: `meta.pkl` and the queue's private entries.

Plain `pickle.load` opens one, because it stops before the checksum at the end.
"""

import io
import os
import pickle
from typing import Any, NoReturn

import xxhash

MARK = b"batchspool"
_SEAL_BYTES = len(MARK) + 8


class _BuiltinsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not a builtin value")


def _seal(body: bytes) -> bytes:
    return MARK + xxhash.xxh3_64_digest(body)


def encode(record: dict[str, Any]) -> bytes:
    body = pickle.dumps(record, protocol=4)
    return body + _seal(body)


def decode(data: bytes) -> dict[str, Any] | None:
    """Return the record, or None if it is damaged or names a class. Runs nothing from `data`."""
    body = data[:-_SEAL_BYTES]
    if data[-_SEAL_BYTES:] != _seal(body):
        return None
    try:
        record = _BuiltinsOnly(io.BytesIO(body)).load()
    except (pickle.UnpicklingError, EOFError):
        return None
    return record if isinstance(record, dict) else None


def read(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Return the record in a file, or None if it is damaged. Raises `OSError` if it cannot be read."""
    with open(path, "rb") as file:
        return decode(file.read())
