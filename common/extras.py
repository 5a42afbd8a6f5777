"""Import optional dependencies when they are needed."""

import importlib
from typing import Any

from .errors import ConfigError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ConfigError(
            f"this needs {error.name}, which comes with the `{extra}` extra. In a clone of "
            f'batchspool, run: pip install ".[{extra}]"'
        ) from None
