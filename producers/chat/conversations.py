"""Turn the record shapes that people have into one: OpenAI's. Problems raise `ValueError`."""

import json
from typing import Any, NamedTuple

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    "function_call": "function_call",
}


_REASONING = ("reasoning_content", "thinking", "reasoning")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    trained: list[bool]
    """For each message, whether it is a reply that should carry a loss."""

    def only_last_reply(self) -> "Conversation":
        replies = [number for number, message in enumerate(self.messages) if message["role"] == "assistant"]
        return self._replace(
            trained=[trained and n == replies[-1] for n, trained in enumerate(self.trained)]
        )


def parse_record(record: Any) -> Conversation:
    if not isinstance(record, dict):
        raise ValueError(f"expected an object, not {type(record).__name__}")
    record = _without_nulls(record)
    turns, context = _turns(record)
    if record.get("system") and not (turns and _role(turns[0]) == "system"):
        turns, context = [{"role": "system", "content": record["system"]}, *turns], context + 1
    if not turns:
        return Conversation([], None, [])
    messages = [_message(turn) for turn in turns]
    trained = [
        _is_weighted(turn) and message["role"] == "assistant" and number >= context
        for number, (turn, message) in enumerate(zip(turns, messages, strict=True))
    ]
    tools = _list(record.get("tools") or [], "tools")
    tools += [
        {"type": "function", "function": f} for f in _list(record.get("functions") or [], "functions")
    ]
    return Conversation(messages, tools or None, trained)


def _turns(record: dict[str, Any]) -> tuple[list[Any], int]:
    """Return a record's turns, and how many of them are only a prompt."""
    for key in ("messages", "conversations", "conversation"):
        if key in record:
            return _list(record[key], key), 0
    if "instruction" in record and (key := "output" if "output" in record else "response") in record:
        turns = []
        for pair in _list(record.get("history") or [], "history"):
            if not isinstance(pair, list) or len(pair) != 2:
                raise ValueError("`history` must be a list of [question, reply] pairs")
            turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        parts = (_text(record.get(part, "")) for part in ("instruction", "input", "context"))
        question = {"role": "user", "content": "\n\n".join(part for part in parts if part)}
        return [*turns, question, {"role": "assistant", "content": record[key]}], 0
    if "prompt" in record and (key := "completion" if "completion" in record else "response") in record:
        prompt, reply = (
            value if isinstance(value, list) else [{"role": role, "content": value}]
            for value, role in ((record["prompt"], "user"), (record[key], "assistant"))
        )
        return prompt + reply, len(prompt)
    raise ValueError(
        f"the fields {list(record)} are no known shape of chat. Expected `messages`, `conversations`, "
        "`instruction` with `output`, or `prompt` with `completion`."
    )


def _role(turn: Any) -> str:
    if not isinstance(turn, dict):
        raise ValueError(f"a message must be an object, not {type(turn).__name__}")
    name = turn.get("role") or turn.get("from")
    if not isinstance(name, str) or (role := ROLES.get(name.lower())) is None:
        raise ValueError(f"unknown role {name!r}; expected system, user, assistant or tool")
    return role


def _message(turn: Any) -> Message:
    role, message = _role(turn), _without_nulls(turn)
    content = message.pop("value", None) if "content" not in message else message["content"]
    calls = _list(message.pop("tool_calls", []), "tool_calls")
    if "function_call" in message:
        calls.append(message.pop("function_call"))
    if role == "function_call":
        parsed = _parsed(content, "a function_call")
        role, content, calls = "assistant", "", parsed if isinstance(parsed, list) else [parsed]
    if content is None and not calls:
        raise ValueError(f"a message from {role} has no `content`")
    for key in ("from", "weight"):
        message.pop(key, None)
    message |= {"role": role, "content": "" if content is None else _text(content)}
    if thought := next((message[key] for key in _REASONING if key in message), None):
        message = {"thinking": thought, **message, "reasoning_content": thought}  # As transformers does.
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _is_weighted(turn: Message) -> bool:
    if (weight := turn.get("weight")) not in (None, 0, 1):
        raise ValueError(f"`weight` must be 0 or 1, not {weight!r}")
    return bool(weight != 0)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    if not isinstance(content, list):
        raise ValueError(f"content must be text or a list of text parts, not {type(content).__name__}")
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text"):
            raise ValueError(f"a content part has type {kind!r}, and only text can be trained on")
        texts.append(_text(part.get("text", part.get("content")) if isinstance(part, dict) else part))
    return "".join(texts)


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call must be an object with a function's `name`")
    # Arguments left as a JSON string would be quoted a second time by most templates.
    arguments = _parsed(function.get("arguments") or {}, "a tool call's `arguments`")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None


def _list(value: Any, name: str) -> list[Any]:
    if not isinstance(value := _parsed(value, f"`{name}`"), list):
        raise ValueError(f"`{name}` must be a list, not {type(value).__name__}")
    return list(value)


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def without_filler(value: Any) -> Any:
    """Remove the nulls with which Parquet pads each object to the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_filler(item) for key, item in value.items() if item is not None}
    return [without_filler(item) for item in value] if isinstance(value, list) else value
