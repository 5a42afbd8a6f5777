"""Which of the files in a folder or a glob are data, and of what kind.

A data set's folder also has descriptions of itself. A source checkout has images and libraries, and JSON
that is configuration and not records. Whatever is in doubt is kept, so that reading it names the cause.
"""

import json
import os
import re
from contextlib import closing, suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from ...common.errors import CorpusError
from .contents import File, look_at, recalled, with_contents
from .opening import KINDS, MISNAMED, extension_of, head_of, what_else
from .readers import IDS, Reading, record_parts
from .sharing import raise_for
from .token_files import MEGATRON_MAGIC, TOKEN_KINDS

CARD = "card"
"""The kind of a data set's README among plain text files."""
MAX_SCRIPTS = 5

_DESCRIPTION = re.compile(
    r"(?i:(readme|licen[cs]e|copying)([-_.].*)?"
    r"|(notice|citation|changelog|datasheet|data(set)?[-_]?card|(md5|sha[0-9]+)sums)(\.\w+)?"
    r"|_success|_(common_)?metadata|.*\.(md5|sha[0-9]+))|[A-Z][-A-Z_]+\.(md|rst)"
)
_JSON_DESCRIPTION = re.compile(r"(dataset_infos?|dataset_dict|dataset-metadata|croissant)\.json")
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
_MAY_BE_DATA = re.compile(r".*\.(idx|zip|7z|tgz|tar(\.\w+)?)", re.IGNORECASE)
_POINTER_BYTES = range(120, 145)
_NEVER_BINARY = (".txt", ".text", ".md")


class Sorted(NamedTuple):
    kept: list[File]
    described: list[str]
    binary: list[str]
    is_checkout: bool = False


def sort_out(found: list[File], reading: Reading) -> Sorted:
    """Return the data among one source's files, and the paths of descriptions and of binary files."""
    files = [file._replace(kind=_kind_of(file.name, reading.chosen_format)) for file in found]
    files = _with_indexes(files) if reading.chosen_format == "auto" else files
    is_checkout = len(files) > 1 and _is_checkout(files, reading)
    small = [file for file in files if file.size in _POINTER_BYTES]
    pointers = list(compress(small, recalled("pointer", small, _is_pointer)))
    if not is_checkout:
        advice = "is only a Git LFS pointer. Fetch the file with `git lfs pull`."
        raise_for([CorpusError(f"{file} {advice}") for file in pointers])
    if len(files) < 2:
        return Sorted(files, [], [])
    if is_checkout:
        tables = [file for file in files if file.kind not in ("text", *TOKEN_KINDS)]
        data = {file.path for file in compress(tables, _have_records(tables, reading))}
        files = [f if f.path in data else f._replace(kind="text", idx=None) for f in files]
    doubtful = [f for f in files if f.kind == "text" and extension_of(f.name)[0] not in _NEVER_BINARY]
    is_skipped = partial(_is_skipped, reading.encoding, is_checkout)
    verdicts = recalled(f"skipped {reading.encoding} {is_checkout}", doubtful, is_skipped)
    binary = {file.path for file in (*compress(doubtful, verdicts), *pointers)}
    described = _descriptions([file for file in files if file.path not in binary], reading.chosen_format)
    kept = [file for file in files if file.path not in binary and file.path not in described]
    is_only_described = all(file.kind == "text" and _DESCRIPTION.fullmatch(file.name) for file in kept)
    if not kept or (binary and is_only_described):  # Then the binary ones are the data.
        return Sorted(files, [], [])
    if len(kept) > 1 and not is_checkout:
        readmes = [file for file in kept if file.name == "README.md" and file.kind == "text"]
        cards = set(compress(readmes, recalled(CARD, readmes, _is_card)))
        kept = [file._replace(kind=CARD) if file in cards else file for file in kept]
    return Sorted(kept, list(described), list(binary), is_checkout)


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
        may_be_data = what in MISNAMED.values() or _MAY_BE_DATA.fullmatch(file.name)
        return bool(what) and (is_checkout or not may_be_data)
    return False


def _is_pointer(file: File) -> bool:
    with suppress(CorpusError, OSError), file.open(256) as data:
        return data.read(256).startswith(b"version https://git-lfs.")
    return False


def _is_card(file: File) -> bool:
    return bool(_CARD.match(head_of(file)))


def _is_checkout(files: list[File], reading: Reading) -> bool:
    """Say whether code outweighs what could be data. A few scripts beside records only made them."""
    code = [file for file in files if _CODE.fullmatch(file.name)]
    if not code or reading.field is None or reading.chosen_format != "auto":
        return False
    stored = [file for file in files if file.kind != "text" and not _PROJECT_JSON.fullmatch(file.name)]
    is_project, code_bytes = any(f.name in _PROJECT_FILES for f in files), sum(f.size for f in code)
    # A project's fixtures may be larger than its code, but they are seldom in the formats of a corpus.
    could_be_fixtures = is_project and len(code) > 10 * len(stored)
    fixtures = (".json", ".csv", ".tsv", *(() if reading.takes_ids else (".bin", ".npy")))
    data = [f for f in stored if not (could_be_fixtures and f.name.endswith(fixtures))]
    if sum(file.size for file in data) >= code_bytes:
        return False
    if len(code) > MAX_SCRIPTS:
        return True
    has_tokens = reading.takes_ids and not is_project and any(file.kind in TOKEN_KINDS for file in stored)
    return not (has_tokens or any(_have_records([f for f in stored if f.kind not in TOKEN_KINDS], reading)))


def _have_records(files: list[File], reading: Reading) -> list[bool]:
    return recalled(f"has records {reading}", files, partial(_has_records, reading))


def _has_records(reading: Reading, file: File) -> bool:
    """JSON Lines go by their first record. A `.json` file must be a list in which all have the field."""
    with suppress(CorpusError), closing(record_parts(file, reading)) as parts:
        records = next(parts).load()
        has_field = (isinstance(own, dict) and (reading.field in own or IDS in own) for _, own in records)
        if extension_of(file.name)[0] != ".json":
            return next(has_field, False)
        return len(records) > 1 and all(has_field)
    return False


def _unused_in_saved(files: list[File]) -> set[str]:
    """Return what `save_to_disk` folders hold besides their data, such as what an earlier save has left.

    Of a saved `DatasetDict`, only `train` is for training.
    """
    by_path, unused = {file.path: file for file in files}, set[str]()
    for file in files:
        folder, listed = os.path.dirname(file.path), None
        with suppress(OSError, ValueError, LookupError, TypeError):
            if file.name == "state.json" and f"{folder}/dataset_info.json" in by_path:
                listed = [own["filename"] for own in _read_json(file)["_data_files"]]
            elif file.name == "dataset_dict.json":
                listed = list(_read_json(file)["splits"])
        if listed is None:
            continue
        inside = {path: path[len(folder) + 1 :] for path in by_path if path.startswith(f"{folder}/")}
        if file.name == "state.json":
            if missing := set(listed).difference(inside.values()):
                raise CorpusError(f"{folder} lacks {min(missing)}, which its state.json lists")
            unused |= {path for path, name in inside.items() if name not in listed}
        elif "train" in listed or len(listed) == 1:
            wanted = "train/" if "train" in listed else f"{listed[0]}/"
            unused |= {path for path, name in inside.items() if not name.startswith(wanted)}
        else:
            raise CorpusError(
                f"{folder} has the splits {', '.join(listed)}, and none is called train. Name one's folder."
            )
    return unused


def _read_json(file: File) -> Any:
    with file.open() as data:
        return json.load(data)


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
    named |= _unused_in_saved(files)
    others = names.keys() - stored - named
    if not (stored or (chosen_format == "jsonl" and others)):
        return set()
    # A few scripts, with no other text beside them, load or made the data set.
    are_scripts = len(others) <= MAX_SCRIPTS and all(path.endswith(_SCRIPTS) for path in others)
    return named | others if are_scripts else named
