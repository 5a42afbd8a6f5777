"""Preference pairs: the record shapes of TRL, LLaMA-Factory, ms-swift and OpenAI, and their tokens.

A record is divided into two ordinary chat records, so every rule for chats holds for both. A pair is stored
as one document of two lines, which keeps it in one split and in one row.
"""

import json
import os
from contextlib import suppress
from copy import copy
from typing import Any

from .conversations import Conversation, parse_record
from .fields import PAIR_FIELDS, RECORD_FIELDS, FieldError, Fields, as_list
from .messages import Turn, read_turns
from .prepare import ChatRecipe, Encoded

_REPLY, _WHOLE = "the reply", "the conversation"
"""Where a side's record has its part of the pair."""


def parse_pair(raw: Any, fields: Fields | None = None) -> tuple[Conversation, Conversation]:
    """Return the chosen and the rejected conversation, each with a loss on its final reply alone."""
    if not isinstance(raw, dict):
        raise ValueError(f"expected an object, not {type(raw).__name__}")
    fields = fields or Fields()
    rest = fields.given(raw, is_record=True)
    if isinstance(rest.get("input"), dict) and "messages" in rest["input"]:  # OpenAI's.
        rest |= fields.given(rest.pop("input"), is_record=True)
    chosen, rejected = (_take(rest, fields, side, names) for side, names in PAIR_FIELDS.items())
    messages = _take(rest, fields, "messages", RECORD_FIELDS["messages"])
    messages = None if messages is None else as_list(messages, "messages")
    if chosen is None and messages and _role(messages[-1], fields) == "assistant":  # ms-swift's.
        chosen = messages
    elif chosen is None:
        chosen = _take(rest, fields, "completion", RECORD_FIELDS["completion"])
    if chosen is None or rejected is None:
        names = {name for side, own in PAIR_FIELDS.items() for name in (*own, fields.mapped.get(side))}
        is_null = any(raw[name] is None or raw[name] != raw[name] for name in names & raw.keys())
        raise (ValueError if is_null else FieldError)(
            f"it has no {'chosen' if chosen is None else 'rejected'} reply, among the fields {list(raw)}. "
            'Give other names as in columns = { chosen = "good", rejected = "bad" }.'
        )
    prompts = {str(fields.mapped.get("prompt", "prompt")), *RECORD_FIELDS["prompt"]}
    has_prompt = messages or prompts & rest.keys()
    chosen, rejected = _unless_json(chosen), _unless_json(rejected)
    if not has_prompt and isinstance(chosen, str) and isinstance(rejected, str):
        if nulls := {*prompts, *RECORD_FIELDS["messages"]} & raw.keys() - fields.ignored:
            raise ValueError(f"its `{min(nulls)}` is empty")
        fields.settle(rest, "the record")
        return _plain_pair(chosen, rejected)
    if _is_whole(chosen, fields) and not _is_whole(rejected, fields):
        asked = max(n for n, message in enumerate(chosen) if _role(message, fields) != "assistant")
        rejected = [*chosen[: asked + 1], *_as_messages(rejected)]
    if messages in (chosen, rejected):
        messages = None
    return _final_replies(*(_side(rest, messages, side, fields) for side in (chosen, rejected)))


def _take(rest: dict[str, Any], fields: Fields, ours: str, names: tuple[str, ...]) -> Any:
    found = [name for name in ([fields.mapped[ours]] if ours in fields.mapped else names) if name in rest]
    return rest.pop(min(found, key=lambda name: not rest[name])) if found else None


def _unless_json(side: Any) -> Any:
    """Return the messages that a side spells, as it does in CSV."""
    with suppress(ValueError, RecursionError):
        value = json.loads(side) if isinstance(side, str) and side.startswith(("[", "{")) else None
        messages = value if isinstance(value, list) else [value]
        if messages and all(
            isinstance(m, dict) and ("role" in m or {"from", "value"} <= m.keys()) for m in messages
        ):
            return messages
    return side


def _role(message: Any, fields: Fields) -> str:
    return str(read_turns([message], fields)[0].message["role"])


def _as_messages(reply: Any) -> list[Any]:
    items = reply if isinstance(reply, list) else [reply]
    is_text = not all(isinstance(item, dict) and "type" not in item for item in items)
    return [{"role": "assistant", "content": reply}] if is_text else items


def _is_whole(side: Any, fields: Fields) -> bool:
    """Say whether a side is a conversation that holds its own prompt."""
    return (
        isinstance(side, list)
        and len(side) > 1
        and _role(_as_messages(side)[0], fields) in ("system", "user")
    )


def _side(rest: dict[str, Any], messages: Any, side: Any, fields: Fields) -> Conversation:
    own = copy(fields)
    own.mapped = fields.mapped | {"messages": _WHOLE, "completion": _REPLY}
    if not _is_whole(side, fields):
        if messages and _role(messages[-1], fields) == "assistant":
            raise ValueError("its `messages` should be the prompt, but it ends in a reply already")
        given = {_WHOLE: [*messages, *_as_messages(side)]} if messages else {_REPLY: side}
        return parse_record(rest | given, own)
    if messages and side[: len(messages)] != messages:
        raise ValueError("its `messages` are not the start of both conversations")
    is_repeat = [name for name, v in rest.items() if isinstance(v, list) and v and side[: len(v)] == v]
    return parse_record({k: v for k, v in rest.items() if k not in is_repeat} | {_WHOLE: side}, own)


def _final_replies(chosen: Conversation, rejected: Conversation) -> tuple[Conversation, Conversation]:
    """A final reply may have several turns, as when it calls a tool, but the user has none within it."""
    one, other = chosen.messages, rejected.messages
    shared = next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))
    shared = min(shared, len(one) - 1, len(other) - 1)
    if shared < 1 or any(m["role"] in ("system", "user") for m in (*one[shared:], *other[shared:])):
        raise ValueError(
            "the chosen and the rejected side must have the same prompt, and each must end in a reply"
        )

    def scored(chat: Conversation) -> Conversation:
        context = [Turn(turn.message, False) for turn in chat.turns[:shared]]
        return chat._replace(turns=context + chat.turns[shared:])

    return scored(chosen), scored(rejected)


def _plain_pair(chosen: str, rejected: str) -> tuple[Conversation, Conversation]:
    """Two texts that begin alike have been through a template already. The prompt is their shared words."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    if (length := len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)] or shared)) == 0:
        raise ValueError("it has no prompt, and its two texts do not begin alike")

    def conversation(text: str) -> Conversation:
        prompt, reply = (
            {"role": "user", "content": text[:length]},
            {"role": "assistant", "content": text[length:]},
        )
        return Conversation([Turn(prompt, False), Turn(reply, True)], is_completion=True, is_plain=True)

    return conversation(chosen), conversation(rejected)


class PairRecipe(ChatRecipe):
    has_sides = True

    def _conversations(self, record: Any) -> tuple[Conversation, ...]:
        pair = parse_pair(record, self._fields)
        if pair[0].messages == pair[1].messages:
            self._counts["same_replies"] += 1
            return ()
        return pair

    def _fitted(self, sides: list[Encoded], size: int) -> list[Encoded]:
        """Each side may have half of the row, and whatever the other does not need."""
        lengths = [len(side.ids) for side in sides]
        rooms = [max(size // 2, size - other) for other in reversed(lengths)]
        one, other = (side.cut_to(room) for side, room in zip(sides, rooms, strict=True))
        shortest = min(len(one.ids), len(other.ids))
        is_lost = sum(lengths) > size and (one.ids[:shortest] == other.ids[:shortest]).all()
        return [] if is_lost else [one, other]
