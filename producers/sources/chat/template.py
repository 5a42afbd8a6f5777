"""Find a conversation's replies in its rendered text, with a template that has first passed some trials."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

from .conversations import Conversation
from .messages import Message, Span, Turn, with_call_ids
from .tracing import Piece, TracedTemplate


class Rendered(NamedTuple):
    text: str
    replies: list[Span]
    """The characters that carry a loss."""

    @property
    def labelled(self) -> str:
        return "".join(self.text[start:stop] for start, stop in self.replies)


def _chat(*turns: Message | tuple[str, str], tools: list[Any] | None = None) -> Conversation:
    messages = [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in turns]
    return Conversation([Turn(message, message["role"] == "assistant") for message in messages], tools)


_ASK, _REPLY = ("user", "Qz1"), ("assistant", "Rz1")
_TWO_TURNS = (_ASK, _REPLY, ("user", "Qz2"), ("assistant", "Rz2"))
_FUNCTION = {"name": "fz1", "arguments": {"kz1": "Vz1"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "a1b2c3d4e", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "name": "fz1", "tool_call_id": "a1b2c3d4e", "content": "Tz1"}
_PARAMETERS = {"type": "object", "properties": {"kz1": {"type": "string", "description": "D"}}}
_TOOLS = [{"type": "function", "function": {"name": "fz1", "description": "D", "parameters": _PARAMETERS}}]


@cache
def any_of(tokens: frozenset[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class ChatTemplate:
    """Every method raises `ValueError`, with the cause, for what the template cannot do right."""

    def __init__(self, source: str, variables: Mapping[str, Any], control_tokens: Iterable[str]) -> None:
        try:
            self._traced = TracedTemplate(source, variables)
        except Exception as error:
            line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ValueError(f"it is not valid Jinja{line}: {error}") from None
        self.control = any_of(frozenset(control_tokens))
        self.names, self.attributes = self._traced.names, self._traced.attributes
        self.source, self._eos = source, variables.get("eos_token")
        self._wants_parts = False  # Content as [{"type": "text", ...}] instead of a string.
        self._call_style: tuple[bool, bool] = (False, False)  # Arguments as a string; no content as null.
        self._headers: list[str] = []
        self._lacking_stop = self._call_stop = ""
        self._learn_turns()

    def render(self, conversation: Conversation) -> Rendered:
        """Return the text and its replies. Tool calls get ids if the template refuses those they have."""
        try:
            return self._render(conversation)
        except ValueError:
            if not any("tool_calls" in message for message in conversation.messages):
                raise
        pairs = zip(conversation.turns, with_call_ids(conversation.messages), strict=True)
        return self._render(conversation._replace(turns=[turn._replace(message=m) for turn, m in pairs]))

    def _render(self, conversation: Conversation) -> Rendered:
        messages = conversation.messages
        calls = [c["function"]["name"] for m in messages if "tool_calls" in m for c in m["tool_calls"]]
        roles = {message["role"] for message in messages}
        if calls and self._tool_call_trouble:
            raise ValueError(self._tool_call_trouble)
        if "tool" in roles and self._tool_result_trouble:
            raise ValueError(self._tool_result_trouble)
        if "system" in roles and self._system_trouble:
            raise ValueError(self._system_trouble)
        if any(message["role"] == "system" for message in messages[1:]):
            marked = [
                m | {"content": f"Sz{n}z"} if m["role"] == "system" else m for n, m in enumerate(messages)
            ]
            text = self._trace(marked, conversation.tools)[0]
            if any(m["role"] == "system" and m["content"] not in text for m in marked):
                raise ValueError("the chat template drops some of this conversation's system messages")
        text, turns = self._turns(conversation)
        if calls:
            said = "".join(text[turn.start : turn.stop] for turn in turns)
            if any(said.count(name) < calls.count(name) for name in calls):
                raise ValueError("the chat template drops some of this conversation's tool calls")
        return Rendered(text, _trained(text, turns, conversation))

    @cached_property
    def prints_tools(self) -> bool:
        return "kz1" in self._trace(_chat(_ASK, _REPLY).messages, _TOOLS)[0]

    def prompt_around(self, placeholder: str) -> str:
        """Return the text that asks the model to answer `placeholder`."""
        return self._trace(_chat(("user", placeholder)).messages, None, prompt=True)[0]

    def _learn_turns(self) -> None:
        failure = "it does not print the messages"
        for self._wants_parts in (False, True):
            try:
                text, pieces = self._trace(_chat(*_TWO_TURNS).messages, None)
                if all(content in text for _, content in _TWO_TURNS):
                    break
            except ValueError as error:
                failure = str(error)
        else:
            raise ValueError(failure)
        own = [piece for piece in pieces if piece.message["role"] == "assistant"]
        if len(own) != 2 or not all(f"Rz{n}" in text[p.start : p.stop] for n, p in enumerate(own, 1)):
            raise ValueError(
                "its turns cannot be found: it must print them in a `for` loop over `messages`"
            )

        self._learn_header(_chat(_ASK), text[own[0].start : text.index("Rz1")])

        if not text[text.index("Rz2") + 3 : own[1].stop].strip():
            # No token ends a reply, so the model stops by starting whatever comes next.
            stop = self.control.match(text[own[1].stop :].lstrip()) or self.control.match(
                text[own[0].stop :].lstrip()
            )
            if stop is None:
                raise ValueError("no special token ends a reply, so the model could never learn to stop")
            self._lacking_stop = stop[0]
        if "Qz" in self.render(_chat(*_TWO_TURNS)).labelled:
            raise ValueError("its turns cannot be found: it prints the user's text as part of a reply")
        foreign = re.search(r"<\|[^<>]*\|>", self.control.sub("", self.stop_text))
        if foreign or not self.control.search(self.stop_text):
            raise ValueError(
                f"it ends a reply with {foreign[0] if foreign else self.stop_text!r}, which is no special "
                "token of this tokenizer, so the model could never learn to stop"
            )

    def _learn_header(self, chat: Conversation, otherwise: str = "") -> None:
        """What a reply shares with the generation prompt is its header: the model is never asked for it."""
        asked = self._trace(chat.messages, chat.tools)[0]
        prompted, pieces = self._trace(chat.messages, chat.tools, prompt=True)
        prompt = prompted[pieces[-1].stop :] if pieces else prompted.removeprefix(asked)
        prompt = prompt.lstrip() or otherwise.lstrip()
        for unit in re.finditer(f"({self.control.pattern}|<[^<>]*>|\\w+|.)\\s*", prompt, re.DOTALL):
            self._headers.append(prompt[: unit.end()])
            if "\n" not in prompt[: unit.start()]:  # Past the role's line, half a match means nothing.
                self._headers += [prompt[:end] for end in range(unit.end(1), unit.end())]
        self._headers.sort(key=len, reverse=True)

    @cached_property
    def stop_text(self) -> str:
        """What follows the last word of a reply."""
        return self.render(_chat(_ASK, _REPLY)).labelled.partition("Rz1")[2].strip()

    @cached_property
    def _system_trouble(self) -> str | None:
        return self._context_trouble(_chat(("system", "Sz1"), _ASK, _REPLY), "Sz1", "system prompts")

    @cached_property
    def _tool_result_trouble(self) -> str | None:
        chat = _chat(_ASK, _CALL, _RESULT, _REPLY, tools=_TOOLS)
        trouble = self._tool_call_trouble or self._context_trouble(chat, "Tz1", "tool results")
        if not trouble:
            self._learn_header(_chat(_ASK, _CALL, _RESULT, tools=_TOOLS))
        return trouble

    def _context_trouble(self, chat: Conversation, mark: str, what: str) -> str | None:
        text, turns = self._turns(chat)
        if mark not in text:
            return f"the chat template drops {what}"
        if any(mark in text[turn.start : turn.stop] for turn in turns):
            return f"the chat template prints {what} as part of a reply"
        return None

    @cached_property
    def _tool_call_trouble(self) -> str | None:
        troubles = []
        for self._call_style in product((False, True), repeat=2):  # type: ignore[assignment]
            try:
                text, turns = self._turns(_chat(_ASK, _CALL, tools=_TOOLS))
            except ValueError as error:
                troubles.append(str(error))
                continue
            said = "".join(text[turn.start : turn.stop] for turn in turns)
            if "fz1" in said and "Vz1" in said and "{'kz1'" not in said:
                last = list(self.control.finditer(said))[-1:]
                self._call_stop = last[0][0] if last and last[0].end() == len(said) else ""
                if self._lacking_stop:  # A call is ended by whatever starts its result.
                    text, (turn, *_) = self._turns(_chat(_ASK, _CALL, _RESULT, tools=_TOOLS))
                    self._call_stop = self.control.findall(text, turn.start, turn.stop)[-1]
                return None
            troubles.append("the chat template drops tool calls")
        self._call_style = (False, False)
        return troubles[0]

    def _trace(
        self, messages: list[Message], tools: Any, *, prompt: bool = False
    ) -> tuple[str, list[Piece]]:
        styled = [self._styled(message) for message in messages]
        try:
            text, pieces = self._traced.render(styled, tools, prompt=prompt)
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template failed: {error}") from None
        originals = {id(new): old for new, old in zip(styled, messages, strict=True) if new is not old}
        if originals:
            pieces = [
                piece._replace(message=originals.get(id(piece.message), piece.message)) for piece in pieces
            ]
        return text, pieces

    def _styled(self, message: Message) -> Message:
        """Return a message in the form that this template expects."""
        if self._wants_parts:
            message = {**message, "content": [{"type": "text", "text": message["content"]}]}
        as_string, null_content = self._call_style
        if "tool_calls" in message and null_content:
            message = {**message, "content": message["content"] or None}
        if "tool_calls" in message and as_string:
            message = {**message, "tool_calls": list(map(_with_string_arguments, message["tool_calls"]))}
        return message

    def _turns(self, conversation: Conversation) -> tuple[str, list[Piece]]:
        """Return the text, and the part of it that the assistant has to produce."""
        text, pieces = self._trace(conversation.messages, conversation.tools)
        turns = []
        for start, stop, message in pieces:
            if message["role"] != "assistant":
                continue
            piece = text[start:stop].lstrip()
            header = next((header for header in self._headers if piece.startswith(header)), "")
            content = message.get("content")
            if isinstance(content, str) and (said := content.strip()) and said not in piece[len(header) :]:
                header = header[: piece.find(said)] if said in piece else header  # It begins like one.
            start = stop - len(piece) + len(header)
            stop = max(start, stop - len(piece) + len(piece.rstrip()))
            if self._lacking_stop:
                if not text[stop:].strip():
                    text += ("tool_calls" in message and self._call_stop) or self._lacking_stop
                following = self.control.match(text, len(text) - len(text[stop:].lstrip()))
                stop = following.end() if following else stop
            elif "tool_calls" in message and self._call_stop and text.startswith(self._call_stop, stop):
                stop += 0 if text.endswith(self._call_stop, 0, stop) else len(self._call_stop)
            if len(text) - stop < 64 and text[stop:].strip() == self._eos:  # It closes the whole chat.
                stop = len(text.rstrip())
            turns.append(Piece(start, stop, message))
        return text, turns


def _trained(text: str, pieces: list[Piece], conversation: Conversation) -> list[Span]:
    """Return the characters of the replies in `pieces` that are to carry a loss."""
    replies = {id(turn.message): turn for turn in conversation.turns if turn.message["role"] == "assistant"}
    if all(turn.trained and not turn.masked for turn in replies.values()):
        return [(piece.start, piece.stop) for piece in pieces if piece.stop > piece.start]
    seen = list(dict.fromkeys(id(piece.message) for piece in pieces))
    if not set(seen) <= replies.keys():  # The template has rebuilt the messages; go by their order.
        if len(seen) != len(replies):
            raise ValueError("the chat template merges replies of which only some are to be trained on")
        replies = dict(zip(seen, replies.values(), strict=True))
    spans = []
    for start, stop, message in pieces:
        if (turn := replies[id(message)]).trained:
            spans += unmasked(text, start, stop, turn) if turn.masked else [(start, stop)]
    return [(start, stop) for start, stop in spans if stop > start]


def unmasked(text: str, start: int, stop: int, turn: Turn) -> list[Span]:
    """Return what is left of a reply at `text[start:stop]`. Its end is masked if its last words are."""
    content = turn.message["content"]
    if text.count(said := content.strip(), start, stop) != 1:
        raise ValueError("the chat template rewrites a reply of which only a part is to be trained on")
    offset = text.index(said, start, stop) - (len(content) - len(content.lstrip()))
    edges = [start, *(min(max(offset + edge, start), stop) for span in turn.masked for edge in span), stop]
    if turn.masked[-1][1] == len(content) and "tool_calls" not in turn.message:
        edges[-2] = stop
    return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if b > a]


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
