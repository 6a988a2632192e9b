"""The seal by which we know a file as ours and unchanged: one word with a checksum of the whole content.

A writer puts a blank seal where its format has room for a comment, and the checksum is filled in
afterwards. It covers the content as it was with the blank seal, before any compression.
"""

import gzip
import re
import zlib
from dataclasses import dataclass, replace
from typing import IO, Literal

import google_crc32c

from skysift.store.checksum import digest

Kind = Literal["maps", "sources", "report", "picture"]

_SEAL = re.compile(rb"skysift:([a-z]+):([0-9a-f]{24}):([0-9a-f]{8})")
_PIECE = 1 << 20  # bytes read at a time; a seal must lie in the first piece
_GZIP_START = b"\x1f\x8b"


@dataclass(frozen=True)
class Seal:
    kind: str
    identity: str  # a digest of what the file was made from
    checksum: int = 0

    @staticmethod
    def blank(kind: Kind, identity: str | None) -> "Seal":
        return Seal(kind, digest(identity))

    def __str__(self) -> str:
        return f"skysift:{self.kind}:{self.identity}:{self.checksum:08x}"


def seals_in(text: bytes) -> list[Seal]:
    return [
        Seal(kind.decode(), identity.decode(), int(checksum, 16))
        for kind, identity, checksum in _SEAL.findall(text)
    ]


def fill_in(path: str, blank: Seal) -> tuple[Seal, bool]:
    """Return a finished file's seal, and whether the file has a blank one that now holds it."""
    with open(path, "r+b") as file:
        head = file.read(_PIECE)
        seal = replace(blank, checksum=_checksum(head, file))
        place = head.find(str(blank).encode())
        if place >= 0:
            file.seek(place)
            file.write(str(seal).encode())
    return seal, place >= 0


def examine(file: IO[bytes], beside: list[Seal]) -> tuple[Seal | None, bool]:
    """Return a file's seal, if it has one, and whether the content is as it was sealed.

    `beside` are the seals that are kept next to a file whose format has no room for one.
    """
    is_compressed = file.read(len(_GZIP_START)) == _GZIP_START
    file.seek(0)
    content = gzip.GzipFile(fileobj=file, mode="rb") if is_compressed else file
    seals = beside
    try:
        head = content.read(_PIECE)
        if inside := seals_in(head)[:1]:
            seals = inside
            head = head.replace(str(inside[0]).encode(), str(replace(inside[0], checksum=0)).encode(), 1)
        checksum = _checksum(head, content) if seals else None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        checksum = None
    for seal in seals:
        if seal.checksum == checksum:
            return seal, True
    return (seals[0] if seals else None), False


def _checksum(head: bytes, rest: IO[bytes] | gzip.GzipFile) -> int:
    checksum = google_crc32c.value(head)
    while piece := rest.read(_PIECE):
        checksum = google_crc32c.extend(checksum, piece)
    return int(checksum)
