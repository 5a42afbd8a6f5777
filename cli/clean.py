"""`batchspool clean`: remove what batchspool made, and nothing else, from an unused queue or cache."""

import os
import re
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from ..common.errors import QueueError
from ..common.filesystem import INDEX, SHARDS, cache_root, lock
from ..common.format import records
from ..common.format.meta import META, read_meta
from ..common.protocol.cursors import cursors_in, old_cursors_in, waits_in
from ..common.protocol.directory import CURSORS, DRAFTS, FAILURES, PRIVATE_FOLDERS, SPLITS, QueueDir
from ..common.protocol.failures import list_notes
from ..common.protocol.members import Roster
from ..common.terminal import printable
from . import options


@click.command()
@options.queue
@click.option("--cache", is_flag=True, help="Clean the cache of corpora and tokenizers instead.")
def clean(queue: str, cache: bool) -> None:
    """Remove what batchspool made in a queue or the cache, unless it is in use."""

    place, freed = (
        (cache_root(), clean_cache()) if cache else (QueueDir(queue), clean_queue(QueueDir(queue)))
    )
    click.echo(printable(f"Freed {freed / 1e6:,.1f} MB in {place}"))


_ENTRY = re.compile(
    r"(corpus|words|chats|rows|leaks|tokens|text|tokenizer|loaded|launcher|model)"
    r"-[0-9a-f]{32}(\.lock|\.[0-9a-f]{8,16}\.draft)?"
)
_SHARD = re.compile(r"[0-9a-f]{32}((\.[0-9]+)?\.lock|\.[0-9a-f]{16}\.draft)?")
_MEMO = re.compile(r"[0-9a-f]{32}\.(json|pkl|[0-9a-f]{8}\.draft)")


def clean_queue(queue: QueueDir) -> int:
    """Return the bytes freed. Deciding that another host's process is dead takes a few seconds."""
    roster, root = Roster(queue), Path(queue.root)
    try:
        while any(peer.alive is None for peer in roster.look(everyone=True).values()):
            time.sleep(0.05)
        peers = roster.look(max_age_s=0, everyone=True).values()
        if user := next((peer for peer in peers if peer.alive is not False), None):
            raise QueueError(f"{queue} is in use by a {user}. Stop it first.")
        meta = read_meta(queue)
        splits = {*SPLITS, *(meta.split_names if meta else ())}
        own = [root / str(file) for split in splits for file in queue.files(split)]
        own += [root / DRAFTS / draft.name for draft in queue.drafts()]
        names = queue.names(CURSORS)
        own += [root / CURSORS / cursor.name for cursor in cursors_in(names)]
        own += [root / CURSORS / name for name in old_cursors_in(names)]
        own += [root / CURSORS / wait.name for wait in waits_in(names)]
        own += [root / peer.folder / peer.name for peer in peers]
        own += [root / FAILURES / name for name in list_notes(queue)]
        if (root / META).is_file() and records.MARK in (root / META).read_bytes():
            own.append(root / META)
        folders = [root / folder for folder in (*splits, *PRIVATE_FOLDERS)]
        return _remove([path for path in own if path.is_symlink() or not path.is_dir()], folders)
    except OSError as error:
        raise QueueError(f"cannot clean {queue}: {error}") from None


def clean_cache() -> int:
    """Return the bytes freed. Only this host's processes are sure to be noticed."""
    root = cache_root()
    try:
        own = [path for path in root.glob("*") if _ENTRY.fullmatch(path.name)]
        own += [path for path in root.glob("hashes/*") if _MEMO.fullmatch(path.name)]
        shards = [path for path in root.glob(f"{SHARDS}/??/*") if _SHARD.fullmatch(path.name)]
        with ExitStack() as held:
            for path in [*own, root / SHARDS]:
                guard = path if path.suffix == ".lock" else path / INDEX
                if guard.is_file() and lock(held.enter_context(guard.open("r+b"))) is False:
                    raise QueueError(f"the cache in {root} is in use by a producer. Stop it first.")
        # With the files closed, since NFS cannot remove a folder that has an open one.
        own += [*shards, *root.glob(f"{SHARDS}/{INDEX}")]
        return _remove(own, [root / "hashes", *root.glob(f"{SHARDS}/??"), root / SHARDS])
    except OSError as error:
        raise QueueError(f"cannot clean {root}: {error}") from None


def _remove(paths: list[Path], folders_if_empty: list[Path]) -> int:
    freed = 0
    for path in paths:
        is_folder = path.is_dir() and not path.is_symlink()
        freed += sum(file.lstat().st_size for file in (path.rglob("*") if is_folder else [path]))
        shutil.rmtree(path) if is_folder else path.unlink()
    for folder in folders_if_empty:
        with suppress(OSError):
            os.rmdir(folder)
    return freed
