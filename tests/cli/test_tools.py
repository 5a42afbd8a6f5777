import json
import os
import re
import sys
import threading
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner
from support import cli_options, config, file_of, indexes, provider_for, snapshot, until

from batchspool.cli import commands
from batchspool.common.config import bundled_names, load_config
from batchspool.producers.registry import resolve


def call(*arguments, fails=False):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == fails, result.output
    return result.output


def status(queue):
    return json.loads(call("status", f"--queue={queue}", "--json"))


@pytest.mark.parametrize(("build_s", "step_s", "bottleneck"), [(0.1, 0, "producers"), (0, 0.05, "trainer")])
def test_status_names_the_bottleneck(producer, consumer, queue, build_s, step_s, bottleneck):
    producer(config(sleep_s=build_s)).serving()
    data, stop = consumer(), threading.Event()
    thread = threading.Thread(target=lambda: any(stop.wait(step_s) for _ in data))
    thread.start()
    try:
        until(lambda: data.stats()["batches"] > 60)
        found, text = status(queue), call("status", f"--queue={queue}")
    finally:
        stop.set()
        thread.join()
    assert found["bottleneck"] == bottleneck
    assert re.search(f"verdict +trainer waits .* the {bottleneck} (is|are) the bottleneck", text)
    assert found["trainers"][0]["pid"] == os.getpid()
    assert all(found[role][0]["batches_per_s"] > 0 for role in ("producers", "trainers"))


def test_status_shows_a_crash_changes_nothing_and_imports_no_torch(producer, command, queue):
    assert "there is no queue" in call("status", f"--queue={queue}", fails=True)
    assert not queue.exists()
    producer(config(bad_file=2)).failure()
    before = snapshot(queue)
    output = command(sys.executable, "-X", "importtime", "-m", "batchspool", "status").succeeds()
    assert "the moon is in the wrong phase" in output
    assert "no producer is running: mend the provider" in output
    assert not re.search(r"\| +(torch|numpy)$", output, re.MULTILINE)
    assert status(queue)["splits"]["train"]["file_indexes"] == [0, 1]
    assert snapshot(queue) == before


def first_row(output):
    return re.search(r"^row 0.*\n(.*)", output, re.MULTILINE)[1]


@pytest.mark.parametrize("name", ["char_diffusion", "causal_lm", "fim", "byte_words"])
def test_inspected_rows_spell_the_corpus(tmp_path, name):
    text = "the quick brown fox jumps over a lazy dog " * 20
    (tmp_path / "text.txt").write_text(text)
    settings = {"mask_probability": 0.9} if name == "char_diffusion" else {}
    source = cli_options(config(name, corpus=tmp_path / "text.txt", block_size=12, **settings))
    for index in range(10**9, 10**9 + 20):
        row = first_row(call("inspect", *source, f"--batch={index}"))
        assert re.search("⟦" if name == "char_diffusion" else "[⟦⟨]", row)
        assert re.sub(r"⟪.*?→|[⟦⟧⟨⟩⟫│]|\[[WG]\d+\]| \[\d+ padding\]", "", row) in text
        assert name == "char_diffusion" or "→" not in row


def test_inspect_shows_chats_and_any_other_fields(chat_model):
    output = call("inspect", "chat_sft", f"--set=tokenizer={chat_model}")
    assert re.search(r"assistant\n⟨[^⟩]*<\|im_end\|>⟩\n│<\|im_start\|>", output)
    output = call("inspect", *cli_options(config("Assorted")))
    assert re.search(r"field half +\(2, 5\) bfloat16", output)
    assert "backwards = [" in output
    output = call("inspect", "char_diffusion_curriculum", '--controls={"stage": 3}')
    assert re.search(r"stage 3: span 20 +1,600 +5\d\.\d% +100\.0%", output)


def test_inspecting_a_file_shows_what_its_config_gives_and_whether_it_is_sound(producer, queue):
    source = config("char_diffusion", block_size=60)
    producer(source)
    path = file_of(queue, 2)
    output = call("inspect", path, "--batch=9")
    from_config = call("inspect", *cli_options(source), "--batch=9")
    assert (
        output.partition("row 0")[2]
        == re.sub(r", from\s.*?\s1\n", "\n", from_config, flags=re.S).partition("row 0")[2]
    )
    assert re.search("checksums +sound", output)
    assert "holds batches 8 to 11" in call("inspect", path, "--batch=12", fails=True)
    path.write_bytes(path.read_bytes().replace(b"\x9c\x9c\x9c", b"\x9c\x01\x9c", 1))
    assert re.search("checksums +FAILED", call("inspect", path))
    assert "as a queue file" in call("inspect", queue / "none.pt", fails=True)


def test_corpus_text_stays_text_in_the_terminal_and_the_page(tmp_path):
    hostile = "</pre><script>alert(1)</script>[bold red]:smile:\x1b[2J&amp;"
    (tmp_path / "text.txt").write_text(hostile * 40)
    source = cli_options(config("causal_lm", corpus=tmp_path / "text.txt", block_size=200))
    shown = hostile.replace("\x1b", "\\x1b")
    assert shown in call("inspect", *source)
    call("inspect", *source, f"--html={tmp_path / 'page.html'}")
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert "img" in tags
    assert "script" not in tags
    assert shown in "".join(texts)


def test_clean_refuses_a_queue_in_use_and_then_removes_only_its_own(producer, queue, tmp_path):
    running = producer(config())
    until(lambda: len(indexes(queue)) == 3)
    (queue / "train/notes.pt").write_text("mine")
    (tmp_path / "target").write_text("mine")
    assert "in use by a producer" in call("clean", f"--queue={queue}", fails=True)
    running.kill()
    (queue / "val/0000000099-0123456789ab.pt").symlink_to(tmp_path / "target")
    call("clean", f"--queue={queue}")
    assert sorted(queue.rglob("*")) == [queue / "train", queue / "train/notes.pt"]
    assert (tmp_path / "target").read_text() == "mine"


def test_clean_refuses_a_cache_in_use_and_then_removes_only_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHSPOOL_CACHE", str(tmp_path))
    (tmp_path / "corpus-mine").mkdir()
    provider = provider_for("byte_words")
    assert "in use by a producer" in call("clean", "--cache", fails=True)
    del provider
    call("clean", "--cache")
    assert os.listdir(tmp_path) == ["corpus-mine"]


@pytest.mark.parametrize("name", bundled_names())
def test_printed_config_is_the_bundled_one_wherever_it_is_saved(tmp_path, name):
    assert name in call("configs")
    (tmp_path / "mine.toml").write_text(text := call("configs", name))
    assert "# max_backlog_files = 8" in text
    assert resolve(load_config(tmp_path / "mine.toml")) == resolve(load_config(name))
    (tmp_path / "mine.toml").write_text(text.replace("# max_steps", "max_steps").replace("# seed", "seed"))
    mine = load_config(tmp_path / "mine.toml")
    assert mine.train["max_steps"] == load_config(name).train.get("max_steps", 700)
    assert mine.stream["seed"] == 0
