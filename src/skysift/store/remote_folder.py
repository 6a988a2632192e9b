"""A folder behind an fsspec URL, which outlasts a restart of its server."""

import contextlib
import errno
import functools
import hashlib
import os
import posixpath
import re
import time
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from typing import IO, Any

from skysift.errors import InputError, NotFoundError, OutputError, install_command, is_disk_full
from skysift.store.folder import Folder, without_credentials
from skysift.store.manifest import PRIVATE
from skysift.store.threads import in_parallel, interrupted

REQUESTS = 32  # to one server at a time
PATIENCE = 120.0  # seconds for which a server that has answered before may stay silent
_SLOWEST_UPLOAD = 100_000  # bytes a second
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}  # what to install, by a URL's scheme


@dataclass
class _Server:
    """One that has answered is waited for; one that never has is probably a wrong address."""

    answered: bool = False


_servers: dict[str, _Server] = {}


class RemoteFolder(Folder):
    def __init__(self, url: str) -> None:
        if "::" in url:  # a cache would hide a change, and an archive has no stamps
            raise InputError(
                f"{without_credentials(url)} is a chain of URLs, which is not read. Name the storage itself, "
                "and unpack an archive first."
            )
        self.path = url
        self._extra = _EXTRAS.get(url.partition("://")[0])
        self._is_web = self._extra == "http"
        self._server = _servers.setdefault("/".join(url.split("/")[:3]), _Server())  # travels to the workers

    def _locate(self, key: str = "") -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        is_s3 = self._extra == "s3"
        try:
            url, options = posixpath.join(self.path, key).rstrip("/"), _s3_options() if is_s3 else {}
            system, path = url_to_fs(url, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            hint = f" Run: {install_command(self._extra)}" if self._extra else ""
            raise InputError(f"{self} cannot be opened: {error}.{hint}") from None
        if is_s3:
            system.retries = 1
        return system, path

    def _call(self, method: str, key: str, *args: Any, **options: Any) -> Any:
        """Call the file system about a file, giving None if it is missing."""
        system, path = self._locate(key)
        with contextlib.suppress(FileNotFoundError):
            return self._patiently(getattr(system, method), path, *args, **options)
        return None

    def _call_if_allowed(self, method: str, key: str, **options: Any) -> Any:
        """As `_call`, but give None too if a web server forbids it, as many do for every folder."""
        try:
            return self._call(method, key, **options)
        except PermissionError:
            if self._is_web:
                return None
            raise

    def _call_about_file(self, method: str, key: str) -> Any:
        """Many web servers forbid hidden files, and a store opens without ours. Any other must be there."""
        call = self._call_if_allowed if key.startswith(f"{PRIVATE}/") else self._call
        return call(method, key)

    def _patiently(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Outlast a restart of the server."""
        deadline, pause = time.monotonic() + PATIENCE, 0.1
        while True:
            try:
                result = function(*args, **options)
            except Exception as raised:  # each back end has its own kinds
                error = _web_failure(raised) if self._is_web else raised
                if isinstance(error, FileNotFoundError):
                    self._server.answered = True
                    raise
                if time.monotonic() > deadline:
                    self._server.answered = False  # so that cleaning up does not wait as long again
                if _is_final(error) or not self._server.answered or interrupted.is_set():
                    raise self._failure(error) from error
                time.sleep(pause := min(2 * pause, 5.0))
            else:
                self._server.answered = True
                return result

    def _failure(self, error: Any) -> OSError:
        advice = "Check the address and the credentials, then run the command again."
        if status := _web_status(error):
            url = without_credentials(str(error.request_info.url))
            if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                advice = "Run the command again when the server is back."
            number = errno.EACCES if status == HTTPStatus.FORBIDDEN else errno.EIO
            return OSError(number, f"{url}: the server answers {status} {error.message}. {advice}")
        if _is_full(error):
            return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self))
        cause = re.sub(
            r"\S+://\S+", lambda url: without_credentials(url[0]), str(error) or "the server does not answer"
        )
        return OSError(errno.EIO, f"{self}: {cause.rstrip('.')}. {advice}")

    def read(self, key: str) -> bytes | None:
        return self._call_about_file("cat_file", key)

    def read_range(self, key: str, start: int, length: int) -> bytes | None:
        return self._call("cat_file", key, start=start, end=start + length)

    def open(self) -> IO[bytes]:
        if (file := self._call("open", "", "rb")) is None:
            raise NotFoundError(f"{self} does not exist. Check the path.")
        if self._extra:  # each read is a new request, which may fail in its turn
            file.read = functools.partial(self._patiently, file.read)
        return file

    def matches(self) -> list[str]:
        """The URLs that this path names as a glob."""
        system, names = self._locate()[0], self._call("glob", "")
        if not names and self._call("info", ""):  # glob takes any failure for a missing file, and info not
            return [self.path]
        return [system.unstrip_protocol(name.rstrip("/")) for name in names or ()]

    def write(self, key: str, *parts: bytes) -> None:
        system, path = self._locate(key)
        self._upload(system.pipe_file, sum(map(len, parts)), path, b"".join(parts))

    def take_file(self, local: str) -> None:
        """Put a local file at this very path."""
        system, path = self._locate()
        self._upload(system.put_file, os.path.getsize(local), local, path)

    def _upload(self, function: Callable[..., Any], size: int, *args: Any) -> None:
        # The libraries time out an answer, but would wait for ever to send to a frozen server.
        limit = {"timeout": PATIENCE / 4 + size / _SLOWEST_UPLOAD} if self._extra == "s3" else {}
        try:
            self._patiently(function, *args, **limit)
        except FileNotFoundError:
            bucket = without_credentials("/".join(self.path.split("/")[:3]))
            raise OutputError(f"The bucket {bucket} does not exist. Create it, or choose another.") from None

    def stamp(self, key: str) -> str | None:
        if not (info := self._call_about_file("info", key)):
            return None
        if (stamp := _stated_stamp(info)) or info["type"] != "file":
            return stamp or info["type"]
        with (self / key).open() as file:  # this server tells no versions apart
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    def modified(self, key: str) -> float | None:
        moment = self._call("modified", key)
        return moment and moment.timestamp()

    def names(self) -> list[str]:
        here = self._locate()[1].strip("/")
        paths = {path.strip("/") for path in self._call_if_allowed("ls", "", detail=False) or []}
        return sorted(posixpath.basename(path) for path in paths - {here})

    def files(self) -> Iterator[tuple[str, str]]:
        for key, info in self._listing():
            if not _is_marker(key) and (stamp := _stated_stamp(info) or self.stamp(key)):
                yield key, stamp

    def _listing(self) -> Iterator[tuple[str, dict[str, Any]]]:
        system, root = self._locate()
        found = self._pages(system, root) if hasattr(system, "call_s3") else self._everything()
        return ((path[len(root) + 1 :], info) for path, info in found if path != root)

    def _everything(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from (self._call_if_allowed("find", "", detail=True) or {}).items()

    def _pages(self, system: Any, root: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """A thousand files at a time, since fsspec would hold the whole listing in memory."""
        bucket, _, prefix = f"{root}/".partition("/")
        query = {"Bucket": bucket, "Prefix": prefix}
        with contextlib.suppress(FileNotFoundError):
            while True:
                page = self._patiently(system.call_s3, "list_objects_v2", **query)
                for file in page.get("Contents", ()):
                    yield f"{bucket}/{file['Key']}", {"size": file["Size"], "ETag": file.get("ETag")}
                if not page.get("IsTruncated"):
                    return
                query["ContinuationToken"] = page["NextContinuationToken"]

    def remove(self, key: str) -> None:
        self._call("rm_file", key)

    def clear(self) -> None:
        system, root = self._locate()

        def remove(key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                if hasattr(system, "call_s3"):  # rm_file may drop the slash that ends a folder's marker
                    bucket, _, name = f"{root}/{key}".partition("/")
                    self._patiently(system.call_s3, "delete_object", Bucket=bucket, Key=name)
                else:
                    self._patiently(system.rm_file, f"{root}/{key}")

        _each(remove, (key for key, _ in self._listing()))

    def is_file(self) -> bool:
        info = self._call_if_allowed("info", "")
        # To fsspec all on the web is a file, but a server redirects a folder's URL to one with a last slash.
        return bool(info) and info["type"] == "file" and not info.get("url", "").endswith("/")

    def adopt(self, source: Folder, key: str) -> bool:
        assert isinstance(source, RemoteFolder)
        try:
            source._copy(key, self)
        except FileNotFoundError:
            return False
        return True

    def copy_to(self, target: "RemoteFolder", skip: Container[str]) -> None:
        """Copy all files but some, inside the server. One that has vanished is an error."""

        _each(lambda key: self._copy(key, target), (key for key, _ in self.files() if key not in skip))

    def _copy(self, key: str, target: "RemoteFolder") -> None:
        system, path = self._locate(key)
        self._patiently(system.cp_file, path, target._locate(key)[1])


def _s3_options() -> dict[str, Any]:
    """`_patiently` alone retries. With the libraries' retries inside it, one try would last 6 minutes."""
    from fsspec.config import conf

    theirs = conf.get("s3", {}).get("config_kwargs", {})
    # To split a large read, s3fs would first ask for each file's size, and so double the requests.
    return {"max_concurrency": 1, "config_kwargs": {**theirs, "retries": {"total_max_attempts": 1}}}


def _web_status(error: BaseException) -> int | None:
    """The HTTP status that an error of aiohttp reports."""
    return getattr(error, "status", None)


def _web_failure(error: BaseException) -> BaseException:
    """What really went wrong: fsspec's `info` and `open` report every failure as a missing file."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and cause and _web_status(cause) != HTTPStatus.NOT_FOUND:
        return cause
    return error


def _is_full(error: BaseException) -> bool:
    reply = getattr(error.__cause__, "response", None)
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(reply, dict) else None
    return status == HTTPStatus.INSUFFICIENT_STORAGE or is_disk_full(error)


def _is_final(error: BaseException) -> bool:
    """Whether asking again would get the same answer."""
    if status := _web_status(error):
        may_pass = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in may_pass
    refusals = (PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError, TypeError)
    is_invalid = getattr(error, "errno", None) in (errno.EINVAL, errno.ENAMETOOLONG)
    return (
        isinstance(error, refusals) or is_invalid or "Credentials" in type(error).__name__ or _is_full(error)
    )


def _each(action: Callable[[str], None], keys: Iterable[str]) -> None:
    for _ in in_parallel(action, keys, REQUESTS):
        pass


def _is_marker(key: str) -> bool:
    """Some tools store an empty object for each folder."""
    return not key or key.endswith("/")


def _stated_stamp(info: dict[str, Any]) -> str | None:
    keys = ("ETag", "etag", "Last-Modified", "mtime", "created")
    if not (version := next((info[key] for key in keys if info.get(key)), None)):
        return None
    # Some back ends give a number in a listing, and a datetime for one file.
    return f"{info.get('size')}:{version.timestamp() if isinstance(version, datetime) else version}"
