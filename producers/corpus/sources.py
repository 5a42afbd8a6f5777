"""From a `corpus` setting to files, in an order that does not depend on the filesystem."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo

from ...common.errors import CorpusError
from ...common.settings import folder_of, locate, suggest
from ..disk import files_under
from ..identity import NOT_CONTENT
from .named import NAMES, named_file


def _matches(pattern: Path) -> list[Path]:
    """Return what a path or glob names. Any part that exists is taken literally, brackets and all."""
    if pattern.exists():
        return [pattern]
    root = next(parent for parent in pattern.parents if parent.exists())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return sorted(root / name for name in found)


def anchor(sources: Any, folder: Path | None) -> Any:
    """Return a name, a path, a glob or a list of them as a list, with every path absolute."""
    if isinstance(sources, str | Path | int | float):
        sources = [sources]
    if not isinstance(sources, list | tuple):
        return sources
    anchored = []
    for source in sources:
        if isinstance(source, str | Path | int | float) and source not in NAMES:
            if not str(source).strip():
                raise ValueError("a path cannot be empty")
            path = Path(str(source)).expanduser()
            beside = folder is not None and _matches(folder / path)
            source = str(folder / path if folder and beside else locate(path, None))
        anchored.append(source)
    return anchored


def _anchor_setting(sources: Any, info: ValidationInfo) -> Any:
    return anchor(sources, folder_of(info))


Sources = Annotated[tuple[str, ...], BeforeValidator(_anchor_setting), NOT_CONTENT]
"""A setting that names files. They are covered by their content, not by this text."""
SomeSources = Annotated[Sources, Field(min_length=1)]


def list_files(sources: Iterable[str]) -> list[Path]:
    """Return each file once, in the order of `sources` and then by name."""
    files: list[Path] = []
    for source in sources:
        matches = [named_file(source)] if source in NAMES else _matches(Path(source))
        if not matches:
            hint = suggest(Path(source).name, list(NAMES))
            hint = hint if hint.endswith("?") else "Give a file, a directory or a glob."
            raise CorpusError(f"corpus {source} does not exist. {hint}")
        found = [file for match in matches for file in files_under(match)]
        if not found:
            raise CorpusError(f"corpus {source} holds no files, apart from hidden ones")
        files += found
    return list({os.path.normpath(file): file for file in files}.values())


def split_files(corpus: Iterable[str], val_corpus: Iterable[str]) -> dict[str, list[Path]]:
    """Return the files of `corpus` and `val_corpus`. A file in both counts only for validation."""
    train, val = list_files(corpus), list_files(val_corpus)
    if val:
        held_out = {file.resolve() for file in val}
        train = [file for file in train if file.resolve() not in held_out]
        if not train:
            raise CorpusError("val_corpus names every file of corpus, so none is left to train on")
    return {"train": train, "val": val}
