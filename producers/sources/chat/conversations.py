"""Turn the record shapes that people have into one conversation. Problems raise `ValueError`."""

import re
from typing import Any, NamedTuple

from .fields import RECORD_FIELDS, FieldError, Fields, as_list, parsed, take_weights, without_nulls
from .messages import Message, Turn, read_tool, read_turns, text_of

_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_PREFERENCE = re.compile(r"(chosen|rejected|(non_)?preferred)(_(response|messages|output|completion))?")
_FIELDS_NAMED = {
    name: [field for field, names in RECORD_FIELDS.items() if name in names]
    for names in RECORD_FIELDS.values()
    for name in names
}


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: list[Any] | None = None
    arguments: dict[str, Any] | None = None
    """For the chat template."""
    is_completion: bool = False
    """It was a text and its continuation, which need no template."""
    is_bad: bool = False
    """It is marked as an example of what not to say."""
    is_plain: bool = False
    """It has been through a template already."""

    @property
    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns]

    def only_last_reply(self) -> "Conversation":
        last = max((n for n, m in enumerate(self.messages) if m["role"] == "assistant"), default=0)
        return self._replace(turns=_as_context(self.turns[:last]) + self.turns[last:])

    def one_for_each_reply(self) -> tuple["Conversation", ...]:
        """Return it as it was when each trained reply had just been given, with a loss on that alone."""
        ends = [number + 1 for number, turn in enumerate(self.turns) if turn.trained]
        return tuple(self._replace(turns=self.turns[:end]).only_last_reply() for end in ends) or (self,)

    def up_to_last_trained(self) -> "Conversation":
        last = max(number for number, turn in enumerate(self.turns) if turn.trained)
        return self._replace(turns=self.turns[: last + 1])


class _Record:
    """A record's fields. Each is taken out as it is honoured, so that the rest can be judged."""

    def __init__(self, record: dict[str, Any], fields: Fields) -> None:
        self.rest = fields.given(record, is_record=True)
        self.mapped = fields.take_mapped(self.rest, RECORD_FIELDS)
        self.taken: dict[str, Any] = {}
        self._fields = {field for name in self.rest for field in _FIELDS_NAMED.get(name, ())}

    def name_of(self, field: str) -> str | None:
        """Return the name under which the record has one of `RECORD_FIELDS`, if it does."""
        if field in self.mapped:
            return field
        if field not in self._fields:
            return None
        names = [name for name in RECORD_FIELDS[field] if name in self.rest]
        return min(names, key=lambda name: self.rest[name] == "", default=None)

    def take(self, field: str, default: Any = None) -> Any:
        if (name := self.name_of(field)) is None:
            return default
        self.taken[field] = (self.mapped if field in self.mapped else self.rest).pop(name)
        return self.taken[field]


def parse_record(raw: Any, fields: Fields | None = None) -> Conversation:
    """Return a record's conversation. `fields` has the user's `columns`, and hears of any metadata."""
    if not isinstance(raw, dict):
        raise ValueError(f"expected an object, not {type(raw).__name__}")
    fields = fields or Fields()
    if len(raw) == 1 and type(raw.get("messages")) is list and "messages" not in fields.ignored:
        return Conversation(read_turns(raw["messages"], fields))  # The usual record, without the search.
    record = _Record(raw, fields)
    _refuse_other_kinds(record.rest)
    is_completion = record.name_of("prompt") == "prompt" and not record.name_of("messages")
    turns = _turns(record, fields, raw)
    if not (turns and turns[0].message["role"] == "system") and (system := record.take("system")):
        turns = read_turns([{"role": "system", "content": system}], fields) + turns
    if turns and turns[-1].message["role"] == "assistant" and (thought := record.take("reasoning")):
        if turns[-1].message.setdefault("reasoning_content", text := text_of(thought, fields)) != text:
            raise FieldError("both the record and its last reply have reasoning")
        turns[-1].message["thinking"] = text
    tools = [tool for key in ("tools", "functions") for tool in as_list(record.take(key) or [], key)]
    arguments = parsed(record.take("template_arguments") or {}, "the template's arguments")
    if not isinstance(arguments, dict):
        raise ValueError(f"the template's arguments must be an object, not {type(arguments).__name__}")
    chat = Conversation(
        turns,
        list(map(read_tool, tools)) or None,
        without_nulls(arguments),
        is_completion and len(turns) == 2 and isinstance(record.taken["prompt"], str),
        _is_bad(record),
    )
    chat = chat.only_last_reply() if _flag(record, "only_last", False) else chat
    if rest := record.rest | record.mapped:
        fields.settle(
            {name: v for name, v in rest.items() if not _repeats(v, name, record, chat)}, "the record"
        )
    return chat


def _refuse_other_kinds(rest: dict[str, Any]) -> None:
    if media := [key for key in _MEDIA if rest.get(key)]:
        raise ValueError(f"it has `{media[0]}`, and only text can be trained on")
    if pair := [key for key in rest if _PREFERENCE.fullmatch(key) and rest[key]]:
        raise FieldError(
            f"it has `{pair[0]}`, so it is a preference pair. Those are for chat_dpo. "
            "To fine-tune on the better answers alone, set "
            'columns = { completion = "chosen", ignore = ["rejected"] } with the names in your file.'
        )


def _turns(record: _Record, fields: Fields, raw: dict[str, Any]) -> list[Turn]:
    if record.name_of("messages"):
        turns = read_turns(as_list(record.take("messages"), "messages"), fields)
        is_answered = not turns or turns[-1].message["role"] == "assistant"
        return turns if is_answered else _answered(turns, record, fields)
    asked = record.name_of("prompt")
    if asked is None and isinstance(record.mapped.get("completion"), list):  # It holds its own prompt.
        return _answered([], record, fields)
    if asked is None or not record.name_of("completion"):
        nulls = sorted(key for key, value in raw.items() if value is None or value != value)
        lacks_a_value = any(key in _FIELDS_NAMED or key in fields.mapped.values() for key in nulls)
        raise (ValueError if lacks_a_value else FieldError)(
            f"the fields {[key for key in raw if key not in nulls]}"
            f"{f' (and {nulls}, which are null)' * bool(nulls)} are no known shape of chat. Expected "
            "`messages`, or a `prompt` with a `completion`. Give other names as in "
            'columns = { prompt = "ask", completion = "reply" }.'
        )
    prompt = record.take("prompt")
    if isinstance(prompt, list) and all(map(_is_message, prompt)):
        return _answered(_as_context(read_turns(prompt, fields)), record, fields)
    history = []
    for pair in as_list(record.take("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError("`history` must be a list of [question, reply] pairs")
        history += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    parts = (
        text_of(part, fields) for part in (prompt, record.take("input", ""), record.take("context", ""))
    )
    turns = read_turns([*history, {"role": "user", "content": "\n\n".join(filter(None, parts))}], fields)
    return _answered(_as_context(turns) if asked == "prompt" else turns, record, fields)


def _answered(turns: list[Turn], record: _Record, fields: Fields) -> list[Turn]:
    """Add the record's completion, if it has one: a text, a message, or several."""
    if (reply := record.take("completion")) is None:
        return turns
    items = reply if isinstance(reply, list) else [reply]
    items = items if all(map(_is_message, items)) else [{"role": "assistant", "content": reply}]
    answer = read_turns(items, fields)
    # A completion may be the whole conversation, prompt and all.
    asked, said = ([turn.message for turn in part] for part in (turns, answer))
    for start in reversed(range(len(said) - len(asked) + 1)) if asked else ():
        if said[start : start + len(asked)] == asked and said[0]["role"] != "assistant":
            return _as_context(answer[:start]) + turns + answer[start + len(asked) :]
    return turns + answer


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "type" not in item


def _as_context(turns: list[Turn]) -> list[Turn]:
    return [Turn(turn.message, False) for turn in turns]


def _flag(record: _Record, field: str, default: bool) -> bool:
    if (value := record.take(field, default)) not in (0, 1):
        raise FieldError(f"`{field}` must be true or false, not {value!r}")
    return bool(value)


def _is_bad(record: _Record) -> bool:
    if record.rest.get("label") is True:
        del record.rest["label"]
    elif "label" in record.rest and record.rest["label"] in (0, 1):
        raise FieldError(
            f"it has `label`: {record.rest['label']}. If that tells good answers from bad ones, as in KTO, "
            'set columns.label = "label" to leave the bad ones out. If not, set columns.ignore = ["label"].'
        )
    return not all([_flag(record, "label", True), *take_weights(record.rest, "").values()])


def _repeats(value: Any, name: str, record: _Record, chat: Conversation) -> bool:
    """Say whether a field only repeats what the conversation holds, as `prompt` beside `messages` may."""
    if not isinstance(value, str):
        return isinstance(value, list | dict) and value in record.taken.values()
    if name == "text" and "completion" in record.taken:  # The record in some other trainer's template.
        return all(part.strip() in value for part in record.taken.values() if isinstance(part, str))
    return any(value.strip() == message["content"].strip() for message in chat.messages)
