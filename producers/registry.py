"""From a config to a provider, and from a provider's exceptions to errors that show them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..common.config import Config, load_config, validate
from ..common.errors import BatchspoolError, ConfigError, ControlsError, ProviderError
from ..common.format.files import Contents
from ..common.format.stream import Stream
from .base import DataProviderBase
from .plugins import find_class, users_traceback
from .randomness import global_generators_kept, seed_all
from .teacher.provider import Taught

BUILT_IN: dict[str, type[DataProviderBase]] = {}
"""By name in configs. The package's `__init__` fills it, so that a mixture can use this module."""


def resolve(config: Config) -> tuple[type[DataProviderBase], DataProviderBase.Config]:
    """Return a config's provider class and its checked settings. No data is read."""
    values = dict(config.stream)
    spec = values.pop("provider", None)
    if isinstance(spec, type) and issubclass(spec, DataProviderBase):
        cls = spec
    elif isinstance(spec, str):
        cls = find_class(spec, DataProviderBase, BUILT_IN, config.folders.get("provider"))
    else:
        raise ConfigError(
            f'bad config: {config.name} needs a line such as provider = "char_diffusion" '
            'or provider = "my_file.py:MyProvider"'
        )
    if not (isinstance(cls.Config, type) and issubclass(cls.Config, DataProviderBase.Config)):
        raise ConfigError(f"{cls.__name__}.Config must subclass DataProviderBase.Config")
    # A provider may have a setting of its own by this name.
    table = None if "teacher" in cls.Config.model_fields else values.pop("teacher", None)
    settings = validate(cls.Config, values, folders=config.folders)
    if table is None:
        return cls, settings
    return Taught, Taught.around(cls, settings, table, config.folders.get("teacher"))


def load_provider(config: Config | str | Path) -> DataProviderBase:
    """Return a provider with its data loaded, from a `Config`, a TOML file or a bundled config's name."""
    return start(*resolve(config if isinstance(config, Config) else load_config(config)))


def start(cls: type[DataProviderBase], settings: DataProviderBase.Config) -> DataProviderBase:
    with wrap_provider_errors(cls, "while starting"), global_generators_kept():
        seed_all(settings.seed, "init", 0)
        return cls(settings)


def stream_of(config: Config) -> Stream:
    """Name a config's stream, without setting its provider up."""
    cls, settings = resolve(config)
    return cls.stream(settings)


@contextmanager
def wrap_provider_errors(provider: type, activity: str) -> Iterator[None]:
    """Turn an exception from a provider's own code into a `ProviderError` that shows it."""
    try:
        yield
    except BatchspoolError:
        raise
    except (Exception, SystemExit) as error:
        message = f"{provider.__name__} failed {activity}:\n{users_traceback(error)}"
        raise ProviderError(message) from error


def build(provider: DataProviderBase, split: str, file_idx: int, controls: Mapping[str, Any]) -> Contents:
    """Build a file, and say of any failure whether the controls or the provider are at fault."""
    with wrap_provider_errors(type(provider), f"on {split} file {file_idx}"):
        try:
            return provider.build_file(split, file_idx, controls)
        except (ValueError, LookupError, TypeError, FileNotFoundError, IsADirectoryError) as error:
            if not controls or _fails(provider, split, file_idx, {}):
                raise
            # Such an error is seldom raised on purpose. It is a bug if the same controls suit another file.
            is_slip = isinstance(error, LookupError | TypeError)
            if is_slip and not _fails(provider, split, int(file_idx == 0), controls):
                raise
            name = type(provider).__name__
            summary = f"{name} rejected the controls {controls}: {type(error).__name__}: {error}"
            raise ControlsError(f"{summary}\n{users_traceback(error)}") from error


def _fails(provider: DataProviderBase, split: str, file_idx: int, controls: Mapping[str, Any]) -> bool:
    try:
        provider.build_file(split, file_idx, controls)
    except Exception:
        return True
    return False
