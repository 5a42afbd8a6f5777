"""Import optional dependencies when they are needed, and say which releases are installed."""

import importlib
from functools import cache
from typing import Any

from .errors import ConfigError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        package = module.removeprefix("google.").partition(".")[0]
        raise ConfigError(
            f"this needs {package}, which comes with the `{extra}` extra. In a clone of "
            f'batchspool, run: pip install ".[{extra}]"'
        ) from None


def versions(*packages: str) -> dict[str, str | None]:
    """Return each package's installed version, or None, without importing it."""
    return {package: _version(package) for package in packages}


@cache
def _version(package: str) -> str | None:
    from importlib import metadata  # It takes 20 ms, which `status` need not spend.

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
