import json
import re
import runpy
import shlex
import subprocess
import sys

import click
import pytest
from support import ROOT, TESTS, config, file_of, ranks, rows_of
from teachers import make_teacher

from batchspool.cli import commands
from batchspool.producers import load_config, load_provider
from batchspool.producers.registry import resolve

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted({*ROOT.glob("docs/*.md")} - {ROOT / "docs/index.md"}),
]


def blocks(language):
    pattern = re.compile(f"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [(page.name, block) for page in PAGES for block in pattern.findall(page.read_text())]


def test_python_examples_run(producer, queue, monkeypatch):
    producer(load_config("char_diffusion_complex")).serving()
    file_of(queue, 0, "val")
    monkeypatch.chdir(queue.parent)
    assert len(blocks("python")) > 5
    for name, block in blocks("python"):
        exec(compile(block, name, "exec"), {"__name__": "example"})


def test_config_examples_are_valid(tmp_path):
    for _, block in blocks("toml"):
        (tmp_path / "a.toml").write_text(
            block if "provider" in block else f'provider = "char_diffusion"\n{block}'
        )
        assert resolve(load_config(tmp_path / "a.toml"))


def test_shell_examples_name_real_targets_commands_and_options():
    lines = [
        line
        for _, block in blocks("sh")
        for line in block.splitlines()
        if line.startswith(("make", "batchspool"))
    ]
    assert len(lines) > 8
    for line in lines:
        program, name, *arguments = shlex.split(line, comments=True)
        if program == "make":
            subprocess.run(["make", "-n", "-C", ROOT, name, *arguments], check=True, capture_output=True)
        else:
            commands.commands[name].parse_args(click.Context(commands.commands[name]), arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_diff_for_nanogpt_trains_on_each_row_once_across_a_resume(producer, command, tmp_path):
    script = (TESTS / "nanogpt_loop.py").read_text().replace('"', "'")
    for hunk in re.split("^@@.*\n", blocks("diff")[-1][1], flags=re.MULTILINE)[1:]:
        before, after = (
            "".join(
                line[1:].removeprefix(" " * 8 * (" " * 20 in line))
                for line in hunk.splitlines(True)
                if line[0] in kinds
            )
            for kinds in (" -", " +")
        )
        assert script.count(f"\n{before}") == 1
        script = script.replace(f"\n{before}", f"\n{after}")
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "a.txt").write_text((ROOT / "LICENSE").read_text()[:200])
    producer(source := config("causal_lm", corpus=tmp_path / "a.txt", tokenizer="bytes", val_fraction=0.3))
    for stop_at in (2, 4):
        for rank in [command(sys.executable, "train.py", stop_at, env=env) for env in ranks(2)]:
            rank.succeeds()
        (tmp_path / "last.pt").replace(tmp_path / "resume.pt")
    steps = zip(*((tmp_path / f"{rank}.jsonl").read_text().splitlines() for rank in (0, 1)), strict=True)
    wanted = rows_of(load_provider(source), 4)
    assert [row for step in steps for batch in step for row in json.loads(batch)] == wanted["x"].tolist()
    assert (wanted["y"] == -100).any()


@pytest.mark.parametrize("name", ["settings", "api"])
def test_generated_page_is_current(name):
    script = runpy.run_path(ROOT / f"scripts/write_{name}.py")
    assert script["PAGE"].read_text() == script["page"]()


def test_example_of_distillation_runs(command, tmp_path, chat_model):
    """With a small teacher in place of the one that it downloads."""
    (block,) = (block for name, block in blocks("python notest") if name == "teacher.md")
    teacher = make_teacher("llama", chat_model, tmp_path / "teacher")
    program = block.replace("distilbert/distilgpt2", str(teacher)) + "print(len(optimizer.state), 'moved')"
    assert "3 moved" in command(sys.executable, "-c", program).succeeds()
