"""Which settings make a stream what it is, and which code makes it.

A setting at its default is left out, so that a provider can gain settings and keep its streams.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, ClassVar

import xxhash
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ..common.config import Settings
from ..common.errors import ConfigError
from ..common.format.stream import digest
from .plugins import PACKAGE, source_files
from .sources.contents import content_hashes, files_under


class _NotContent:
    def __repr__(self) -> str:
        return "NOT_CONTENT"


NOT_CONTENT = _NotContent()
"""Annotate a setting with this if it cannot change a batch: `threads: Annotated[int, NOT_CONTENT]`."""


def name_of(cls: type) -> str:
    """Return a built-in's name in configs, or else the class's own, which says nothing of its location."""
    return str(vars(cls).get("type_name", cls.__name__))


class Variant(Settings):
    """Settings whose class is chosen by a `type` key."""

    type_name: ClassVar[str]

    def describe(self) -> dict[str, Any]:
        return {"type": name_of(type(self)), **self.model_dump(mode="json")}


def content_of(value: Any) -> Any:
    """Return a setting as JSON-able values, with each path replaced by a hash of what it holds."""
    if isinstance(value, BaseModel):
        content = {"type": name_of(type(value))} if isinstance(value, Variant) else {}
        for name, field in type(value).model_fields.items():
            item = getattr(value, name)
            is_default = item == field.get_default(call_default_factory=True, validated_data={})
            has_path = any(isinstance(part, Path) for part in _parts(item))
            if NOT_CONTENT not in field.metadata and (has_path or not is_default):
                content[name] = content_of(item)
        return content
    if isinstance(value, Path):
        if not value.exists():
            raise ConfigError(f"a setting names {value}, which does not exist")
        files = files_under(value)
        names = [file.relative_to(value).as_posix() for file in files]
        return f"content {digest([names, content_hashes(files)])}"
    if isinstance(value, Mapping):
        return {str(key): content_of(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(content_of, value), key=digest)
    if isinstance(value, list | tuple):
        return [content_of(item) for item in value]
    return to_jsonable_python(value)


def _parts(value: Any) -> Iterator[Any]:
    """Yield a setting and everything inside it."""
    yield value
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _parts(item)


def classes_of(provider: type, config: BaseModel) -> frozenset[Any]:
    """Return a provider's class, and the classes and functions in its config."""
    parts = [part for part in _parts(config) if isinstance(part, BaseModel) or callable(part)]
    return frozenset([provider, *(p if isinstance(p, type | FunctionType) else type(p) for p in parts)])


def code_files(provider: type, config: BaseModel) -> set[Path]:
    """Return the user's source files behind a provider and the selectors and sources in its config."""
    return source_files(classes_of(provider, config))


def code_hash(provider: type, config: BaseModel) -> str:
    """The first answer is kept, since editing a file does not change the code that is running."""
    return _code_hash(classes_of(provider, config))


@cache
def _code_hash(classes: frozenset[Any]) -> str:
    return digest([_own_code(), _hashes(source_files(classes))])


@cache
def _own_code() -> list[str]:
    """Hash all of batchspool that makes rows. What only serves them cannot change a file."""
    files = {
        *PACKAGE.glob("producers/**/*.py"),
        *PACKAGE.glob("packing/*.py"),
        PACKAGE / "common/kernels.py",
    }
    return _hashes(files.difference(PACKAGE.glob("producers/serving/*.py")))


def _hashes(files: set[Path]) -> list[str]:
    return sorted(xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in files)
