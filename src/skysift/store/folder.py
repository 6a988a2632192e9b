"""A folder of files, on disk or behind an fsspec URL. Keys are relative and use `/`."""

import contextlib
import errno
import os
import posixpath
import re
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from itertools import islice
from typing import Any

from skysift.errors import InputError, OutputError
from skysift.options import PathLike

PARTIAL = ".partial"
REQUESTS = 32  # to one server at a time
PATIENCE = 120.0  # seconds for which a server that has answered before may stay silent


class Folder(ABC):
    path: str

    @staticmethod
    def at(location: PathLike) -> "Folder":
        """The folder at a path or URL. A path is made absolute, since workers may start elsewhere."""
        text = re.sub(r"^(file|local)://", "", os.fspath(location))
        if "://" in text:
            return RemoteFolder(text.rstrip("/"))
        return LocalFolder(os.path.realpath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return without_credentials(self.path)

    def __truediv__(self, key: str) -> "Folder":
        return self._moved(posixpath.join(self.path, key))

    def beside(self, pattern: str) -> "Folder":
        """The sibling whose name is `pattern` with `{}` for this folder's name."""
        parent, name = posixpath.split(self.path)
        return self._moved(posixpath.join(parent, pattern.format(name)))

    def holds(self, other: "Folder") -> bool:
        return (other.path + "/").startswith(self.path.rstrip("/") + "/")

    def _moved(self, path: str) -> "Folder":
        moved = object.__new__(type(self))
        moved.__dict__.update(self.__dict__, path=path)
        return moved

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """A file's bytes, or None if there is no such file."""

    @abstractmethod
    def write(self, key: str, *parts: bytes) -> None:
        """Store a file whole or not at all."""

    @abstractmethod
    def stamp(self, key: str) -> str | None:
        """Text that changes whenever the file does, or None if there is no such file."""

    @abstractmethod
    def modified(self, key: str) -> float | None:
        """When the file was written, in seconds by the storage's own clock."""

    @abstractmethod
    def names(self) -> list[str]:
        """The files and folders directly inside."""

    @abstractmethod
    def files(self) -> Iterator[tuple[str, str]]:
        """The key and stamp of every file below, in no set order."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def clear(self) -> None:
        """Delete the folder and all below it, if it is there."""

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def adopt(self, source: "Folder", key: str) -> bool:
        """Take a file of a folder on the same storage, in no new space if possible. False if it is gone."""

    def write_like(self, other: "Folder | None", key: str, *parts: bytes) -> None:
        """Write a file, or share that of another folder if it has the very same bytes."""
        self.write(key, *parts)

    def lasting_stamp(self, key: str) -> str | None:
        """A stamp of a file that ends in its checksum, which `adopt` leaves as it is."""
        return self.stamp(key)

    def lasting_files(self) -> Iterator[tuple[str, str | None]]:
        return self.files()

    def protected_files(self) -> Iterator[tuple[str, str]]:
        """As `files`, making each read-only on the way, where the storage has such a thing."""
        return self.files()

    def unprotect(self) -> None:  # noqa: B027
        """Allow deleting files that lie directly inside."""


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url) if "://" in url else url


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        self.path = path

    def read(self, key: str) -> bytes | None:
        try:
            with open(f"{self.path}/{key}", "rb", buffering=0) as file:
                return file.readall()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, key: str, *parts: bytes) -> None:
        target = f"{self.path}/{key}"
        partial = f"{target}.{uuid.uuid4().hex[:8]}{PARTIAL}"
        if not os.path.isdir(parent := os.path.dirname(target)):
            os.makedirs(parent, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                file.writelines(parts)
            os.replace(partial, target)
        except BaseException:
            with contextlib.suppress(OSError):
                os.remove(partial)
            raise

    def stamp(self, key: str) -> str | None:
        status = self._status(key)
        return status and _local_stamp(status)

    def modified(self, key: str) -> float | None:
        status = self._status(key)
        return status and status.st_mtime

    def _status(self, key: str) -> Any:
        try:
            return os.stat(f"{self.path}/{key}")
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> Iterator[tuple[str, str]]:
        start = len(self.path) + 1
        return ((entry.path[start:], _local_stamp(entry.stat())) for entry in _entries(self.path))

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.remove(f"{self.path}/{key}")

    def clear(self) -> None:
        if os.path.islink(self.path) or self.is_file():
            os.remove(self.path)
        elif os.path.exists(self.path):
            _wipe(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def adopt(self, source: Folder, key: str) -> bool:
        origin, target = f"{source.path}/{key}", f"{self.path}/{key}"
        with contextlib.suppress(OSError):  # nearly always, this one call is all
            os.link(origin, target)
            return True
        if not os.path.isfile(origin):
            return False
        os.makedirs(os.path.dirname(target), exist_ok=True)
        self.remove(key)
        try:
            os.link(origin, target)
        except OSError:  # the file system has no hard links, or allows none to another user's file
            shutil.copy2(origin, target + PARTIAL)
            os.replace(target + PARTIAL, target)
        return True

    def write_like(self, other: Folder | None, key: str, *parts: bytes) -> None:
        if isinstance(other, LocalFolder) and (status := other._status(key)):
            is_same = status.st_size == sum(map(len, parts)) and other.read(key) == b"".join(parts)
            if is_same and self.adopt(other, key):
                return
        self.write(key, *parts)

    def lasting_stamp(self, key: str) -> str | None:
        # A new link moves the change time, so the checksum tells of a rewrite whose time was put back.
        try:
            with open(f"{self.path}/{key}", "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                file.seek(max(status.st_size - 4, 0))
                return f"{status.st_size}:{status.st_mtime_ns}:{file.read(4).hex()}"
        except (FileNotFoundError, NotADirectoryError):
            return None

    def lasting_files(self) -> Iterator[tuple[str, str | None]]:
        keys = (entry.path[len(self.path) + 1 :] for entry in _entries(self.path))
        return ((key, self.lasting_stamp(key)) for key in keys)

    def protected_files(self) -> Iterator[tuple[str, str]]:
        start = len(self.path) + 1
        for entry in _entries(self.path, lambda folder: _set_writable(folder, os.stat(folder), False)):
            status = os.stat(entry.path) if _set_writable(entry.path, entry.stat(), False) else entry.stat()
            yield entry.path[start:], _local_stamp(status)

    def unprotect(self) -> None:
        with contextlib.suppress(OSError):
            _set_writable(self.path, os.stat(self.path), True)

    def settle(self, sync: bool) -> None:
        """Delete what killed writers left half done, and with `sync` wait until the disk has the rest."""
        for entry in _entries(self.path):
            if entry.name.endswith(PARTIAL):
                with contextlib.suppress(FileNotFoundError):
                    os.remove(entry.path)
            elif sync and entry.stat().st_nlink == 1:  # a shared file was written by an earlier run
                with open(entry.path, "rb", buffering=0) as file:
                    os.fsync(file.fileno())


def _entries(path: str, visit: Callable[[str], Any] | None = None) -> Iterator[os.DirEntry[str]]:
    """Every file below. `visit` is called with each folder."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
        if visit:
            visit(path)
        for entry in entries:
            if entry.is_dir():
                yield from _entries(entry.path, visit)
            elif entry.is_file():
                yield entry


def _set_writable(path: str, status: os.stat_result, writable: bool) -> bool:
    """Say whether that changed anything."""
    mode = status.st_mode | 0o200 if writable else status.st_mode & ~0o222
    if mode != status.st_mode:
        with contextlib.suppress(OSError):  # some mounts have no modes
            os.chmod(path, mode)
    return mode != status.st_mode


def _wipe(path: str, threads: int = 4) -> None:
    """Delete a tree, also a read-only one. Its files keep their modes, which other versions share."""
    _set_writable(path, os.stat(path), True)
    folders: list[str] = []
    with os.scandir(path) as entries:
        for entry in entries:
            (folders.append if entry.is_dir(follow_symlinks=False) else os.remove)(entry.path)
    if threads > 1 and len(folders) > 2 * threads:  # removing a folder mostly waits for the disk
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda folder: _wipe(folder, 1), folders))
    else:
        for folder in folders:
            _wipe(folder, threads)
    os.rmdir(path)


def _local_stamp(status: os.stat_result) -> str:
    # A tool can put the modification time back, but not the change time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


@dataclass
class _Server:
    """One that has answered is waited for; one that never has is probably a wrong address."""

    answered: bool = False


_servers: dict[str, _Server] = {}


class RemoteFolder(Folder):
    def __init__(self, url: str) -> None:
        self.path = url
        self._server = _servers.setdefault("/".join(url.split("/")[:3]), _Server())  # travels to the workers

    def _locate(self, key: str = "") -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        try:
            return url_to_fs(posixpath.join(self.path, key).rstrip("/"), use_listings_cache=False)
        except (ImportError, ValueError) as error:
            hint = " From skysift's folder, run: pip install '.[s3]'" if self.path.startswith("s3") else ""
            raise InputError(f"{self} cannot be opened: {error}.{hint}") from None

    def _call(self, method: str, key: str, *args: Any, **options: Any) -> Any:
        """Call the file system about a file, giving None if it is missing."""
        system, path = self._locate(key)
        with contextlib.suppress(FileNotFoundError):
            return self._patiently(getattr(system, method), path, *args, **options)
        return None

    def _patiently(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Outlast a restart of the server."""
        deadline, pause = time.monotonic() + PATIENCE, 0.1
        while True:
            try:
                result = function(*args, **options)
            except FileNotFoundError:
                self._server.answered = True
                raise
            except Exception as error:  # each back end has its own kinds
                if time.monotonic() > deadline:
                    self._server.answered = False  # so that cleaning up does not wait as long again
                if _is_final(error) or not self._server.answered:
                    cause = re.sub(r"\S+://\S+", lambda url: without_credentials(url[0]), str(error))
                    advice = "Check the address and the credentials, then run the command again."
                    number = errno.ENOSPC if _is_full(error) else errno.EIO
                    raise OSError(number, f"{self}: {cause.rstrip('.')}. {advice}") from error
                time.sleep(pause := min(2 * pause, 5.0))
            else:
                self._server.answered = True
                return result

    def read(self, key: str) -> bytes | None:
        return self._call("cat_file", key)

    def write(self, key: str, *parts: bytes) -> None:
        system, path = self._locate(key)
        try:
            self._patiently(system.pipe_file, path, b"".join(parts))
        except FileNotFoundError:
            bucket = without_credentials("/".join(self.path.split("/")[:3]))
            raise OutputError(f"The bucket {bucket} does not exist. Create it, or choose another.") from None

    def stamp(self, key: str) -> str | None:
        info = self._call("info", key)
        return info and _remote_stamp(info)

    def modified(self, key: str) -> float | None:
        moment = self._call("modified", key)
        return moment and moment.timestamp()

    def names(self) -> list[str]:
        here = self._locate()[1].strip("/")
        paths = {path.strip("/") for path in self._call("ls", "", detail=False) or []}
        return sorted(posixpath.basename(path) for path in paths - {here})

    def files(self) -> Iterator[tuple[str, str]]:
        system, root = self._locate()
        found = self._pages(system, root) if hasattr(system, "call_s3") else self._everything()
        for path, info in found:
            if (key := path[len(root) + 1 :]) and not key.endswith("/"):  # some tools mark folders so
                yield key, _remote_stamp(info)

    def _everything(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from (self._call("find", "", detail=True) or {}).items()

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
        self._each_file(self.remove)

    def is_file(self) -> bool:
        info = self._call("info", "")
        return bool(info) and info["type"] == "file"

    def adopt(self, source: Folder, key: str) -> bool:
        assert isinstance(source, RemoteFolder)
        system, path = source._locate(key)
        try:
            self._patiently(system.cp_file, path, self._locate(key)[1])
        except FileNotFoundError:
            return False
        return True

    def copy_to(self, target: "RemoteFolder", skip: Container[str]) -> None:
        """Copy all files but some, inside the server. One that has vanished is an error."""

        def copy(key: str) -> None:
            if key not in skip:
                system, path = self._locate(key)
                self._patiently(system.cp_file, path, target._locate(key)[1])

        self._each_file(copy)

    def _each_file(self, action: Callable[[str], None]) -> None:
        for _ in in_parallel(action, (key for key, _ in self.files()), REQUESTS):
            pass


def in_parallel(
    function: Callable[[Any], Any], items: Iterable[Any], threads: int
) -> Iterator[tuple[Any, Any]]:
    """Each item with its result, in bounded memory."""
    stream = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(islice(stream, 1024)):
            yield from zip(batch, pool.map(function, batch), strict=True)


def _is_full(error: Exception) -> bool:
    reply = getattr(error.__cause__, "response", None)
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(reply, dict) else None
    return status == HTTPStatus.INSUFFICIENT_STORAGE or getattr(error, "errno", None) == errno.ENOSPC


def _is_final(error: Exception) -> bool:
    """Whether asking again would get the same answer."""
    refusals = (PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError, TypeError)
    return isinstance(error, refusals) or "Credentials" in type(error).__name__ or _is_full(error)


def _remote_stamp(info: dict[str, Any]) -> str:
    version = next((info[key] for key in ("ETag", "etag", "mtime", "created") if info.get(key)), "")
    # Some back ends give a number in a listing, and a datetime for one file.
    return f"{info.get('size')}:{version.timestamp() if isinstance(version, datetime) else version}"
