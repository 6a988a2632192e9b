"""The pixel of each event. Kernels find nearly all; astropy settles those on an edge, and odd projections."""

from typing import Any

import numpy as np

from skysift.formats.events.positions import Positions
from skysift.kernels import projections
from skysift.kernels.types import Floats
from skysift.sky.frames import rotation
from skysift.sky.geometry import Geometry
from skysift.sky.image import ImageGeometry
from skysift.sky.projection import HealpixProjection, projection_of

_EDGE_PIXELS, _EDGE_RADIANS = 1e-7, 1e-13  # the kernels and wcslib agree far better than this


class Locator:
    """Gives positions along the grid's sky dimensions, with pixel edges at whole numbers.

    Each thread needs its own, since it holds a WCS.
    """

    def __init__(self, source: Positions, geometry: Geometry) -> None:
        self._source, self._grid = source, projection_of(geometry)
        self._turn = rotation(source.frame, self._grid.frame)
        self._wcs = geometry.wcs() if isinstance(geometry, ImageGeometry) else None

    def __call__(self, a: Floats, b: Floats, wanted: Any) -> list[Floats]:
        """Of what `Positions.read` gave. The result is only good where `wanted`."""
        grid, vectors = self._grid, self._vectors(a, b, wanted)
        if isinstance(grid, HealpixProjection):
            cells, doubt = grid.by_kernel(vectors)
            if (chosen := np.flatnonzero((doubt != 0) & wanted)).size:
                cells[chosen] = grid.by_astropy(*self._lonlat(a[chosen], b[chosen]))
            return [grid.geometry.places(cells).astype(np.float64)]
        x, y, doubt = grid.by_kernel(vectors, _EDGE_PIXELS + _EDGE_RADIANS / grid.scale)
        if (chosen := np.flatnonzero((doubt != 0) & wanted)).size:
            x[chosen], y[chosen] = grid.by_wcslib(self._wcs, *self._lonlat(a[chosen], b[chosen]))
        x, y = grid.onto_map(x, y)
        return [y, x]

    def _vectors(self, a: Floats, b: Floats, wanted: Any) -> Floats:
        vectors = np.empty((3, len(a)))
        if self._turn is None:
            projections.sphere_vectors(*self._lonlat(a * _or_nan(wanted), b), np.eye(3), *vectors)
        elif self._source.tangent is not None:
            projections.tangent_vectors(a, b, self._turn @ self._source.tangent, *vectors)
        else:
            projections.sphere_vectors(*self._source.lonlat(a, b), self._turn, *vectors)
        return vectors

    def _lonlat(self, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        lon, lat = self._source.lonlat(a, b)
        lon, lat = self._source.frame.convert(lon, lat * _or_nan(np.isfinite(lon)), self._grid.frame)
        return np.ascontiguousarray(lon), np.ascontiguousarray(lat)


def _or_nan(known: Any) -> Floats:
    return np.where(known, 1.0, np.nan)
