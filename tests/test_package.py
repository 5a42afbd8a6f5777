import ast
import os
import shutil
import site
import subprocess
import sys
import tomllib
from importlib.util import resolve_name

import pytest
from support import ROOT, TINY_MODEL, TINY_STREAM

MAY_IMPORT = {
    "common": set(),
    "packing": {"common"},
    "producers": {"common", "packing"},
    "consumer": {"common"},
    "loader": {"common", "producers", "consumer"},
    "trainer": {"common", "packing", "consumer"},
    "cli": {"common", "packing", "producers", "consumer", "trainer"},
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def package_of(file):
    return ".".join(["batchspool", *file.parent.relative_to(ROOT).parts])


def test_every_package_is_listed_and_the_queue_is_none():
    found = {package_of(file) for folder in MAY_IMPORT for file in (ROOT / folder).rglob("*.py")}
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == found | {"batchspool", "batchspool.configs"}
    assert {file.parent.name for file in ROOT.glob("*/__init__.py")} == {*MAY_IMPORT, "benchmarks"}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_import_rules(folder):
    for file in set((ROOT / folder).rglob("*.py")) - {ROOT / "trainer/__main__.py"}:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                _, top, *inside = resolve_name(
                    "." * node.level + (node.module or ""), package_of(file)
                ).split(".")
                assert top in {folder, *MAY_IMPORT[folder]}, file
                assert not (folder == "trainer" and top == "consumer" and inside), file
            elif isinstance(node, ast.Import | ast.ImportFrom):
                assert "batchspool" not in ast.unparse(node), file


LOADER = """
import batchspool
assert "installed" in batchspool.__file__
for context in ("fork", "spawn"):
    with batchspool.SpoolLoader(range(6), 4, multiprocessing_context=context) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5]]
"""


@pytest.mark.parametrize("origin", ["folder", "git"])
def test_install_runs_outside_the_checkout_beside_a_users_common_and_without_the_extras(
    command, tmp_path, origin
):
    """pip builds a wheel from either. Git leaves out whatever `.gitignore` names."""
    source, installed, work = tmp_path / "source", tmp_path / "installed", tmp_path / "work"
    unwanted = shutil.ignore_patterns(".*", "out", "queue", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=unwanted)
    if origin == "git":
        shutil.copy(ROOT / ".gitignore", source)
        for step in (["init"], ["add", "."], ["commit", "--message=all"]):
            git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *step]
            subprocess.run(git, cwd=source, check=True, capture_output=True)
        source = f"git+{source.as_uri()}"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, f"--target={installed}", source], check=True, capture_output=True)
    assert (installed / "batchspool/py.typed").exists()
    work.mkdir()
    for name in ("common", "producers", "consumer"):
        (work / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    for name in ("transformers", "tokenizers", "pyarrow", "ray", "lightning"):
        (work / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    # -S leaves out the hook through which the checkout is installed.
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(installed), *site.getsitepackages()])}

    def run(*arguments):
        return command(sys.executable, "-S", "-m", "batchspool", *arguments, cwd=work, env=env)

    assert PROJECT["project"]["version"] in run("--version").succeeds()
    tiny = [*TINY_STREAM, *TINY_MODEL, "--set=train.max_steps=2"]
    assert "Sample:" in run("run", "char_diffusion_complex", *tiny).succeeds()
    command(sys.executable, "-S", "-c", LOADER, cwd=work, env=env).succeeds()
    assert (
        'pip install ".[hf]"'
        in run("inspect", "chat_sft", f"--set=tokenizer={ROOT / 'pyproject.toml'}").fails()
    )
