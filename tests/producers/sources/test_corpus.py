"""Files as people save them, and what becomes of them."""

import glob
import gzip
import json
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from corpora import parquet, write
from small_tokenizers import ENGLISH, load
from support import provider_for, rows_of

from batchspool.consumer import TextCodec
from batchspool.producers import BatchspoolError, CorpusError
from batchspool.producers.serving.preflight import run_preflight
from batchspool.producers.sources import documents, opening, readers, view
from batchspool.producers.sources.contents import files_under
from batchspool.producers.sources.corpus import open_corpus
from batchspool.producers.sources.documents import Shape
from batchspool.producers.sources.settings import CorpusSettings

DOCUMENTS = [f"Document {n}\nnaïve 😀 \u2028 {'word ' * n}end" for n in range(30)]
JSONL = "".join(
    json.dumps({"id": n, "text": d}, ensure_ascii=False) + "\n" for n, d in enumerate(DOCUMENTS)
)
BOM = b"\xef\xbb\xbf"


def ids_of(corpus, split):
    text = corpus.splits[split]
    return [text.tokens[a:b].tolist() for a, b in pairwise(text.documents)]


def read(corpus, joined=False, **settings):
    """Return each split's documents as text."""
    opened = open_corpus(CorpusSettings(corpus=corpus, **settings), Shape(joined))
    codec = TextCodec(opened.vocabulary.meta())
    return {split: list(map(codec.decode, ids_of(opened, split))) for split in opened.splits}


def listed(corpus):
    return [Path(file.path) for file in CorpusSettings(corpus=corpus).list_files().files["train"]]


AS_FILES = {f"{n // 10}/{n:02}.txt": document for n, document in enumerate(DOCUMENTS)}
FORMS = {
    "json lines": {"a.jsonl": JSONL},
    "from Windows": {"A [1] b.JSONL": BOM + JSONL.replace("\n", "\r\n\r\n  \r\n").encode()},
    "joined with cat": {"a.jsonl": JSONL.replace('{"id"', '\ufeff{"id"').rstrip("\n")},
    "escaped": {"a.ndjson": "\n".join(json.dumps({"text": d}) for d in [*DOCUMENTS, ""])},
    "gzip": {"a.json.GZ": gzip.compress(BOM + JSONL.encode())},
    "array": {"a.json": "\n" + json.dumps([{"text": d} for d in DOCUMENTS], indent=2)},
    "parquet": {"a.Parquet": parquet(other=list(range(30)), text=DOCUMENTS)},
    "a data set's folder": {
        "data/train-00000-of-00001.parquet": parquet(text=DOCUMENTS),
        "README.md": "---\nlicense: mit\n---\n# A data set",
        **dict.fromkeys(
            ["LICENSE", "CITATION.cff", "convert.py", "USAGE.md", "README_zh.txt", "dataset_infos.json"],
            "{}",
        ),
    },
    "numbered shards": {
        "train.jsonl-00000-of-00003": "",
        "train.jsonl-00001-of-00003.gz": gzip.compress(JSONL[: JSONL.index('{"id": 9')].encode()),
        "train.jsonl.gz.2": gzip.compress(JSONL[JSONL.index('{"id": 9') :].encode()),
    },
    "files": AS_FILES | {".git/HEAD": "x", "0/.DS_Store": b"\0", "Thumbs.db": b"\0", "empty.txt": ""},
    "files from Windows": {
        n: BOM + d.replace("\n", "\r\n").encode() for n, d in reversed(AS_FILES.items())
    },
}


@pytest.mark.parametrize("tokenizer", ["chars", "bytes"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, form, tokenizer):
    splits = read(write(tmp_path / "my [data]", FORMS[form]), tokenizer=tokenizer)
    assert splits == read(write(tmp_path / "clean", FORMS["json lines"]), tokenizer=tokenizer)
    assert splits["train"] == [document for document in DOCUMENTS if document not in splits["val"]]
    assert 0.07 < len("".join(splits["val"])) / len("".join(DOCUMENTS)) < 0.13


def test_globs_and_lists_name_each_file_once(tmp_path):
    folder = write(tmp_path / "my [data]", AS_FILES)
    assert (
        read(f"{folder}/**/*.txt")
        == read([folder / "0", f"{folder}/*", folder / "2/29.txt"])
        == read(folder)
    )


@pytest.mark.parametrize("pattern", ["", "**", "**/*", "**/*.txt", "*/**/*.txt", "**/**/*.txt"])
def test_links_in_a_circle_or_to_the_same_files_change_nothing(tmp_path, pattern):
    folder = write(tmp_path / "src", AS_FILES)
    clean = read(folder)
    (folder / "1/loop").symlink_to("..")
    if not pattern.startswith("*/"):
        (folder / "00_latest").symlink_to("2")
    assert read(folder / pattern) == clean
    (folder / "0/loop").symlink_to(folder)
    (folder / "2/again.txt").symlink_to("../0/00.txt")
    assert read(folder / pattern) == clean


def test_links_to_what_is_elsewhere_or_hidden_are_followed_once(tmp_path):
    folder, names = tmp_path / "src", {"0": "../elsewhere/0", "1": ".store/1", "2": "../elsewhere/2"}
    for root in ("elsewhere", "src/.store"):
        write(tmp_path / root, AS_FILES)
    for name, target in (names | {"3": names["0"]}).items():
        (folder / name).symlink_to(target)
    assert read(folder) == read(folder / "**/*.txt") == read(tmp_path / "elsewhere")


def test_link_that_a_glob_names_is_followed_though_its_target_is_below_the_same_root(tmp_path):
    write(tmp_path, {"a/train/a.txt": "", "raw/b.txt": "", "b/notes": ""})
    (tmp_path / "b/train").symlink_to("../raw")
    assert [path.name for path in listed(f"{tmp_path}/**/train")] == ["a.txt", "b.txt"]


@pytest.mark.parametrize("seed", range(10))
def test_globs_without_links_match_as_pythons_do(tmp_path, seed):
    rng = np.random.default_rng(seed)
    paths = ["/".join(rng.choice(["a", "a-b", "b", ".h"], rng.integers(4))) for _ in range(40)]
    write(
        tmp_path,
        {f"./{path}/{rng.choice(['a', 'z', '.z'])}.{rng.choice(['py', 'c'])}": "" for path in paths},
    )
    for pattern in [
        "**",
        "**/*.py",
        "*/**",
        "**/a/*",
        "a*/**/[az].c",
        "**/b/**/*.py",
        "**/.z*",
        "?/*",
        "**/*",
    ]:
        found = sorted(tmp_path / name for name in glob.glob(pattern, root_dir=tmp_path, recursive=True))
        if wanted := list(dict.fromkeys(file for match in found for file in files_under(match))):
            assert listed(tmp_path / pattern) == wanted


def test_readme_is_text_among_text_files_and_when_it_is_named(tmp_path):
    folder = write(tmp_path, AS_FILES | {"README.md": "Read me"})
    assert "Read me" in chain(*read(folder).values())
    write(folder, {"a.jsonl": JSONL})
    assert "Read me" not in chain(*read(folder).values())
    assert "Read me" in chain(*read(folder, corpus_format="text").values())
    assert "Read me" in chain(*read([folder / "a.jsonl", folder / "README.md"]).values())


def test_copy_of_python_docs_is_the_same_stream(tmp_path):
    """That is how a run resumes under another version of Python."""
    copy = write(tmp_path, {"docs.txt": ENGLISH.encode()}) / "docs.txt"
    named, copied = (
        run_preflight(provider_for("char_diffusion", corpus=c)).meta for c in ("python_docs", copy)
    )
    assert (named.fingerprint, named.first_files) == (copied.fingerprint, copied.first_files)


def test_other_encodings_and_fields_are_settings(tmp_path):
    folder = write(tmp_path, {"a.log": JSONL.replace('"text"', '"body"').encode("utf-16")})
    splits = read(folder, encoding="utf-16", text_field="body", corpus_format="jsonl")
    assert sorted(splits["train"] + splits["val"]) == sorted(DOCUMENTS)


def test_val_corpus_is_kept_out_of_train(tmp_path):
    folder = write(tmp_path, AS_FILES)
    assert read(folder, val_corpus=folder / "1") == {
        "train": DOCUMENTS[:10] + DOCUMENTS[20:],
        "val": DOCUMENTS[10:20],
    }


@pytest.mark.parametrize("seed", range(15))
def test_no_document_is_lost_or_in_both_splits_however_the_work_is_divided(tmp_path, monkeypatch, seed):
    sizes = {
        documents: "BATCH_CHARS",
        view: "CHUNK_DOCUMENTS",
        opening: "CHUNK_CHARS",
        readers: "PART_BYTES",
    }
    for module, name in sizes.items():
        monkeypatch.setattr(module, name, 1 + seed * 3)
    rng = np.random.default_rng(seed)
    texts = [
        "".join(rng.choice(list("aé😀\n"), rng.geometric(0.1) - 1)) for _ in range(rng.integers(4, 30))
    ]
    texts += texts[:3]
    splits = read(write(tmp_path, {f"{n}.txt": text for n, text in enumerate(texts)}), joined=True)
    ended = [text.removesuffix("\n") + "\n" for text in texts if text]
    assert sorted(splits["train"] + splits["val"]) == sorted(ended)
    assert splits["train"]
    assert splits["val"]
    assert not set(splits["train"]) & set(splits["val"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", BOM, "a.txt is empty"),
        ("a.txt", b"x\n" * 300_000 + "é!".encode("cp1252"), "a.txt, line 300001: not utf-8 .*0xe9"),
        ("a.txt", "text".encode("utf-16"), 'a.txt, line 1: not utf-8 .*encoding = "utf-16"'),
        ("a.txt", "one\ntwo".encode("utf-16-le"), "a.txt, line 1: .*NUL"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0", "a.png is binary"),
        ("a.csv", "text\nhello, you", "a.csv, line 2: not valid CSV: it has 2 cells"),
        ("a.txt.gz", gzip.compress(ENGLISH.encode())[:-99], "cannot read .*a.txt.gz"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b",}\n', "a.jsonl, line 3: not valid JSON: trailing comma"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "a.jsonl, line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"Text": "b"}', "line 2: there is no field 'text'.*mean 'Text'"),
        ("a.jsonl", '{"text": null}', "line 1: the field 'text' holds null"),
        ("a.jsonl", '"a"', "line 1: expected an object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "a.jsonl, line 1: not valid JSON"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: .*nested over 200 deep"),
        ("a.jsonl", '{"text": "a"}\n' * 2, "only one distinct document"),
        ("a.json", '[{"text": "a"}, {}]', "a.json, item 2: there is no field"),
        ("a.parquet", parquet(body=["a"]), "a.parquet, row 1: there is no field 'text'.*body"),
        ("a.parquet", b"PAR1 not really", "a.parquet is not a readable Parquet file"),
        ("a.bin", b"\1\0\2\0", "a.bin holds token ids. Set `tokenizer`"),
        ("a.jsonl.txt", JSONL, "a.jsonl.txt is named like a text file, but starts with a JSON record"),
        ("part-00000", json.dumps({"text": ENGLISH}), "starts with a JSON record"),
        ("a.csv-00000-of-00001", "body\nhello", "row 1: there is no field 'text'.*body"),
    ],
    ids=range(23),
)
def test_bad_file_is_named_with_its_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(CorpusError, match=message):
        read(write(tmp_path, {name: content}) / name)


def test_line_past_the_limit_is_refused_without_being_read_through(tmp_path):
    write(tmp_path, {"a.jsonl.gz": gzip.compress(b'{"text": "' + b"a" * 2**24, 1) * 5 + b"never reached"})
    with pytest.raises(CorpusError, match="line 1: a line may hold up to 67,108,864"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"corpus": "nowhere.txt"}, "nowhere.txt does not exist"),
        ({"corpus": "tinyshakespere"}, "Did you mean 'tinyshakespeare'"),
        ({"corpus": []}, "corpus: .*at least 1"),
        ({"corpus": ""}, "cannot be empty"),
        ({"encoding": "hex"}, "not a text encoding"),
        ({"tokenizer": "missing.json"}, "missing.json is neither"),
        ({"val_corpus": "python_docs"}, "none is left"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(BatchspoolError, match=message):
        provider_for("causal_lm", **settings)


@pytest.mark.parametrize("kind", ["byte_level", "wordpiece", "prefixing"])
def test_long_text_is_tokenized_in_pieces_exactly_as_it_would_be_whole(tmp_path, tokenizers, kind):
    settings = CorpusSettings(corpus=write(tmp_path, {"a.txt": ENGLISH}), tokenizer=tokenizers[kind])
    tokens = np.concatenate([text.tokens for text in open_corpus(settings, Shape(True)).splits.values()])
    assert tokens.tolist() == load(tokenizers[kind]).encode(ENGLISH).ids


def test_documents_end_in_eos_and_text_that_spells_it_stays_text(tmp_path, tokenizers):
    folder = write(tmp_path, {"a.txt": "one <|endoftext|> two", "b.txt": "three"})
    corpus = open_corpus(
        CorpusSettings(corpus=folder, tokenizer=tokenizers["byte_level"]), Shape(True), ("mask",)
    )
    assert corpus.vocabulary.ids == {"eos": 0, "mask": 600}
    for ids in ids_of(corpus, "train") + ids_of(corpus, "val"):
        assert ids.index(0) == len(ids) - 1


def save_ids(path, ids):
    if path.suffix == ".npy":
        np.save(path, ids)
    else:
        path.write_bytes((path.stem == "llmc") * np.int32([20240520] + [0] * 255).tobytes() + ids.tobytes())
    return path


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.npy", "int64"), ("a.npy", ">u2"), ("a.bin", "uint16"), ("llmc.bin", "uint16")]
)
def test_token_ids_are_read_as_they_are(tmp_path, name, dtype):
    ids = np.arange(50_000).astype(dtype)
    provider = provider_for("causal_lm", corpus=save_ids(tmp_path / name, ids), vocab_size=50_000)
    assert provider.tokens_of("train").tolist() + provider.tokens_of("val").tolist() == ids.tolist()
    assert provider.batch("val", 0)["x"].min() >= 45_000


def test_token_ids_divide_into_documents_at_eos_or_by_row(tmp_path, tokenizers):
    rows = np.pad(np.arange(1, 61).reshape(20, 3), [(0, 0), (0, 1)])
    for ids in (rows, rows.ravel()):
        settings = CorpusSettings(
            corpus=save_ids(tmp_path / "a.npy", ids), tokenizer=tokenizers["byte_level"]
        )
        corpus = open_corpus(settings, Shape(joined=True))
        assert sorted(ids_of(corpus, "train") + ids_of(corpus, "val")) == rows.tolist()


@pytest.mark.parametrize(
    ("name", "ids", "message"),
    [
        ("a.npy", np.array([1, 2, 100]), "token 2: id 100 is outside the vocabulary of 100"),
        ("a.npy", np.array([1, -100]), "id -100 is outside"),
        ("a.npy", np.array([1.0]), "token ids are integers"),
        ("a.npy", np.array([{}]), "does not hold a NumPy array"),
        ("a.bin", np.arange(99, dtype=np.uint32), "its ids are wider"),
        ("a.bin", np.arange(3, dtype=np.uint8), "does not hold uint16"),
    ],
)
def test_bad_token_ids_are_named(tmp_path, name, ids, message):
    with pytest.raises(CorpusError, match=message):
        provider_for("causal_lm", corpus=save_ids(tmp_path / name, ids), vocab_size=100)


def test_special_tokens_and_padding_are_never_selected_or_used_as_replacements(tmp_path, tokenizers):
    lines = [f"the {'name ' * (n % 7)}😀 [MASK] class {n}" for n in range(200)]
    folder = write(tmp_path, {f"{n}.txt": "\n\n".join(lines[n : n + 10]) for n in range(0, 200, 10)})
    settings = {"corpus": folder, "tokenizer": tokenizers["wordpiece"], "block_size": 48}
    provider = provider_for("char_diffusion", **settings, align_to_lines=True, mask_probability=0.9)
    rows, the = rows_of(provider, 100), load(tokenizers["wordpiece"]).token_to_id("the")
    picked, padding = rows["y"] != -100, torch.arange(48) >= rows["length"][:, None]
    original = torch.where(picked, rows["y"], rows["x"])
    assert provider.own_meta["vocab_size"] == 600
    assert torch.equal(original == 0, padding)
    assert {1, 2} <= set(original.unique().tolist())  # [UNK] and [SEP] do occur,
    assert rows["y"][picked].min() > 3  # but are not selected,
    assert rows["x"][picked].min() == 3  # and nothing special but [MASK] replaces a token.
    assert (original[:, 0] == the).all()


@pytest.mark.parametrize("split", ["train", "val"])
def test_aligned_rows_hold_as_many_whole_lines_as_fit(tmp_path, split):
    lines = [f"{n:03}{'.' * (n % 17)}\n" for n in range(300)]
    folder = write(tmp_path, {f"{n:03}.txt": "".join(lines[n : n + 10]) for n in range(0, 300, 10)})
    provider = provider_for("char_diffusion", corpus=folder, block_size=20, align_to_lines=True)
    rows, codec = rows_of(provider, 50, split), TextCodec(provider.own_meta)
    whole = codec.decode(provider.tokens_of(split).tolist())
    for row, length in zip(
        torch.where(rows["y"] == -100, rows["x"], rows["y"]), rows["length"], strict=True
    ):
        text = codec.decode(row[:length].tolist())
        room = whole[whole.index(lines[int(text[:3])]) :][:20]
        assert text == room[: room.rfind("\n") + 1]


def test_line_longer_than_a_row_goes_on_in_further_rows(tmp_path):
    letters = map(chr, range(0x4E00, 0x5000))
    lines = ["".join(next(letters) for _ in range(n)) + "\n" for n in (3, 7, 8, 20, 2, 15)]
    files = write(tmp_path, {"a.txt": "".join(lines), "b.txt": "held out"})
    corpora = {"corpus": files / "a.txt", "val_corpus": files / "b.txt"}
    provider = provider_for("char_diffusion", **corpora, align_to_lines=True)
    rows, codec = rows_of(provider, 50), TextCodec(provider.own_meta)
    restored = zip(torch.where(rows["y"] == -100, rows["x"], rows["y"]), rows["length"], strict=True)
    a, b, c, d, e, f = lines
    wanted = {a, b, c[:8], c[8:], d[:8], d[8:16], d[16:] + e, e, f[:8], f[8:]}
    assert {codec.decode(row[:length].tolist()) for row, length in restored} == wanted


@pytest.mark.parametrize("header", [[], [20240801, 7, *[0] * 254]])
def test_bin_file_of_a_large_vocabulary_is_read_as_uint32(tmp_path, header):
    ids = np.random.default_rng(0).integers(128_256, size=200).tolist()
    np.array(header + ids, np.uint32).tofile(tmp_path / "ids.bin")
    provider = provider_for("causal_lm", corpus=tmp_path / "ids.bin", vocab_size=128_256)
    assert provider.tokens_of("train").tolist() == ids[:180]
