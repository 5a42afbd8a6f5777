"""Read files of token ids: `.npy`, the `.bin` of nanoGPT and llm.c, and Megatron's `.bin` with its `.idx`.

A part says where its ids lie in the file, so that a local one can be used in place.
"""

import bisect
import struct
from collections.abc import Iterator
from functools import cache, partial
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.errors import CorpusError
from . import readers, remote
from .contents import File
from .opening import extension_of, opened
from .readers import Part

TOKEN_KINDS = ("npy", "bin", "megatron")
MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_MAGIC = [number.to_bytes(4, "little") for number in (20240520, 20240801)]


class Ids(NamedTuple):
    """One part of a token file."""

    tokens: NDArray[Any]
    stops: NDArray[np.int64]
    """Where documents end within it. One may begin in an earlier part."""
    offset_bytes: int | None
    """Where `tokens` lie in the file, if they can be read from there."""


class _Index:
    """A `.idx`. A local one is mapped, since it has 20 bytes for each document."""

    def __init__(self, index: File, tokens: File) -> None:
        with opened(index) as (file, _):
            is_small = remote.is_remote(index.path) or index.size < 1 << 20
            data: Any = file.read() if is_small else np.memmap(index.path, mode="r")
        self._damaged = CorpusError(f"{index} is damaged, or is not the index of {tokens}")
        try:
            _, version, code, count, documents = _MEGATRON_HEADER.unpack_from(data)
            self._lengths = np.frombuffer(data, "<i4", count, _MEGATRON_HEADER.size)
            self._offsets = np.frombuffer(data, "<i8", count, _MEGATRON_HEADER.size + 4 * count)
            self._firsts = np.frombuffer(data, "<i8", documents, _MEGATRON_HEADER.size + 12 * count)
        except (struct.error, ValueError, OverflowError):
            raise self._damaged from None
        if version != 1 or code not in _MEGATRON_TYPES:
            raise CorpusError(f"{index} has version {version} and type {code}: not an index of token ids")
        self.dtype = np.dtype(_MEGATRON_TYPES[code])
        size = int(self._offsets[-1]) + int(self._lengths[-1]) * self.dtype.itemsize if count else 0
        if size != tokens.size:
            raise CorpusError(
                f"{tokens} has {tokens.size:,} bytes, and its index says {size:,}. One of them is cut "
                "short, or they are not a pair."
            )

    def stops(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the ends of documents, for each sequence that ends after `start` and up to `stop`."""
        width, count = self.dtype.itemsize, len(self._offsets)

        def end_of(sequence: int) -> int:
            return int(self._offsets[sequence]) // width + int(self._lengths[sequence])

        first = bisect.bisect_right(range(count), start, key=end_of) if start else 0
        last = bisect.bisect_right(range(count), stop, key=end_of)
        ends = self._offsets[first:last] + self._lengths[first:last].astype(np.int64) * width
        following = self._offsets[first + 1 : last + 1]
        if (ends[: len(following)] != following).any() or (self._lengths[first:last] < 0).any():
            raise self._damaged
        if len(self._firsts) > 1:  # Some writers mark no documents, and mean each sequence as one.
            nexts = self._firsts[bisect.bisect(self._firsts, first) : bisect.bisect(self._firsts, last)]
            if (np.diff(nexts, prepend=first + 1, append=max(last, first + 1)) < 0).any():
                raise self._damaged
            ends = ends[nexts - first - 1]
        return np.asarray(ends // width - start)


def token_parts(file: File, size: int, eos: int | None, bin_dtype: str) -> Iterator[Part]:
    """Yield a file's parts, which load as `Ids`.

    Documents end where an index says, with each row of a 2-D array, or else at each end-of-text token.

    Args:
        size: Of the vocabulary. An id outside it is an error.
    """
    if extension_of(file.name)[1]:
        raise CorpusError(f"{file}: token arrays are read in place, so unpack it first")
    index = _Index(file.idx, file) if file.idx else None
    with opened(file, 4096) as (data, _):
        try:
            dtype, shape, is_by_column = _layout(file, data, index.dtype if index else np.dtype(bin_dtype))
        except (ValueError, SyntaxError) as error:
            expected = "a NumPy array" if file.kind == "npy" else f"{bin_dtype} ids (token_dtype)"
            raise CorpusError(f"{file} does not hold {expected}: {error}") from None
        header = data.tell()
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise CorpusError(
            f"{file} holds {dtype} of shape {shape}; token ids are integers in one or two dimensions"
        )
    count, step = int(np.prod(shape)), max(readers.PART_BYTES // dtype.itemsize, 1)

    def read(start: int, stop: int) -> NDArray[Any]:
        with opened(file) as (data, _):
            data.seek(header + start * dtype.itemsize)
            if len(found := data.read((stop - start) * dtype.itemsize)) < (stop - start) * dtype.itemsize:
                raise CorpusError(f"{file} is cut short")
        return np.frombuffer(found, dtype)

    by_row = cache(lambda: read(0, count).reshape(shape, order="F").ravel())

    def load(start: int, stop: int) -> Ids:
        tokens = by_row()[start:stop] if is_by_column else read(start, stop)
        is_raw = file.kind == "bin" and not index
        if is_raw and not start and count > 64 and tokens[:4096:2].any() and not tokens[1:4096:2].any():
            raise CorpusError(
                f"{file} has a zero after every id when read as {bin_dtype}, so its ids are wider. "
                "Set token_dtype to the type that it was written with."
            )
        if (place := first_outside(tokens, size)) is not None:
            raise CorpusError(f"{file}, token {start + place:,}: {outside(tokens[place], size)}")
        stops = np.zeros(0, np.int64)
        if len(shape) == 2 and count:
            stops = np.arange(shape[1] - start % shape[1], len(tokens) + 1, shape[1])
        elif file.kind == "megatron" and index:
            stops = index.stops(start, stop)
        elif eos is not None:
            stops = np.flatnonzero(tokens == eos) + 1
            stops = np.union1d(stops, index.stops(start, stop)) if index else stops
        stops = np.append(stops, len(tokens)) if stop == count else stops
        is_usable = dtype.isnative and not is_by_column and not remote.is_remote(file.path)
        return Ids(tokens, stops, header + start * dtype.itemsize if is_usable else None)

    for start in range(0, max(count, 1), step):
        stop = min(start + step, count)
        yield Part(partial(load, start, stop), header + stop * dtype.itemsize)


def _layout(file: File, data: IO[bytes], dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Any, bool]:
    """Return the type, the shape and whether columns come first, and leave `data` at the first id."""
    if file.kind == "npy":
        npy: Any = np.lib.format
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(data)[0] == 1 else npy.read_array_header_2_0
        )
        shape, is_by_column, dtype = read_header(data)
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        return dtype, shape, is_by_column and len(shape) == 2
    header = data.seek(1024 if not file.idx and data.read(4) in _LLM_C_MAGIC else 0)
    if (file.size - header) % dtype.itemsize or file.size < header:
        raise ValueError(f"its size is not a multiple of {dtype.itemsize} bytes")
    return dtype, ((file.size - header) // dtype.itemsize,), False


def first_outside(tokens: NDArray[Any], size: int) -> int | None:
    """Return the place of the first id that a vocabulary of this size lacks."""
    if len(tokens) and (int(tokens.max()) >= size or (tokens.dtype.kind == "i" and tokens.min() < 0)):
        return int(np.argmax((tokens < 0) | (tokens >= size)))
    return None


def outside(token: int, size: int) -> str:
    return (
        f"id {token} is outside the vocabulary of {size:,}. Check tokenizer or vocab_size, and for a "
        ".bin file token_dtype."
    )
