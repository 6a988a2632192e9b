"""Zarr's crc32c trailer, which seals our chunks and our own records alike, and content digests."""

import hashlib
import json
import os
from collections.abc import Iterable
from typing import Any

import google_crc32c

# The CRC of any bytes followed by their own CRC, so a check needs no copy without the trailer.
_RESIDUE = 0x48674BC7


def trailer(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")


def is_sealed(data: bytes) -> bool:
    return len(data) > 4 and google_crc32c.value(data) == _RESIDUE


def seal_json(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    return text + trailer(text)


def unseal_json(data: bytes | None) -> Any:
    """What `seal_json` stored, or None if it is missing or damaged."""
    return json.loads(data[:-4]) if data and is_sealed(data) else None


def digest_of_set(pairs: Iterable[tuple[str, str | None]]) -> str:
    """A sum of hashes, which needs neither the pairs in order nor a list of them."""
    hashes = (hashlib.sha256(os.fsencode(f"{key} {value}")).digest() for key, value in pairs)
    return digest(sum(map(int.from_bytes, hashes)))


def digest(*values: Any) -> str:
    """A short hash of plain data and NumPy arrays, the same in every process."""

    def plain(value: Any) -> Any:
        if hasattr(value, "tobytes") and value.dtype.kind != "O":
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if hasattr(value, "__dataclass_fields__"):
            return [type(value).__name__, {name: getattr(value, name) for name in value.__dataclass_fields__}]
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    return hashlib.sha256(json.dumps(values, sort_keys=True, default=plain).encode()).hexdigest()[:24]
