"""Open a user's file as its name says, as bytes or as text, and say what it really is if that fails."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, cast

from ...common.errors import CorpusError
from .contents import File

CHUNK_CHARS = 1 << 18
HEAD_BYTES = 8192

KINDS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".json"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], "arrow"),
    **{f".{kind}": kind for kind in ("csv", "tsv", "npy", "bin")},
}
# Dumps are often packed with `zstd --long=31`, which a decoder refuses by default.
_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
_UNPACKERS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
_NOT_UNPACKED = (".zip", ".7z", ".lz4", ".br", ".snappy")
"""`data.jsonl.zip` is data all the same, and is not to be skipped like an image."""
MISNAMED = {
    rb"\x1f\x8b": "is compressed with gzip, but its name does not say so. Add .gz to it",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": (
        "is compressed with zstd, but its name does not say so. Add .zst to it"
    ),
    rb"\xfd7zXZ\0": "is compressed with xz, but its name does not say so. Add .xz to it",
    rb"BZh[1-9]1AY&SY": "is compressed with bzip2, but its name does not say so. Add .bz2 to it",
    rb"PAR1\x15": "is a Parquet file. Give it a name that ends in .parquet",
    rb"ARROW1\0": "is an Arrow file. Give it a name that ends in .arrow",
    rb"MMIDIDX\0": "is an index of Megatron's, with no .bin of the same name beside it",
}
"""Data that could be read under the right name."""
_MAGIC = MISNAMED | {
    rb"PK\x03\x04|7z\xbc\xaf|\x04\x22\x4d\x18|(?s:.{257})ustar(\0| +\0)": (
        "is a zip, 7z, lz4 or tar archive. Unpack it: only gzip, zstd, xz and bzip2 are read as they are"
    )
}
_BINARY = "is binary, not text. Leave it out"
_CONTROLS = re.compile(rb"[\0-\7\x0e-\x1a\x1c-\x1f]")
_SHARD_NUMBER = re.compile(r"(?:[-_.](?:part|shard)?[-_]?[0-9]+(?:-of-[0-9]+)?)+$")

codecs.register_error("batchspool-nul", lambda error: ("\0", getattr(error, "end", 0)))


def extension_of(name: str) -> tuple[str, str]:
    """Return the extension that says what a file holds, and the one that says how it is packed, if any.

    A shard's number may follow either, as in `train.jsonl-00000-of-00008` and `train.jsonl.3.gz`.
    """
    stem, last = os.path.splitext(_SHARD_NUMBER.sub("", name.lower()))
    if last not in _UNPACKERS and last not in _NOT_UNPACKED:
        return last, ""
    return os.path.splitext(_SHARD_NUMBER.sub("", stem))[1], last if last in _UNPACKERS else ""


@contextmanager
def opened(file: File, buffer_bytes: int = 1 << 22) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield a file's unpacked bytes, and the file itself, which knows how far reading has got."""
    unpack = _UNPACKERS.get(packing := extension_of(file.name)[1])
    try:
        with file.open(buffer_bytes) as raw, unpack(raw) if unpack else raw as unpacked:
            if (
                unpack and not file.size and not cast(io.BufferedReader, raw).peek(1)
            ):  # gzip would not mind.
                raise EOFError("it has no bytes")
            yield unpacked, raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        is_bad_data = packing and not getattr(error, "errno", None)
        hint = f". It is cut short, damaged, or not packed as {packing} says."
        raise CorpusError(f"cannot read {file}: {error}{hint if is_bad_data else ''}") from None


def head_of(file: File) -> bytes:
    with opened(file, HEAD_BYTES) as (data, _):
        return data.read(HEAD_BYTES)


def what_else(head: bytes, encoding: str) -> str | None:
    """Say what a file with this start is, unless it is text in some encoding."""
    for name in (encoding, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        text = codecs.getincrementaldecoder(name)("batchspool-nul").decode(head) if head else ""
        # Almost any bytes are valid UTF-16, so without a mark it must also look like Western text.
        plain = sum(" " <= char <= "~" for char in text[:256]) if name != encoding else 256
        if "\0" not in text and (text.startswith("\ufeff") or 2 * plain > len(text[:256])):
            return None
    known = next((what for magic, what in _MAGIC.items() if re.match(magic, head)), None)
    is_binary = len(_CONTROLS.findall(head)) > len(head) / 100 or head.startswith(b"%PDF")
    return known or (_BINARY if is_binary else None)


@contextmanager
def opened_as_text(
    file: File, encoding: str, errors: str = "strict", newline: str | None = None
) -> Iterator[tuple[IO[str], IO[bytes]]]:
    """The same as `opened`, for text. By default every kind of line ending becomes a newline."""
    try:
        with opened(file) as (data, raw):
            yield (
                io.TextIOWrapper(data, "utf-8-sig" if encoding == "utf-8" else encoding, errors, newline),
                raw,
            )
    except UnicodeError as error:
        if errors != "strict":
            raise CorpusError(f"{file}, line 1: not {encoding} text: {error}") from None
        raise not_text(file, encoding, error) from None


def chunks_of(text: IO[str], file: File, encoding: str) -> Iterator[str]:
    while chunk := text.read(CHUNK_CHARS):
        if "\0" in chunk:
            raise not_text(file, encoding)
        yield chunk


def not_text(file: File, encoding: str, error: UnicodeError | None = None) -> CorpusError:
    """Return the error for a file that could not be decoded, or else that holds a NUL."""
    if what := what_else(head_of(file), encoding):
        return CorpusError(f"{file} {what}.")
    cause, line = str(error or "it holds a NUL character"), 1
    if isinstance(error, UnicodeDecodeError):
        cause = f"byte 0x{error.object[error.start]:02x} is not valid there"
    with opened_as_text(file, encoding, "batchspool-nul") as (text, _):
        while chunk := text.read(CHUNK_CHARS):
            before, found, _ = chunk.partition("\0")
            line += before.count("\n")
            if found:
                break
        # Damage to a packed file looks like a wrong encoding, until its checksum is reached.
        while extension_of(file.name)[1] and text.read(CHUNK_CHARS):
            pass
    return CorpusError(
        f"{file}, line {line}: not {encoding} text: {cause}. If it is text in another encoding, name "
        'that (encoding = "utf-16" or "cp1252").'
    )
