"""A store's coordinates, to and from xarray. Long ones never sit in memory if they are a plain range."""

import contextlib
import itertools
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd
import xarray as xr

from skysift.errors import InputError
from skysift.schema import Variable
from skysift.store import layout
from skysift.store.arrays import Cache, regular_edges
from skysift.store.checksum import digest
from skysift.store.decoding import plain_attrs
from skysift.store.manifest import ROOT
from skysift.store.reading import StoredArray

_CHUNK = 1 << 20


def read_coordinate(array: StoredArray) -> xr.Variable:
    attrs = plain_attrs(array.layout.attrs)
    if array.dims == (array.name,) and array.shape[0] > _CHUNK and (run := _as_range(array)) is not None:
        return xr.Variable(array.dims, pd.RangeIndex(run.start, run.stop), attrs)
    values = np.array(array.read({}, Cache())) if all(array.shape) else np.empty(array.shape)
    variable = xr.Variable(array.dims, values.astype(object) if values.dtype.kind == "T" else values, attrs)
    if " since " in str(attrs.get("units")) or "timedelta" in str(array.layout.attrs.get("dtype")):
        with contextlib.suppress(ValueError, OverflowError):  # such as seconds since a mission's start
            coded = xr.Dataset({"coded": variable})
            return xr.decode_cf(coded, decode_timedelta=True)["coded"].variable.load()
    return variable


def _as_range(array: StoredArray) -> range | None:
    run = None
    for i, start in enumerate(array.edges[0]):
        values = array.load((i,), Cache())[: array.shape[0] - start]
        if values.dtype.kind != "i":
            return None
        run = run or range(values[0], values[0] + array.shape[0])
        if not np.array_equal(values, np.arange(len(values)) + run[start]):
            return None
    return run


def check_names(coords: xr.Dataset) -> None:
    """A name is that of a folder, and unless it is a dimension's, a word in a list of them."""
    for name in map(str, coords.variables):
        if re.search(r"^[.]|^$|[/\\]", name) or (name not in coords.dims and re.search(r"\s", name)):
            raise InputError(
                f"A Zarr store cannot hold a coordinate named {name!r}. Rename it with cube.rename, "
                "without spaces, slashes or a leading dot."
            )


def coordinate_files(name: str, variable: xr.Variable) -> Iterator[tuple[str, bytes]]:
    """The key and bytes of each file of a stored coordinate."""
    if (
        variable.dtype.kind == "O"
        and variable.ndim == 1
        and any(isinstance(label, tuple) for label in variable.values[:1])
    ):
        return  # a stacked dimension, whose levels are coordinates of their own
    if variable.dtype.kind not in "buif":
        yield from _files_by_xarray(name, variable)
        return
    chunks = _chunks(variable.shape)
    stored = Variable(variable.dtype.name)
    attrs = json_attrs(variable.attrs)
    if variable.dtype.kind == "f":  # xarray would want it in a code of its own
        attrs.pop("_FillValue", None)
    described = layout.describe(cast(Any, variable.sizes), chunks, stored, attrs)
    yield f"{name}/{ROOT}", to_json(described)
    form = layout.parse(described)
    for index, values in _pieces(variable):
        padding = [(0, size - have) for size, have in zip(chunks, values.shape, strict=True)]
        yield (
            f"{name}/{form.key(index)}",
            b"".join(layout.encode(np.pad(values, padding) if padding else values, stored.shuffle)),
        )


def _files_by_xarray(name: str, variable: xr.Variable) -> Iterator[tuple[str, bytes]]:
    """Times and text, whose encoding xarray knows."""
    from zarr.codecs import Crc32cCodec
    from zarr.storage import MemoryStore

    files: dict[str, Any] = {}
    values = variable.values.astype(object) if variable.dtype.kind in "SUT" else variable.values
    if values.dtype == object and not all(
        isinstance(v, str | bytes) or hasattr(v, "calendar") for v in values.flat
    ):
        values = np.frompyfunc(str, 1, 1)(values, out=np.empty(values.shape, object))  # such as intervals
    single = xr.Dataset({name: (variable.dims, values, json_attrs(variable.attrs))})
    with warnings.catch_warnings(action="ignore"):
        encoding = {name: {"compressors": [Crc32cCodec()]}}
        single.to_zarr(
            MemoryStore(files), encoding=encoding, consolidated=False, write_empty_chunks=True, zarr_format=3
        )
    for key, data in files.items():
        if key != ROOT:
            yield key, to_json(json.loads(data.to_bytes())) if key.endswith(ROOT) else data.to_bytes()


def coords_digest(coords: xr.Dataset) -> str:
    """A hash of the coordinates' names, attributes and values."""
    return digest(
        {
            str(name): [variable.dims, json_attrs(variable.attrs), list(_digests(variable))]
            for name, variable in coords.variables.items()
        }
    )


def _digests(variable: xr.Variable) -> Iterator[str]:
    """Objects, such as intervals, are stored as their text, so that is what counts."""
    for _, values in _pieces(variable):
        yield digest(list(map(str, values.flat)) if values.dtype.hasobject else values)


def _chunks(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (max(1, min(shape[0], _CHUNK // math.prod(shape[1:]))), *shape[1:]) if shape else ()


def _pieces(variable: xr.Variable) -> Iterator[tuple[tuple[int, ...], Any]]:
    chunks = _chunks(variable.shape)
    for cut in itertools.product(*map(enumerate, regular_edges(variable.shape, chunks))):
        slices = tuple(slice(start, start + size) for (_, start), size in zip(cut, chunks, strict=True))
        yield tuple(i for i, _ in cut), np.asarray(variable[slices].values)


def to_json(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def json_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Attributes as strict JSON: what it cannot hold becomes text."""
    text = json.dumps(
        dict(attrs), skipkeys=True, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v)
    )
    return json.loads(text, parse_constant=str)
