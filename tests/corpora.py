"""The same documents in every form that corpora ship in, and what a provider makes of them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from small_tokenizers import ENGLISH
from support import plain, provider_for

from batchspool.producers.sources.opening import zstd

PACKERS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "bz2": bz2.compress}


def texts(count, seed=0, longest=400):
    rng = np.random.default_rng(seed)
    starts, lengths = rng.integers(100_000, size=count), rng.integers(longest, size=count)
    return [
        f'{seed}.{n}, "é😀";\t{ENGLISH[a : a + b]}'
        for n, (a, b) in enumerate(zip(starts, lengths, strict=True))
    ]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def json_lines(values, field="text"):
    return "".join(json.dumps({field: value}) + "\n" for value in values).encode()


def parquet(group=7, **columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=group)
    return sink.getvalue().to_pybytes()


def arrow(new_writer, **columns):
    sink, table = pa.BufferOutputStream(), pa.table(columns)
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=11)
    return sink.getvalue().to_pybytes()


def table(values, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([("id", "text"), *enumerate(values)])
    return out.getvalue()


def megatron(rows, name="a", dtype="uint16", pieces=1):
    """Return a `.bin` and its `.idx`, with each row as one document of `pieces` sequences."""
    sequences = [piece for row in rows for piece in np.array_split(np.array(row, dtype), pieces)]
    lengths = np.array(list(map(len, sequences)), "<i4")
    offsets = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    firsts = np.arange(0, len(sequences) + 1, pieces, dtype="<i8")
    code = {"int32": 4, "int64": 5, "float32": 7, "uint16": 8}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(firsts))
    index = header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes()
    return {f"{name}.bin": np.concatenate(sequences).tobytes(), f"{name}.idx": index}


def forms(documents, tokenizer):
    """Return the files of each form. `tokenizer` ends a text with id 0."""
    rows, lines = [tokenizer.encode(text).ids for text in documents], json_lines(documents)
    ended, width, half = [[*row, 0] for row in rows], max(map(len, rows)), len(documents) // 2
    padded = {
        "input_ids": [[7] * (width - len(row)) + row for row in rows],
        "attention_mask": [[0] * (width - len(row)) + [1] * len(row) for row in rows],
    }
    np.save(npy := io.BytesIO(), np.concatenate(ended))
    return {
        "json lines": {"a.jsonl": lines},
        **{
            name: {f"a.jsonl.{name}": pack(lines[:999]) + pack(lines[999:])}
            for name, pack in PACKERS.items()
        },
        "shards": {"0.jsonl": json_lines(documents[:half]), "1/a.parquet": parquet(text=documents[half:])},
        "text files": {f"{n:04}.txt.xz": lzma.compress(text.encode()) for n, text in enumerate(documents)},
        "parquet": {"a.parquet": parquet(text=documents)},
        "one row group": {"a.parquet": parquet(10**6, text=pa.array(documents, pa.large_string()))},
        "arrow stream": {"a.arrow": arrow(pa.ipc.new_stream, text=documents)},
        "arrow file": {"a.feather": arrow(pa.ipc.new_file, text=documents)},
        "csv": {"a.csv": table(documents), "README.md": "# A table"},
        "csv from Excel": {"A.CSV": "\ufeff" + table(documents, delimiter=";") + ";\r\n\r\n"},
        "tsv": {"a.tsv.gz": gzip.compress(table(documents, delimiter="\t").encode())},
        "ids in json": {"a.jsonl": json_lines(rows, "input_ids")},
        "ids in parquet": {"a.parquet": parquet(input_ids=ended)},
        "padded ids in arrow": {"a.arrow": arrow(pa.ipc.new_stream, **padded)},
        "padded ids in json": {"a.json": json.dumps(pa.table(padded).to_pylist())},
        "megatron": megatron(ended),
        "megatron without ends": megatron(rows[:half], "a", "int32", 3)
        | megatron(rows[half:], "b", "int64"),
        "npy": {"a.npy": npy.getvalue()},
    }


def batches_of(corpus, name="causal_lm", **settings):
    """Return enough batches of each split to show any difference in a small corpus."""
    provider = provider_for(name, corpus=corpus, **{"batch_size": 64, "block_size": 32} | settings)
    return [plain(provider.batch(split, n)) for split in provider.split_names for n in range(4)]
