"""From a `corpus` setting to files, in an order that does not depend on the filesystem."""

import glob
import logging
import os
import re
import urllib.parse
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, ValidationInfo

from ...common.config import folder_of, locate, suggest
from ...common.errors import CorpusError
from ...common.format.stream import digest
from ..fingerprint import NOT_CONTENT
from . import remote
from .contents import File, files_under, is_shown, look_at, remembered, walk, with_contents
from .named import NAMES, named_file
from .opening import KINDS, extension_of
from .readers import Reading
from .sharing import raise_for
from .sorting import CARD, sort_out

log = logging.getLogger("batchspool")

_HELD_OUT = re.compile(
    r"(test|val|valid|validation|dev)([-_][0-9]+(-of-[0-9]+.*)?)?\.(json|parquet|arrow|csv|txt|bin)"
)


class Listing(NamedTuple):
    """The files of a corpus."""

    listed: dict[str, list[File]]
    """Of each split that has its own. It includes a `CARD`, which counts in the fingerprint alone."""
    left_out: list[str]
    """A data set's descriptions of itself, and links to what is listed already."""
    binary: list[str]

    @property
    def files(self) -> dict[str, list[File]]:
        return {split: [file for file in own if file.kind != CARD] for split, own in self.listed.items()}

    def content_of(self, split: str) -> str:
        """Return what stands for a split's files in a stream's settings."""
        own = self.listed[split]
        kinds = ["text" if file.kind == CARD else file.kind for file in own]
        indexes = [file.idx.content for file in own if file.idx and file.kind == "megatron"]
        return f"content {digest([kinds, [file.content for file in own] + indexes])}"

    def report(self) -> None:
        """Log what is not trained on, and what may be trained on by mistake."""
        cards = [file.path for own in self.listed.values() for file in own if file.kind == CARD]
        train = self.files["train"]
        texts = [file for file in train if file.kind == "text"]
        held_out = [str(file) for file in train if _HELD_OUT.match(file.name)]
        for label, paths in {
            "Left out, as describing the data, or leading nowhere new": self.left_out + cards,
            "Read as plain text, since the folder is a source checkout or corpus_format says so": [
                str(file) for file in texts if extension_of(file.name)[0] in KINDS
            ],
            "Trained on as plain text, beside records or tokens": list(map(str, texts))
            * (len(texts) < len(train)),
            "Trained on, despite their names (see val_corpus and splits)": held_out
            * (len(held_out) < len(train)),
            f"Skipped {len(self.binary):,} binary file{'s' * (len(self.binary) != 1)}": self.binary,
        }.items():
            if paths:
                more = f" and {len(paths) - 3:,} more" * (len(paths) > 3)
                log.info("%s: %s", label, ", ".join(paths[:3]) + more)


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
        if isinstance(source, str) and source.startswith("file://"):
            plain = source.removeprefix("file://").removeprefix("localhost")
            source = plain if os.path.exists(plain) else urllib.parse.unquote(plain)
        if source not in NAMES and not remote.is_remote(str(source)):
            if not str(source).strip():
                raise ValueError("a path cannot be empty")
            path = Path(str(source)).expanduser()
            beside = folder is not None and (
                _matches(folder / path, set()) or os.path.exists(f"{folder / path}.idx")
            )
            source = str(folder / path if folder and beside else locate(path, None))
        anchored.append(source)
    return anchored


def _anchor_setting(sources: Any, info: ValidationInfo) -> Any:
    return anchor(sources, folder_of(info))


Sources = Annotated[tuple[str, ...], BeforeValidator(_anchor_setting), NOT_CONTENT]
"""A setting that names files. They are covered by their content, not by this text."""
SomeSources = Annotated[Sources, Field(min_length=1)]


def _find(source: str, repeats: set[Path], unreadable: dict[str, CorpusError]) -> list[File]:
    """Return all that one source names. Megatron's files may be named by what comes before `.bin`."""
    if remote.is_remote(source):
        files = [File(*found) for found in remote.find(source, is_shown)]
    else:
        matches = [named_file(source)] if source in NAMES else _matches(Path(source), repeats)
        files, paths = [], [path for match in matches for path in files_under(match, repeats)]
        if matches and not paths:
            raise CorpusError(f"corpus {source} holds no files, apart from hidden ones")
        for path in paths:
            try:
                files.append(look_at(str(path)))
            except CorpusError as error:
                unreadable[str(path)] = error
        if paths:
            return files
    if not files:
        with suppress(CorpusError):
            return [look_at(f"{source}.bin"), look_at(f"{source}.idx")]
        hint = suggest(os.path.basename(source), list(NAMES))
        hint = hint if hint.endswith("?") else "Give a file, a directory or a glob."
        raise CorpusError(f"corpus {remote.shown(source)} does not exist. {hint}")
    return files


@remembered
def list_files(sources: Mapping[str, Iterable[str]], reading: Reading) -> Listing:
    """Return each split's files with their kind and content, in the order of its sources and then by name.

    A file is listed once however many paths lead to it, and one that another split has is not in train.
    """
    repeats, left_out, binary, errors = set[Path](), set[str](), set[str](), list[CorpusError]()
    real_folder = cache(os.path.realpath)
    by_place: dict[str, dict[str, File]] = {split: {} for split in sources}

    def place_of(path: str) -> str:
        if remote.is_remote(path):
            return path
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), name)

    for split, own in sources.items():
        for source in own:
            unreadable: dict[str, CorpusError] = {}
            try:
                kept, described, skipped, is_checkout = sort_out(
                    _find(source, repeats, unreadable), reading
                )
            except CorpusError as error:
                errors += [*unreadable.values(), error]
                continue
            # A checkout may have links to what a build would make.
            left_out.update(unreadable) if is_checkout else errors.extend(unreadable.values())
            left_out.update(described)
            binary.update(skipped)
            for file in kept:
                if by_place[split].setdefault(place_of(file.path), file).path != file.path:
                    left_out.add(file.path)
    raise_for(errors)
    if held_out := {place for split in sources.keys() - {"train"} for place in by_place[split]}:
        by_place["train"] = {at: file for at, file in by_place["train"].items() if at not in held_out}
        if all(file.kind == CARD for file in by_place["train"].values()):
            setting = "val_corpus" if by_place.get("val") else "splits"
            raise CorpusError(f"{setting} names every file of corpus, so none is left to train on")
    listed = {split: with_contents(list(own.values())) for split, own in by_place.items()}
    return Listing(listed, sorted(left_out.union(map(str, repeats))), sorted(binary))
