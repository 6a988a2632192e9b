"""Find a source table's rows on a map."""

from typing import Any

import astropy.units as u
import numpy as np
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.table import Table

from skysift.errors import InputError
from skysift.formats.tables.position_columns import read_positions
from skysift.kernels.types import Floats, Indices
from skysift.report.canvas import Canvas
from skysift.report.tiles import CellTiles, Tiles, flat_places
from skysift.sky.scales import pixel_degrees
from skysift.sky.sphere import to_pixel

STAMP = 25  # pixels on a side of a cutout


def _lonlat(table: Table, tiles: Tiles) -> tuple[Floats, Floats]:
    """In the frame of a map that is on the sphere."""
    geometry: Any = tiles.geometry
    if not len(table):
        return np.zeros(0), np.zeros(0)
    if not geometry.on_sky:
        return geometry.lonlat(_column(table, "cell").astype(np.int64))
    place = read_positions(table).transform_to(geometry.frame(), merge_attributes=False).spherical
    return place.lon.deg, place.lat.deg


def _column(table: Table, name: str) -> Floats:
    if name not in table.colnames:
        raise InputError(f"The map has no sky coordinates, so the sources need a column '{name}'. Add it.")
    return np.ma.filled(np.ma.asarray(table[name], float), np.nan)


def _array_positions(table: Table, tiles: Tiles, coords: xr.Dataset) -> tuple[Floats, Floats]:
    """x and y in an image's array."""
    if tiles.geometry is not None and not isinstance(tiles, CellTiles):
        return to_pixel(tiles.geometry.wcs(), *_lonlat(table, tiles))
    y, x = (
        (_column(table, dim) - start) / step for dim in tiles.sizes for start, step in [axis_of(coords, dim)]
    )
    return x, y


def axis_of(coords: xr.Dataset, dim: str) -> tuple[float, float]:
    """The first value and the step of an evenly spaced coordinate; else of the positions along it."""
    values = coords[dim].values if dim in coords.coords else np.zeros(0)
    if values.dtype.kind not in "iuf" or not values.size:
        return 0.0, 1.0
    steps = np.diff(values.astype(float)) if len(values) > 1 else np.ones(1)
    return (
        (float(values[0]), float(steps[0]))
        if steps[0] and np.allclose(steps, steps[0], 1e-3, 0)
        else (0.0, 1.0)
    )


def canvas_positions(table: Table, canvas: Canvas, coords: xr.Dataset) -> tuple[Floats, Floats]:
    if canvas.wcs is not None:
        return canvas.position(*_lonlat(table, canvas.tiles))
    x, y = ((at + 0.5) / canvas.tiles.factor - 0.5 for at in _array_positions(table, canvas.tiles, coords))
    return x, y


def stamp_places(table: Table, tiles: Tiles, coords: xr.Dataset) -> Indices:
    """For each row, the flat places in the map of a square of pixels around it; -1 outside."""
    up, right = np.indices((STAMP, STAMP)) - STAMP // 2
    if isinstance(tiles, CellTiles):
        lon, lat = (angle[:, None, None] for angle in _lonlat(table, tiles))
        step = pixel_degrees(tiles.geometry) * u.deg
        around = SkyCoord(lon, lat, unit="deg").directional_offset_by(
            np.arctan2(-right, up) * u.rad, np.hypot(up, right) * step
        )
        return tiles.geometry.places_at(around.ra.deg, around.dec.deg)
    x, y = (at[:, None, None] for at in _array_positions(table, tiles, coords))
    shape, x = tuple(tiles.sizes.values()), np.floor(x + 0.5) + right
    wraps = tiles.geometry is not None and tiles.geometry.edges().wraps
    return flat_places(x % shape[1] if wraps else x, y + up, shape)
