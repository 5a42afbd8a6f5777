"""Corpora as they ship: every format, source checkouts, and what is said of bad files."""

import gzip
import io
import json
import re
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from corpora import PACKERS, arrow, batches_of, forms, json_lines, megatron, parquet, table, texts, write
from small_tokenizers import load
from support import config, provider_for

from batchspool.producers import CorpusError, stream_of
from batchspool.producers.sources.opening import zstd

DOCUMENTS = texts(60)
LINES = json_lines(DOCUMENTS)
NOISE = np.random.default_rng(0).bytes(3000)
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + NOISE


def text_of(corpus, **settings):
    provider = provider_for("causal_lm", corpus=corpus, tokenizer="bytes", val_fraction=0, **settings)
    return bytes(provider.tokens_of("train")).decode()


@pytest.mark.parametrize("is_large", [False, True])
def test_every_form_gives_the_same_batches(tmp_path, tokenizers, request, is_large):
    tokenizer, plain = tokenizers["byte_level"], write(tmp_path / "plain", {"a.jsonl": LINES})
    wanted = batches_of(plain, tokenizer=tokenizer)
    if is_large:
        request.getfixturevalue("as_if_large")
    for name, files in forms(DOCUMENTS, load(tokenizer)).items():
        assert batches_of(write(tmp_path / name, files), tokenizer=tokenizer) == wanted, name


def test_chats_give_the_same_batches_in_every_form(tmp_path, chat_model, request):
    rows = pa.table({"prompt": texts(40, 1, 50), "completion": texts(40, 2, 50)})
    lines = "".join(json.dumps(row) + "\n" for row in rows.to_pylist()).encode()
    settings = {"name": "chat_sft", "tokenizer": chat_model, "block_size": 200}
    wanted = batches_of(write(tmp_path / "plain", {"a.jsonl": lines}), **settings)
    request.getfixturevalue("as_if_large")
    pytest.importorskip("pyarrow.csv").write_csv(rows, csv := io.BytesIO())
    others = {"a.jsonl": lines, "a.jsonl.zst": zstd.compress(lines), "a.csv": csv.getvalue()}
    for name, content in (others | {"a.arrow": arrow(pa.ipc.new_stream, **rows.to_pydict())}).items():
        assert batches_of(write(tmp_path / name, {name: content}), **settings) == wanted, name


def test_folder_from_save_to_disk_gives_its_train_split_and_nothing_else(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": DOCUMENTS, "test": ["held out"] * 9}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_dict({"text": v}) for k, v in splits.items()})
    saved.save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "saved/train").map(lambda row: {"text": "left by map"})
    assert list((tmp_path / "saved/train").glob("cache-*.arrow"))
    wanted = text_of(write(tmp_path / "plain", {"a.jsonl": LINES}))
    assert text_of(tmp_path / "saved") == text_of(tmp_path / "saved/train") == wanted
    assert text_of(tmp_path / "saved/test") == "held out\n" * 9
    saved["test"].save_to_disk(tmp_path / "saved/train")  # Which leaves the three shards there.
    assert text_of(tmp_path / "saved") == "held out\n" * 9
    datasets.DatasetDict(train_sft=saved["train"], test_sft=saved["test"]).save_to_disk(tmp_path / "sft")
    with pytest.raises(CorpusError, match="has the splits train_sft, test_sft"):
        text_of(tmp_path / "sft")


def test_tsv_with_bare_quotes_is_refused_until_the_config_says_so(tmp_path):
    for number, cells in enumerate([['"Open', "second", 'is 12"'], ['"Hello," she said']]):
        rows = "sep=\t\nid\ttext\n  \n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(cells))
        folder = write(tmp_path / str(number), {"a.tsv": rows})
        with pytest.raises(CorpusError, match="set csv_quotes = false"):
            text_of(folder)
        assert text_of(folder, csv_quotes=False) == "".join(f"{text}\n" for text in cells)


def test_zstd_with_a_long_window_is_read(tmp_path):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 29})
    packed = write(tmp_path, {"a.jsonl.zst": packer.compress(LINES) + packer.flush()})
    assert text_of(packed).startswith(DOCUMENTS[0])


@pytest.mark.parametrize("name", ["", "a", "a.bin", "a.idx", "*.bin"])
@pytest.mark.parametrize("end", [[], [0]])
def test_megatron_files_may_be_named_in_any_way(tmp_path, tokenizers, name, end):
    tokenizer = tokenizers["byte_level"]
    files = megatron([load(tokenizer).encode(text).ids + end for text in DOCUMENTS], dtype="int32")
    wanted = batches_of(write(tmp_path / "plain", {"a.jsonl": LINES}), tokenizer=tokenizer)
    assert batches_of(write(tmp_path / "data", files) / name, tokenizer=tokenizer) == wanted


@pytest.mark.parametrize("settings", [{"vocab_size": 600}, {}])
def test_bin_that_is_named_alone_keeps_its_stream_beside_an_index(tmp_path, tokenizers, settings):
    files = megatron([[*load(tokenizers["byte_level"]).encode(text).ids, 0] for text in DOCUMENTS])
    settings = settings or {"tokenizer": tokenizers["byte_level"]}
    paths = [
        write(tmp_path / "both", files) / "a.bin",
        write(tmp_path, {"a.bin": files["a.bin"]}) / "a.bin",
    ]
    both, alone = (
        (batches_of(path, **settings), stream_of(config("causal_lm", corpus=path, **settings)))
        for path in paths
    )
    assert both == alone


CHECKOUT = {
    "README.md": "# A project",
    "package.json": '{\n  "name": "project"\n}',
    "src/a.py": "print(1)\n" * 900,
    "src/b.js": "alert(2)",
    "src/codes.csv": "a,b\n1,2",
    "src/en.json": '{"text": "Text", "save": "Save"}',
    "src/fixture.json": '[{"text": "a"}, {"id": 2}]',
    "src/list.json": "[1, 2]",
    "src/settings.json": "// A comment\n{}",
}
BINARIES = {
    "logo.png": PNG,
    "lib.so": b"\x7fELF" + bytes(500),
    "src/w.bin": NOISE,
    "x.tar.gz": gzip.compress(NOISE),
}


def test_source_checkout_is_its_text_files_whatever_binary_ones_it_has(tmp_path, cache, caplog):
    folder = write(tmp_path / "project", CHECKOUT | BINARIES | {".git/index": NOISE})
    (folder / "build.c").symlink_to("nowhere")
    with caplog.at_level("INFO", "batchspool"):
        assert text_of(folder) == "".join(text.removesuffix("\n") + "\n" for text in CHECKOUT.values())
    assert "Skipped 4 binary files" in caplog.text
    before = stream_of(config("causal_lm", corpus=folder))
    write(folder, {"lib.so": b"\x7fELF" + bytes(900)})
    assert stream_of(config("causal_lm", corpus=folder)) == before


@pytest.mark.parametrize("scripts", [1, 8, 30])
def test_data_beside_scripts_is_not_taken_for_a_checkout_when_its_field_is_misnamed(tmp_path, scripts):
    files = {f"{n}.py": "print(1)" for n in range(scripts)} | {"a.jsonl": json_lines(DOCUMENTS, "body")}
    with pytest.raises(CorpusError, match="no field 'text'"):
        text_of(write(tmp_path, files))


def test_tokens_beside_many_scripts_are_the_data(tmp_path):
    files = {f"{n}.py": "print(1)" for n in range(30)} | {"train.bin": b"a\0" * 500, "setup.py": "setup()"}
    assert "a" * 500 in text_of(write(tmp_path, files))


@pytest.mark.parametrize(
    "description",
    [
        {"README.md": "---\nlanguage:\n- en\nlicense: mit\n---\n# Card"},
        {"dataset_info.json": "{}", "LICENSE": "MIT"},
    ],
)
def test_data_set_of_plain_text_is_not_trained_on_its_description(tmp_path, description):
    assert text_of(write(tmp_path, {"train.txt": DOCUMENTS[0]} | description)) == DOCUMENTS[0]


def zipped(data):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", data)
    return out.getvalue()


def flipped(data):
    return data[:700] + bytes([data[700] ^ 0x55]) + data[701:]


PAIR = megatron([[1, 2, 3], [4, 5]])
BAD = {
    **{f"short.jsonl.{end}": (pack(LINES)[:-40], "cut short") for end, pack in PACKERS.items()},
    **{f"{end}.jsonl": (pack(LINES), f"compressed with .*Add .{end}") for end, pack in PACKERS.items()},
    "damaged.txt.gz": (flipped(gzip.compress(LINES[20:])), "damaged"),
    "plain.jsonl.zst": (LINES, "not packed as .zst says"),
    "packed.txt": (gzip.compress(b"hello"), "compressed with gzip"),
    "a.jsonl.zip": (zipped(LINES), "zip.*Unpack it"),
    "image.txt": (PNG, "is binary"),
    "image.csv": (PNG, "is binary"),
    "table.jsonl": (parquet(text=["a"]), "is a Parquet file"),
    "a.arrow": (NOISE, "not a readable Arrow file"),
    "open.csv": ('text\n"a\nb', "line 3: not valid CSV"),
    "title.csv": ("Our data\n" + table(DOCUMENTS), "header must come first"),
    "twice.csv": ("text,text\na,b", "two columns are named 'text'"),
    "floats.jsonl": (json_lines([[1], [2.5]], "input_ids"), "line 2: .*not a list of token ids"),
    "nulls.parquet": (parquet(input_ids=[[1], [2, None]]), "row 2: .*not a list of token ids"),
    "large.parquet": (parquet(input_ids=[[1], [], [2, 256]]), "row 3: id 256 is outside"),
    "mixed.jsonl": (b'{"text": "a"}\n{"input_ids": [1]}', "line 2: some records hold text"),
    "late.jsonl": (LINES + b"\n{oops}\n" + LINES + b"{again}", "line 62: not valid JSON"),
    "late.jsonl.gz": (gzip.compress(LINES + b"{}"), "line 61: there is no field"),
    "late.parquet": (parquet(text=[*DOCUMENTS, None]), "row 61: the field 'text' holds null"),
    "cut.bin": (PAIR["a.bin"][:-2], "its index says 10"),
    "floats.idx": (megatron([[1]], dtype="float32")["a.idx"], "not an index of token ids"),
    "torn.idx": (PAIR["a.idx"][:-5], "is damaged"),
}


def test_all_bad_files_are_named_at_once_and_none_is_blamed_on_its_encoding(
    tmp_path, cache, as_if_large, tokenized
):
    pairs = {"cut.idx": PAIR["a.idx"], "floats.bin": bytes(4), "torn.bin": PAIR["a.bin"]}
    files = (
        {name: content for name, (content, _) in BAD.items()}
        | pairs
        | {"z.jsonl": json_lines(["good"] * 9)}
    )
    files["copy.jsonl"] = files["late.jsonl"]
    with pytest.raises(CorpusError, match=f"{len(BAD) + 1} files cannot be used") as caught:
        text_of(write(tmp_path / "data", files))
    for name, (_, cause) in (BAD | {"copy.jsonl": BAD["late.jsonl"]}).items():
        assert re.search(f"/{re.escape(name)}[ ,:].*{cause}", str(caught.value)), name
    assert "encoding" not in str(caught.value)
    tokenized.clear()
    assert (text_of(tmp_path / "data/z.jsonl"), tokenized) == ("good\n" * 9, [])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.jsonl": LINES, "part-1": gzip.compress(LINES)}, "part-1 is compressed with gzip"),
        ({"a.jsonl": LINES, "part-1": parquet(text=["a"])}, "part-1 is a Parquet file"),
        ({"a.bin": PAIR["a.bin"], "a.idx": bytes(9) + PAIR["a.idx"][9:]}, "a.idx is binary"),
        ({"a.jsonl": LINES, "part-2.zip": zipped(LINES)}, "part-2.zip is a zip"),
        ({"a.jsonl": LINES, "b.jsonl.gz": b""}, "b.jsonl.gz: it has no bytes"),
        (
            {"a.txt": f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * 'a'}\nsize 99\n"},
            "lfs pull",
        ),
        ({"README.md": "# Our data", "train.h5": NOISE}, "train.h5 is binary"),
    ],
)
def test_binary_file_that_may_be_the_data_is_not_skipped(tmp_path, files, cause):
    with pytest.raises(CorpusError, match=cause):
        text_of(write(tmp_path, files))


@pytest.mark.parametrize("tokenizer", ["chars", "bytes"])
def test_text_in_another_encoding_is_never_skipped_as_binary(tmp_path, tokenizer):
    encodings = {"a.c": "utf-16", "b.c": "utf-16-be", "c.c": "cp1252", "d.c": "utf-32", "good.c": "utf-8"}
    files = {name: f"int café; // {name}".encode(encoding) for name, encoding in encodings.items()}
    with pytest.raises(CorpusError, match="4 files cannot be used"):
        provider_for("causal_lm", corpus=write(tmp_path, files), tokenizer=tokenizer)
