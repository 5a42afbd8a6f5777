"""Read files of records, in JSON, Parquet, Arrow or CSV, as parts that can be tokenized alone.

A file always divides in the same places. Plain JSON Lines and Parquet are entered at a part, so a worker
reads only its own. Anything else is read from its start by each worker that takes part of it. Every problem
becomes a `CorpusError` that names the file, the line and the cause.
"""

import csv
import io
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import IO, Any, NamedTuple

import msgspec
from numpy.typing import NDArray
from pydantic_core import from_json

from ...common.errors import CorpusError
from ...common.extras import require
from . import remote
from .contents import File
from .opening import extension_of, head_of, not_text, opened, opened_as_text, what_else

PART_BYTES = 16 << 20
MAX_RECORD_CHARS = 1 << 26
"""One line of JSON Lines, a cell of CSV, or a stretch of text that a tokenizer cannot divide."""
MAX_JSON_CHARS = 1 << 30
"""A `.json` file that is one array, which has to be parsed whole."""
IDS, MASK = "input_ids", "attention_mask"


class Reading(NamedTuple):
    """The settings that decide how files are read."""

    chosen_format: str = "auto"
    encoding: str = "utf-8"
    field: str | None = None
    """Where a record has its document. None if all its fields are wanted, as for chats."""
    takes_ids: bool = False
    """Whether the tokenizer can stand for token files."""
    csv_quotes: bool = True


class Part(NamedTuple):
    load: Callable[[], Any]
    through_bytes: int
    """How much of the file is behind it."""


def ready(value: Any, through_bytes: int) -> Part:
    return Part(lambda: value, through_bytes)


def grouped[T](items: Iterable[T], size_of: Callable[[T], int], limit: int = 0) -> Iterator[list[T]]:
    """Yield lists of about `limit`, or `PART_BYTES`, and at least one."""
    group, size = list[T](), 0
    for item in items:
        if size >= (limit or PART_BYTES):
            yield group
            group, size = [], 0
        group.append(item)
        size += size_of(item)
    yield group


class Records:
    """The records of one part. Iterating gives (number within the part, value), with numbers from 1.

    Args:
        unit: What the numbers count: "line", "row" or "item".
        before: Counts those before this part. It may be slow, and is only for messages.
    """

    columns: Sequence[str] = ()
    """The fields, where all records are known to have the same."""

    def __init__(self, file: File, unit: str, items: Any, before: Callable[[], int] = int) -> None:
        self.file, self.unit, self._items, self._before = file, unit, items, before

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return enumerate(self._items, 1)

    def error(self, number: int, cause: object) -> CorpusError:
        return CorpusError(f"{self.file}, {self.unit} {self._before() + number}: {cause}")

    def texts(self, field: str) -> list[str] | None:
        """Return a field of every record, if there is a quick way and all of them are text."""
        return None

    def lists(self, field: str) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """The same for lists of whole numbers, as all the numbers and each list's length."""
        return None


class Lines(Records):
    """JSON Lines. Blank lines are passed over, and a line that is not JSON has a `ValueError` as value."""

    def __init__(self, file: File, encoding: str, data: bytes, before: Callable[[], int]) -> None:
        lines = data.splitlines() if b"\r" in data else io.BytesIO(data).readlines()
        super().__init__(file, "line", lines, before)
        self._encoding = encoding
        for number, line in enumerate(lines if len(data) >= MAX_RECORD_CHARS else (), 1):
            if _is_too_long(line):
                cause = f"a line may hold up to {MAX_RECORD_CHARS:,} characters. Divide this record."
                raise self.error(number, cause)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(self._items, 1):
            try:  # Files that were joined with `cat` have a byte-order mark at each seam.
                text = line.decode("utf-8-sig")
            except UnicodeError as error:
                raise not_text(self.file, self._encoding, error) from None
            if text and not text.isspace():
                value = _parse(self.file, self._encoding, text)
                if isinstance(value, ValueError):
                    cause = str(value).replace(" line 1 column", " column").partition(" at line 2")[0]
                    value = ValueError(cause)
                yield number, value

    def texts(self, field: str) -> list[str] | None:
        decode = _decoder(field)
        with suppress(ValueError, RecursionError):
            return [decode(line).text for line in self._items]
        return None


@cache
def _decoder(field: str) -> Callable[[bytes], Any]:
    """It builds nothing but the one string, which makes it six times as fast as a general parser."""
    return msgspec.json.Decoder(msgspec.defstruct("Record", [("text", str)], rename={"text": field})).decode


class Rows(Records):
    """Rows of Parquet or Arrow, as an Arrow table."""

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        with _arrow_errors(self.file):
            yield from enumerate((row for b in self._items.to_batches(256) for row in b.to_pylist()), 1)

    @property
    def columns(self) -> Sequence[str]:  # type: ignore[override]
        return list(self._items.column_names)

    def texts(self, field: str) -> list[str] | None:
        with _arrow_errors(self.file):
            is_text = field in self.columns and "string" in str(self._items[field].type).partition("<")[0]
            return self._items[field].to_pylist() if is_text and not self._items[field].null_count else None

    def lists(self, field: str) -> tuple[NDArray[Any], NDArray[Any]] | None:
        compute = require("pyarrow.compute", "hf")
        with suppress(KeyError, NotImplementedError):
            column = self._items[field]
            values = compute.list_flatten(column).to_numpy()
            if not column.null_count and values.dtype.kind in "iub":
                return values, compute.list_value_length(column).to_numpy()
        return None


def record_parts(file: File, reading: Reading) -> Generator[Part, None, None]:
    """Yield a file's parts, and at least one. Each loads as `Records`."""
    read = {"json": _json, "parquet": _parquet, "arrow": _arrow}.get(file.kind, _csv)
    yield from read(file, reading)


def _parse(file: File, encoding: str, text: str) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        if "\0" in text:
            raise not_text(file, encoding) from None
        cause = str(error).replace("recursion limit exceeded", "it is nested over 200 deep")
        return ValueError(f"not valid JSON: {cause}")


def _is_too_long(line: bytes) -> bool:
    return len(line) >= MAX_RECORD_CHARS and len(line.decode(errors="replace")) >= MAX_RECORD_CHARS


def _rest_of_line(data: IO[bytes]) -> bytes:
    line = b""
    while not (line.endswith(b"\n") or _is_too_long(line)) and (more := data.readline(MAX_RECORD_CHARS)):
        line += more
    return line


def _text_head(file: File, encoding: str) -> bytes:
    if what_else(head := head_of(file), encoding):
        raise not_text(file, encoding)
    return head


def _json(file: File, reading: Reading) -> Iterator[Part]:
    encoding, head = reading.encoding, _text_head(file, reading.encoding)
    first = (head.decode(encoding, "ignore").lstrip("\ufeff").strip().splitlines() or [""])[0]
    is_recoded = encoding != "utf-8" or (b"\r" in head and b"\n" not in head)
    if first.startswith("[") or first.strip() == "{":
        yield Part(partial(_whole_json, file, encoding), file.size)
    elif is_recoded or extension_of(file.name)[1] or remote.is_web(file.path):
        with opened_as_text(file, encoding) if is_recoded else opened(file) as (data, raw):
            yield from _streamed_lines(file, encoding, data, raw)
    else:
        for start in range(0, max(file.size, 1), PART_BYTES):
            yield Part(partial(_lines_from, file, start), min(start + PART_BYTES, file.size))


def _streamed_lines(file: File, encoding: str, data: IO[Any], raw: IO[bytes]) -> Iterator[Part]:
    before = 0
    while (block := data.read(PART_BYTES)) or not before:
        if isinstance(block, str):
            block = (block + data.readline(MAX_RECORD_CHARS)).encode()
        else:
            block += (rest := _rest_of_line(data))
            if _is_too_long(rest):
                Lines(file, encoding, block, partial(int, before))  # It raises, before more is read.
        yield Part(partial(Lines, file, encoding, block, partial(int, before)), raw.tell())
        before += max(block.count(b"\n"), 1)


def _lines_from(file: File, start: int) -> Lines:
    """Read the lines that start within `PART_BYTES` from `start`."""

    def count_before() -> int:
        with opened(file) as (data, _):
            sizes = (min(PART_BYTES, first - at) for at in range(0, first, PART_BYTES))
            return sum(data.read(size).count(b"\n") for size in sizes)

    with opened(file, 1 << 18) as (data, _):
        if start:
            data.seek(start - 1)
            if _is_too_long(_rest_of_line(data)):  # The part that it starts in says so.
                return Lines(file, "utf-8", b"", int)
        block = data.read(max(min(start + PART_BYTES, file.size) - (first := data.tell()), 0))
        block += _rest_of_line(data) if block and not block.endswith(b"\n") else b""
    return Lines(file, "utf-8", block, count_before)


def _whole_json(file: File, encoding: str) -> Records:
    with opened_as_text(file, encoding) as (data, _):
        if file.size > MAX_JSON_CHARS or len(text := data.read(MAX_JSON_CHARS + 1)) > MAX_JSON_CHARS:
            raise CorpusError(
                f"{file} is one JSON value of over {MAX_JSON_CHARS:,} characters, which is the limit. "
                "Save it as JSON Lines."
            )
    if isinstance(value := _parse(file, encoding, text), ValueError):
        raise CorpusError(f"{file}: {value}")
    return Records(file, "item", value if isinstance(value, list) else [value])


def _csv(file: File, reading: Reading) -> Iterator[Part]:
    """The first line that is not empty names the columns, and shows what divides them."""
    _text_head(file, reading.encoding)
    csv.field_size_limit(MAX_RECORD_CHARS)
    with opened_as_text(file, reading.encoding, newline="") as (text, raw):
        lines = iter(partial(text.readline, MAX_RECORD_CHARS), "")
        start = [next(lines, "")]
        start = ["\n"] if re.fullmatch(r"sep=.\s*", start[0]) else start  # Excel's hint.
        while start[-1] and not start[-1].strip(",; \t\r\n"):
            start.append(next(lines, ""))
        delimiter = max("\t,;|" if file.kind == "tsv" else ",;\t|", key=start[-1].count)
        quoting: Any = csv.QUOTE_MINIMAL if reading.csv_quotes else csv.QUOTE_NONE
        reader = csv.reader(
            itertools.chain(start, lines), delimiter=delimiter, quoting=quoting, strict=True
        )

        def rows() -> Iterator[dict[str, str]]:
            names = None
            for cells in reader:
                if not "".join(cells).strip() and not (names and len(cells) == len(names) == 1):
                    continue
                if any("\0" in cell for cell in cells):
                    raise not_text(file, reading.encoding)
                if names is None:
                    names = [cell.strip() for cell in cells]
                    if twice := [name for name in names if name and names.count(name) > 1]:
                        raise csv.Error(f"two columns are named {twice[0]!r}")
                elif len(cells) != len(names):
                    raise csv.Error(
                        f"it has {len(cells)} cells, and the header ({', '.join(names)[:200]}) has "
                        f"{len(names)}. The header must come first, and a cell with {delimiter!r} or a "
                        "line break needs quotes"
                    )
                elif delimiter == "\t" and any(_has_rows(cell, len(names)) for cell in cells):
                    raise csv.Error("a cell that opens with a quote seems to have swallowed whole rows")
                else:
                    yield dict(zip(names, cells, strict=True))

        try:
            before = 0
            for group in grouped(rows(), lambda row: 200 + sum(map(len, row.values()))):
                yield ready(Records(file, "row", group, partial(int, before)), raw.tell())
                before += len(group)
        except csv.Error as error:
            advice = " If its quotes are ordinary text, set csv_quotes = false." * (delimiter == "\t")
            raise CorpusError(f"{file}, line {reader.line_num}: not valid CSV: {error}.{advice}") from None


def _has_rows(cell: str, columns: int) -> bool:
    """Say whether a cell of TSV is what a stray quote makes of the rows up to the next one."""
    later = cell.split("\n")[1:] if "\t" in cell else []
    return len(later) > 1 and all(
        row.count("\t") == columns - 1 > 0 and row[0] != "\t" for row in later[:-1]
    )


@contextmanager
def _arrow_errors(file: File) -> Iterator[Any]:
    arrow = require("pyarrow", "hf")
    try:
        yield arrow
    except (arrow.ArrowException, UnicodeError, OSError) as error:
        raise CorpusError(f"{file} is not a readable {file.kind.title()} file: {error}") from None


def _columns(names: Sequence[str], field: str | None) -> list[str]:
    """Return those that are worth reading: all, if the caller will have to say which there are."""
    if field in names and field != IDS:
        return [name for name in (str(field), MASK) if name in names]
    return [name for name in (IDS, MASK) if name in names] if field and IDS in names else list(names)


def _tables(file: File, schema: Any, batches: Iterable[Any], raw: IO[bytes]) -> Iterator[Part]:
    """Gather Arrow's batches into parts, dividing any that is too large."""

    def pieces() -> Iterator[Any]:
        for batch in batches:
            step = max(1, len(batch) * PART_BYTES // max(batch.nbytes, 1))
            yield from (batch.slice(start, step) for start in range(0, len(batch), step))

    before, arrow = 0, require("pyarrow", "hf")
    for group in grouped(pieces(), lambda batch: batch.nbytes):
        table = arrow.Table.from_batches(group, group[0].schema if group else schema)
        yield ready(Rows(file, "row", table, partial(int, before)), raw.tell())
        before += len(table)


def _parquet(file: File, reading: Reading) -> Iterator[Part]:
    parquet = require("pyarrow.parquet", "hf")

    def load(groups: list[int], before: int) -> Rows:
        with opened(file) as (data, _), _arrow_errors(file):
            own = parquet.ParquetFile(data, metadata=metadata, pre_buffer=False)
            table = own.read_row_groups(groups, columns, use_threads=False)
        return Rows(file, "row", table, partial(int, before))

    is_web = remote.is_web(file.path)
    with opened(file) as (data, raw), _arrow_errors(file):
        whole = parquet.ParquetFile(data, buffer_size=0 if is_web else 1 << 20, pre_buffer=False)
        metadata, columns = whole.metadata, _columns(whole.schema_arrow.names, reading.field)
        sizes = [metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)]
        if is_web or extension_of(file.name)[1] or not 0 < max(sizes, default=0) <= 4 * PART_BYTES:
            batches = whole.iter_batches(256, columns=columns, use_threads=False)
            yield from _tables(file, whole.schema_arrow, batches, raw)
            return
    before = 0
    for groups in grouped(range(len(sizes)), sizes.__getitem__):
        yield Part(partial(load, groups, before), file.size * (groups[-1] + 1) // len(sizes))
        before += sum(metadata.row_group(n).num_rows for n in groups)


def _arrow(file: File, reading: Reading) -> Iterator[Part]:
    is_stream = not head_of(file).startswith(b"ARROW1")
    with opened(file) as (data, raw), _arrow_errors(file) as arrow:
        reader = arrow.ipc.open_stream(data) if is_stream else arrow.ipc.open_file(data)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        columns = _columns(reader.schema.names, reading.field)
        yield from _tables(file, reader.schema, (batch.select(columns) for batch in batches), raw)
