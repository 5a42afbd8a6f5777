"""Frozen settings, checked once, with errors that name the key."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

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


S = TypeVar("S", bound=Settings)


def suggest(word: str, known: list[str]) -> str:
    """Return a sentence that offers the nearest known word, or else all of them."""
    nearest = difflib.get_close_matches(str(word), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


def validate(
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
