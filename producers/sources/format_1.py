"""How format 1 named files that it read wrongly, so that its states of mended streams still load."""

import glob
import os
from contextlib import suppress
from pathlib import Path

from ...common.errors import CorpusError
from ...common.format.stream import digest
from .contents import corpus_hashes, files_under, remembered
from .files import NAMES, named_file, split_files
from .readers import kind_of
from .settings import FileSettings

_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".parquet", ".npy", ".bin")


def format_1_contents(config: FileSettings) -> dict[str, str | None]:
    """Return the settings that name files and had another value in format 1. None stands for any value."""
    contents = _corpora(config.corpus, config.val_corpus, config.file_format).copy()
    if (tokenizer := config.tokenizer_content(format_1=True)) != config.tokenizer_content():
        contents["tokenizer"] = tokenizer
    return contents


@remembered
def _corpora(corpus: tuple[str, ...], val_corpus: tuple[str, ...], chosen: str) -> dict[str, str | None]:
    files, left_out = split_files({"train": corpus, "val": val_corpus}, chosen)
    if not left_out and all(
        _kind(f, chosen) == kind_of(f, chosen) for part in files.values() for f in part
    ):
        return {}
    if any(path.is_dir() for path in left_out) and any("**" in source for source in (*corpus, *val_corpus)):
        # To list these as format 1 did might never end.
        return dict.fromkeys(["corpus", *["val_corpus"] * bool(val_corpus)])
    with suppress(CorpusError):  # Then it could not read them, and saved no state.
        hashes = {f: h for part in files.values() for f, h in zip(part, corpus_hashes(part), strict=True)}
        val = _listed(val_corpus)
        held_out = {file.resolve() for file in val}
        train = [file for file in _listed(corpus) if file.resolve() not in held_out]
        others = [file for file in (*train, *val) if file not in hashes]
        hashes |= zip(others, corpus_hashes(others), strict=True)
        return {
            key: f"content {digest([[_kind(f, chosen) for f in part], [hashes[f] for f in part]])}"
            for key, part in {"corpus": train, "val_corpus": val}.items()
            if part
        }
    return {}


def _kind(file: Path, chosen: str) -> str:
    is_known = chosen != "auto" or file.name.lower().removesuffix(".gz").endswith(_EXTENSIONS)
    return kind_of(file, chosen) if is_known else "text"


def _listed(sources: tuple[str, ...]) -> list[Path]:
    files = []
    for source in sources:
        path = named_file(source) if source in NAMES else Path(source)
        root = next(parent for parent in path.parents if parent.exists())
        pattern = str(path.relative_to(root))
        names = [pattern] if path.exists() else glob.glob(pattern, root_dir=root, recursive=True)
        files += [file for match in sorted(root / name for name in names) for file in files_under(match)]
    return list({os.path.normpath(file): file for file in files}.values())
