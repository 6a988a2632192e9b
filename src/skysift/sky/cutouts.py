"""The part of a cube around a position."""

import math
from typing import Any

import astropy.units as u
import numpy as np
import xarray as xr
from astropy.coordinates import Angle, SkyCoord
from astropy.wcs.utils import proj_plane_pixel_scales

from skysift.errors import InputError, OptionError
from skysift.sky.geometry import sky_of
from skysift.sky.healpix import HealpixGeometry, disc
from skysift.sky.image import ImageGeometry, move_reference
from skysift.sky.marker import SKY, marked_dataset, without_marks
from skysift.sky.sphere import to_pixel


def cutout(cube: xr.Dataset, position: SkyCoord, size: Any) -> xr.Dataset:
    """A box of `size`, an angle or (height, width), cut at the edge. On HEALPix, a disc that wide."""
    geometry = sky_of(cube)
    if not set(geometry.sizes) <= set(cube.dims):
        raise InputError("The cube is a single row, column or cell. Take the cutout before selecting it.")
    height, width = _degrees(size)
    if not isinstance(position, SkyCoord) or not position.isscalar:
        raise OptionError("position must be one astropy SkyCoord.")
    place = position.transform_to(geometry.frame(), merge_attributes=False).spherical
    if isinstance(geometry, HealpixGeometry):
        inside = cube.indexes["cell"].get_indexer(
            disc(geometry.nside, place.lon.deg, place.lat.deg, max(height, width) / 2)
        )
        part = cube.isel(cell=inside[inside >= 0])
    else:
        part = _box(cube, geometry, place, height, width)
    if not all(part.sizes[dim] for dim in geometry.sizes):
        raise InputError(
            f"The cube has no pixel near ({place.lon.deg:.4f}°, {place.lat.deg:.4f}°) in its own frame."
        )
    return part


def _box(cube: xr.Dataset, geometry: ImageGeometry, place: Any, height: float, width: float) -> xr.Dataset:
    """`place` is in the image's own frame."""
    wcs = geometry.wcs()
    centre = np.array(to_pixel(wcs, place.lon.deg, place.lat.deg), float)
    if not np.isfinite(centre).all():
        return cube.isel(x=slice(0))
    sides = [
        max(round(angle / scale), 1)
        for angle, scale in zip((width, height), proj_plane_pixel_scales(wcs), strict=True)
    ]
    columns, rows = (
        range(start := math.ceil(c - side / 2), start + side) for c, side in zip(centre, sides, strict=True)
    )
    part, across = cube.isel(y=slice(max(rows.start, 0), max(rows.stop, 0))), len(geometry.columns)
    wraps, parent = geometry.edges().wraps, geometry.parent_wcs()
    if wraps and len(columns) >= across:
        return part
    # Over the seam the pixel numbers run on, and the reference point moves to keep them on the projection.
    numbers = geometry.columns.start + np.asarray(columns) * geometry.columns.step
    inside = 0 <= columns.start <= across - len(columns)
    if inside or not wraps or not move_reference(parent, numbers[len(numbers) // 2]):
        return part.isel(x=slice(max(columns.start, 0), max(columns.stop, 0)))
    moved = ImageGeometry.of(parent, (0, 0)).coords()[SKY]
    part = part.isel(x=np.asarray(columns) % across).assign_coords({"x": numbers, SKY: moved})
    variables = {str(name): without_marks(values.variable) for name, values in part.data_vars.items()}
    moved_part = marked_dataset(variables, part.coords.to_dataset(), part.attrs)
    moved_part.encoding = part.encoding
    return moved_part


def _degrees(size: Any) -> tuple[float, float]:
    try:
        height, width = np.broadcast_to(
            Angle(list(size) if isinstance(size, tuple) else size).to_value(u.deg), 2
        )
        if 0 < height < np.inf and 0 < width < np.inf:
            return float(height), float(width)
    except (ValueError, TypeError):
        pass
    raise OptionError(
        f"size must be an angle with its unit, such as '2deg', or two as (height, width), not {size!r}."
    )
