"""A folder of files, on disk or behind an fsspec URL. Keys are relative and use `/`."""

import posixpath
import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO

from skysift.errors import OutputError

PARTIAL = ".partial"


class Folder(ABC):
    path: str

    def __str__(self) -> str:
        return without_credentials(self.path)

    def __truediv__(self, key: str) -> "Folder":
        return self._moved(posixpath.join(self.path, key))

    def beside(self, pattern: str) -> "Folder":
        """The sibling whose name is `pattern` with `{}` for this folder's name."""
        parent, name = posixpath.split(self.path)
        return self._moved(posixpath.join(parent, pattern.format(name)))

    def holds(self, other: "Folder") -> bool:
        """The scheme is left out, since one storage may have several, as in s3:// and s3a://."""
        outer, inner = (re.sub(r"^\w+://", "//", folder.path).rstrip("/") + "/" for folder in (self, other))
        return inner.startswith(outer) and ("://" in self.path) == ("://" in other.path)

    def own_stamp(self) -> str | None:
        """That of the file at this very path."""
        return self.beside("").stamp(posixpath.basename(self.path))

    def check_shared(self, key: str) -> None:
        """Refuse unless a file that the driver wrote is there, or a worker would fill a folder of its own."""
        if self.stamp(key) is None:
            raise OutputError(
                f"The work folder {self} cannot be seen from {socket.gethostname()}. "
                "Put the output on storage that every worker shares."
            )

    def _moved(self, path: str) -> "Folder":
        moved = object.__new__(type(self))
        moved.__dict__.update(self.__dict__, path=path)
        return moved

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """A file's bytes, or None if there is no such file."""

    @abstractmethod
    def read_range(self, key: str, start: int, length: int) -> bytes | None:
        """Some of a file's bytes, or None if there is no such file."""

    @abstractmethod
    def open(self) -> IO[bytes]:
        """The file at this very path, to read."""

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
