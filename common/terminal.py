"""The terminal. Users' text reaches it only as text, never as escape codes or markup."""

import re

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

# Control characters other than tab and newline, surrogates, and the marks that reorder a line.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
