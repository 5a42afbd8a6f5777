import re
import runpy
import shlex
import subprocess

import click
import pytest
from support import ROOT, file_of

from batchspool.cli import commands
from batchspool.producers import load_config
from batchspool.producers.registry import resolve

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()


def test_settings_page_matches_the_models():
    script = runpy.run_path(ROOT / "scripts/write_settings.py")
    assert script["PAGE"].read_text() == script["page"]()
