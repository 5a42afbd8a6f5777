"""Write docs/api.md from the docstrings of the public names."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/api.md"
INTRODUCTION = """# API reference

This page is generated from the docstrings. A provider's keyword arguments are its [settings](settings.md).
"""
MODULES = {
    "batchspool": None,
    "batchspool.consumer": None,
    "batchspool.consumer.hugging_face": ["QueueTrainer"],
    "batchspool.consumer.lightning": ["QueueDataModule"],
    "batchspool.producers": None,
    "batchspool.producers.steps": None,
    "batchspool.packing": None,
}
"""The names to describe, unless they are a module's `__all__`."""


def markdown(node):
    """Return a docstring with its sections as lists. Indented examples are Markdown already."""
    text, lines, is_listed = ast.get_docstring(node) or "", [], False
    for line in text.splitlines():
        if line in ("Args:", "Raises:"):
            lines += [f"*{'Arguments' if line == 'Args:' else 'Raises'}:*", ""]
            is_listed = True
        elif is_listed and (item := re.fullmatch(r"(?:    )?([\w, ]+): (.*)", line)) and line[4:5] != " ":
            lines.append(f"- `{item[1]}`: {item[2]}")
        else:
            is_listed = is_listed and bool(line)
            lines.append(f"  {line.strip()}" if is_listed else line)
    return "\n".join(lines)


def signature(name, function):
    """Return a call's form, without the types."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args))
    is_attribute = any("property" in ast.unparse(own) for own in function.decorator_list)
    return name if is_attribute else f"{name}({arguments})"


def described(name, value):
    node = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    if isinstance(node, ast.FunctionDef):
        return [f"### `{name}`", f"`{signature(name, node)}`", markdown(node)]
    methods = [own for own in node.body if isinstance(own, ast.FunctionDef)]
    parts = [
        f"### `{name}`",
        *(f"`{signature(name, m)}`" for m in methods if m.name == "__init__"),
        markdown(node),
    ]
    fields = [
        f"- `{field.target.id}`: {' '.join(note.value.value.split())}"
        for field, note in zip(node.body, node.body[1:], strict=False)
        if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr) and field.target.id[0] != "_"
    ]
    parts.append("\n".join(fields))
    for method in methods if "type_name" not in vars(value) and not name.startswith("Queue") else ():
        if method.name[0] != "_" and ast.get_docstring(method):
            parts += [f"**`{signature(f'{name}.{method.name}', method)}`**", markdown(method)]
    return parts


def page():
    parts, seen = [INTRODUCTION.rstrip()], []
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        parts.append(f"## `{path}`")
        for name in sorted(names or module.__all__):
            value = getattr(module, name)
            is_ours = getattr(value, "__module__", "").startswith("batchspool") and hasattr(
                value, "__name__"
            )
            if is_ours and value not in seen and value.__name__ == name:
                seen.append(value)
                parts += described(name, value)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
