"""Read a config: a bundled name or a TOML file, then `KEY=VALUE` overrides."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import ConfigError
from .settings import suggest

BUNDLED = Path(__file__).parent.parent / "configs"
_NAMING_KEYS = {
    *("corpus", "val_corpus", "tokenizer", "tokenizer_revision", "chat_template"),
    *("text_field", "alphabet", "name", "model"),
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
