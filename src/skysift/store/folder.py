"""A folder of files, on disk or behind an fsspec URL. Keys are relative and use `/`."""

import contextlib
import os
import posixpath
import re
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from skysift.errors import InputError
from skysift.options import PathLike

PARTIAL = ".partial"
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
        if os.path.lexists(self.path):
            shutil.rmtree(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def settle(self, sync: bool) -> None:
        """Delete what killed writers left half done, and with `sync` wait until the disk has the rest."""
        for entry in _entries(self.path):
            if entry.name.endswith(PARTIAL):
                os.remove(entry.path)
            elif sync:
                with open(entry.path, "rb", buffering=0) as file:
                    os.fsync(file.fileno())


def _entries(path: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(path) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _entries(entry.path)
            elif entry.is_file():
                yield entry


def _local_stamp(status: os.stat_result) -> str:
    # A tool can put the modification time back, but not the change time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class RemoteFolder(Folder):
    def __init__(self, url: str) -> None:
        self.path = url
        self._answered = [False]  # shared with the folders derived from this one

    def _locate(self, key: str = "") -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        try:
            return url_to_fs(posixpath.join(self.path, key).rstrip("/"), use_listings_cache=False)
        except (ImportError, ValueError) as error:
            hint = " From skysift's folder, run: pip install '.[s3]'" if self.path.startswith("s3") else ""
            raise InputError(f"{self} cannot be opened: {error}.{hint}") from None

    def _call(self, method: str, key: str, *args: Any, **options: Any) -> Any:
        """Call the file system, giving None for a missing file, and outlasting a restart of the server."""
        system, path = self._locate(key)
        deadline, pause = time.monotonic() + PATIENCE, 0.2
        while True:
            try:
                result = getattr(system, method)(path, *args, **options)
            except FileNotFoundError:
                if method == "pipe_file":
                    raise InputError(
                        f"{self} cannot be written: its bucket does not exist. Create it."
                    ) from None
                result = None
            except Exception as error:  # each back end has its own kinds
                if isinstance(error, PermissionError) or not self._answered[0] or time.monotonic() > deadline:
                    cause = re.sub(r"\S+://\S+", lambda url: without_credentials(url[0]), str(error))
                    advice = "Check the address and the credentials, then run the command again."
                    raise OSError(
                        getattr(error, "errno", None), f"{self}: {cause.rstrip('.')}. {advice}"
                    ) from error
                time.sleep(pause := min(2 * pause, 5.0))
                continue
            self._answered[0] = True
            return result

    def read(self, key: str) -> bytes | None:
        return self._call("cat_file", key)

    def write(self, key: str, *parts: bytes) -> None:
        self._call("pipe_file", key, b"".join(parts))

    def stamp(self, key: str) -> str | None:
        info = self._call("info", key)
        return info and _remote_stamp(info)

    def modified(self, key: str) -> float | None:
        moment = self._call("modified", key)
        return moment and moment.timestamp()

    def _listing(self, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
        here = self._locate(key)[1].strip("/")
        for info in self._call("ls", key, detail=True) or []:
            if (name := info["name"].strip("/")) != here:
                yield posixpath.join(key, posixpath.basename(name)), info

    def names(self) -> list[str]:
        return sorted({name for name, _ in self._listing("")})

    def files(self) -> Iterator[tuple[str, str]]:
        # One flat listing for each folder at the second level: few requests, and no listing of everything.
        root = len(self._locate()[1]) + 1
        for name, info in self._listing(""):
            for key, inner in self._listing(name) if info["type"] == "directory" else [(name, info)]:
                if inner["type"] == "directory":
                    found = self._call("find", key, detail=True) or {}
                    yield from ((path[root:], _remote_stamp(file)) for path, file in found.items())
                else:
                    yield key, _remote_stamp(inner)

    def remove(self, key: str) -> None:
        self._call("rm_file", key)

    def clear(self) -> None:
        self._each_file(self.remove)

    def is_file(self) -> bool:
        info = self._call("info", "")
        return bool(info) and info["type"] == "file"

    def copy_to(self, target: Folder, skip: str) -> None:
        """Copy every file but one, inside the server."""

        def copy(key: str) -> None:
            if key != skip:
                self._call("cp_file", key, self._moved(target.path)._locate(key)[1])  # type: ignore[attr-defined]

        self._each_file(copy)

    def _each_file(self, action: Any) -> None:
        keys = (key for key, _ in self.files())
        with ThreadPoolExecutor(32) as pool:
            while batch := list(islice(keys, 4096)):
                list(pool.map(action, batch))


def _remote_stamp(info: dict[str, Any]) -> str:
    version = next((info[key] for key in ("ETag", "etag", "mtime", "created") if info.get(key)), "")
    return f"{info.get('size')}:{version}"
