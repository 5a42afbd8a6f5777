"""Notes that tell a waiting trainer why its file is not coming."""

import re
from contextlib import suppress

from ..filesystem import remove
from ..format import records
from .directory import FAILURES, OWNER, QueueDir

DISK = "disk"
"""In place of a tag: the disk is smaller than one file."""

_NAME = re.compile(rf"{OWNER}\.(?:crash|(disk|[0-9a-f]{{12}}))")


def leave_note(queue: QueueDir, owner: str, text: str, *, tag: str | None = None) -> None:
    """Record a provider's crash or, with `tag`, its rejection of the controls behind that tag."""
    with suppress(OSError):
        path = queue.path(FAILURES, f"{owner}.{tag or 'crash'}")
        queue.publish(records.encode({"text": text}), path, owner)


def list_notes(queue: QueueDir) -> dict[str, str | None]:
    """Return each note's tag (None for a crash) by its name, oldest producer first."""
    matches = map(_NAME.fullmatch, sorted(queue.names(FAILURES)))
    return {match[0]: match[2] for match in matches if match}


def read_note(queue: QueueDir, *, tag: str | None = None) -> str | None:
    """Return the text of the latest crash or, with `tag`, of the rejection of those controls."""
    for name, subject in reversed(list_notes(queue).items()):
        with suppress(OSError):
            if subject == tag and (note := records.read(queue.path(FAILURES, name))):
                return str(note["text"])
    return None


def clear_notes(queue: QueueDir, *, tag: str | None = None) -> None:
    """Remove every note or, with `tag`, the rejections of those controls."""
    for name, subject in list_notes(queue).items():
        if tag in (None, subject):
            remove(queue.path(FAILURES, name))
