"""Render a chat template once, and learn which message produced each piece of the text.

Silent calls are added to the template's syntax tree, at each turn of a `for` loop and after it. They
note how much text has been produced so far. Nothing is searched for in the text, so nothing that a user
typed can move a boundary.
"""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

TODAY = datetime(2025, 1, 1)
"""What a template is told the date is. The real one would change the data from day to day."""

Message = Mapping[str, Any]


class Piece(NamedTuple):
    start: int
    stop: int
    message: Message
    """One of those that were given, or one that the template built from them."""


class _IgnoreGeneration(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _AddCalls(NodeTransformer):
    """The calls are filters, which the sandbox does not slow down."""

    def __init__(self) -> None:
        self._depth = 0

    def _call(self, name: str, target: nodes.Node | None = None) -> nodes.Node:
        if isinstance(target, nodes.Tuple):
            target = target.items[-1]
        value = nodes.Name(target.name, "load") if isinstance(target, nodes.Name) else nodes.Const(None)
        tracer = nodes.Name("_tracer", "load")
        return nodes.ExprStmt(nodes.Filter(tracer, name, [nodes.Const(self._depth), value], [], None, None))

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self._depth += 1
        self.generic_visit(node)
        node.body.insert(0, self._call("_turn", node.target))
        after = self._call("_leave")
        self._depth -= 1
        return [node, after]

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        looks_up = (
            self._depth and isinstance(node.node, nodes.Getitem) and isinstance(node.target, nodes.Name)
        )
        return [node, self._call("_adopt", node.target)] if looks_up else [node]

    def _leave_alone(self, node: nodes.Node) -> nodes.Node:
        """Text made in here is collected first and printed later, so its place is not known."""
        return node

    visit_Macro = visit_CallBlock = visit_AssignBlock = visit_FilterBlock = _leave_alone


class _Tracer:
    def __init__(self) -> None:
        self.written = 0
        self.pieces: list[Piece] = []
        self._since = 0
        self._loops: list[Message | None] = []  # The message of each loop's current turn, if any.
        self._owner: Message | None = None

    def turn(self, depth: int, item: Any) -> None:
        self._loops[depth - 1 :] = [item if isinstance(item, dict) and "role" in item else None]
        self._hand_over()

    def adopt(self, depth: int, item: Any) -> None:
        """A loop over indexes belongs to the first message that it looks up."""
        if len(self._loops) == depth and self._loops[-1] is None:
            self.turn(depth, item)

    def leave(self, depth: int, item: None) -> None:
        del self._loops[depth - 1 :]
        self._hand_over()

    def _hand_over(self) -> None:
        owner, pieces = self._owner, self.pieces
        if owner is not None and self.written > self._since:
            continues = pieces and pieces[-1].message is owner and pieces[-1].stop == self._since
            pieces.append(Piece(pieces.pop().start if continues else self._since, self.written, owner))
        self._since, self._owner = self.written, None
        for message in self._loops:
            self._owner = message or self._owner


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@cache
def _compiled(source: str) -> tuple[Template, frozenset[str], frozenset[str]]:
    """Return a template with its calls added, the variables that it names, and the attributes."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_IgnoreGeneration, loopcontrols]
    )
    filters: dict[str, Any] = environment.filters
    filters |= {"tojson": _to_json, "_turn": _Tracer.turn, "_adopt": _Tracer.adopt, "_leave": _Tracer.leave}
    parsed = environment.parse(source)
    names = {node.name for node in parsed.find_all(nodes.Name)}
    attributes = {node.attr for node in parsed.find_all(nodes.Getattr)}
    keys = [node.arg for node in parsed.find_all(nodes.Getitem)]
    keys += [
        argument for node in parsed.find_all(nodes.Call) for argument in node.args[:1]
    ]  # `.get("key")`
    attributes |= {str(key.value) for key in keys if isinstance(key, nodes.Const)}
    tree = _AddCalls().visit(parsed)
    tree.set_lineno(1).set_environment(environment)
    return environment.from_string(tree), frozenset(names), frozenset(attributes)


class TracedTemplate:
    """Renders as transformers' `apply_chat_template` does, in a sandbox."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self._template, self.names, self.attributes = _compiled(source)
        functions = {"raise_exception": _raise, "strftime_now": TODAY.strftime}
        self._variables = {
            **self._template.environment.globals,
            **functions,
            "documents": None,
            **variables,
        }

    def render(
        self, messages: list[Any], tools: Any = None, *, prompt: bool = False
    ) -> tuple[str, list[Piece]]:
        tracer, chunks = _Tracer(), []
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, "_tracer": tracer}
        context = self._template.new_context(self._variables | given, shared=True)
        for chunk in self._template.root_render_func(context):
            chunks.append(chunk)
            tracer.written += len(chunk)
        return "".join(chunks), tracer.pieces
