"""Celestial frames, and the rotations between them and the native sphere of a WCS."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.coordinates.matrix_utilities import rotation_matrix
from astropy.wcs import WCS

from skysift.errors import InputError
from skysift.kernels.types import Floats
from skysift.sky.geometry import Geometry
from skysift.sky.healpix import HealpixGeometry
from skysift.sky.sphere import lonlat_of, unit_vectors

_EQUATORIAL = {"ICRS": "icrs", "FK5": "fk5", "FK4": "fk4", "FK4-NO-E": "fk4noeterms"}


@dataclass(frozen=True)
class CelestialFrame:
    name: str  # astropy's
    equinox: str | None = None

    @staticmethod
    def of(wcs: WCS, label: str) -> "CelestialFrame":
        wcs.wcs.set()
        axis, system, year = wcs.wcs.lngtyp, wcs.wcs.radesys, wcs.wcs.equinox
        equinox = f"{'B' if system.startswith('FK4') else 'J'}{year}" if np.isfinite(year) else None
        if axis == "GLON":
            return CelestialFrame("galactic")
        if axis == "ELON":
            return CelestialFrame("barycentricmeanecliptic", equinox)
        if axis == "SLON":
            return CelestialFrame("supergalactic")
        if axis == "RA" and system in _EQUATORIAL:
            return CelestialFrame(_EQUATORIAL[system], equinox)
        raise InputError(
            f"{label} is in the frame {f'{axis} {system}'.strip()}, but skysift converts only ICRS, FK5, "
            "FK4, Galactic, supergalactic and ecliptic coordinates. Convert it to one of those."
        )

    @staticmethod
    def of_grid(geometry: Geometry, label: str = "The grid") -> "CelestialFrame":
        if isinstance(geometry, HealpixGeometry):
            return CelestialFrame(str(geometry.frame_name))
        return CelestialFrame.of(geometry.parent_wcs(), label)

    def convert(self, lon: Floats, lat: Floats, target: "CelestialFrame") -> tuple[Floats, Floats]:
        """Degrees in another frame, by astropy."""
        if self == target:
            return lon, lat
        moved = self._at(lon, lat).transform_to(target._at(0, 0).frame, merge_attributes=False).spherical
        return moved.lon.deg, moved.lat.deg

    def turn(self, vectors: Floats, target: "CelestialFrame") -> Floats:
        """Unit vectors, with their components on the first axis, in another frame."""
        if (matrix := rotation(self, target)) is None:
            return unit_vectors(*self.convert(*lonlat_of(vectors), target))
        return np.tensordot(matrix, vectors, 1)

    def _at(self, lon: Any, lat: Any) -> SkyCoord:
        attributes = {"equinox": self.equinox} if self.equinox else {}
        return SkyCoord(lon, lat, unit="deg", frame=self.name, **attributes)


@functools.cache
def rotation(source: CelestialFrame, target: CelestialFrame) -> Floats | None:
    """The matrix that does what astropy does. None for FK4, whose aberration terms are no rotation."""
    if source == target:
        return np.eye(3)
    if "fk4" in (source.name, target.name):
        return None
    return unit_vectors(*source.convert(np.array([0.0, 90, 0]), np.array([0.0, 0, 90]), target))


def to_native(wcs: WCS) -> Floats:
    """The rotation from a WCS's frame to the sphere that it projects."""
    wcs.wcs.set()
    pole_lon, pole_colat, native_lon = wcs.wcs.cel.euler[:3]
    return (
        rotation_matrix(180 - native_lon, "z")
        @ rotation_matrix(pole_colat, "y")
        @ rotation_matrix(pole_lon, "z")
    )


def to_plane(wcs: WCS) -> Floats:
    """The matrix from (x, y, 1), in pixels from 0, to (x, y, 1) on the projection's plane, in radians."""
    scale = np.radians(wcs.pixel_scale_matrix[[wcs.wcs.lng, wcs.wcs.lat]])
    return np.vstack([np.column_stack([scale, scale @ (1 - wcs.wcs.crpix)]), [0, 0, 1]])


def plain_projection(wcs: WCS) -> str | None:
    """The projection's code, unless parameters or distortions alter it."""
    # PV_3 and PV_4 of the longitude only repeat LONPOLE and LATPOLE.
    altered = any(m < 3 if i == wcs.wcs.lng + 1 else value for i, m, value in wcs.wcs.get_pv())
    return None if altered or wcs.has_distortion else wcs.wcs.ctype[0][5:]
