"""How format 1 named files that it read wrongly, so that its states of mended streams still load."""

import glob
import os
from contextlib import suppress
from pathlib import Path

from ...common.errors import CorpusError
from ...common.format.stream import digest
from .contents import content_hashes, files_under, remembered
from .files import list_files
from .named import NAMES, named_file
from .readers import Reading
from .remote import is_remote
from .settings import FileSettings

_KINDS = {".jsonl": "json", ".ndjson": "json", **{f".{k}": k for k in ("json", "parquet", "npy", "bin")}}


def format_1_contents(config: FileSettings) -> dict[str, str | None]:
    """Return the settings that name files and had another value in format 1. None stands for any value."""
    contents = _corpora(config.corpus, config.val_corpus, config.reading).copy()
    if (tokenizer := config.tokenizer_content(format_1=True)) != config.tokenizer_content():
        contents["tokenizer"] = tokenizer
    return contents


@remembered
def _corpora(
    corpus: tuple[str, ...], val_corpus: tuple[str, ...], reading: Reading
) -> dict[str, str | None]:
    sources, chosen = (*corpus, *val_corpus), reading.chosen_format
    if any(map(is_remote, sources)):
        return {}
    listing = list_files({"train": corpus, "val": val_corpus}, reading)
    files = [file for own in listing.listed.values() for file in own]
    if not listing.left_out and all(_kind(file.name, chosen) == file.kind for file in files):
        return {}
    if any(map(os.path.isdir, listing.left_out)) and any("**" in source for source in sources):
        # To list these as format 1 did might never end.
        return dict.fromkeys(["corpus", *["val_corpus"] * bool(val_corpus)])
    with suppress(CorpusError):  # Then it could not read them, and saved no state.
        val = _listed(val_corpus)
        held_out = {file.resolve() for file in val}
        train = [file for file in _listed(corpus) if file.resolve() not in held_out]
        return {
            key: f"content {digest([[_kind(f.name, chosen) for f in part], content_hashes(part)])}"
            for key, part in {"corpus": train, "val_corpus": val}.items()
            if part
        }
    return {}


def _kind(name: str, chosen: str) -> str:
    if chosen != "auto":
        return "text" if chosen == "text" else "json"
    return _KINDS.get(os.path.splitext(name.lower().removesuffix(".gz"))[1], "text")


def _listed(sources: tuple[str, ...]) -> list[Path]:
    files = []
    for source in sources:
        path = named_file(source) if source in NAMES else Path(source)
        root = next(parent for parent in path.parents if parent.exists())
        pattern = str(path.relative_to(root))
        names = [pattern] if path.exists() else glob.glob(pattern, root_dir=root, recursive=True)
        files += [file for match in sorted(root / name for name in names) for file in files_under(match)]
    return list({os.path.normpath(file): file for file in files}.values())
