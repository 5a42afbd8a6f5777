"""Show an inspection in a terminal or as a web page. Users' text is only ever text in either."""

import base64
import io
from collections.abc import Iterable
from html import escape

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.text import Text

from ...common.terminal import printable
from .marks import LEGEND, Kind
from .report import Inspection

Pieces = Iterable[tuple[Kind, str]]

# Terminal style, then colour on the page. The colours stay apart under common colour blindness.
_LOOKS = {
    Kind.CONTEXT: ("", "#e9ecef"),
    Kind.LABELLED: ("green", "#009e73"),
    Kind.MASKED: ("bold blue", "#0072b2"),
    Kind.REPLACED: ("bold red", "#d55e00"),
    Kind.PADDING: ("dim", "#ffffff"),
    Kind.BOUNDARY: ("magenta", "#cc79a7"),
    Kind.ABSENT: ("", "#ffffff"),
}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; padding: 0 1rem; max-width: 70rem;
       color: #1b1f23; background: white }
h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; margin-top: 2rem }
h3 { font-size: .9rem; margin: 1rem 0 .25rem }
pre { font-size: 13px; white-space: pre-wrap; overflow-wrap: anywhere; margin: 0; padding: .6rem;
      border: 1px solid #d0d7de; border-radius: 6px; max-height: 16rem; overflow-y: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem 1rem .15rem 0; text-align: left; vertical-align: top; overflow-wrap: anywhere }
.figures :is(th, td):not(:first-child) { text-align: right }
img { width: 100%; height: 96px; image-rendering: pixelated; outline: 1px solid #d0d7de }
.padding { color: #6a737d }
""" + "".join(
    f".{kind.name.lower()} {{ background: {colour}38 }}\n"
    for kind, (_, colour) in _LOOKS.items()
    if kind not in (Kind.CONTEXT, Kind.PADDING, Kind.ABSENT)
)


def _legend() -> Pieces:
    return [piece for entry in LEGEND for piece in (entry, (Kind.CONTEXT, "   "))]


def _figures(inspection: Inspection) -> list[list[str]]:
    header = ["in the file", "rows", *inspection.groups[0].statistics]
    return [
        header,
        *([group.name, f"{group.rows:,}", *group.statistics.values()] for group in inspection.groups),
    ]


def print_inspection(inspection: Inspection, console: Console) -> None:
    def show(pieces: Pieces) -> None:
        console.print(
            Text.assemble(*((printable(text), _LOOKS[kind][0]) for kind, text in pieces)), soft_wrap=True
        )

    def heading(text: str) -> None:
        console.print(Text(printable(text), "bold"), soft_wrap=True)

    heading(inspection.title)
    show((Kind.CONTEXT, f"  {key:21} {value}\n") for key, value in inspection.facts.items())
    if inspection.groups:
        show(_legend())
    for caption, pieces in inspection.rows.items():
        heading(f"\n{caption}")
        show(pieces)
    if inspection.groups:
        table = _figures(inspection)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in table
        )
        heading(f"\n{next(lines)}")
        show([(Kind.CONTEXT, "\n".join(lines))])


def page_of(inspection: Inspection) -> str:
    """Return a self-contained page, whose policy also forbids scripts and requests."""

    def safe(text: str) -> str:
        return escape(printable(text))

    def block(pieces: Pieces) -> str:
        spans = (f'<span class="{kind.name.lower()}">{safe(text)}</span>' for kind, text in pieces)
        return f"<pre>{''.join(spans)}</pre>"

    def cells(tag: str, texts: Iterable[str]) -> str:
        return "".join(f"<{tag}>{safe(text)}</{tag}>" for text in texts)

    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">",
        f"<title>{safe(inspection.title)}</title><style>{_STYLE}</style><h1>{safe(inspection.title)}</h1>",
        block(_legend()) * bool(inspection.groups),
        *(f"<h3>{safe(caption)}</h3>{block(pieces)}" for caption, pieces in inspection.rows.items()),
    ]
    if inspection.groups:
        header, *lines = _figures(inspection)
        parts += ['<h2>Statistics</h2><table class="figures">', f"<tr>{cells('th', header)}"]
        parts += [*(f"<tr>{cells('td', line)}" for line in lines), "</table><h2>Masks, one row a line</h2>"]
        for group in inspection.groups:
            name = safe(group.name)
            parts.append(f'<h3>{name}</h3><img alt="Masks of {name}" src="{_picture(group.kinds)}">')
    facts = (f"<tr>{cells('th', [key])}{cells('td', [value])}" for key, value in inspection.facts.items())
    return "\n".join([*parts, "<h2>The file</h2><table>", *facts, "</table></html>\n"])


def _picture(kinds: NDArray[np.int8]) -> str:
    from matplotlib.image import imsave

    palette = np.array([list(bytes.fromhex(_LOOKS[kind][1][1:])) for kind in Kind], np.uint8)
    imsave(png := io.BytesIO(), palette[kinds], format="png", metadata={"Software": ""})
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
