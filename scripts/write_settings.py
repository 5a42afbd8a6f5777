"""Write docs/settings.md from the pydantic models."""

from pathlib import Path

from batchspool.cli.configs import settings_of
from batchspool.producers import ChatDiffusion, ChatDPO, ChatSFT, DataProviderBase, Selector
from batchspool.producers.registry import BUILT_IN
from batchspool.producers.sources.settings import CorpusSettings
from batchspool.producers.steps import selection
from batchspool.producers.teacher.settings import TeacherSettings
from batchspool.trainer.settings import PRESETS, TrainSettings

PAGE = Path(__file__).parent.parent / "docs/settings.md"
INTRODUCTION = """# Settings

`provider` is a built-in name, `file.py:Class` or `module:Class`. An unknown key is an error. Every key
but `max_backlog_files`, `max_backlog_bytes`, `max_build_s`, `reproducible`, `val_loss_stale_count`, the
teacher's `device`, `dtype` and `micro_batch_tokens`, and those in `[train]` is part of the stream's
fingerprint, where files, tokenizers and models count by their content.
Some providers [leave out](consumer.md#positions-and-batch-sizes) `batch_size` and `batches_per_file` too.
"""


def section(title, model, parent=None, note=""):
    inherited = set(settings_of(parent)) if parent else set()
    lines = [f"\n## {title}\n", *[f"{note}\n"] * bool(note), "| Key | Default | Meaning |", "|---|---|---|"]
    for key, default, description in settings_of(model):
        if (key, default, description) not in inherited:
            shown = f"`{default}`" if default else "required" * model.model_fields[key].is_required()
            lines.append(f"| `{key}` | {shown} | {description} |")
    return "\n".join(lines) + "\n"


def page():
    text = INTRODUCTION + section("Every provider", DataProviderBase.Config)
    text += section("Providers that read text", CorpusSettings, DataProviderBase.Config)
    for name, provider in BUILT_IN.items():
        reads_text = issubclass(provider.Config, CorpusSettings)
        parent = CorpusSettings if reads_text else DataProviderBase.Config
        note = "Besides those for text:" * reads_text
        if provider in (ChatDPO, ChatDiffusion):
            parent, note = ChatSFT.Config, "As for `chat_sft`, but:"
        text += section(f"`{name}`", provider.Config, parent, note)
    text += section("`[teacher]`", TeacherSettings)
    text += section("Every stage", Selector)
    for name, selector in selection.BUILT_IN.items():
        if selector.model_fields.keys() - Selector.model_fields.keys():
            text += section(f'A stage with `type = "{name}"`', selector, Selector)
    text += section("`[train]`", TrainSettings, note=TrainSettings.__doc__)
    for name, values in PRESETS.items():
        changes = ", ".join(f"`{key} = {value}`" for key, value in values.items())
        text += f"\nThe `{name}` preset has {changes}.\n" * bool(values)
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
