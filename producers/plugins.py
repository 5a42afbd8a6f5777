"""Find the class or function that a config names: a built-in name, `module:Class` or `file.py:Class`."""

import ast
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ..common.config import locate, suggest
from ..common.errors import ConfigError
from ..common.format.stream import digest

PACKAGE = Path(__file__).resolve().parent.parent


def find_class[T](
    spec: str, base: type[T], built_in: Mapping[str, type[T]], folder: Path | None
) -> type[T]:
    if spec in built_in:
        return built_in[spec]
    source, _, name = spec.rpartition(":")
    if not source:
        raise ConfigError(
            f"{spec!r} is not built in. {suggest(spec, list(built_in))} "
            "Name a class of your own as file.py:Class or module:Class."
        )
    module = _load(source, spec, folder)
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        offered = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type) and issubclass(value, base) and value is not base
        ]
        hint = suggest(name, offered) if offered else ""
        raise ConfigError(f"{source} has no subclass of {base.__name__} called {name!r}. {hint}")
    return found


def find_function(spec: str, folder: Path | None) -> Callable[..., Any]:
    """Return what `file.py:name` or `module:name` names, which must be callable."""
    source, _, name = spec.rpartition(":")
    if not source:
        raise ConfigError(f"name a function as file.py:function or module:function, not {spec!r}")
    offered = {key: value for key, value in vars(_load(source, spec, folder)).items() if callable(value)}
    if name not in offered:
        raise ConfigError(f"{source} has no function called {name!r}. {suggest(name, list(offered))}")
    function: Callable[..., Any] = offered[name]
    return function


def _load(source: str, spec: str, folder: Path | None) -> ModuleType:
    path = locate(source, folder) if source.endswith(".py") else None
    if path and not path.is_file():
        raise ConfigError(f"{spec!r} names the file {path}, which does not exist")
    try:
        return _run_file(path) if path else _import(source, folder)
    except Exception as error:
        raise ConfigError(f"cannot import {source}:\n{users_traceback(error)}") from error


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import(name: str, folder: Path | None) -> ModuleType:
    _search(folder or Path.cwd())
    _search(Path.cwd())
    return importlib.import_module(name)


def _run_file(path: Path) -> ModuleType:
    """Import a file under a private name. Its source is compiled anew: a .pyc can miss a quick edit."""
    source = path.read_bytes()
    name = f"_batchspool_{digest([str(path), source.hex()])[:12]}"
    if name not in sys.modules:
        _search(path.parent)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def users_classes(classes: Iterable[Any]) -> set[Any]:
    """Return those of `classes` and their bases that are not ours, pydantic's or Python's."""
    others = {"batchspool", "pydantic", *sys.stdlib_module_names}
    bases = {base for cls in classes for base in getattr(cls, "__mro__", [cls])}
    return {base for base in bases if base.__module__.partition(".")[0] not in others}


def source_files(classes: Iterable[Any]) -> set[Path]:
    """Return the users' files that define `classes`, and the modules beside them that they import."""
    pending = set()
    for base in users_classes(classes):
        if file := getattr(inspect.getmodule(base), "__file__", None):
            pending.add(Path(file))
    found: set[Path] = set()
    while pending:
        file = pending.pop()
        if file.suffix == ".py" and file.is_file() and file not in found:
            found.add(file)
            for name in _imported_names(file) - {"batchspool"}:
                pending.add(file.with_name(f"{name}.py"))
                own_package = (folder for folder in file.parents if folder.name == name)
                for folder in (
                    file.parent / name,
                    *(f for f in own_package if (f / "__init__.py").is_file()),
                ):
                    pending.update(folder.rglob("*.py"))
    return found


def _imported_names(file: Path) -> set[str]:
    names = []
    try:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module:
                names.append(node.module)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names += [alias.name for alias in node.names]
    except SyntaxError:
        pass  # It is reported if it is ever imported.
    return {name.partition(".")[0] for name in names}


def users_traceback(error: BaseException) -> str:
    """Format an exception from where it left batchspool's own code."""
    own = tuple(f"{PACKAGE / part}{os.sep}" for part in ("producers", "common"))
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(own):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
