"""Configs: a bundled name or a TOML file with `KEY=VALUE` overrides, checked once into frozen settings."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

from .errors import ConfigError


class Settings(BaseModel):
    """Base of every group of settings. An unknown key is an error that suggests the nearest one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}. {suggest(key, list(cls.model_fields))}")
        return values


def suggest(word: str, known: list[str]) -> str:
    """Return a sentence that offers the nearest known word, or else all of them."""
    nearest = difflib.get_close_matches(str(word), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


def validate[S: Settings](
    model: type[S],
    values: Mapping[str, Any],
    *,
    table: str = "",
    folders: Mapping[str, Path] | None = None,
) -> S:
    """Return `values` as a `model`, or raise `ConfigError`.

    `table` prefixes the keys in messages. `folders` maps a key to the folder of the file that set it.
    """
    try:
        return model.model_validate(dict(values), context=folders)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(str(part) for part in (table, *problem["loc"]) if part != "")
            text = problem["msg"].removeprefix("Value error, ")
            if problem["type"] not in ("value_error", "missing"):
                text += f", not {problem['input']!r}"
            problems.append(f"{key}: {text}" if key else text)
        raise ConfigError("bad config: " + "; ".join(problems)) from None


def folder_of(info: ValidationInfo) -> Path | None:
    """Return the folder of the config file that set the field being validated, if a file did."""
    folder: Path | None = (info.context or {}).get(info.field_name)
    return folder


def locate(path: str | Path, folder: Path | None) -> Path:
    """Return an absolute path: beside the config file if it is there, else from the working directory."""
    path = Path(path).expanduser()
    if folder is not None and (folder / path).exists():
        return folder / path
    return path.absolute()


def locate_all(value: Any, folder: Path | None) -> Any:
    """Return a setting with every `Path` in it located."""
    if isinstance(value, BaseModel):
        moved = {key: new for key, old in value if (new := locate_all(old, folder)) != old}
        return value.model_copy(update=moved) if moved else value
    if type(value) is dict:
        return {key: locate_all(item, folder) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(locate_all(item, folder) for item in value)
    return locate(value, folder) if isinstance(value, Path) else value


BUNDLED = Path(__file__).parent.parent / "configs"
_NAMING_KEYS = {
    *("corpus", "val_corpus", "tokenizer", "tokenizer_revision", "chat_template"),
    *("text_field", "alphabet", "name", "model", "revision"),
}
"""Their values are names, so `1.10`, `1_000` and `2024-01-01` are taken as typed."""


@dataclass(frozen=True)
class Config:
    """A config as written. The provider checks `stream`, and the trainer checks `train`."""

    name: str
    stream: dict[str, Any]
    train: dict[str, Any] = field(default_factory=dict)
    folders: dict[str, Path] = field(default_factory=dict)
    """For each key that a file set, that file's folder: relative paths are looked up there first."""


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.toml"))


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Return the config that `source` names, with overrides such as `train.max_steps=200` applied."""
    names = bundled_names()
    path = BUNDLED / f"{source}.toml" if source in names else Path(source).expanduser()
    if not path.is_file():
        raise ConfigError(
            f"{str(source)!r} is neither a bundled config nor a file. {suggest(str(source), names)}"
        )
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"cannot read {path} as TOML: {error}") from None
    folders = dict.fromkeys(values, path.absolute().parent)
    for override in overrides:
        apply_override(values, override)
        folders.pop(override.partition("=")[0].strip(), None)  # The rest of a table keeps its folder.
    train = values.pop("train", {})
    if not isinstance(train, dict):
        raise ConfigError(f"bad config: train must be a table of trainer settings, not {train!r}")
    return Config(path.stem, values, train, folders)


def apply_override(values: dict[str, Any], override: str) -> str:
    """Set one dotted `KEY=VALUE` in `values` and return its top-level key.

    `VALUE` is a TOML value, or else a string. A number in `KEY` picks an item of a list.
    """
    key, equals, text = override.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts):
        raise ConfigError(f"--set takes KEY=VALUE, such as train.max_steps=200, not {override!r}")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    named = next((part for part in reversed(parts) if not part.isdigit()), None) in _NAMING_KEYS
    named |= "splits" in parts[:-1]
    if named and not isinstance(value, str | list | dict):
        value = text
    table: Any = values
    try:
        for part in parts[:-1]:
            table = table[int(part)] if isinstance(table, list) else table.setdefault(part, {})
        table[int(parts[-1]) if isinstance(table, list) else parts[-1]] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise ConfigError(f"cannot set {key}: the config has no table or list item there") from None
    return parts[0]
