"""The `[teacher]` table, and the files of the model that it names."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...common.config import Settings, locate
from ...common.errors import ConfigError
from ...common.extras import require
from ...common.format.stream import digest
from ..fingerprint import NOT_CONTENT
from ..sources.cache import cached
from ..sources.contents import content_hashes
from ..sources.hub import TOKENIZER_FILES
from ..worker import check_device

log = logging.getLogger("batchspool")

Keep = Literal["top_k", "samples", "log_probs", "hidden_states"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
"""The first of these that a model has is what transformers loads."""
_USED_WITH = {"k": ("top_k", "samples"), "temperature": ("samples",), "layers": ("hidden_states",)}


class TeacherSettings(Settings):
    model: Annotated[str, NOT_CONTENT] = Field(
        min_length=1, description="A Hugging Face name or folder. It counts by its weights."
    )
    revision: Annotated[str, NOT_CONTENT] = Field("", description="A branch, tag or commit on the hub.")
    keep: Keep = Field("top_k", description="Or `samples`, `log_probs` or `hidden_states`.")
    k: int = Field(32, ge=1, description="Ids at each position, for `top_k` and `samples`.")
    temperature: float = Field(1.0, gt=0, description="At which `samples` are drawn.")
    layers: tuple[int, ...] = Field(
        (-1,), min_length=1, description="For `hidden_states`. 0 is the embeddings, and -1 the last."
    )
    device: Annotated[str, NOT_CONTENT] = Field(
        "",
        description="Unless `--devices` says. By default `cuda` if there is one. `auto` spreads the model "
        "over all of a worker's GPUs.",
    )
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], NOT_CONTENT] = Field(
        "auto", description="`auto` is float32 on the CPU, and elsewhere what the weights were saved in."
    )
    micro_batch_tokens: Annotated[int, NOT_CONTENT] = Field(
        4096, ge=1, description="The model is given this many at once, or else one item."
    )

    @field_validator("device")
    @classmethod
    def _check_device(cls, name: str) -> str:
        return name if name in ("", "auto") else check_device(name)

    @model_validator(mode="after")
    def _check_used(self) -> Self:
        for key, keeps in _USED_WITH.items():
            if self.keep not in keeps and getattr(self, key) != type(self).model_fields[key].default:
                advice = " Give distillation_loss the temperature instead." * (key == "temperature")
                raise ValueError(f'{key} has no effect with keep = "{self.keep}".{advice}')
        if self.revision and Path(self.model).is_absolute():
            raise ValueError("revision has an effect only on a model that is named on the hub")
        return self

    def folder(self) -> Path:
        """Return the model's folder. A name is fetched once, and then stays at that commit."""
        if (path := Path(self.model)).is_absolute():
            if not _is_model(path):
                raise ConfigError(
                    f"the teacher {path} is not a folder with a config.json and weights, as "
                    "save_pretrained writes. Merge a LoRA adapter into its model first."
                )
            return path

        def pin(draft: Path) -> None:
            (draft / "commit").write_text(_fetch(self.model, self.revision or None).name)

        name = f"model-{digest([self.model, self.revision])}"
        commit = (cached(name, pin, lambda own: (own / "commit").is_file()) / "commit").read_text()
        with suppress(OSError):  # Its files are in the hub's own cache, from which they may have gone.
            options = {"revision": commit, "local_files_only": True}
            path = Path(
                require("huggingface_hub", "hf").hf_hub_download(self.model, "config.json", **options)
            )
            if _is_model(path.parent):
                return path.parent
        return _fetch(self.model, commit)

    def content(self) -> str:
        """Return what stands for the model in a stream's settings."""
        folder = self.folder()
        return f"content {digest(content_hashes([folder / 'config.json', *_weights(folder)]))}"


def located(table: Any, folder: Path | None) -> Any:
    """Return the table with its `model` as an absolute path, unless that is a name on the hub."""
    if isinstance(table, dict) and isinstance(name := table.get("model"), str | Path) and name:
        path = locate(name, folder)
        if isinstance(name, Path) or path.exists() or name.startswith((".", "~", "/")):
            return table | {"model": str(path)}
    return table


def _weights(folder: Path) -> list[Path]:
    return next((files for pattern in _WEIGHTS if (files := sorted(folder.glob(pattern)))), [])


def _is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and bool(_weights(folder))


def _fetch(name: str, revision: str | None) -> Path:
    hub = require("huggingface_hub", "hf")
    log.info("Fetching the teacher %s", name)
    for weights in _WEIGHTS:
        wanted = [*TOKENIZER_FILES, weights, "*.index.json"]
        try:
            folder = Path(
                hub.snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*")
            )
        except Exception as error:  # The hub's and its HTTP client's errors have no common base.
            raise ConfigError(
                f"cannot fetch the teacher {name!r}: {error}\nteacher.model is a Hugging Face name, or a "
                "folder."
            ) from None
        if _is_model(folder):
            return folder
    raise ConfigError(f"{name!r} has no config.json with PyTorch weights on the Hugging Face hub")
