"""Read users' files: plain text, JSON, Parquet and token arrays, gzipped or not.

Every problem becomes a `CorpusError` that names the file, the line and the cause.
"""

import codecs
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json
from rich import progress

from ...common.errors import CorpusError
from ...common.extras import require
from ...common.terminal import console

log = logging.getLogger("batchspool")


MAX_RECORD_CHARS = 1 << 26
"""One line of JSON Lines, or a stretch of text that a tokenizer cannot divide."""
MAX_JSON_CHARS = 1 << 30
"""A `.json` file that is one array, which has to be parsed whole."""
CHUNK_CHARS = 1 << 18

Kind = Literal["text", "json", "parquet", "npy", "bin"]
KINDS: dict[str, Kind] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".jsonlines": "json",
    ".ldjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npy": "npy",
    ".bin": "bin",
}
_SHARD_NUMBER = re.compile(r"(?:[-_.](?:part|shard)?[-_]?[0-9]+(?:-of-[0-9]+)?)+$")
_LLM_C_MAGIC = [number.to_bytes(4, "little") for number in (20240520, 20240801)]

codecs.register_error("batchspool-nul", lambda error: ("\0", getattr(error, "end", 0)))


def extension_of(path: Path) -> tuple[str, bool]:
    """Return the extension that says what a file holds, and whether the file is gzipped.

    A shard's number may follow either, as in `train.jsonl-00000-of-00008` and `train.jsonl.3.gz`.
    """
    name = _SHARD_NUMBER.sub("", path.name.lower())
    return os.path.splitext(_SHARD_NUMBER.sub("", name.removesuffix(".gz")))[1], name.endswith(".gz")


def kind_of(path: Path, chosen: str = "auto") -> Kind:
    if chosen != "auto":
        return "text" if chosen == "text" else "json"
    suffix = extension_of(path)[0]
    if suffix in (".csv", ".tsv"):
        raise CorpusError(
            f"{path} is a table, and only JSON Lines and Parquet tables are read. Convert it, or set "
            'corpus_format = "text" to train on its raw text.'
        )
    return KINDS.get(suffix, "text")


class Reader:
    """Reads files one after another, and knows how many of their bytes are behind it."""

    def __init__(self, encoding: str = "utf-8", *, lenient: bool = False) -> None:
        """If `lenient`, a line that is not JSON is yielded as its `CorpusError`, and reading goes on."""
        self._named, self._lenient = encoding, lenient
        self._encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        self._finished = 0
        self._raw: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        return self._finished + (self._raw.tell() if self._raw else 0)

    def text(self, path: Path) -> Iterator[str]:
        """Yield a text file in chunks, with every kind of line ending as a newline."""
        with self._open_text(path) as file:
            while chunk := file.read(CHUNK_CHARS):
                if "\0" in chunk:
                    raise self._not_text(path, "it holds a NUL character")
                yield chunk

    def records(
        self, path: Path, kind: Kind, columns: Sequence[str] | None = None
    ) -> Iterator[tuple[str, int, Any]]:
        """Yield ("line", 7, value) for each line, array item or row of a JSON or Parquet file."""
        return self._parquet(path, columns) if kind == "parquet" else self._json(path)

    def tokens(self, path: Path, kind: Kind, bin_dtype: str) -> NDArray[Any]:
        """Map a `.npy` or `.bin` file of token ids: one run of them, or one document a row."""
        if extension_of(path)[1]:
            raise CorpusError(f"{path}: token arrays are memory-mapped, so unpack it first")
        with self._open(path) as file:
            try:
                if kind == "npy":
                    array: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
                else:
                    header = 1024 if file.read(4) in _LLM_C_MAGIC else 0  # As llm.c writes them.
                    array = np.memmap(path, bin_dtype, "r", offset=header)
            except ValueError as error:
                expected = "a NumPy array" if kind == "npy" else f"{bin_dtype} ids (token_dtype)"
                raise CorpusError(f"{path} does not hold {expected}: {error}") from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
            raise CorpusError(
                f"{path} holds {array.dtype} of shape {array.shape}; token ids are integers in one "
                "or two dimensions"
            )
        if kind == "bin" and len(array) > 64 and array[:4096:2].any() and not array[1:4096:2].any():
            raise CorpusError(
                f"{path} has a zero after every id when read as {bin_dtype}, so its ids are wider. "
                "Set token_dtype to the type that it was written with."
            )
        return array

    @contextmanager
    def _open(self, path: Path) -> Iterator[IO[bytes]]:
        try:
            with open(path, "rb") as self._raw:
                if extension_of(path)[1]:
                    with gzip.open(self._raw) as unpacked:
                        yield unpacked  # type: ignore[misc]
                else:
                    yield self._raw
            self._finished += path.stat().st_size
        except (OSError, EOFError, zlib.error) as error:
            raise CorpusError(f"cannot read {path}: {error}") from None
        finally:
            self._raw = None

    @contextmanager
    def _open_text(self, path: Path, errors: str = "strict") -> Iterator[IO[str]]:
        try:
            with self._open(path) as file:
                yield io.TextIOWrapper(file, self._encoding, errors)
        except UnicodeError as error:
            if errors != "strict":
                raise CorpusError(f"{path}, line 1: not {self._named} text: {error}") from None
            cause = str(error)
            if isinstance(error, UnicodeDecodeError):
                cause = f"byte 0x{error.object[error.start]:02x} is not valid there"
            raise self._not_text(path, cause) from None

    def _not_text(self, path: Path, cause: str) -> CorpusError:
        line = 1
        with self._open_text(path, "batchspool-nul") as file:
            while chunk := file.read(CHUNK_CHARS):
                before, found, _ = chunk.partition("\0")
                line += before.count("\n")
                if found:
                    break
        return CorpusError(
            f"{path}, line {line}: not {self._named} text: {cause}. If it is text in another "
            'encoding, name that (encoding = "utf-16" or "cp1252"); if it is binary, leave it out.'
        )

    def _json(self, path: Path) -> Iterator[tuple[str, int, Any]]:
        with self._open_text(path) as file:
            started = False
            for number, line in enumerate(iter(partial(file.readline, MAX_RECORD_CHARS), ""), 1):
                if line.isspace():
                    continue
                if not started and (line.lstrip().startswith("[") or line.strip() == "{"):
                    yield from self._whole_json(path, "\n" * (number - 1) + line, file)
                    return
                started = True
                if len(line) == MAX_RECORD_CHARS:
                    raise CorpusError(
                        f"{path}, line {number}: a line may hold up to {MAX_RECORD_CHARS:,} "
                        "characters. Divide this record."
                    )
                # Files that were joined with `cat` have a byte-order mark at each seam.
                yield "line", number, self._parse(path, line.removeprefix("\ufeff"), number)

    def _whole_json(self, path: Path, start: str, file: IO[str]) -> Iterator[tuple[str, int, Any]]:
        too_large = path.stat().st_size > MAX_JSON_CHARS
        if too_large or len(text := start + file.read(MAX_JSON_CHARS)) > MAX_JSON_CHARS:
            raise CorpusError(
                f"{path} is one JSON value of over {MAX_JSON_CHARS:,} characters, which is the limit. "
                "Save it as JSON Lines."
            )
        value = self._parse(path, text, None)
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            yield "item", number, item

    def _parse(self, path: Path, text: str, line: int | None) -> Any:
        try:
            return from_json(text, cache_strings="keys")
        except ValueError as error:
            if "\0" in text:
                raise self._not_text(path, "it holds a NUL character") from None
            cause = str(error).replace("recursion limit exceeded", "it is nested over 200 deep")
            if line is None:
                raise CorpusError(f"{path}: not valid JSON: {cause}") from None
            cause = cause.replace(" line 1 column", " column").partition(" at line 2")[0]
            bad_line = CorpusError(f"{path}, line {line}: not valid JSON: {cause}")
            if self._lenient:
                return bad_line
            raise bad_line from None

    def _parquet(self, path: Path, columns: Sequence[str] | None) -> Iterator[tuple[str, int, Any]]:
        arrow, parquet = require("pyarrow", "hf"), require("pyarrow.parquet", "hf")
        with self._open(path) as file:
            try:
                table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                if columns is not None and not set(columns) <= set(table.schema_arrow.names):
                    columns = None  # So that the caller can say which fields there are.
                batches = table.iter_batches(256, columns=columns)
                rows = (row for batch in batches for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    yield "row", number, row
            except (arrow.ArrowException, UnicodeError) as error:
                raise CorpusError(f"{path} is not a readable Parquet file: {error}") from None


@contextmanager
def showing_progress(label: str, files: Sequence[Path], reader: Reader) -> Iterator[Callable[[], None]]:
    """Show a bar for one pass of `reader` over `files`. Call the result now and then to move it."""
    total, start = sum(file.stat().st_size for file in files), reader.bytes_read
    log.info("%s: %d file%s, %.1f MB", label, len(files), "s" * (len(files) != 1), total / 1e6)
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    shown = console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=not shown) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.update(task, completed=reader.bytes_read - start)
