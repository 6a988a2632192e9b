"""Cubes with sky coordinates, made with astropy alone and read as a user's files would be."""

import tempfile
from pathlib import Path

import numpy as np
import xarray as xr
from astropy.coordinates import angular_separation
from astropy.io import fits
from astropy.wcs import WCS
from samples import make_cube

import skysift


def header(shape, scale=0.1, projection="CAR", centre=(0, 0), axes=("GLON", "GLAT"), **more):
    height, width = shape[-2:]
    cards = {"CTYPE1": f"{axes[0]:-<4}-{projection}", "CTYPE2": f"{axes[1]:-<4}-{projection}"}
    cards |= {"CRPIX1": (width + 1) / 2, "CRPIX2": (height + 1) / 2, "CDELT1": -scale, "CDELT2": scale}
    return fits.Header(
        cards | {"CRVAL1": centre[0], "CRVAL2": centre[1], "CUNIT1": "deg", "CUNIT2": "deg"} | more
    )


def all_sky(shape, projection="CAR"):
    return header(shape, 360 / shape[-1], projection)


def pixel_centres(cards, shape):
    y, x = np.indices(shape[-2:])
    return WCS(cards).pixel_to_world(x, y)


def on_image(cube, cards):
    """Give a cube the coordinates of a header, and the mask of its off-sky pixels."""
    with tempfile.TemporaryDirectory() as folder:
        fits.writeto(file := Path(folder, "grid.fits"), np.zeros(cube.counts.shape[-2:], "uint8"), cards)
        grid = skysift.read_fits(file).compute()
    cube = cube.assign_coords(grid.coords)
    return cube.assign(mask=grid.mask & cube.get("mask", True)) if "mask" in grid else cube


def on_healpix(cube, frame="galactic"):
    """Give a whole NESTED sky its coordinates. Its last dimension becomes `cell`."""
    cube = cube.rename({cube.counts.dims[-1]: "cell"})
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := Path(folder, "grid.npy"), np.zeros(cube.sizes["cell"], "uint8"))
        return cube.assign_coords(skysift.read_fits(file, ordering="nested", frame=frame).coords)


def nptfit(data, **options):
    folder = data / "fermi-allsky-nptfit"
    templates = {name: folder / f"template_{name}.npy" for name in ("dif", "iso", "psc", "bub")}
    files = {"counts": folder / "fermidata_counts.npy", "exclude": folder / "fermidata_pscmask.npy"}
    return skysift.read_fits(**files, model=templates, ordering="ring", frame="galactic", **options)


def galactic_centre(data, **options):
    stem = data / "fermi-3fhl-gc" / "fermi-3fhl-gc"
    return skysift.read_fits(
        counts=f"{stem}-counts-cube.fits.gz", model=f"{stem}-background-cube.fits.gz", **options
    )


SKIES = {
    "field": ((21, 26), header((21, 26), 0.1, "TAN", (83, 22), ("RA", "DEC"), CROTA2=20.0)),
    "sheared": ((21, 26), header((21, 26), 0.01, "TAN", (83, 22), ("RA", "DEC"), PC1_2=0.43, PC2_2=0.71)),
    "wide": ((30, 41), header((30, 41), 2, "TAN", (0, 80))),
    "high strip": ((14, 50), header((14, 50), 2, CRPIX2=-30)),
    "almost around": ((18, 35), header((18, 35), 10)),
    "all sky": ((18, 36), all_sky((18, 36))),
    "rows on the poles": ((19, 36), all_sky((19, 36))),
    "aitoff": ((40, 80), all_sky((40, 80), "AIT")),
    "healpix": ((3072,), None),
    "healpix patch": ((3072,), None),
}


def sky_cube(name, masked=True, leading=()):
    """A cube in one of the `SKIES`, and its nominal pixel size in degrees."""
    shape, cards = SKIES[name]
    cube = make_cube((*leading, *(shape if cards else (1, *shape))), seed=len(name), masked=masked)
    if cards:
        return on_image(cube, cards), cards["CDELT2"]
    cube = on_healpix(cube.squeeze("y"))
    return cube.isel(cell=np.r_[200:900, 1500:2100:2]) if "patch" in name else cube, 3.66


def distances(cube):
    """Between all pixels, in degrees; NaN off the sky."""
    where = cube.skysift.sky_coords().ravel()
    lon, lat = where.spherical.lon.rad, where.spherical.lat.rad
    return np.degrees(angular_separation(lon, lat, lon[:, None], lat[:, None]))


def with_sources(cube, positions, counts, sigma, background, seed=0, draws=None):
    """Poisson counts of Gaussian sources on a flat sky, for a plate carrée or equal-area grid."""
    where = cube.skysift.sky_coords()
    area = (
        np.cos(where.spherical.lat.rad) if "x" in cube.dims and "CAR" in cube.skysift.wcs.wcs.ctype[0] else 1
    )
    model = np.where(np.isfinite(where.spherical.lat.rad), background, np.nan)
    mean = np.nan_to_num(model)
    for position in positions:
        light = np.nan_to_num(np.exp(-((where.separation(position).deg / sigma) ** 2) / 2) * area)
        mean = mean + counts * light / light.sum()
    dims = ("time",) * bool(draws) + cube.counts.dims
    shape = (draws,) * bool(draws) + mean.shape
    drawn = np.random.default_rng(seed).poisson(mean, shape)
    return xr.Dataset({"counts": (dims, drawn), "model": (dims, np.broadcast_to(model, shape))}, cube.coords)
