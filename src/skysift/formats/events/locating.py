"""The pixel of each event. Kernels find nearly all; astropy settles those on an edge, and odd projections."""

from abc import ABC, abstractmethod
from typing import Any

import astropy.units as u
import astropy_healpix
import numpy as np

from skysift.formats.events.frames import CelestialFrame, plain_projection, rotation, to_native, to_plane
from skysift.formats.events.positions import Positions
from skysift.kernels import projections
from skysift.kernels.types import Floats
from skysift.sky.geometry import Geometry
from skysift.sky.healpix import HealpixGeometry
from skysift.sky.image import ImageGeometry

_EDGE_PIXELS, _EDGE_RADIANS = 1e-7, 1e-13  # the kernels and wcslib agree far better than this


class Locator(ABC):
    """Gives positions along the grid's sky dimensions, with pixel edges at whole numbers."""

    def __init__(self, source: Positions, frame: CelestialFrame, native: Floats | None) -> None:
        """`native` turns the grid's frame to the sphere that the kernels want; None if they cannot serve."""
        self._source, self._frame, self._native = source, frame, native
        self._turn = rotation(source.frame, frame)

    def __call__(self, a: Floats, b: Floats, wanted: Any) -> list[Floats]:
        """Of what `Positions.read` gave. The result is only good where `wanted`."""
        if self._native is None:
            found, doubtful = self._nowhere(len(a)), wanted
        else:
            found, doubt = self._by_kernel(*self._vectors(a, b, wanted, self._native))
            doubtful = (doubt != 0) & wanted
        if doubtful.any():
            chosen = np.flatnonzero(doubtful)
            for axis, values in zip(
                found, self._by_astropy(*self._lonlat(a[chosen], b[chosen])), strict=True
            ):
                axis[chosen] = values
        return self._finished(found)

    def _vectors(self, a: Floats, b: Floats, wanted: Any, native: Floats) -> Floats:
        vectors = np.empty((3, len(a)))
        if self._turn is None:
            projections.sphere_vectors(*self._lonlat(a * _or_nan(wanted), b), native, *vectors)
        elif self._source.tangent is not None:
            projections.tangent_vectors(a, b, native @ self._turn @ self._source.tangent, *vectors)
        else:
            projections.sphere_vectors(*self._source.lonlat(a, b), native @ self._turn, *vectors)
        return vectors

    def _lonlat(self, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        lon, lat = self._source.lonlat(a, b)
        lon, lat = self._source.frame.convert(lon, lat * _or_nan(np.isfinite(lon)), self._frame)
        return np.ascontiguousarray(lon), np.ascontiguousarray(lat)

    def _nowhere(self, size: int) -> list[Any]:
        return [np.full(size, np.nan), np.full(size, np.nan)]

    @abstractmethod
    def _by_kernel(self, *vectors: Floats) -> tuple[list[Any], Floats]: ...

    @abstractmethod
    def _by_astropy(self, lon: Floats, lat: Floats) -> list[Any]: ...

    @abstractmethod
    def _finished(self, found: list[Any]) -> list[Floats]: ...


def locator(source: Positions, geometry: Geometry) -> Locator:
    """One for each thread, since it holds a WCS."""
    return (
        _OnHealpix(source, geometry)
        if isinstance(geometry, HealpixGeometry)
        else _ImageLocator(source, geometry)
    )


class _ImageLocator(Locator):
    def __init__(self, source: Positions, geometry: ImageGeometry) -> None:
        self._wcs, self._edges, self._sizes = geometry.wcs(), geometry.edges(), geometry.sizes
        frame, code = CelestialFrame.of(self._wcs, "The grid"), plain_projection(self._wcs)
        super().__init__(source, frame, to_native(self._wcs) if code in projections.PROJECTIONS else None)
        if code in projections.PROJECTIONS:
            self._kind = projections.PROJECTIONS.index(code)
            self._matrix = np.array([[1, 0, 0.5], [0, 1, 0.5]]) @ np.linalg.inv(to_plane(self._wcs))
            self._tolerance = _EDGE_PIXELS + _EDGE_RADIANS * np.abs(self._matrix[:, :2]).max()

    def _by_kernel(self, *vectors: Floats) -> tuple[list[Any], Floats]:
        projections.project(self._kind, *vectors)
        projections.plane_pixels(self._matrix, self._tolerance, *vectors)
        x, y, doubt = vectors
        return [y, x], doubt

    def _by_astropy(self, lon: Floats, lat: Floats) -> list[Any]:
        wcs = self._wcs
        world = np.column_stack([lon, lat] if wcs.wcs.lng == 0 else [lat, lon])
        pixels = wcs.wcs_world2pix(world, 0)
        if wcs.has_distortion:
            # Far from the image the iteration may stop anywhere, so only a true solution counts.
            with np.errstate(all="ignore"):
                plain, pixels = pixels, wcs.all_world2pix(world, 0, tolerance=1e-8, maxiter=50, quiet=True)
                pixels[~(np.abs(wcs.pix2foc(pixels, 0) - plain).max(axis=1) < 1e-3)] = np.nan
        return [pixels[:, 1] + 0.5, pixels[:, 0] + 0.5]

    def _finished(self, found: list[Any]) -> list[Floats]:
        """An event on the seam or a pole is inside an all-sky map."""
        (y, x), edges = found, self._edges
        if edges.wraps and (beyond := (x < 0) | (x >= self._sizes["x"])).any():
            x[beyond] = np.floor(x[beyond]) % self._sizes["x"]
        if edges.bottom is not None or edges.top is not None:
            top = np.inf if edges.top is None else self._sizes["y"] - 0.5
            np.clip(y, -np.inf if edges.bottom is None else 0.5, top, out=y)
        return found


class _OnHealpix(Locator):
    def __init__(self, source: Positions, geometry: HealpixGeometry) -> None:
        super().__init__(source, CelestialFrame.of_grid(geometry), np.eye(3))
        self._nside, self._geometry = geometry.nside, geometry

    def _by_kernel(self, *vectors: Floats) -> tuple[list[Any], Floats]:
        cells = np.empty(len(vectors[0]), np.int64)
        projections.nested_cells(self._nside.bit_length() - 1, *vectors, cells)
        return [cells], vectors[2]

    def _by_astropy(self, lon: Floats, lat: Floats) -> list[Any]:
        return [astropy_healpix.lonlat_to_healpix(lon * u.deg, lat * u.deg, self._nside, order="nested")]

    def _finished(self, found: list[Any]) -> list[Floats]:
        return [self._geometry.places(found[0]).astype(np.float64)]


def _or_nan(known: Any) -> Floats:
    return np.where(known, 1.0, np.nan)
