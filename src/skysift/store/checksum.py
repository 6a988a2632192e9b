"""Zarr's crc32c trailer, which seals our chunks and our own records alike, and content digests."""

import dataclasses
import datetime
import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import google_crc32c
import numpy as np

from skysift.errors import SkysiftError

# The CRC of any bytes followed by their own CRC, so a check needs no copy without the trailer.
_RESIDUE = 0x48674BC7
_ARRAY = ".array"  # the key by which a record refers to an array


def trailer(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")


def is_sealed(data: bytes) -> bool:
    return len(data) > 4 and google_crc32c.value(data) == _RESIDUE


def seal_json(value: Any) -> bytes:
    """A line of JSON, then the bytes of any NumPy arrays that it refers to, then a checksum."""
    arrays = bytearray()

    def refer(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if not isinstance(item, np.ndarray) or item.dtype.hasobject:
            raise TypeError(f"A record holds JSON data and arrays of numbers, not a {type(item).__name__}")
        reference = {_ARRAY: [item.shape, item.dtype.str, len(arrays)]}
        arrays.extend(item.tobytes())
        return reference

    data = json.dumps(value, separators=(",", ":"), default=refer).encode()
    data += b"\n" + arrays if arrays else b""
    return data + trailer(data)


def unseal_json(data: bytes | None) -> Any:
    """What `seal_json` stored, or None if it is missing or damaged."""
    if not data or not is_sealed(data):
        return None
    text, _, arrays = data[:-4].partition(b"\n")

    def resolve(item: dict[str, Any]) -> Any:
        if _ARRAY not in item:
            return item
        shape, dtype, start = item[_ARRAY]
        return np.frombuffer(arrays, dtype, math.prod(shape), start).reshape(shape).copy()

    return json.loads(text, object_hook=resolve)


def digest_of_set(pairs: Iterable[tuple[str, str | None]]) -> str:
    """A sum of hashes, which needs neither the pairs in order nor a list of them."""
    hashes = (hashlib.sha256(os.fsencode(f"{key} {value}")).digest() for key, value in pairs)
    return digest(sum(map(int.from_bytes, hashes)))


def digest(*values: Any) -> str:
    """A short hash of some values, the same in every process. A type with no exact encoding is refused."""
    text = json.dumps(_encoded(values), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _encoded(value: Any) -> Any:
    """JSON data that holds all of a value."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return list(map(_encoded, value))
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: _encoded(item) for key, item in value.items()}
        return ["mapping", sorted(digest(key, item) for key, item in value.items())]
    if type(value) is np.ndarray or isinstance(value, np.generic | np.memmap):
        if value.dtype.kind in "OT":
            return _encoded(value.tolist())
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if hasattr(value, "settings") and callable(value.settings):
        return [type(value).__name__, _encoded(value.settings())]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return [type(value).__name__, _encoded(fields)]
    if isinstance(value, np.dtype):  # whose repr changes when it is pickled
        return value.descr
    if isinstance(value, range | slice | bytes | complex | datetime.date | PurePath):
        return repr(value)  # which for these is complete
    if isinstance(value, set | frozenset):
        return ["set", sorted(map(digest, value))]
    return [type(value).__name__, _encoded(_parts(value))]


def _parts(value: Any) -> Any:
    """What the containers of astropy, xarray and pandas hold. None of them is imported for this."""
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(value).__mro__}
    if "astropy.Table" in kinds:
        return list(value.columns.items())
    if "astropy.SkyCoord" in kinds:
        frame = value.frame
        attributes = {name: getattr(frame, name) for name in frame.frame_attributes}
        return frame.name, attributes, [getattr(value.data, name) for name in value.data.components]
    if "astropy.Time" in kinds:
        return value.scale, value.jd1, value.jd2
    if "astropy.UnitBase" in kinds:
        return value.to_string()
    if "xarray.DataArray" in kinds:
        return value.variable, dict(value.coords.variables)
    if "xarray.Variable" in kinds:
        return value.dims, value.values, value.attrs
    if "pandas.DataFrame" in kinds:
        return [(name, column.to_numpy()) for name, column in value.items()]
    if isinstance(value, np.ndarray):  # a masked array, a quantity or a table's column
        return np.asarray(value), np.ma.getmaskarray(value), str(getattr(value, "unit", None))
    raise SkysiftError(
        f"A value of type {type(value).__name__} cannot be part of an analysis's identity, so old results "
        "could not be told from new. Pass numbers, text, arrays, tables or dataclasses of them, or give the "
        "class a method `settings()` that returns such data."
    )
