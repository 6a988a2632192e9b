"""A folder on disk."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any

from skysift.errors import writing_to
from skysift.store.folder import PARTIAL, Folder
from skysift.store.threads import in_parallel


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        self.path = path

    def read(self, key: str) -> bytes | None:
        try:
            with open(f"{self.path}/{key}", "rb", buffering=0) as file:
                return file.readall()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_range(self, key: str, start: int, length: int) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), open(f"{self.path}/{key}", "rb", buffering=0) as file:
            file.seek(start)
            return file.read(length)
        return None

    def open(self) -> IO[bytes]:
        return open(self.path, "rb")

    def write(self, key: str, *parts: bytes) -> None:
        target = f"{self.path}/{key}"
        partial = f"{target}.{uuid.uuid4().hex[:8]}{PARTIAL}"
        if not os.path.isdir(parent := os.path.dirname(target)):
            os.makedirs(parent, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                file.writelines(parts)
            os.replace(partial, target)
        except BaseException as error:
            if isinstance(error, OSError) and error.errno and not error.filename:  # as when the disk is full
                error.filename = target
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
                with writing_to(entry.path), open(entry.path, "rb", buffering=0) as file:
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
        list(in_parallel(lambda folder: _wipe(folder, 1), folders, threads))
    else:
        for folder in folders:
            _wipe(folder, threads)
    os.rmdir(path)


def _local_stamp(status: os.stat_result) -> str:
    # A tool can put the modification time back, but not the change time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
