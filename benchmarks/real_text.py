"""Real and varied text that every clone has: the sources and documents of the installed packages."""

import json
import random
import sysconfig
import time
from pathlib import Path

from batchspool.producers.sources.contents import SETTLED_S

SUFFIXES = {".py", ".h", ".md", ".rst", ".txt"}


def documents():
    """Return each distinct file of under a megabyte as one text, in a shuffled order."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*")):
        if path.suffix in SUFFIXES and path.is_file() and 0 < path.stat().st_size < 1e6:
            text = path.read_text(errors="replace")
            found |= {} if "\0" in text else {text: None}
    texts = list(found)
    random.Random(0).shuffle(texts)
    return texts


def write_shards(folder, texts, count):
    """Deal texts to JSON Lines files of about one size, and return the folder."""
    folder.mkdir(parents=True)
    for number in range(count):
        with (folder / f"{number:06}.jsonl").open("w") as file:
            file.writelines(
                json.dumps({"id": n, "text": t}) + "\n" for n, t in enumerate(texts[number::count])
            )
    time.sleep(SETTLED_S)  # The hash of a newer file is not kept.
    return folder


def megabytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
