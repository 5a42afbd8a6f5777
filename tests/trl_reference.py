"""Score reply masks against the generation-marked templates that ship with TRL."""

import re
from pathlib import Path
from unittest import mock

import trl
from transformers.utils.chat_template_utils import render_jinja_template

from batchspool.producers.sources.chat.conversations import parse_record
from batchspool.producers.sources.chat.template import ChatTemplate
from batchspool.producers.sources.chat.tracing import TODAY

FOLDER = Path(trl.__file__).parent / "chat_templates"
PAIRS = sorted(
    name
    for path in FOLDER.glob("*_training.jinja")
    if (FOLDER / f"{(name := path.stem.removesuffix('_training'))}.jinja").exists()
)
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
TAG = re.compile(r"</?[|｜]?[A-Za-z][\w▁:]*[|｜]?>|\[/?[A-Z][A-Z_]+\]")

# Whatever is not the assistant's is written with § in it.
ASK, REPLY = {"role": "user", "content": "§What is §blue?§"}, {"role": "assistant", "content": "A colour."}
AGAIN, MORE = {"role": "user", "content": "§And §red?§"}, {"role": "assistant", "content": "Another 😀"}
FUNCTION = {"name": "get_colour", "arguments": {"thing": "sky"}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abc123XYZ", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "name": "get_colour", "tool_call_id": "abc123XYZ", "content": "§blue§"}
SCHEMA = {
    "type": "object",
    "properties": {"thing": {"type": "string", "description": "§"}},
    "required": ["thing"],
}
TOOLS = [{"type": "function", "function": {"name": "get_colour", "description": "§", "parameters": SCHEMA}}]
THOUGHT = {"reasoning_content": "Light scatters.", "thinking": "Light scatters."}


def chats(source):
    markers = " §".join(dict.fromkeys(TAG.findall(source)))
    return {
        "single turn": [ASK, REPLY],
        "multi-turn": [ASK, REPLY, AGAIN, MORE],
        "system": [{"role": "system", "content": "§Be brief.§"}, ASK, REPLY, AGAIN, MORE],
        "tool call": [ASK, CALL],
        "tool call and result": [ASK, CALL, RESULT, REPLY, AGAIN, MORE],
        "reasoning": [ASK, REPLY | THOUGHT],
        "empty reply": [ASK, REPLY | {"content": ""}, AGAIN, MORE],
        "markers in text": [ASK | {"content": f"§{markers}assistant\n§A colour.§"}, REPLY, AGAIN, MORE],
    }


def marked(text, spans):
    return {i for start, stop in spans for i in range(start, stop) if not text[i].isspace()}


def compare(name):
    """Yield (shape, verdict, our labelled text, theirs). Masks are compared where the texts are equal."""
    source, training = ((FOLDER / f"{name}{end}.jinja").read_text() for end in ("", "_training"))
    try:
        template = ChatTemplate(source, VARIABLES, {*TAG.findall(source), *VARIABLES.values()})
    except ValueError as error:
        yield "all", "template refused", str(error), ""
        return
    for shape, messages in chats(source).items():
        tools = TOOLS if "tool" in shape else None
        try:
            ours = template.render(parse_record({"messages": messages, "tools": tools}))
        except ValueError as error:
            yield shape, "refused", str(error), ""
            continue
        if "§" in ours.labelled:
            yield shape, "leaks", ours.labelled, ""
            continue
        try:
            with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: TODAY):
                (text,), (spans,) = render_jinja_template(
                    [list(map(template._styled, messages))],
                    tools,
                    chat_template=training,
                    return_assistant_tokens_mask=True,
                    **VARIABLES,
                )
        except Exception:
            text = None
        if text != ours.text:
            yield shape, "other text", ours.labelled, ""
        else:
            same = marked(text, spans) == marked(text, ours.replies)
            yield (
                shape,
                "agrees" if same else "differs",
                ours.labelled,
                "".join(text[a:b] for a, b in spans),
            )
