"""Pixels that stay out of a fit or an estimate, but not out of its result: a map or a latitude cut."""

import os
import re
import zlib
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from skysift import schema
from skysift.config.options import Option, PathLike
from skysift.cube.arrays import unmasked
from skysift.cube.contents import Contents
from skysift.engine.grid import tiled_grid
from skysift.errors import InputError, OptionError
from skysift.store.arrays import Array, Cache, ChunkedArray, regular_edges
from skysift.store.checksum import digest
from skysift.store.layout import Index

_CUT = re.compile(
    r"(?i)\s*(?:\|\s*(?P<abs>b|glat|dec)\s*\||abs\((?P<call>b|glat|dec)\)|(?P<signed>b|glat|dec))"
    r"\s*(?P<side>[<>]=?)\s*(?P<degrees>[-+]?(?:\d+\.?\d*|\.\d+))\s*(?:deg|°)?\s*"
)


def _exclusions(value: Any) -> list[Any]:
    several = isinstance(value, list | tuple) and all(
        isinstance(part, str | os.PathLike) or hasattr(part, "dtype") for part in value
    )
    return [os.fspath(p) if isinstance(p, os.PathLike) else p for p in (value if several else [value])]


Exclusion = PathLike | xr.DataArray | ArrayLike
Exclude = Annotated[
    Exclusion | Sequence[Exclusion] | None,
    Option(
        "Do not learn from the pixels that are not 0 in a map, or a range of latitude: '|b|<2', 'dec>60'.",
        _exclusions,
        "SRC|CUT",
        repeated=True,
        paths=r"(?P<path>[^<>]*)",
    ),
]


def recorded(exclusions: Any) -> list[str]:
    return [part if isinstance(part, str) else "an array" for part in exclusions or ()]


def exclusion_maps(exclude: Exclude, source: Contents, ordering: str | None) -> list[Array]:
    return [] if exclude is None else [exclusion_map(part, source, ordering) for part in _exclusions(exclude)]


def exclusion_map(exclusion: Any, source: Contents, ordering: str | None) -> Array:
    counts = source.arrays["counts"]
    if isinstance(exclusion, str):
        if cut := _CUT.fullmatch(exclusion):
            return _Latitudes(cut, source.coords)
        if re.search("[<>]", exclusion) and not os.path.exists(exclusion):
            raise OptionError(
                f"exclude must be a map, or a cut in degrees such as '|b|<2' or 'dec>60', not {exclusion!r}."
            )
        from skysift.formats.maps.assembling import map_for_cube
        from skysift.formats.maps.reader import MapReader

        sizes = {dim: counts.sizes[dim] for dim in schema.in_order(counts.dims)}
        reader = MapReader(ordering=ordering)
        array = map_for_cube(exclusion, "exclude", source.coords, sizes, reader)
        reader.check_options()
        return array
    if not isinstance(exclusion, xr.DataArray):
        values = exclusion if hasattr(exclusion, "__dask_graph__") else unmasked(exclusion)
        if not 0 < values.ndim <= len(counts.dims):
            raise OptionError(
                "exclude must be a map on the grid of the counts, its path, or a cut such as '|b|<2'."
            )
        exclusion = xr.DataArray(values, dims=counts.dims[-values.ndim :])
    schema.check_variable(source.label, "exclude", exclusion.sizes, exclusion.dtype, counts.sizes)
    source.check_sky(exclusion)
    try:
        xr.align(exclusion, source.coords, join="exact", copy=False)
    except ValueError:
        raise InputError(
            "exclude and the counts are on different grids. Give them the same coordinates."
        ) from None
    return Contents.of(xr.Dataset({"exclude": exclusion.variable})).arrays["exclude"]


class _Latitudes(ChunkedArray):
    """True within a cut. Worked out once and kept packed, since every band of every pass reads it."""

    def __init__(self, cut: re.Match[str], coords: xr.Dataset) -> None:
        from astropy.coordinates import SkyCoord

        from skysift.sky.geometry import sky_of

        sky, name = sky_of(coords), (cut["abs"] or cut["call"] or cut["signed"]).lower()
        grid, frame = tiled_grid(sky.sizes), "icrs" if name == "dec" else "galactic"
        self.dims, self.shape, self.chunks, self.dtype = (
            grid.dims,
            grid.shape,
            grid.block_shape,
            np.dtype(bool),
        )
        self.edges = regular_edges(self.shape, self.chunks)
        beyond = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}[cut["side"]]
        self._packed = {}
        for index in np.ndindex(grid.counts):
            block = grid.block(index)
            lon, lat = sky.centres(block.region)
            if sky.frame().name != frame:
                lat = SkyCoord(lon, lat, unit="deg", frame=sky.frame()).transform_to(frame).spherical.lat.deg
            inside = beyond(lat if cut["signed"] else np.abs(lat), float(cut["degrees"]))
            self._packed[index] = block.shape, zlib.compress(inside.tobytes(), 1)

    def load(self, index: Index, cache: Cache) -> NDArray[Any]:
        shape, packed = self._packed[index]
        return np.frombuffer(zlib.decompress(packed), bool).reshape(shape)

    def identity(self) -> str:
        return digest([np.frombuffer(packed, np.uint8) for _, packed in self._packed.values()])
