"""From a `corpus` setting to files in an order that does not depend on the filesystem."""

import glob
import hashlib
import http.client
import logging
import os
import re
import urllib.request
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, ValidationInfo

from ...common.config import BUNDLED, folder_of, locate, suggest
from ...common.errors import CorpusError
from ..fingerprint import NOT_CONTENT
from .cache import cached
from .contents import files_under, remembered, walk
from .readers import KINDS, extension_of

log = logging.getLogger("batchspool")

PYTHON_DOCS = "python_docs"
DOWNLOADS = {
    "tinyshakespeare": (
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    )
}
EXAMPLE_CHATS = "example_chats"
NAMES = (PYTHON_DOCS, EXAMPLE_CHATS, *DOWNLOADS)
MAX_DOWNLOAD_BYTES = 1 << 26


def named_file(name: str) -> Path:
    """Return a named corpus as a file, fetching it into the cache the first time."""
    if name == EXAMPLE_CHATS:
        return BUNDLED / f"{name}.jsonl"
    if name == PYTHON_DOCS:
        from pydoc_data.topics import topics

        text = "\n".join(topics[key] for key in sorted(topics)).encode()
        return _store(name, hashlib.sha256(text).hexdigest(), lambda: text)
    url, sha256 = DOWNLOADS[name]
    return _store(name, sha256, lambda: _download(url, sha256))


def _store(name: str, sha256: str, fetch: Callable[[], bytes]) -> Path:
    file = f"{name}.txt"

    def sound(folder: Path) -> bool:
        path = folder / file
        return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256

    def build(folder: Path) -> None:
        (folder / file).write_bytes(fetch())

    return cached(f"text-{sha256[:32]}", build, sound) / file


def _download(url: str, sha256: str) -> bytes:
    log.info("Downloading %s", url)
    advice = "Fetch it another way and give its path as the corpus."
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            data: bytes = response.read(MAX_DOWNLOAD_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise CorpusError(f"cannot download {url}: {error}. {advice}") from None
    if (found := hashlib.sha256(data).hexdigest()) != sha256:
        raise CorpusError(f"{url} has SHA-256 {found}, not the expected {sha256}. {advice}")
    return data


_DESCRIPTION = re.compile(
    r"(?i:(readme|licen[cs]e|copying)([-_.].*)?"
    r"|(notice|citation|changelog|datasheet|data(set)?[-_]?card|(md5|sha[0-9]+)sums)(\.\w+)?"
    r"|_success|.*\.(md5|sha[0-9]+))|[A-Z][-A-Z_]+\.(md|rst)"
)
_JSON_DESCRIPTION = re.compile(r"(dataset_infos?|dataset_dict|dataset-metadata|croissant)\.json")
_SCRIPTS = (".py", ".sh", ".ipynb", ".yaml", ".yml")
MAX_SCRIPTS = 5


class Listing(NamedTuple):
    files: list[Path]
    left_out: list[Path]
    """A data set's descriptions of itself, and links to what is listed already."""


def _matches(pattern: Path, repeats: set[Path]) -> list[Path]:
    """Return what a path or glob names. Any part that exists is taken literally, brackets and all."""
    if pattern.exists():
        return [pattern]
    root = next(parent for parent in pattern.parents if parent.exists())
    parts, found = pattern.relative_to(root).parts, [root]
    parts = tuple(part for n, part in enumerate(parts) if parts[n : n + 2] != ("**", "**"))
    takes_all = parts[-1] == "**" or parts[-2:] == ("**", "*")
    for part in parts[: -1 if parts[-1] == "**" else -2] if takes_all else parts:
        folders = [path for path in found if path.is_dir()]
        if part == "**":  # `glob` would follow links in a circle.
            found = folders + [path for top in folders for path, is_dir in walk(top, repeats) if is_dir]
        else:
            found = [folder / name for folder in folders for name in glob.glob(part, root_dir=folder)]
    return sorted({path for path in found if not takes_all or path.is_dir()})


@remembered
def anchor(sources: Any, folder: Path | None) -> Any:
    """Return a name, a path, a glob or a list of them as a list, with every path absolute."""
    anchored = []
    for source in sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]:
        if not isinstance(source, str | Path | int):
            raise ValueError(f"{source} was not read as a name. Put it in quotes.")
        if source not in NAMES:
            if not str(source).strip():
                raise ValueError("a path cannot be empty")
            path = Path(str(source)).expanduser()
            beside = folder is not None and _matches(folder / path, set())
            source = str(folder / path if folder and beside else locate(path, None))
        anchored.append(source)
    return anchored


def _anchor_setting(sources: Any, info: ValidationInfo) -> Any:
    return anchor(sources, folder_of(info))


Sources = Annotated[tuple[str, ...], BeforeValidator(_anchor_setting), NOT_CONTENT]
"""A setting that names files. They are covered by their content, not by this text."""
SomeSources = Annotated[Sources, Field(min_length=1)]


def list_files(sources: Iterable[str], chosen_format: str = "auto") -> Listing:
    """Return each file once, however many paths lead to it, in the order of `sources` and then by name."""
    files: dict[str, Path] = {}
    left_out: set[Path] = set()
    real_folder = cache(os.path.realpath)
    for source in sources:
        matches = [named_file(source)] if source in NAMES else _matches(Path(source), left_out)
        if not matches:
            hint = suggest(Path(source).name, list(NAMES))
            hint = hint if hint.endswith("?") else "Give a file, a directory or a glob."
            raise CorpusError(f"corpus {source} does not exist. {hint}")
        found = [file for match in matches for file in files_under(match, left_out)]
        if not found:
            raise CorpusError(f"corpus {source} holds no files, apart from hidden ones")
        descriptions = _descriptions(found, chosen_format)
        for file in found:
            folder, name = os.path.split(file)
            real = os.path.realpath(file) if file.is_symlink() else os.path.join(real_folder(folder), name)
            if file in descriptions or files.setdefault(real, file) != file:
                left_out.add(file)
    return Listing(list(files.values()), sorted(left_out))


def _descriptions(files: list[Path], chosen_format: str) -> set[Path]:
    """Return the files that only describe a data set. Among plain text files, a README is text too."""
    records = {file for file in files if extension_of(file)[0] in KINDS}
    named = {
        file
        for file in files
        if (_JSON_DESCRIPTION if file in records else _DESCRIPTION).fullmatch(file.name)
    }
    others = set(files) - records - named
    if chosen_format == "text" or not (records - named or (chosen_format == "jsonl" and others)):
        return set()
    # A few scripts, with no other text beside them, load or made the data set.
    are_scripts = len(others) <= MAX_SCRIPTS and all(file.suffix in _SCRIPTS for file in others)
    return named | others if are_scripts else named


@remembered
def split_files(
    sources: Mapping[str, Iterable[str]], chosen_format: str = "auto"
) -> tuple[dict[str, list[Path]], list[Path]]:
    """Return the files of each split, and those left out. A file that another split has is not in train."""
    listings = {split: list_files(own, chosen_format) for split, own in sources.items()}
    files = {split: found for split, (found, _) in listings.items()}
    if held_out := {file.resolve() for split in files.keys() - {"train"} for file in files[split]}:
        files["train"] = [file for file in files["train"] if file.resolve() not in held_out]
        if not files["train"]:
            setting = "val_corpus" if files.get("val") else "splits"
            raise CorpusError(f"{setting} names every file of corpus, so none is left to train on")
    return files, [path for _, left_out in listings.values() for path in left_out]


def report_left_out(paths: list[Path]) -> None:
    if paths:
        more = f" and {len(paths) - 3:,} more" * (len(paths) > 3)
        names = ", ".join(map(str, paths[:3])) + more
        log.info("Left out, as describing the data or leading to it a second time: %s", names)
