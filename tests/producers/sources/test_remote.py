"""Corpora at an address: a real S3 server and a real web server, both on loopback."""

import http.server
import os
import re
import threading
from functools import partial

import pytest
from corpora import batches_of, forms, json_lines, texts, write
from small_tokenizers import load
from support import config, provider_for

from batchspool.producers import CorpusError, stream_of
from batchspool.producers.sources import remote

DOCUMENTS = texts(40)
FOLDER = {
    "b/1.jsonl": json_lines(DOCUMENTS[10:20]),
    "a.jsonl": json_lines(DOCUMENTS[:10]),
    "b-c/2.jsonl": json_lines(DOCUMENTS[20:]),
    "README.md": "# A data set",
    ".cache/x.jsonl": json_lines(["hidden"]),
    "figure.png": bytes(range(256)),
}


@pytest.fixture(autouse=True)
def _no_way_out(monkeypatch):
    """Clients would otherwise look for credentials at the addresses of cloud metadata."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    keys = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
    for name, value in (keys | {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(remote, "PAUSES_S", (0, 0, 0))


@pytest.fixture
def s3(monkeypatch, cleanup, cache):
    """A function that uploads files and returns their address. Its `downloads` are the keys fetched."""
    s3fs, server = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    from moto.s3.responses import S3Response

    running = server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    running.start()
    cleanup.callback(running.stop)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{running.get_host_and_port()[1]}")
    s3fs.S3FileSystem.clear_instance_cache()
    system = s3fs.S3FileSystem(endpoint_url=endpoint)
    system.mkdir(bucket := f"bucket{running.get_host_and_port()[1]}")

    def upload(name, files):
        for key, content in files.items():
            system.pipe(f"{bucket}/{name}/{key}", content.encode() if isinstance(content, str) else content)
        return f"s3://{bucket}/{name}"

    def get_object(self, get=S3Response.get_object):
        upload.downloads.append(self.parse_key_name())
        return get(self)

    upload.downloads = []
    monkeypatch.setattr(S3Response, "get_object", get_object)
    return upload


@pytest.fixture
def web(tmp_path, cleanup, cache):
    """Python's own server, which honours no ranges. It does each of its `faults` to one download."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            self.fault = server.faults.pop(0) if server.faults else None
            self.send_error(self.fault) if isinstance(self.fault, int) else super().do_GET()

        def copyfile(self, source, target):
            target.write(source.read(3000 if self.fault == "hang up" else -1))

        def send_header(self, name, value):
            if name not in server.withheld:
                super().send_header(name, value)

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path))
    server.faults, server.withheld, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    cleanup.callback(server.server_close)
    cleanup.callback(server.shutdown)
    return server


def test_every_form_gives_the_same_batches_from_s3_and_the_web(s3, web, tmp_path, tokenizers, monkeypatch):
    monkeypatch.setattr("batchspool.producers.sources.readers.PART_BYTES", 5000)
    tokenizer = tokenizers["byte_level"]
    wanted = batches_of(write(tmp_path / "plain", FOLDER), tokenizer=tokenizer)
    for number, (name, files) in enumerate(forms(DOCUMENTS, load(tokenizer)).items()):
        write(tmp_path / str(number), files)
        for address in (s3(number, files), f"{web.url}/{number}/"):
            assert batches_of(address, tokenizer=tokenizer) == wanted, (name, address)


@pytest.mark.parametrize("pattern", ["", "/", "/*", "/**", "/**/*.jsonl", "/b*", "/b*/*.jsonl", "/a.jsonl"])
def test_folders_and_globs_name_the_files_that_they_would_on_a_disk(s3, tmp_path, pattern):
    folder = write(tmp_path / "my data", FOLDER)
    wanted = batches_of(f"{folder}{pattern}")
    assert batches_of(s3("my data", FOLDER) + pattern) == batches_of(folder.as_uri() + pattern) == wanted


def test_file_is_identified_without_a_download_and_a_new_version_is_noticed(s3, cli, tokenized):
    files = {name: content for name, content in FOLDER.items() if name.endswith("jsonl")}
    source = config("causal_lm", corpus=(address := s3("data", files)), tokenizer="bytes")
    before = stream_of(source)
    assert not s3.downloads
    cli(
        "prepare", "fim_single_gap", f"--set=corpus={address}", "--set=tokenizer=bytes", "--workers=2"
    ).succeeds()
    assert s3.downloads
    s3.downloads.clear()
    provider = provider_for("causal_lm", corpus=address, tokenizer="bytes")
    assert provider.origins("train", 0)[0][0]["file"] in [f"{address}/{name}" for name in files]
    assert not s3.downloads
    s3("data", {"a.jsonl": FOLDER["a.jsonl"].replace(b"the", b"The")})
    assert stream_of(source) != before
    provider_for("causal_lm", corpus=address, tokenizer="bytes")
    assert tokenized == ["a.jsonl"]


def test_broken_connections_and_server_errors_are_tried_again(web, tmp_path):
    path = write(tmp_path, {"a.jsonl": json_lines(texts(200))}) / "a.jsonl"
    web.faults += [503, "hang up", 500, None, "hang up", "hang up", 503]
    assert batches_of(f"{web.url}/a.jsonl?download=true", tokenizer="bytes") == batches_of(
        path, tokenizer="bytes"
    )
    assert not web.faults


@pytest.mark.parametrize("withheld", [["Last-Modified"], ["Last-Modified", "Content-Length"]])
def test_file_with_no_version_goes_by_its_content(web, tmp_path, withheld):
    web.withheld += withheld
    for word in (b"the", b"THE"):
        path = write(tmp_path, {"a.jsonl": FOLDER["a.jsonl"].replace(b"the", word)}) / "a.jsonl"
        assert batches_of(f"{web.url}/a.jsonl") == batches_of(path)


def test_signed_address_is_not_shown_and_a_page_is_not_taken_for_the_file(web, tmp_path):
    write(tmp_path, {"a.txt": "some words " * 50})
    provider = provider_for("causal_lm", corpus=f"{web.url}/a.txt?sig=secret")
    assert provider.origins("train", 0)[0] == [{"file": f"{web.url}/a.txt", "record": 1}]
    web.faults = [403] * 9
    with pytest.raises(CorpusError, match="403") as caught:
        provider_for("causal_lm", corpus=f"{web.url}/a.txt?sig=secret", tokenizer="bytes")
    assert "secret" not in str(caught.value)
    web.faults, web.RequestHandlerClass.func.extensions_map = [], {".txt": "text/html"}
    with pytest.raises(CorpusError, match="answers with a web page"):
        provider_for("causal_lm", corpus=f"{web.url}/a.txt")


def test_what_cannot_be_read_is_named_with_the_cause(s3, web, tmp_path):
    write(tmp_path, FOLDER)
    web.faults += [403] + [503] * 4
    for address, message in [
        (f"{web.url}/a.jsonl", "403"),
        (f"{web.url}/a.jsonl", "503"),
        (f"{web.url}/none.jsonl", "does not exist"),
        (s3("data", FOLDER) + "/*.parquet", "does not exist"),
        ("s3://no-such-bucket/data", "does not exist"),
        ("s4://bucket/data", "Protocol not known"),
    ]:
        with pytest.raises(CorpusError, match=f"{re.escape(address)}.*{message}"):
            provider_for("causal_lm", corpus=address)
