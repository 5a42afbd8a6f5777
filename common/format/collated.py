"""The queue file of batches that cannot be cut into rows: `{"batches": [...], "metadata": ...}`.

Each tensor is a record of the archive. The archive's comment points to an index, with which a reader takes
and verifies only its own batches.
"""

import os
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any, NamedTuple, Self

import numpy as np
import torch
import xxhash

from ..errors import DamagedFileError, ProviderError
from . import records, trees
from .archive import ALIGNMENT, Archive, zip_record
from .memory import MAX_FILE_BYTES, MOST_PINNED, read_spans
from .schema import SIGNED, numpy_dtype
from .trees import Bytes, Label

_COMMENT = struct.Struct("<10sQQ")
_ARRAY = ".array"
"""Ends the key of a tensor that was a NumPy array. A key begins with the tensor's offset in the file."""
ERROR = "error"
"""The key of a note that holds a failure in place of its batch, so that it reaches the trainer in turn."""


class Noted(NamedTuple):
    """A batch, and builtin values that reach the consumer beside it. If it is refused, they say so."""

    batch: Any
    note: dict[str, Any]


class StoredBatch(NamedTuple):
    """One batch as a file holds it."""

    opcodes: bytes
    data: Bytes
    start: int
    """Where `data` lies in the file."""
    note: dict[str, Any]

    def unpack(
        self,
        tensor: Callable[[torch.Tensor], Any] = lambda tensor: tensor,
        record: Callable[[Label, dict[Any, Any]], Any] = lambda label, fields: fields,
        *,
        keep_arrays: bool = False,
    ) -> Any:
        """Return the batch, with `tensor` applied to each tensor. Those may share memory with `data`."""

        def load(key: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Any:
            own = numpy_dtype(dtype)
            carrier = own or numpy_dtype(SIGNED[dtype.itemsize])
            array = np.ndarray(shape, carrier, self.data, int(key.removesuffix(_ARRAY)) - self.start)
            if array.nbytes * MOST_PINNED < len(self.data):
                array = array.copy()
            if keep_arrays and key.endswith(_ARRAY):
                return array
            return tensor(torch.from_numpy(array) if own else torch.from_numpy(array).view(dtype))

        return trees.decode(self.opcodes, load, record)

    def digest(self) -> str:
        """Hash the values that a trainer receives. Saved states hold this, so it must never change."""

        def summary(tensor: torch.Tensor) -> tuple[Any, ...]:
            data = tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b""
            return str(tensor.dtype), tuple(tensor.shape), xxhash.xxh3_128_hexdigest(data)

        return xxhash.xxh3_128_hexdigest(ascii(self.unpack(summary)).encode())


class _Entry(NamedTuple):
    opcodes: bytes
    parts: list[Any]
    start: int
    stop: int
    checksum: int
    note: dict[str, Any]


class PackedBatches:
    """The `count` batches of one file, ready to be written.

    Each is copied as it comes, since its maker may fill the same buffers again. The last one is not.
    """

    def __init__(self, batches: Iterable[Any], count: int) -> None:
        self.nbytes = self.payload_bytes = 0
        """In all, and in the tensors alone."""
        self._entries: list[_Entry] = []
        self._directory: list[bytes] = []
        self._parts: list[Any] = []
        for batch in batches:
            batch, note = batch if (is_noted := type(batch) is Noted) else (batch, {})
            start, self._parts = self.nbytes, []
            try:
                opcodes = trees.encode(batch, self._store)
            except ProviderError as error:
                if not is_noted:
                    raise
                opcodes, note = trees.encode(None, self._store), note | {ERROR: str(error)}
            self._parts.append(bytes(-self.nbytes % ALIGNMENT))  # Each is read into a buffer of its own.
            self.nbytes += len(self._parts[-1])
            parts = [b"".join(self._parts)] if len(self._entries) < count - 1 else self._parts
            self._entries.append(
                _Entry(opcodes, parts, start, self.nbytes, _checksum(opcodes, parts), note)
            )
        if len(self._entries) != count:
            raise ProviderError(f"a file needs {count} batches, and sample_file gave {len(self._entries)}")
        self._tensor_bytes = self.nbytes
        self.nbytes += sum(len(entry.opcodes) for entry in self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, number: int) -> StoredBatch:
        """Return a copy of one batch, as a consumer would read it."""
        entry = self._entries[number]
        data = np.frombuffer(bytearray().join(entry.parts), np.uint8)
        return StoredBatch(entry.opcodes, data, entry.start, entry.note)

    def detached(self) -> Self:
        """Copy the last batch too, so that its maker may go on."""
        last = self._entries[-1]
        self._entries[-1], self._parts = last._replace(parts=[b"".join(last.parts)]), []
        return self

    def failure(self) -> str | None:
        """Return the first error that stands in the place of a batch."""
        return next((entry.note[ERROR] for entry in self._entries if ERROR in entry.note), None)

    def _store(self, parts: list[Bytes], is_array: bool) -> str:
        # The key holds the offset, so leave room for the longest before it is known.
        offset = -(-(self.nbytes + 34 + len(f"b/data/{MAX_FILE_BYTES}{_ARRAY}")) // ALIGNMENT) * ALIGNMENT
        key, size = f"{offset}{_ARRAY}" if is_array else str(offset), sum(map(len, parts))
        header, listing = zip_record(f"data/{key}", self.nbytes, offset, size)
        self._parts += [header, *parts]
        self._directory.append(listing)
        self.nbytes, self.payload_bytes = offset + size, self.payload_bytes + size
        return key

    def write(self, target: IO[bytes], address: str, metadata: Mapping[str, Any]) -> None:
        """Write the file, which a reader then accepts only under `address`."""
        entries = self._entries
        archive = Archive((part for e in entries for part in e.parts), self._directory, self._tensor_bytes)
        metadata = {**metadata, "checksums": [entry.checksum for entry in entries]}
        metadata["notes"] = [entry.note for entry in entries]
        opening = b"}(X\x07\x00\x00\x00batches]("
        closing = b"eX\x08\x00\x00\x00metadata%bu" % trees.encode(metadata, self._store)
        at = archive.add_pickle(opening, *(entry.opcodes for entry in entries), closing) + len(opening)
        listed = []
        for entry in entries:
            listed.append((entry.start, entry.stop, at, at := at + len(entry.opcodes), *entry[-2:]))
        index = records.encode({"address": address, "batches": listed})
        archive.write(target, _COMMENT.pack(records.MARK, archive.add("index", index), len(index)))


def read_collated(descriptor: int, address: str, wanted: Sequence[int]) -> list[StoredBatch] | None:
    """Return some batches of an open file, verified, or None if it is no file of this kind."""
    size = os.fstat(descriptor).st_size
    mark, offset, length = _COMMENT.unpack(os.pread(descriptor, _COMMENT.size, size - _COMMENT.size))
    if mark != records.MARK:
        return None
    index = records.decode(os.pread(descriptor, min(length, size), offset))
    if index is None or index.get("address") != address:
        raise DamagedFileError("its index fails its checksum, or is another file's")
    listed = [index["batches"][number] for number in wanted]
    datas = read_spans(descriptor, [entry[:2] for entry in listed])
    pickles = read_spans(descriptor, [entry[2:4] for entry in listed])
    batches = []
    for (start, *_, checksum, note), data, opcodes in zip(listed, datas, pickles, strict=True):
        batches.append(StoredBatch(opcodes.tobytes(), data, start, note))
        if _checksum(batches[-1].opcodes, [data]) != checksum:
            raise DamagedFileError("a batch fails its checksum")
    return batches


def _checksum(opcodes: bytes, parts: list[Any]) -> int:
    hasher = xxhash.xxh3_64(opcodes)
    for part in parts:
        hasher.update(part)
    return hasher.intdigest()
