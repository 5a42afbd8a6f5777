"""`batchspool configs`: the bundled configs as starting points, with every setting."""

import json
from collections.abc import Container, Iterator
from dataclasses import replace

import click
from pydantic import BaseModel

from ..common.config import BUNDLED, bundled_names, load_config, suggest
from ..common.errors import ConfigError


@click.command()
@click.argument("name", required=False)
def configs(name: str | None) -> None:
    """List the bundled configs, or print one with every setting, to start from."""

    if name:
        click.echo(starter(name), nl=False)
    else:
        click.echo("\n".join(f"{key:26} {summary}" for key, summary in summaries().items()))


def summaries() -> dict[str, str]:
    return {name: _text_of(name).partition("\n")[0].removeprefix("# ") for name in bundled_names()}


def _text_of(name: str) -> str:
    if name not in bundled_names():
        raise ConfigError(f"there is no bundled config {name!r}. {suggest(name, bundled_names())}")
    return (BUNDLED / f"{name}.toml").read_text(encoding="utf-8")


def settings_of(model: type[BaseModel]) -> Iterator[tuple[str, str | None, str]]:
    """Yield each key, its default as TOML if it has one, and its description."""
    for key, field in model.model_fields.items():
        default = None if field.is_required() or field.default is None else json.dumps(field.default)
        yield key, default, field.description or ""


def starter(name: str) -> str:
    """Return a bundled config, with the settings that it leaves out as comments in their places."""
    top, bracket, tables = _text_of(name).partition("\n[")
    from ..producers.registry import resolve
    from ..producers.teacher.settings import TeacherSettings
    from ..trainer.settings import TrainSettings

    def others(model: type[BaseModel], given: Container[str]) -> str:
        return "".join(
            f"# {key} = {default or '...'}  # {description}\n"
            for key, default, description in settings_of(model)
            if key not in given
        )

    config = load_config(name)
    provider = resolve(replace(config, stream=config.stream | {"teacher": None}))[0]
    tables = tables.replace(
        "teacher]\n", f"teacher]\n{others(TeacherSettings, config.stream.get('teacher', ()))}"
    )
    text = f"{top.rstrip()}\n\n{others(provider.Config, config.stream)}{bracket}{tables}"
    return text + "\n[train]\n" * (not config.train) + others(TrainSettings, config.train)
