"""Grids to test with, and where astropy says that their pixels lie."""

import astropy.units as u
import astropy_healpix
import numpy as np
import xarray as xr
from astropy.wcs import WCS, Sip

from skysift.sky.healpix import HealpixGeometry, disc
from skysift.sky.image import ImageGeometry

_AXES = {"galactic": ("GLON", "GLAT"), "ecliptic": ("ELON", "ELAT")}


def make_wcs(shape, scale, centre=(0, 0), code="TAN", frame="icrs", angle=0.0, sip=False):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = [f"{axis}-{code}{'-SIP' * sip}" for axis in _AXES.get(frame, ("RA--", "DEC-"))]
    wcs.wcs.crval, wcs.wcs.cdelt = centre, [-scale, scale]
    wcs.wcs.crpix = [(shape[-1] + 1) / 2, (shape[-2] + 1) / 2]
    cosine, sine = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    wcs.wcs.pc = [[cosine, -sine], [sine, cosine]]
    if frame not in _AXES:
        wcs.wcs.radesys = frame.upper()
    if sip:
        terms = np.array([[0, 0, 2e-4], [0, -1e-4, 0], [1e-4, 0, 0]])
        wcs.sip = Sip(terms, terms.T.copy(), None, None, wcs.wcs.crpix)
    wcs.wcs.set()
    return wcs


def image(shape, *args, **kwargs):
    return ImageGeometry.of(make_wcs(shape, *args, **kwargs), shape)


def healpix(nside, frame="galactic", around=None):
    """`around` is a longitude, a latitude and a radius."""
    return HealpixGeometry(nside, frame, range(12 * nside**2) if around is None else disc(nside, *around))


def cube_on(geometry, leading=None, **variables):
    """Scalars are spread over the grid."""
    sizes = (leading or {}) | geometry.sizes
    filled = {
        name: np.broadcast_to(values, tuple(sizes.values())).copy() for name, values in variables.items()
    }
    return xr.Dataset({name: (tuple(sizes), values) for name, values in filled.items()}, geometry.coords())


def flat_pixels(geometry, positions):
    """The flat number of the pixel that holds each SkyCoord, or -1, by astropy alone."""
    place = positions.transform_to(geometry.frame(), merge_attributes=False).spherical
    lon, lat = place.lon.deg.ravel(), place.lat.deg.ravel()
    found, known = np.full(lon.size, -1), np.isfinite(lat)
    if isinstance(geometry, HealpixGeometry):
        cells = astropy_healpix.lonlat_to_healpix(
            lon[known] * u.deg, lat[known] * u.deg, geometry.nside, order="nested"
        )
        places = {cell: place for place, cell in enumerate(geometry.numbers())}
        found[known] = [places.get(cell, -1) for cell in cells]
        return found
    x, y = np.floor(np.array(geometry.wcs().all_world2pix(lon[known], lat[known], 0, quiet=True)) + 0.5)
    height, width = geometry.sizes.values()
    found[known] = np.where((x >= 0) & (x < width) & (y >= 0) & (y < height), y * width + x, -1)
    return found


def solid_angles(geometry):
    """Of each pixel in steradians, from small steps in astropy's WCS."""
    if isinstance(geometry, HealpixGeometry):
        return np.full(len(geometry.cells), 4 * np.pi / (12 * geometry.nside**2))
    y, x = np.indices(tuple(geometry.sizes.values()))

    def vector(dx, dy):
        lon, lat = np.radians(geometry.wcs().all_pix2world(x + dx, y + dy, 0))
        return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)

    steps = vector(1e-5, 0) - vector(-1e-5, 0), vector(0, 1e-5) - vector(0, -1e-5)
    return np.linalg.norm(np.cross(*steps), axis=-1) / 4e-10
