"""The rule for every field of a chat record: it is honoured, or is plainly metadata, or is refused.

A field that we merely skipped could be a system prompt, half of a question, or a mark that an answer is
wrong. So the readers take out what they honour, and hand the rest to `Fields.settle`.
"""

import json
import re
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any

RECORD_FIELDS = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "input"),
    "input": ("input",),
    "context": ("context",),
    "history": ("history",),
    "completion": ("output", "completion", "response", "answer", "solution"),
    "tools": ("tools", "available_tools"),
    "functions": ("functions",),
    "template_arguments": ("template_arguments", "chat_template_kwargs"),
    "only_last": ("only_last",),
    "reasoning": (),
    "label": ("kto_tag",),
}
"""What a record can say, and the names under which that is found without `columns`."""
PAIR_FIELDS = {
    "chosen": ("chosen", "chosen_response", "chosen_messages", "response_chosen", "preferred_output"),
    "rejected": (
        "rejected",
        "rejected_response",
        "rejected_messages",
        "response_rejected",
        "non_preferred_output",
    ),
}
"""The same for the two sides of a preference pair."""
MESSAGE_FIELDS = ("role", "content", "reasoning_content", "tool_calls", "weight")
"""What `columns` can map within a message."""
WITHIN = "messages."

_METADATA = re.compile(
    r"(.*_)?(id|idx|index|uid|uuid|hash|source|origin|dataset|subset|split|version|licen[cs]e|author|url"
    r"|category|categories|topic|domain|type|tags|language|lang|country|model|model_name|generator"
    r"|scores?|rating|reward|quality|difficulty|views|moderation|toxic|redacted"
    r"|timestamp|date|identifier)(_chosen|_rejected)?"
    r"|(num|n)_\w+|\w+ed_at|index_level_\d+|unnamed_\d+|channel|parallel_tool_calls|cache_control|signature"
)
_COUNT = re.compile(r"(.*_)?(count|length|turns?)")
_NEVER_METADATA = re.compile(r"^target_|image|img|audio|video")
_SENTENCE = re.compile(r".{200}|\S\s*\n\s*\S|(\S+\s+){7}\S|\s.*[.?!。]$")
"""A `source` or a `topic` like this is more likely a text that the answer is about."""
_NO_EFFECT = {"eot": True, "ipython": False, "prefix": False, "is_error": False, "tool_choice": "auto"}
_WEIGHTS = ("weight", "loss", "loss_scale", "train", "training", "loss_weight", "masked")


class FieldError(ValueError):
    """A field that cannot be honoured. It is a matter of settings, so `bad_records` does not skip it."""


class Fields:
    """Applies the `columns` setting, and collects the names of the metadata that it meets.

    Args:
        columns: Our name for each field that has another, and under `ignore` the fields to do without:
            those of the record, and as `messages.NAME` those within its messages.
        template_names: The attributes that the chat template reads, which it honours itself.
    """

    def __init__(self, columns: Mapping[str, Any] | None = None, template_names: Container[str] = ()):
        self.mapped = dict(columns or {})
        ignored = self.mapped.pop("ignore", ())
        self.ignored = {ignored} if isinstance(ignored, str) else set(ignored)
        self._ignored_within = {
            name.removeprefix(WITHIN) for name in self.ignored if name.startswith(WITHIN)
        }
        self.template_names = template_names
        self.metadata: set[str] = set()

    def given(self, mapping: Mapping[str, Any], *, is_record: bool = False) -> dict[str, Any]:
        """Return a copy of a record, a message or a part without its ignored fields and nulls."""
        ignored = self.ignored if is_record else self._ignored_within
        return {key: value for key, value in without_nulls(mapping).items() if key not in ignored}

    def take_mapped(self, rest: dict[str, Any], names: Container[str]) -> dict[str, Any]:
        """Move the fields that `columns` maps to any of `names` out of `rest`."""
        return {ours: rest.pop(own) for ours, own in self.mapped.items() if ours in names and own in rest}

    def settle(self, rest: Mapping[str, Any], where: str) -> None:
        """Raise `FieldError` unless all of `rest` is empty, or plainly metadata."""
        unknown, prefix = [], "" if where == "the record" else WITHIN
        for name, value in rest.items():
            if value in ("", [], {}) or _NO_EFFECT.get(name) == value or prefix + name in self.ignored:
                continue
            if _is_metadata(name, value):
                self.metadata.add(name)
            else:
                unknown.append(name)
        if unknown:
            known = MESSAGE_FIELDS if prefix else RECORD_FIELDS
            names = json.dumps([prefix + name for name in unknown], ensure_ascii=False)
            raise FieldError(
                f"{where} has `{'`, `'.join(unknown)}`, which would not reach the model. Map each in "
                f"`columns` to what it is ({', '.join(known)}), "
                f"or do without: columns.ignore = {names}."
            )


def take_weights(rest: dict[str, Any], prefix: str = WITHIN) -> dict[str, bool]:
    """Move every trainer's name for "train on this" out of `rest`, and return what each says."""
    weights = {}
    for name in _WEIGHTS:
        if name in rest:
            if (value := rest.pop(name)) not in (0, 1):
                raise FieldError(
                    f"`{name}` must be 0 or 1, not {value!r}, since a label cannot weigh a token. To train "
                    f'at full weight, set columns.ignore = ["{prefix}{name}"].'
                )
            weights[name] = bool(value) != (name == "masked")
    return weights


def _is_metadata(name: str, value: Any) -> bool:
    words = _snake_case(name)
    if _NEVER_METADATA.search(words):
        return False
    if words in ("meta", "metadata") or words.endswith(("url", "signature")):
        return True
    if isinstance(value, str):
        return bool(_METADATA.fullmatch(words) and not _SENTENCE.search(value[:201].strip()))
    return bool(_METADATA.fullmatch(words) or (_COUNT.fullmatch(words) and isinstance(value, int | float)))


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


def parsed(value: Any, what: str) -> Any:
    """Return a value that may have been saved as JSON text, even more than once."""
    try:
        while isinstance(value, str):
            value = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    return value


def as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value := parsed(value, f"`{name}`"), list):
        raise ValueError(f"`{name}` must be a list, not {type(value).__name__}")
    return list(value)


def without_filler(value: Any) -> Any:
    """Remove the nulls with which Parquet pads each object to the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_filler(item) for key, item in value.items() if item is not None}
    return [without_filler(item) for item in value] if isinstance(value, list) else value


def without_nulls(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """NaN, which differs from itself, is how an empty cell comes out of pandas."""
    return {key: value for key, value in mapping.items() if value is not None and value == value}
