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


_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_REPLY = ("output", "completion", "response")
_ARGUMENTS = ("arguments", "args", "parameters", "input")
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
    given_keys, record = record.keys(), _without_nulls(record)
    if media := [key for key in _MEDIA if record.get(key)]:
        raise ValueError(f"it has `{media[0]}`, and only text can be trained on")
    turns, context = _turns(record, given_keys - record.keys())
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


def _turns(record: dict[str, Any], null_keys: set[str]) -> tuple[list[Any], int]:
    """Return a record's turns, and how many of them are only a prompt."""
    reply = next((record[key] for key in _REPLY if key in record), None)
    is_turns = isinstance(reply, list) and all(
        isinstance(turn, dict) and "type" not in turn for turn in reply
    )
    answer = reply if is_turns else [{"role": "assistant", "content": reply}]
    assert isinstance(answer, list)
    for key in ("messages", "conversations", "conversation"):
        if key in record:
            turns = _list(record[key], key)
            unanswered = reply is not None and turns and _role(turns[-1]) != "assistant"
            return turns + answer if unanswered else turns, 0
    if reply is not None and isinstance(record.get("prompt"), list):
        return record["prompt"] + answer, len(record["prompt"])
    if reply is not None and (key := "instruction" if "instruction" in record else "prompt") in record:
        turns = []
        for pair in _list(record.get("history") or [], "history"):
            if not isinstance(pair, list) or len(pair) != 2:
                raise ValueError("`history` must be a list of [question, reply] pairs")
            turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        parts = (_text(record.get(part, "")) for part in (key, "input", "context"))
        question = {"role": "user", "content": "\n\n".join(part for part in parts if part)}
        return [*turns, question, *answer], len(turns) if key == "prompt" else 0
    nulls = f" (and {sorted(null_keys)}, which are null)" if null_keys else ""
    raise ValueError(
        f"the fields {list(record)}{nulls} are no known shape of chat. Expected `messages`, "
        "`conversations`, `instruction` with `output`, or `prompt` with `completion`."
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
    content = content or message.get("refusal", content)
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
    for key in ("weight", "loss", "train"):
        if turn.get(key) not in (None, 0, 1):
            raise ValueError(f"`{key}` must be 0 or 1, not {turn[key]!r}")
        if turn.get(key) == 0:
            return False
    return True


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
    given = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), None)
    if given is None and (others := _without_nulls(function).keys() - {"name", "id", "type", "index"}):
        raise ValueError(f"a tool call has {sorted(others)} but no `arguments`")
    arguments = _parsed(given or {}, "a tool call's `arguments`")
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
    """NaN, which differs from itself, is how an empty cell comes out of pandas."""
    return {key: value for key, value in mapping.items() if value is not None and value == value}


def without_filler(value: Any) -> Any:
    """Remove the nulls with which Parquet pads each object to the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_filler(item) for key, item in value.items() if item is not None}
    return [without_filler(item) for item in value] if isinstance(value, list) else value
