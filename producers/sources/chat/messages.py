"""Turn the messages, content parts and tool calls of many trainers and APIs into OpenAI's."""

import json
from typing import Any, NamedTuple

from ....common.format.stream import digest
from .fields import MESSAGE_FIELDS, FieldError, Fields, as_list, parsed, take_weights, without_nulls

Message = dict[str, Any]
Span = tuple[int, int]

ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "observations", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
    "function_call": "function_call",
    "tool_call": "tool_call",
}
_SPEAKERS = {name: role for name, role in ROLES.items() if not role.endswith("_call")}
_PAIR = {
    "system": ("system",),
    "user": ("human", "user", "input", "instruction", "prompt", "question", "query"),
    "assistant": ("assistant", "gpt", "bot", "output", "completion", "response", "answer"),
}
_TEXT = ("content", "value", "text")
_ARGUMENTS = ("arguments", "args", "parameters", "input")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_REPLY_WEIGHTS = ("weight", "loss", "loss_scale")
"""The trainers that use these read them on replies alone. The others can ask for a loss on any turn."""


class Turn(NamedTuple):
    message: Message
    trained: bool
    """It is a reply that should carry a loss."""
    masked: tuple[Span, ...] = ()
    """The characters of its content that should not."""


def read_turns(items: list[Any], fields: Fields) -> list[Turn]:
    """Read a list of messages, or of pairs such as `{"human": ..., "assistant": ...}`."""
    turns: list[Turn] = []
    for item in items:
        if not isinstance(item, dict):
            raise ValueError(f"a message must be an object, not {type(item).__name__}")
        name, content = item.get("role") or item.get("from"), item.get("content", item.get("value"))
        if len(item) == 2 and type(content) is type(name) is str and (role := _SPEAKERS.get(name)):
            turns.append(
                Turn({"role": role, "content": content}, role == "assistant")
            )  # As nearly all are.
            continue
        rest = fields.given(item)
        mapped = fields.take_mapped(rest, MESSAGE_FIELDS)
        fields.settle({name: rest[name] for name in mapped if name in rest}, "a message")
        rest |= mapped
        if "role" in rest or "from" in rest or not any(name in rest for name in _PAIR["user"]):
            _add_message(turns, rest, fields)
            continue
        pair = {role: _take(rest, names) for role, names in _PAIR.items()}
        said = [{"role": role, "content": text} for role, text in pair.items() if text or role != "system"]
        turns += read_turns([*said[:-1], said[-1] | rest], fields)
    return turns


def _take(rest: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Move the first of `names` out of `rest`, with any copy of it under another of them."""
    value = next((rest[name] for name in names if name in rest), None)
    for name in names:
        if name in rest and rest[name] == value:
            del rest[name]
    return value


def _add_message(turns: list[Turn], rest: dict[str, Any], fields: Fields) -> None:
    name = _take(rest, ("role", "from"))
    if not isinstance(name, str) or (given_role := ROLES.get(name.lower().replace("-", "_"))) is None:
        raise ValueError(f"unknown role {name!r}; expected system, user, assistant or tool")
    role, weights, content = given_role, take_weights(rest), _take(rest, _TEXT)
    content = content or rest.pop("refusal", content)
    calls = as_list(rest.pop("tool_calls", []), "tool_calls")
    calls += [rest.pop("function_call")] if "function_call" in rest else []
    if role in ("function_call", "tool_call"):
        found = parsed(content, f"a {role}")
        role, content, calls = "assistant", "", calls + (found if isinstance(found, list) else [found])
    thought = _take(rest, _REASONING)
    parts = _Parts(content, fields)
    calls += parts.calls
    if content is None and not calls:
        raise ValueError(f"a message from {role} has no `content`")
    if (details := _take(rest, ("train_detail", "training_detail"))) is not None:
        parts.train_only(as_list(details, "train_detail"))
    if role != "assistant":
        if parts.asks_for_loss or any(on for key, on in weights.items() if key not in _REPLY_WEIGHTS):
            raise FieldError(f"a message from {role} asks for a loss, and only replies are trained on")
        if calls or thought or parts.thought:
            raise ValueError(f"a message from {role} has tool calls or reasoning, as only a reply can")
    read = ("name", "tool_call_id")
    fields.settle(
        {k: v for k, v in rest.items() if k not in read and k not in fields.template_names}, "a message"
    )

    turns += [Turn(result, False) for result in parts.results]
    if parts.results and not parts.text and not calls:
        return
    message = {"role": role, "content": parts.text, **rest}
    if thought := (text_of(thought, fields) if thought else "") + parts.thought:
        message |= {"thinking": thought, "reasoning_content": thought}  # As transformers does.
    if calls:
        message["tool_calls"] = [_tool_call(call, fields) for call in calls]
    masked = parts.masked()
    is_silent = masked == ((0, len(parts.text)),) and not calls
    trained = role == "assistant" and all(weights.values()) and not is_silent
    last = turns[-1] if turns else Turn({"role": ""}, False)
    if (
        given_role == "tool_call"
        and calls
        and last.message["role"] == "assistant"
        and last.trained == trained
    ):
        # ms-swift gives each call of one turn a message of its own.
        last.message["tool_calls"] = [*last.message.get("tool_calls", []), *message["tool_calls"]]
    else:
        turns.append(Turn(message, trained, masked if trained else ()))


class _Parts:
    """A message's content, which may be a list of parts: text, reasoning, tool calls and their results."""

    def __init__(self, content: Any, fields: Fields) -> None:
        self.text = self.thought = ""
        self.calls: list[Any] = []
        self.results: list[Message] = []
        self.asks_for_loss = False
        self._masked: list[Span] = []
        if isinstance(content, str | int | float) and not isinstance(content, bool):
            self.text = str(content)
        elif isinstance(content, list):
            if sum(not isinstance(part, dict) for part in content) > 1:
                raise ValueError(
                    "a list of texts stands where one is expected, and could be its pieces or alternatives "
                    "to each other. Join them, or keep one"
                )
            for part in content:
                self._add(fields.given(part) if isinstance(part, dict) else {"text": part}, fields)
        elif content is not None:
            raise ValueError(f"content must be text or a list of parts, not {type(content).__name__}")

    def _add(self, part: dict[str, Any], fields: Fields) -> None:
        kind = part.pop("type", "text")
        if kind in ("text", "input_text", "output_text", "refusal"):
            weights, start = take_weights(part), len(self.text)
            self.text += text_of(_take(part, (*_TEXT, "refusal")), fields)
            self._masked += [] if all(weights.values()) else [(start, len(self.text))]
            self.asks_for_loss |= any(weights.values())
        elif kind in ("thinking", "reasoning"):
            self.thought += text_of(_take(part, (*_REASONING, *_TEXT)), fields)
        elif kind in ("tool_use", "tool_call"):
            self.calls.append(parsed(part.pop("value"), "a tool call") if "value" in part else part.copy())
            part = part if self.calls[-1] != part else {}
        elif kind == "tool_result":
            identity = {"tool_call_id": part.pop("tool_use_id")} if "tool_use_id" in part else {}
            content = text_of(_take(part, _TEXT) or "", fields)
            self.results.append({"role": "tool", "content": content, **identity})
        else:
            raise ValueError(f"a content part has type {kind!r}, and only text can be trained on")
        fields.settle(part, "a content part")

    def train_only(self, details: list[Any]) -> None:
        """Follow Axolotl's ranges, which include their end. What none of them covers is masked."""
        try:
            wanted = sorted(
                (int(d["begin_offset"]), int(d["end_offset"]) + 1) for d in details if d["train"]
            )
            if any(
                d["train"] not in (0, 1) or not 0 <= d["begin_offset"] <= d["end_offset"] for d in details
            ):
                raise TypeError
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ValueError(
                "`train_detail` needs begin_offset <= end_offset, and train true or false"
            ) from None
        self.asks_for_loss |= bool(wanted)
        position = 0
        for start, stop in [*wanted, (len(self.text), 0)]:
            self._masked.append((position, min(start, len(self.text))))
            position = max(position, stop)

    def masked(self) -> tuple[Span, ...]:
        """Return the characters with no loss, as spans that do not touch."""
        spans: list[Span] = []
        for start, stop in sorted(span for span in self._masked if span[0] < span[1]):
            if spans and start <= spans[-1][1]:
                spans[-1] = (spans[-1][0], max(stop, spans[-1][1]))
            else:
                spans.append((start, stop))
        return tuple(spans)


def text_of(content: Any, fields: Fields) -> str:
    """Return content that must be nothing but text."""
    if isinstance(content, str):
        return content
    parts = _Parts(content, fields)
    if content is None or parts.calls or parts.results or parts.thought or parts.masked():
        raise ValueError(f"expected plain text, not {json.dumps(content, default=str)[:80]}")
    return parts.text


def _tool_call(call: Any, fields: Fields) -> dict[str, Any]:
    outer = without_nulls(call) if isinstance(call, dict) else {}
    function = outer.pop("function", None) or outer
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call must be an object with a function's `name`")
    rest = outer | without_nulls(function)
    name, given = rest.pop("name"), _take(rest, _ARGUMENTS)
    identity = {"id": outer["id"]} if outer.get("id") else {}
    rest = {key: value for key, value in rest.items() if key not in ("id", "type", "index")}
    if given is None and rest:
        raise ValueError(f"a tool call has {sorted(rest)} but no `arguments`")
    fields.settle(rest, "a tool call")
    # Arguments left as a JSON string would be quoted a second time by most templates.
    arguments = parsed(given or {}, "a tool call's `arguments`")
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tool(tool: Any) -> dict[str, Any]:
    """Return a tool's definition as `{"type": "function", "function": ...}`, which templates expect."""
    if not isinstance(tool := parsed(tool, "a tool"), dict):
        raise ValueError(f"a tool must be an object, not {type(tool).__name__}")
    if "function" in tool or "name" not in tool:
        return tool
    function = {
        "parameters" if key == "input_schema" else key: v for key, v in tool.items() if key != "type"
    }
    return {"type": "function", "function": function}


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give each call and its result an id of nine letters and digits, which depends on the chat alone."""
    changed: list[Message] = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                call | {"id": digest(str([messages[: number + 1], n]))[:9]}
                for n, call in enumerate(message["tool_calls"])
            ]
            unanswered = [
                (old.get("id"), new) for old, new in zip(message["tool_calls"], calls, strict=True)
            ]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            old_ids, own = [old for old, _ in unanswered], message.get("tool_call_id")
            _, call = unanswered.pop(old_ids.index(own) if own in old_ids else 0)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        changed.append(message)
    return changed
