"""From a conversation to its text: choose a template, and see that it prints all that the chat says."""

import json
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ....common.config import suggest
from ....common.errors import ConfigError
from .conversations import Conversation
from .fields import FieldError
from .settings import ChatSettings
from .template import ChatTemplate, Rendered, any_of, unmasked

_PLACEHOLDER = "Qz0"
_RESERVED = ("messages", "tools", "add_generation_prompt")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ADVICE = "Set chat_template to a UTF-8 Jinja file, or use the tokenizer of an instruction-tuned model."


class Renderer:
    """Renders chats with a transformers tokenizer's templates, or as plain text if it has none.

    `counts` gains one for each chat that the report has a remark on.
    """

    def __init__(self, tokenizer: Any, settings: ChatSettings, counts: Counter[str]) -> None:
        self._settings, self._counts = settings, counts
        self.special = {key: str(token) for key, token in tokenizer.special_tokens_map.items()}
        self._variables = tokenizer.special_tokens_map | settings.template_arguments
        self._control_tokens = frozenset(token.content for token in tokenizer.added_tokens_decoder.values())
        self._control = any_of(self._control_tokens)
        self._sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
        self._start = self.special.get("bos_token", "") * _adds_bos(tokenizer)
        self._template = lru_cache(maxsize=256)(self._load)
        path, sources = settings.chat_template, tokenizer.chat_template
        self._name = str(path or f"of {settings.tokenizer}")
        try:
            sources = path.read_text(encoding="utf-8-sig") if path else sources
            self._sources = sources if isinstance(sources, dict) else {"default": sources}
            if (path or sources) and not self._sources.get("default"):
                raise ValueError("it is empty" if path else "there is no default one")
            usable = [
                self._template(key, "{}") for key in ("default", "tool_use") if self._sources.get(key)
            ]
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot use the chat template {self._name}: {error}. {_ADVICE}") from None
        self._default = usable[0] if usable else None
        self.attributes = {name for template in usable for name in template.attributes}
        """The fields that the templates read."""
        names = {name for template in usable for name in template.names}
        for name in settings.template_arguments:
            if name not in names or name in _RESERVED:
                hint = suggest(name, sorted(names - set(_RESERVED)))
                raise ConfigError(
                    f"template_arguments has {name!r}, which is no argument of the chat template "
                    f"{self._name}. {hint if hint.endswith('?') else 'Remove it.'}"
                )

    def _load(self, key: str, arguments: str) -> ChatTemplate:
        """A template's headers and end tokens may depend on its arguments, so each set is tried anew."""
        return ChatTemplate(
            self._sources[key], self._variables | json.loads(arguments), self._control_tokens
        )

    def prompting(self) -> tuple[str | None, list[str], list[str]]:
        """Return the template, the texts around a question, and the tokens that end an answer."""
        eos = [self.special["eos_token"]] if "eos_token" in self.special else []
        if (template := self._default) is None:
            return None, [self._start, ""], eos
        stops = dict.fromkeys([*self._control.findall(template.stop_text), *eos])
        return template.source, template.prompt_around(_PLACEHOLDER).split(_PLACEHOLDER), list(stops)

    def render(self, chat: Conversation) -> Rendered:
        """Render a chat that has a reply to train on. Raises `ValueError` if that cannot be done right."""
        is_typed = self._spells_control_token(chat)
        if is_typed and self._sanitizes:
            raise ValueError(
                "this chat spells a control token, which this tokenizer would encode as text "
                "(sanitize_control_tokens)"
            )
        if self._default is None or chat.is_plain:
            rendered, template = self._as_plain_text(chat), None
        else:
            key = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
            template = self._template(
                key, json.dumps(chat.arguments, default=str) if chat.arguments else "{}"
            )
            rendered = _ending_in_a_reply(template, chat)
        unprinted, lacks_earlier_reasoning = _unprinted(template, chat, rendered.text)
        if unprinted and not self._settings.allow_unprinted:
            raise FieldError(
                f"the chat template does not print {unprinted}. Set chat_template to a Jinja file that "
                "does or, to train without, allow_unprinted = true."
            )
        self._counts["partly_printed"] += bool(unprinted)
        self._counts["earlier_reasoning"] += lacks_earlier_reasoning
        self._counts["typed_control_tokens"] += is_typed
        return rendered

    def _spells_control_token(self, chat: Conversation) -> bool:
        values = [value for turn in chat.turns for key, value in turn.message.items() if key != "role"]
        return any(self._control.search(str(v)) for v in [*values, chat.tools, chat.arguments] if v)

    def _as_plain_text(self, chat: Conversation) -> Rendered:
        """A base model reads the prompt, the completion and the end token, with nothing between them."""
        if not chat.is_completion or "eos_token" not in self.special:
            lack = (
                "nor an end token" if chat.is_completion else "and this is no plain prompt and completion"
            )
            raise ConfigError(
                f"cannot use the chat template {self._name}: there is none, {lack}. {_ADVICE}"
            )
        (prompt, _, _), reply = chat.turns
        head, end = self._start + prompt["content"].removeprefix(self._start), self.special["eos_token"]
        text = head + reply.message["content"].removesuffix(end) + end
        whole = (len(head), len(text))
        return Rendered(text, unmasked(text, *whole, reply) if reply.masked else [whole])


def _adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer.backend_tokenizer.encode("").ids[:1] == [tokenizer.bos_token_id])


def _ending_in_a_reply(template: ChatTemplate, chat: Conversation) -> Rendered:
    """Cut the turns after the last trained reply, if with them the template would not print it whole."""
    if chat.turns[-1].trained:
        return template.render(chat)
    with suppress(ValueError):
        if not _unprinted(template, chat, (whole := template.render(chat)).text)[0]:
            return whole
    return template.render(chat.up_to_last_trained())


def _unprinted(template: ChatTemplate | None, chat: Conversation, text: str) -> tuple[str | None, bool]:
    """Return what `text` lacks of a chat, and whether it lacks the reasoning of an earlier reply.

    Templates of reasoning models leave the latter out by design, as their models never see it.
    """

    def lacks(words: str) -> bool:
        return words.strip() not in text and "".join(words.split()) not in "".join(text.split())

    if chat.tools and not (template and template.prints_tools):
        return "the tools' definitions", False
    for name, value in (chat.arguments or {}).items():
        # A switch that a template does not have, such as enable_thinking, takes no text away.
        is_read = template and name in template.names and name not in _RESERVED
        if not is_read and value and not isinstance(value, bool):
            return f"the argument `{name}`", False
    replies, earlier = [turn.message for turn in chat.turns if turn.trained], False
    for message in replies:
        if message["content"].strip() in text and "reasoning_content" not in message:
            continue
        *inline, answer = _TAG.split(message["content"])
        if lacks(answer):
            return "the words beside a tool call" if "tool_calls" in message else "all of a reply", False
        if any(map(lacks, [*inline, message.get("reasoning_content", "")])):
            if message is replies[-1]:
                return "the last reply's reasoning", earlier
            earlier = True
    return None, earlier
