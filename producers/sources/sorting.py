"""Which of the files in a folder or a glob are data, and of what kind.

A data set's folder also has descriptions of itself. A source checkout has images and libraries, and JSON
that is configuration and not records. Whatever is in doubt is kept, so that reading it names the cause.
"""

import os
import re
from contextlib import closing, suppress
from functools import partial

from ...common.errors import CorpusError
from .contents import File, look_at, recalled, with_contents
from .opening import KINDS, MISNAMED, extension_of, head_of, what_else
from .readers import IDS, Reading, record_parts
from .token_files import MEGATRON_MAGIC, TOKEN_KINDS

CARD = "card"
"""The kind of a data set's README among plain text files."""
MAX_SCRIPTS = 5

_DESCRIPTION = re.compile(
    r"(?i:(readme|licen[cs]e|copying)([-_.].*)?"
    r"|(notice|citation|changelog|datasheet|data(set)?[-_]?card|(md5|sha[0-9]+)sums)(\.\w+)?"
    r"|_success|.*\.(md5|sha[0-9]+))|[A-Z][-A-Z_]+\.(md|rst)"
)
_JSON_DESCRIPTION = re.compile(r"(dataset_infos?|dataset_dict|dataset-metadata|croissant)\.json")
_SAVED_STATE = re.compile(r"state\.json|cache-[0-9a-f_of]+\.arrow")
"""Beside a `dataset_info.json`. The second is what `Dataset.map` leaves, a copy of the data."""
_CARD = re.compile(
    rb"(\xef\xbb\xbf)?---\r?\n((?!---).*\n)*?"
    rb"(license|task_categories|size_categories|dataset_info|configs|pretty_name):"
)
_SCRIPTS = (".py", ".sh", ".ipynb", ".yaml", ".yml")
_CODE = re.compile(
    r".*\.(py|pyx|ipynb|sh|[mc]?[jt]sx?|vue|c|cc|cpp|cu|h|hpp|rs|go|java|kt|scala|cs|swift|m|rb|php|pl|lua"
    r"|r|jl|hs|ml|exs?|erl|clj|dart|zig|f90|ya?ml)",
    re.IGNORECASE,
)
_PROJECT_JSON = re.compile(r"(package(-lock)?|composer|deno|[jt]sconfig.*|.*\.(config|schema))\.json")
_PROJECT_FILES = ("package.json", "pyproject.toml", "setup.py", "Cargo.toml", "go.mod", "CMakeLists.txt")
_NEVER_BINARY = (".txt", ".text", ".md")


def sort_out(found: list[File], reading: Reading) -> tuple[list[File], list[str], list[str]]:
    """Return the data among one source's files, and the paths of descriptions and of binary files."""
    files = [file._replace(kind=_kind_of(file.name, reading.chosen_format)) for file in found]
    files = _with_indexes(files) if reading.chosen_format == "auto" else files
    if len(files) < 2:
        return files, [], []
    is_checkout = _is_checkout(files, reading)
    if is_checkout:
        tables = [file for file in files if file.kind not in ("text", *TOKEN_KINDS)]
        data = {f.path for f, has in zip(tables, _have_records(tables, reading), strict=True) if has}
        files = [f if f.path in data else f._replace(kind="text", idx=None) for f in files]
    doubtful = [f for f in files if f.kind == "text" and extension_of(f.name)[0] not in _NEVER_BINARY]
    is_skipped = partial(_is_skipped, reading.encoding, is_checkout)
    verdicts = recalled(f"binary {reading.encoding} {is_checkout}", doubtful, is_skipped)
    binary = {file.path for file, is_binary in zip(doubtful, verdicts, strict=True) if is_binary}
    described = _descriptions([file for file in files if file.path not in binary], reading.chosen_format)
    kept = [file for file in files if file.path not in binary and file.path not in described]
    if not kept:
        return files, [], []
    if binary and all(file.kind == "text" and _DESCRIPTION.fullmatch(file.name) for file in kept):
        return files, [], []  # The binary ones are the data.
    if len(kept) > 1 and not is_checkout:
        readmes = [file for file in kept if file.name == "README.md" and file.kind == "text"]
        cards = {
            f for f, is_card in zip(readmes, recalled(CARD, readmes, _is_card), strict=True) if is_card
        }
        kept = [file._replace(kind=CARD) if file in cards else file for file in kept]
    return kept, list(described), list(binary)


def _kind_of(name: str, chosen_format: str) -> str:
    if chosen_format != "auto":
        return "text" if chosen_format == "text" else "json"
    return KINDS.get(extension_of(name)[0], "text")


def _with_indexes(files: list[File]) -> list[File]:
    """Join each `.bin` to its `.idx`. One whose `.idx` was not named keeps the kind `bin`."""
    named = {file.path: file for file in files}
    stems = {path[:-4] for path in named if path.endswith((".bin", ".idx"))}
    pairs = {}
    for stem in stems:
        with suppress(CorpusError):
            pairs[stem] = [named.get(stem + end) or look_at(stem + end) for end in (".idx", ".bin")]
    indexes = [index for index, _ in pairs.values()]
    verdicts = recalled("megatron", indexes, _is_index)
    indexes = with_contents([index for index, is_index in zip(indexes, verdicts, strict=True) if is_index])
    joined = {}
    for index in indexes:
        tokens = pairs[index.path[:-4]][1]
        kind = "megatron" if index.path in named else "bin"
        joined[index.path] = joined[tokens.path] = tokens._replace(kind=kind, idx=index)
    return list(dict.fromkeys(joined.get(file.path, file) for file in files))


def _is_index(file: File) -> bool:
    return head_of(file).startswith(MEGATRON_MAGIC)


def _is_skipped(encoding: str, is_checkout: bool, file: File) -> bool:
    """Say whether a file is binary. Outside a checkout, one that looks like part of the data is kept."""
    with suppress(CorpusError):  # Reading it will say why, along with the other bad files.
        what = what_else(head_of(file), encoding)
        return bool(what) and (is_checkout or not (what in MISNAMED.values() or file.name.endswith(".idx")))
    return False


def _is_card(file: File) -> bool:
    return bool(_CARD.match(head_of(file)))


def _is_checkout(files: list[File], reading: Reading) -> bool:
    """Say whether code outweighs what could be data. A few scripts beside records only made them."""
    code = [file for file in files if _CODE.fullmatch(file.name)]
    if not code or reading.field is None or reading.chosen_format != "auto":
        return False
    stored = [file for file in files if file.kind != "text" and not _PROJECT_JSON.fullmatch(file.name)]
    if len(code) <= 10 * len(stored) and sum(f.size for f in stored) >= sum(f.size for f in code):
        return False
    if len(code) > MAX_SCRIPTS:
        return True
    is_project = any(file.name in _PROJECT_FILES for file in files)
    has_tokens = reading.takes_ids and not is_project and any(file.kind in TOKEN_KINDS for file in stored)
    return not (has_tokens or any(_have_records([f for f in stored if f.kind not in TOKEN_KINDS], reading)))


def _have_records(files: list[File], reading: Reading) -> list[bool]:
    return recalled(f"records {reading}", files, partial(_has_records, reading))


def _has_records(reading: Reading, file: File) -> bool:
    with suppress(CorpusError), closing(record_parts(file, reading)) as parts:
        for _, first in next(parts).load():
            return isinstance(first, dict) and isinstance(
                first.get(reading.field, first.get(IDS)), str | list
            )
    return False


def _descriptions(files: list[File], chosen_format: str) -> set[str]:
    """Return the files that only describe a data set. Among plain text files, a README is text too."""
    if chosen_format == "text":
        return set()
    names = {file.path: file.name for file in files}
    stored = {file.path for file in files if (file.kind != "text" and extension_of(file.name)[0] in KINDS)}
    named = {
        path
        for path, name in names.items()
        if (_JSON_DESCRIPTION if path in stored or name.endswith(".json") else _DESCRIPTION).fullmatch(name)
    }
    for path, name in names.items():
        folder = os.path.dirname(path)
        above = os.path.dirname(folder)
        is_state = f"{folder}/dataset_info.json" in names and _SAVED_STATE.fullmatch(name)
        # Of a saved `DatasetDict`, only train is for training.
        is_other_split = f"{above}/dataset_dict.json" in names and f"{above}/train/state.json" in names
        if is_state or (is_other_split and folder != f"{above}/train"):
            named.add(path)
    others = names.keys() - stored - named
    if not (stored or (chosen_format == "jsonl" and others)):
        return set()
    # A few scripts, with no other text beside them, load or made the data set.
    are_scripts = len(others) <= MAX_SCRIPTS and all(path.endswith(_SCRIPTS) for path in others)
    return named | others if are_scripts else named
