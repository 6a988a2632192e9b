"""Tell a NaN that a user meant from one that xarray made of a fill value of 0 or 1.

In Zarr format 2, xarray reads every value that equals the fill value as NaN, which would mask the empty
sky. `Decoder` turns such NaN back. That is right only while every NaN is xarray's own.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from skysift.errors import InputError
from skysift.schema import Region
from skysift.store.arrays import Cache
from skysift.store.decoding import Decoder
from skysift.store.locations import folder_at
from skysift.store.reading import StoredArray, open_store

_OPENING = ("original-", "open_dataset-")
_REARRANGING = ("xarray-", "getitem-", "transpose-", "rechunk-", "concatenate-", "stack-", "broadcast_to-")


def with_true_blanks(name: str, variable: xr.Variable, source: Any = None) -> xr.Variable:
    """A variable whose encoding says truly what its NaN mean. `source` is the store that it came from."""
    fill = Decoder.of({}, variable.encoding).nan_means
    if fill is None or variable.dtype.kind not in "fO" or (fill == 0 and name in ("mask", "exposure")):
        return variable
    stored = _stored(name, source)
    if _is_as_read(variable):
        if stored is None or not _holds_nan(stored):
            return variable
    elif not variable.isnull().any():
        return variable
    if stored is not None and stored.sizes == dict(variable.sizes):
        hides_fill = is_meant = False
        for region, values in _chunks(stored):
            blank = variable.isel(region).isnull().transpose(*stored.dims).values
            hides_fill |= bool((blank & (values == fill)).any())
            is_meant |= bool((blank & (values != fill)).any())
        if not is_meant:
            return variable
        if not hides_fill:
            return xr.Variable(variable.dims, variable.data, variable.attrs)
    raise InputError(
        f"{name} holds NaN that could be masked pixels or values of {fill:g}, since xarray reads a fill "
        f"value of {fill:g} as NaN. Open the store with skysift.open_cube, or restore those values with "
        f".fillna({fill:g}) before you mask any."
    )


def _is_as_read(variable: xr.Variable) -> bool:
    """Whether nothing but selections can have happened to it."""
    if variable.chunks is None:
        return not variable._in_memory
    layers = list(variable.data.dask.layers)
    was_opened = any(layer.startswith(_OPENING) for layer in layers)
    return was_opened and all(layer.startswith(_OPENING + _REARRANGING) for layer in layers)


def _stored(name: str, source: Any) -> StoredArray | None:
    if isinstance(source, str | os.PathLike):
        with contextlib.suppress(InputError):  # such as a netCDF file
            return open_store(folder_at(source)).arrays.get(name)
    return None


def _holds_nan(array: StoredArray) -> bool:
    return array.dtype.kind == "f" and any(np.isnan(values).any() for _, values in _chunks(array))


def _chunks(array: StoredArray) -> Iterator[tuple[Region, NDArray[Any]]]:
    for _, index in array.touches({}):
        spans = zip(array.dims, index, array.chunks, array.shape, strict=True)
        region = {dim: slice(i * step, min((i + 1) * step, size)) for dim, i, step, size in spans}
        yield region, array.read(region, Cache())
