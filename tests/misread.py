"""Data that format 1 read wrongly, and so named differently. Its states are in misread_states.json."""

import json
import shutil

from support import TESTS, config

STORED = TESTS / "format_1"
CASES = ["readme", "shard", "circle", "mixture", "tool template", "extra field"]


def config_of(name, folder, *, mended):
    """Lay the case out in `folder`. With `mended`, take the upgrade step that it needs, if any."""
    folder.mkdir()
    if name in ("tool template", "extra field"):
        (tokenizer := folder / "tokenizer").mkdir()
        shutil.copy(STORED / "tokenizer.json", tokenizer)
        shutil.copy(STORED / "chat.jinja", tokenizer / "chat_template.jinja")
        (tokenizer / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
        records = list(map(json.loads, (STORED / "chats.jsonl").read_text().splitlines()))
        settings = {"corpus": folder / "chats.jsonl", "tokenizer": tokenizer, "block_size": 64}
        if name == "tool template":
            (tokenizer / "additional_chat_templates").mkdir()
            shutil.copy(STORED / "chat.jinja", tokenizer / "additional_chat_templates/tool_use.jinja")
        else:
            records = [record | {"hint": "Add."} for record in records]
            settings |= {"columns": {"input": "hint"}} if mended else {}
        settings["corpus"].write_text("\n".join(map(json.dumps, records)))
        return config("chat_sft", **settings)
    shutil.copy(
        STORED / "corpus.jsonl", folder / ("a.jsonl-00000-of-00001" if name == "shard" else "a.jsonl")
    )
    if name == "circle":
        (folder / "loop").symlink_to(".")
        (folder / "b.jsonl").write_text('{"text": "Another file."}')
    elif name != "shard":
        (folder / "README.md").write_text("About this data set.")
    if name == "mixture":
        return config("mixture", sources=[{"provider": "causal_lm", "corpus": folder}])
    return config("causal_lm", corpus=folder / "**/*.jsonl" if name == "circle" else folder)
