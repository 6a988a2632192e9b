"""Directions as unit vectors, and as the world coordinates of a WCS."""

import math
from typing import Any

import numpy as np
from astropy.wcs import WCS

from skysift.kernels.types import Floats


def unit_vectors(lon: Any, lat: Any) -> Floats:
    """From degrees, with the three components on the first axis."""
    lon, lat = np.radians(lon), np.radians(lat)
    return np.stack(np.broadcast_arrays(np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)))


def lonlat_of(vectors: Any) -> tuple[Floats, Floats]:
    """Degrees, of vectors of any length with their components on the first axis."""
    x, y, z = vectors
    return np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))


def chord(degrees: float) -> float:
    """The straight distance between unit vectors that far apart."""
    return 2 * math.sin(math.radians(degrees) / 2) if degrees < 180 else 2.01


def angle_of(chords: Any) -> Any:
    """The inverse of `chord`."""
    return np.degrees(2 * np.arcsin(np.minimum(chords / 2, 1)))


def to_lonlat(wcs: WCS, x: Any, y: Any, origin: int = 0) -> tuple[Floats, Floats]:
    """Degrees in the WCS's own frame; NaN off the sky."""
    world = wcs.all_pix2world(*np.broadcast_arrays(x, y), origin)
    return world[wcs.wcs.lng], world[wcs.wcs.lat]


def to_pixel(wcs: WCS, lon: Any, lat: Any) -> tuple[Floats, Floats]:
    return wcs.all_world2pix(*((lat, lon) if wcs.wcs.lng else (lon, lat)), 0, quiet=True)
