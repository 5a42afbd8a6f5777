"""Files at an address such as `s3://` or `https://`: listed and streamed through fsspec, with retries.

Credentials and endpoints are whatever each library finds in the environment.
"""

import glob
import io
import itertools
import re
import time
from collections.abc import Callable
from typing import Any

from ...common.errors import CorpusError

PAUSES_S = (0.1, 0.3, 1.0, 3.0, 10.0)
"""Before each further try."""
_ADDRESS = re.compile(r"[a-z][a-z0-9+]+://")
_BY_CONTENT = ("ETag", "md5Hash", "blob_id")
"""S3's, Google's and the hub's versions. They follow the bytes, so such a file can be moved."""
_BY_TIME = ("generation", "etag", "Last-Modified", "LastModified", "mtime", "created")

Found = tuple[str, int, str]
"""A file's address, size and version. The size is 0, and the version empty, if the server gives none."""


def is_remote(path: str) -> bool:
    return bool(_ADDRESS.match(path))


def is_web(path: str) -> bool:
    """A web server need not honour ranges, so its files are always read from their start."""
    return path.startswith(("http://", "https://"))


def shown(path: str) -> str:
    """Return a path for messages. The query of a signed address is a secret."""
    return path.partition("?")[0] if is_web(path) else path


def _connect(address: str) -> tuple[Any, str]:
    import fsspec

    options: dict[str, Any] = {}
    try:
        if is_web(address):
            import aiohttp

            # By default it would cut off any download after five minutes.
            limits = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120)
            options = {"client_kwargs": {"timeout": limits, "trust_env": True}}
        system, path = fsspec.core.url_to_fs(address, **options)
    except ImportError as error:
        raise CorpusError(
            f"cannot read {address}: {error}. The `remote` extra has what s3:// and https:// need, the "
            "`hf` extra hf://, and the package gcsfs gs://."
        ) from None
    except ValueError as error:
        raise CorpusError(f"cannot read {address}: {error}") from None
    return system, path


def _retrying[R](address: str, action: Callable[[], R]) -> R:
    """Raises `FileNotFoundError` if there is no such file, and `CorpusError` for any other failure."""
    for pause_s in (*PAUSES_S, None):
        try:
            return action()
        except Exception as error:  # The libraries' errors have no common base.
            # Whatever goes wrong with a web server is wrapped as a file that is not found.
            cause = error.__cause__ or error if is_web(address) else error
            status = getattr(cause, "status", None) or 0
            if status == 404 or isinstance(cause, FileNotFoundError):
                raise FileNotFoundError(address) from None
            is_final = isinstance(cause, PermissionError | ValueError | CorpusError) or status in (401, 403)
            if pause_s is None or is_final or "Credentials" in type(cause).__name__:
                message = f"cannot read {address}: {type(cause).__name__}: {cause}"
                raise CorpusError(re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", message)) from None
            time.sleep(pause_s)
    raise AssertionError


def _found(address: str, info: dict[str, Any]) -> Found:
    if info.get("mimetype") == "text/html" and re.search(r"\.(txt|text|csv|tsv|jsonl?)$", shown(address)):
        raise CorpusError(
            f"{shown(address)} answers with a web page, such as one to sign in, and not the file"
        )
    key = next((key for key in (*_BY_CONTENT, *_BY_TIME) if info.get(key)), None)
    place = "" if key in _BY_CONTENT and not is_web(address) else address
    return address, info.get("size") or 0, f"{place} {info[key]}" if key else ""


def _info(address: str) -> dict[str, Any] | None:
    system, path = _connect(address)
    system.invalidate_cache(path)
    try:
        return dict(_retrying(address, lambda: system.info(path)))
    except FileNotFoundError:
        return None


def _is_file(address: str, info: dict[str, Any]) -> bool:
    return bool(info["type"] == "file") and not info.get("url", address).endswith("/")


def look(address: str) -> Found | None:
    """Describe one file, if it exists."""
    info = _info(address)
    return _found(address, info) if info and _is_file(address, info) else None


def find(pattern: str, is_shown: Callable[[str], bool]) -> list[Found]:
    """Return the files that an address or a glob names, in the order that they would have on a disk."""
    info = _info(pattern)
    if info and _is_file(pattern, info):
        return [_found(pattern, info)]
    system, path = _connect(pattern)

    def listing() -> dict[str, Any]:
        system.invalidate_cache()
        if info:
            return dict(system.find(info.get("url", path), detail=True))
        matches = dict(system.glob(path, detail=True)) if glob.has_magic(path) else {}
        for folder in [name for name, own in matches.items() if own["type"] == "directory"]:
            matches |= {} if path.endswith(("**", "**/*")) else system.find(folder, detail=True)
        return matches

    try:
        entries = _retrying(pattern, listing)
    except FileNotFoundError:
        return []
    named = len(list(itertools.takewhile(lambda part: info or not glob.has_magic(part), path.split("/"))))
    named -= path.endswith("/") and bool(info)
    names = [n for n in entries if _is_file(n, entries[n]) and all(map(is_shown, n.split("/")[named:]))]
    names.sort(key=lambda name: name.split("/"))
    if is_web(pattern):  # A page of links says nothing of sizes.
        infos = {name: _info(name) for name in names}
        if gone := [name for name, own in infos.items() if own is None]:
            raise CorpusError(f"{shown(pattern)} lists {shown(gone[0])}, but there is no such file")
        return [_found(name, own) for name, own in infos.items() if own and _is_file(name, own)]
    scheme = pattern.partition("://")[0]
    return [_found(f"{scheme}://{name}", entries[name]) for name in names]


class RemoteFile(io.RawIOBase):
    """A file that is read as it is needed, and goes on where it was after a broken connection."""

    def __init__(self, address: str, size: int) -> None:
        self._address, self._size, self._position = address, size, 0
        self._stream: Any = None
        self._system, self._path = _connect(address)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if 0 < self._size <= self._position:
            return 0
        data = _retrying(self._address, lambda: self._fetch(len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, count: int) -> bytes:
        if not is_web(self._address):
            stop = min(self._position + count, self._size)
            return bytes(self._system.cat_file(self._path, start=self._position, end=stop) if stop else b"")
        try:
            if self._stream is None or self._stream.tell() > self._position:
                self._hang_up()
                headers = {"Accept-Encoding": "identity"}
                self._stream = self._system.open(self._path, block_size=0, size=1, headers=headers)
            while (behind := self._position - self._stream.tell()) > 0:
                if not self._stream.read(min(behind, 1 << 22)):
                    break
            if not (data := self._stream.read(count)) and self._stream.tell() < self._size:
                raise ConnectionError(f"it ended after {self._stream.tell():,} of {self._size:,} bytes")
        except Exception:
            self._hang_up()
            raise
        return bytes(data)

    def _hang_up(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def close(self) -> None:
        self._hang_up()
        super().close()
