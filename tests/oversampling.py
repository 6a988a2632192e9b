"""The light of a source in each pixel, by plain oversampling with astropy and SciPy."""

import itertools

import astropy_healpix
import numpy as np
from astropy.coordinates import angular_separation
from scipy.integrate import quad
from scipy.stats import norm


def gaussian(sigma):
    return lambda r: np.exp(-0.5 * (r / sigma) ** 2)


def king(core, beta):
    return lambda r: (1 + (r / core) ** 2) ** -beta


def gaussian_pixels(shape, x, y, sigma):
    rows, columns = (
        np.diff(norm.cdf(np.arange(n + 1) - 0.5, at, sigma)) for n, at in zip(shape, (y, x), strict=True)
    )
    return np.outer(rows, columns)


def on_plane(shape, x, y, profile, nodes=15):
    """For a profile in pixels."""
    dy, dx = ((np.arange(n * nodes) + 0.5) / nodes - 0.5 - at for n, at in zip(shape, (y, x), strict=True))
    fine = profile(np.hypot(dx, dy[:, None])).reshape(shape[0], nodes, shape[1], nodes)
    return fine.mean(axis=(1, 3)) / quad(lambda r: 2 * np.pi * r * profile(r), 0, np.inf)[0]


class Sphere:
    """Many points in each pixel of a cube, with their solid angles in square degrees."""

    def __init__(self, cube, nodes=6):
        self.shape = tuple(cube.sizes[dim] for dim in ("y", "x", "cell") if dim in cube.dims)
        steps, weights = np.array(np.polynomial.legendre.leggauss(nodes)) / 2
        dx, dy = (offsets.ravel() for offsets in np.meshgrid(steps, steps))
        weights = np.outer(weights, weights).ravel()
        if "cell" in cube.dims:
            nside, cells = cube.sky.attrs["nside"], cube.cell.values[:, None]
            lon, lat = astropy_healpix.healpix_to_lonlat(cells, nside, dx + 0.5, dy + 0.5, order="nested")
            self.lon, self.lat, self.areas = lon.rad, lat.rad, weights * np.pi / 3 / nside**2 + 0 * lon.rad
        else:
            wcs, (y, x) = cube.skysift.wcs, np.indices(self.shape).reshape(2, -1, 1)

            def angles(x, y):
                world = np.radians(wcs.all_pix2world(x, y, 0))
                return world[wcs.wcs.lng], world[wcs.wcs.lat]

            def vectors(x, y):
                lon, lat = angles(x, y)
                return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)

            x, y = x + dx, y + dy
            sides = (vectors(x + h, y + k) - vectors(x - h, y - k) for h, k in np.eye(2) * 5e-4)
            self.areas = np.nan_to_num(np.linalg.norm(np.cross(*sides), axis=-1)) * 1e6 * weights
            self.lon, self.lat = np.nan_to_num(angles(x, y))
        self.areas = self.areas * np.degrees(1) ** 2

    def light(self, position, profile):
        """For a position in the cube's frame, and a profile in degrees."""
        at = position.spherical
        apart = np.degrees(angular_separation(at.lon.rad, at.lat.rad, self.lon, self.lat))
        ends = np.append(0, np.geomspace(1e-5, 180, 30))
        rings = (
            quad(lambda r: 2 * np.pi * np.degrees(np.sin(np.radians(r))) * profile(r), *pair)[0]
            for pair in itertools.pairwise(ends)
        )
        return (profile(apart) * self.areas).sum(axis=1).reshape(self.shape) / sum(rings)
