"""What a job saw of its corpus files at the start, so that a worker that is replaced later sees the same.

The files may have grown or moved by then, but their tokens are still in the cache. A replacement that is
told the old names and hashes opens that entry, and never reads the files.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from ...common.stream import digest

P = ParamSpec("P")
R = TypeVar("R")
Snapshot = dict[str, Any]

_given: Snapshot = {}
_taken: Snapshot | None = None


def begin_snapshot(given: Snapshot) -> Snapshot:
    """From now on answer from `given` where it can, and note every answer in the dict that is returned."""
    global _given, _taken
    _given, _taken = given, {}
    return _taken


def remembered(look: Callable[P, R]) -> Callable[P, R]:
    """Make a function that looks at the corpus's files part of the snapshot."""

    @wraps(look)
    def recall(*arguments: P.args, **options: P.kwargs) -> R:
        if _taken is None:
            return look(*arguments, **options)
        key = f"{look.__name__} {digest(repr((arguments, options)))}"
        answer: R = _given[key] if key in _given else look(*arguments, **options)
        _taken[key] = answer
        return answer

    return recall
