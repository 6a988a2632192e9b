"""Input files as plain local bytes: one that is compressed or remote is unpacked once."""

import bz2
import contextlib
import gzip
import lzma
import os
import shutil
import socket
import zlib
from dataclasses import dataclass
from typing import IO, Any

from skysift.errors import InputError, OutputError, writing_to
from skysift.store.arrays import Array
from skysift.store.folder import Folder, without_credentials
from skysift.store.layout import Index
from skysift.store.local_folder import LocalFolder
from skysift.store.locations import folder_at
from skysift.store.scratch import Scratch

FITS_START, NPY_START = b"SIMPLE  =", b"\x93NUMPY"
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


@dataclass(frozen=True)
class InputFile:
    label: str
    location: Folder  # of the original
    local: str  # the plain bytes
    stamp: str | None  # of the original, from before it was read
    is_fits: bool
    scratch: Scratch

    @staticmethod
    def open(path: str, scratch: Scratch) -> "InputFile":
        location, label = folder_at(path), without_credentials(path)
        stamp, local = location.own_stamp(), location.path
        with contextlib.ExitStack() as stack:
            stream = packed = stack.enter_context(location.open())
            start = _peek(stream)
            try:
                for magic, unpacker in _UNPACKERS.items():
                    if start.startswith(magic):
                        stream = stack.enter_context(unpacker(packed))
                start = stream.read(len(FITS_START))
                if not start.startswith((FITS_START, NPY_START)):
                    problem = "is neither a FITS file nor a .npy array" if start else "is empty"
                    raise InputError(f"{label} {problem}. Check the path, or fetch the file again.")
                if stream is not packed or not isinstance(location, LocalFolder):
                    with writing_to(scratch), open(local := scratch.new_path(), "wb") as plain:
                        plain.write(start)
                        shutil.copyfileobj(stream, plain, 1 << 20)
            except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
                if isinstance(error, OutputError) or getattr(error, "errno", None):
                    raise
                raise InputError(
                    f"{label} is truncated or damaged ({error}). Fetch the file again."
                ) from None
        return InputFile(label, location, local, stamp, start == FITS_START, scratch)

    def current_stamp(self) -> str | None:
        return self.location.own_stamp()

    def check_current(self) -> None:
        if not os.path.exists(self.local):
            raise InputError(
                f"{self.label} cannot be seen from {socket.gethostname()}, at {self.local}. Put it on "
                "storage that every worker shares; a compressed file is unpacked beside a local output, or "
                "else in TMPDIR."
            )
        if isinstance(self.location, LocalFolder) and self.local == self.location.path:  # noqa: SIM102
            if self.current_stamp() != self.stamp:
                raise InputError(f"{self.label} changed after it was opened. Run the command again.")


class FileArray(Array):
    """Values in one part of an input file."""

    def __init__(self, file: InputFile, part: str) -> None:
        self.file, self._part, self.location = file, part, file.location

    def stamp(self, index: Index) -> tuple[str, str | None]:
        return f"{self.location}[{self._part}]", self.file.stamp

    def identity(self) -> str:
        self.file.check_current()
        return f"{self._part} {self.file.stamp} {self.file.current_stamp()}"

    def check_current(self) -> None:
        self.file.check_current()


def _peek(stream: IO[bytes]) -> bytes:
    start = stream.read(8)
    stream.seek(0)
    return start
