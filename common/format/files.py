"""The queue file: `{"tensors": ..., "metadata": ...}` for `torch.load`, with checksums.

It is a zip archive with one uncompressed record for each tensor. The reader takes its batches
straight from those records, so it unpickles nothing and reads only its own share. A checksum is seeded
with the file's address and the field's description, so a sound file under the wrong name fails like a
damaged one. Batches that are not rows of one shape go into the other kind of file, in `collated.py`.
"""

import errno
import itertools
import math
import os
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ..errors import DamagedFileError
from ..protocol.directory import FileId
from . import trees
from .archive import Archive
from .collated import PackedBatches, StoredBatch, read_collated
from .memory import fill, read_spans
from .meta import Meta
from .migrations import FILE_VERSION
from .schema import INTEGERS, SIGNED, Field, parse_schema

Tensors = dict[str, torch.Tensor]
Contents = Tensors | PackedBatches
"""What a provider builds for one file."""


@dataclass(frozen=True)
class FileFormat:
    """What all files of one stream have in common."""

    fingerprint: str
    fields: Sequence[Field]
    batch_size: int
    num_batches: int

    @classmethod
    def of(cls, meta: Meta) -> "FileFormat":
        fields = parse_schema(meta.batch_schema)
        return cls(meta.fingerprint, fields, meta.batch_size, meta.batches_per_file)

    def write(
        self, target: IO[bytes], file: FileId, contents: Contents, controls: Mapping[str, Any]
    ) -> None:
        """Tensors must be contiguous, on the CPU, and in their stored types."""
        metadata = {
            "format_version": FILE_VERSION,
            "fingerprint": self.fingerprint,
            "controls": dict(controls),
            "split": file.split,
            "file_idx": file.file_idx,
            "num_batches": self.num_batches,
            "batch_size": self.batch_size,
        }
        if isinstance(contents, PackedBatches):
            contents.write(target, str(file), metadata)
            return
        ordered = {field.name: contents[field.name] for field in self.fields}
        batches = range(self.num_batches)
        checksums = [
            _checksums(file, field, batches, _as_bytes(tensor, self.num_batches))
            for field, tensor in zip(self.fields, ordered.values(), strict=True)
        ]
        metadata["checksums"] = np.array(checksums, np.uint64).view(np.int64)
        archive, keys = Archive(), map(str, itertools.count())

        def store(parts: list[trees.Bytes], is_array: bool) -> str:
            archive.add(f"data/{(key := next(keys))}", *parts)
            return key

        archive.add_pickle(trees.encode({"tensors": ordered, "metadata": metadata}, store))
        archive.write(target)

    def read(
        self, path: str, file: FileId, rows: range | NDArray[np.int64]
    ) -> list[torch.Tensor] | tuple[StoredBatch, ...]:
        """Return each field's values in `rows`: consecutive or sorted numbers, counted within the file.

        The batches that hold them are read whole, and verified. If they cannot be cut, a tuple of those is
        returned instead. Raises `DamagedFileError` if the file does not hold them, and `OSError` if it
        cannot be opened.
        """
        size = self.batch_size
        batches: Sequence[int]
        if isinstance(rows, range):
            batches = range(rows.start // size, -(-rows.stop // size))
            kept: Any = slice(rows.start % size, rows.start % size + len(rows))
        else:
            numbers, places = np.unique(rows // size, return_inverse=True)
            batches, kept = numbers.tolist(), places * size + rows % size
        with open(path, "rb", buffering=0) as source:
            try:
                if whole := read_collated(source.fileno(), str(file), batches):
                    return tuple(whole)
                if not self.fields:
                    raise DamagedFileError("it does not end with its index")
                return [
                    own if len(rows) == len(own) else _like(own, _as_bytes(own, len(own))[kept])
                    for own in self._read(source, file, batches)
                ]
            except (zipfile.BadZipFile, struct.error, NotImplementedError, ValueError) as error:
                raise DamagedFileError(str(error)) from error
            except (OSError, OverflowError) as error:
                if isinstance(error, OSError) and error.errno not in (errno.EINVAL, errno.EIO):
                    raise
                raise DamagedFileError(f"it cannot be read through: {error}") from error

    def _read(self, source: IO[bytes], file: FileId, batches: Sequence[int]) -> Iterator[torch.Tensor]:
        descriptor = source.fileno()
        *records, (table_offset, _) = _records(source, len(self.fields) + 1)
        table = np.empty((len(self.fields), self.num_batches), np.uint64)
        fill(descriptor, table, table_offset)
        for field, (offset, length), expected in zip(self.fields, records, table.tolist(), strict=True):
            dtype, step = self._stored_dtype(field, length), length // self.num_batches
            if len(batches) == 1:  # Which is how large batches come. Such a one may be mapped.
                start = offset + batches[0] * step
                parts = read_spans(descriptor, [(start, start + step)])[0].reshape(1, -1)
            else:
                parts = np.empty((len(batches), step), np.uint8)
                if isinstance(batches, range):
                    fill(descriptor, parts, offset + batches.start * step)
                else:
                    for batch, part in zip(batches, parts, strict=True):
                        fill(descriptor, part, offset + batch * step)
            if _checksums(file, field, batches, parts) != [expected[batch] for batch in batches]:
                raise DamagedFileError(f"field {field.name!r} fails its checksum")
            yield torch.from_numpy(parts.reshape(-1)).view(dtype).view(-1, *field.shape)

    def _stored_dtype(self, field: Field, size: int) -> torch.dtype:
        width, rest = divmod(size, self.num_batches * self.batch_size * math.prod(field.shape))
        if not rest and width == field.dtype.itemsize:
            return field.dtype
        if not rest and field.dtype in INTEGERS and width in SIGNED:
            return SIGNED[width]
        raise DamagedFileError(f"field {field.name!r} has the wrong size, {size} bytes")


def join_rows(pieces: Sequence[torch.Tensor], field: Field) -> torch.Tensor:
    """Join rows from several files, which may store them in different types."""
    if any(piece.dtype != pieces[0].dtype for piece in pieces):
        pieces = [piece.to(field.dtype) for piece in pieces]
    return _like(pieces[0], np.concatenate([_as_bytes(piece, len(piece)) for piece in pieces]))


def _as_bytes(tensor: torch.Tensor, parts: int) -> NDArray[np.uint8]:
    """NumPy can then move any type, and unlike torch it never wakes a pool of threads to do so."""
    return tensor.view(-1).view(torch.uint8).numpy().reshape(parts, -1)


def _like(tensor: torch.Tensor, rows: NDArray[np.uint8]) -> torch.Tensor:
    return torch.from_numpy(rows.reshape(-1)).view(tensor.dtype).view(len(rows), *tensor.shape[1:])


def _checksums(file: FileId, field: Field, batches: Sequence[int], rows: NDArray[np.uint8]) -> list[int]:
    subject = f"{file} {field.name} {field.dtype} {field.shape}"
    seed = xxhash.xxh3_64_intdigest(subject.encode())
    data, size = rows.data.cast("B"), rows.shape[1]
    return [
        xxhash.xxh3_64_intdigest(data[start : start + size], seed ^ batch)
        for batch, start in zip(batches, range(0, rows.size, size), strict=True)
    ]


def _records(source: IO[bytes], count: int) -> list[tuple[int, int]]:
    """Return the offset and size of the first `count` tensors, in the order they were saved."""
    with zipfile.ZipFile(source) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    records = []
    for number in range(count):
        entry = entries.get(f"data/{number}")
        if entry is None:
            raise DamagedFileError(f"it has no tensor number {number}")
        # A zip record follows a 30-byte header that ends with the lengths of two more parts.
        lengths = struct.unpack("<26xHH", os.pread(source.fileno(), 30, entry.header_offset))
        records.append((entry.header_offset + 30 + sum(lengths), entry.file_size))
    return records
