"""Read a point-spread function: a formula, an image, a Fermi gtpsf table, or a gammapy dataset's own."""

import math
import os
import re
from typing import Annotated, Any

import astropy.units as u
import numpy as np
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.wcs import WCS
from numpy.typing import ArrayLike

from skysift.config.options import Option, PathLike
from skysift.errors import InputError, OptionError
from skysift.formats.fits.axes import Axis, energy_unit
from skysift.formats.fits.hdus import Hdu, find_hdu
from skysift.formats.maps.reader import MapReader, SkyMap
from skysift.formats.naming import expand
from skysift.kernels.types import Floats
from skysift.sky.geometry import sky_of
from skysift.sky.lengths import Length, length
from skysift.sky.psf import WIDEST, AnyPsf, ImagePsf, RadialPsf
from skysift.sky.scales import pixel_degrees
from skysift.store.arrays import Cache

_FORMULA = r"\s*(?i:(gauss(?:ian)?|king))\s*[:=]"


def _psf_option(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    try:
        if isinstance(value, xr.DataArray) and {"y", "x"} <= set(value.dims):
            value = value.transpose(..., "y", "x")
        return np.array(value, np.float64)
    except (TypeError, ValueError):
        raise ValueError("an array, a file, gaussian:SIGMA or king:CORE,BETA") from None


Psf = Annotated[
    PathLike | ArrayLike | None,
    Option(
        "A PSF image, a gtpsf table, a gammapy dataset, gaussian:0.1deg (σ) or king:12arcsec,1.8.",
        _psf_option,
        "SRC",
        named=True,
        paths=f"(?!{_FORMULA})(?P<path>.*)",
    ),
]


def read_psf(psf: Psf, coords: xr.Dataset, bands: int | None, index: float = 2.0) -> AnyPsf:
    """One PSF, or one for each band. `index` weights a table's energies within each band."""
    given = _psf_option(psf)
    found: AnyPsf
    if not isinstance(given, str):
        found = ImagePsf.of("the PSF", given)
    elif (match := re.fullmatch(f"{_FORMULA}(.*)", given)) and not os.path.exists(given):
        found = _king(given, match[2]) if match[1].lower() == "king" else _gaussian(given, match[2])
    else:
        found = _from_files(given, coords, Axis.from_coords(coords, "energy", bands or 1), index)
    if len(found) not in (1, bands):
        raise InputError(
            f"{found.label} has {len(found)} bands, but the cube has {bands or 'none'}. Give one PSF, or "
            "one a band."
        )
    return found


def _width(label: str, name: str, text: str) -> Length:
    try:
        return length(text)
    except ValueError as error:
        raise OptionError(f"The {name} of {label!r} must be {error}.") from None


def _gaussian(label: str, text: str) -> AnyPsf:
    sigma = _width(label, "σ", text)
    return RadialPsf.gaussian(label, sigma.value, sigma.in_pixels)


def _king(label: str, text: str) -> AnyPsf:
    width, _, slope = text.partition(",")
    core = _width(label, "core", width)
    try:
        beta = float(slope)
    except ValueError:
        beta = math.nan
    if not 1 < beta <= 1000:
        raise OptionError(
            f"{label!r} needs a β above 1 and up to 1000 after its core, as in king:12arcsec,1.8. "
            "The profile is (1 + r²/core²)^-β."
        )
    return RadialPsf.king(label, core.value, beta, core.in_pixels)


def _from_files(text: str, coords: xr.Dataset, bands: Axis, index: float) -> AnyPsf:
    reader, sources = MapReader(ordering="none"), expand(text)
    hdus, label = reader.hdus(sources[0].path)[1], str(sources[0])
    tables = {hdu.name for hdu in hdus if hdu.shape is None}
    if {"PSF", "THETA"} <= tables:
        return _from_gtpsf(label, hdus, bands, index)
    if "PSF_BANDS" in tables and {"RAD", "RAD_MIN"} & set(find_hdu(hdus, "PSF_BANDS").columns):
        return _from_dataset(label, hdus, coords, bands, index)
    maps = [reader.read(src, "psf") for src in sources]
    for found in maps:
        is_image = "x" in found.array.dims and len(found.axes) <= 1
        if not is_image or found.array.shape[-2:] != maps[0].array.shape[-2:]:
            raise InputError(
                f"{found.label} is not a PSF image, or a stack of them of one size. Give one image a band."
            )
        if max(found.array.shape) > WIDEST:
            raise InputError(f"{found.label} is wider than {WIDEST} pixels. Crop the PSF.")
    sizes = [_pixel_degrees(found) for found in maps]
    if any(not math.isclose(size or 0, sizes[0] or 0, rel_tol=0.01) for size in sizes):
        raise InputError(f"The images of {text} have pixels of different sizes. Put them on one grid.")
    images = [found.array.aligned({}, (*(a.name for a in found.axes), "y", "x"), Cache()) for found in maps]
    stacked = np.concatenate([image.reshape(-1, *image.shape[-2:]) for image in images])
    return ImagePsf.of(maps[0].label, stacked, sizes[0])


def _pixel_degrees(image: SkyMap) -> float | None:
    """A PSF has no place on the sky, so its header may give a pixel's size and no projection."""
    if (degrees := pixel_degrees(image.geometry)) or not image.headers:
        return degrees
    hdu = image.headers[0]
    step = hdu.number_of("CDELT2") or hdu.number_of("CDELT1") or hdu.number_of("CD2_2")
    unit = u.Unit(str(hdu.get("CUNIT2", "CUNIT1", default="")).lower().rstrip("s"), parse_strict="silent")
    return abs(float(unit.to(u.deg, step))) if step and unit.is_equivalent(u.deg) else None


def _from_gtpsf(label: str, hdus: list[Hdu], bands: Axis, index: float) -> RadialPsf:
    table, angles = find_hdu(hdus, "PSF").table(), find_hdu(hdus, "THETA").table()
    if not {"ENERGY", "PSF"} <= set(table) or "THETA" not in angles:
        raise InputError(
            f"{label} is not a gtpsf table with Energy, Psf and Theta. Make it again with gtpsf."
        )
    energies = _in_band_units(label, *table["ENERGY"], bands)
    exposure = np.ravel(table["EXPOSURE"][0]) if "EXPOSURE" in table else np.ones(len(energies))
    profiles = np.asarray(table["PSF"][0], np.float64).reshape(len(energies), -1)
    shares = _within_bands(label, energies, bands, index) * exposure
    return _from_profiles(label, np.ravel(angles["THETA"][0]).astype(np.float64), shares @ profiles)


def _from_dataset(label: str, hdus: list[Hdu], coords: xr.Dataset, bands: Axis, index: float) -> RadialPsf:
    """gammapy holds a profile for each energy: one for the whole field, or a coarse map of them."""
    hdu, axes = find_hdu(hdus, "PSF"), find_hdu(hdus, "PSF_BANDS").table()
    name = next((name for name in ("ENERGY_TRUE", "ENERGY") if name in axes), None)
    if name is None or "RAD" not in axes or (hdu.shape is None and "DATA" not in hdu.columns):
        raise InputError(
            f"{label} holds no PSF by energy and radius on an image. Write it again with gammapy."
        )
    radii = np.unique(u.Quantity(axes["RAD"][0], axes["RAD"][1] or "deg", dtype=float).to_value(u.deg))
    energies = _in_band_units(label, axes[name][0][:: len(radii)], axes[name][1], bands)
    values = hdu.table()["DATA"][0] if hdu.shape is None else _at_centre(hdu, coords)
    profiles = np.nan_to_num(np.asarray(values, np.float64)).reshape(len(energies), len(radii))
    if not (known := np.flatnonzero(profiles.any(axis=1))).size:
        raise InputError(f"{label} has an empty PSF at the cube's centre. Name another, or take a cutout.")
    profiles = profiles[known[abs(np.arange(len(profiles))[:, None] - known).argmin(axis=1)]]  # fills gaps
    own = (energies >= np.c_[bands.low]) & (energies < np.c_[bands.high])
    if name == "ENERGY" and (own.sum(axis=1) == 1).all():  # they are those of the bands themselves
        return _from_profiles(label, radii, own @ profiles)
    return _from_profiles(label, radii, _within_bands(label, energies, bands, index) @ profiles)


def _at_centre(hdu: Hdu, coords: xr.Dataset) -> Floats:
    """The values of the map's pixel that holds the cube's centre."""
    geometry = sky_of(coords)
    middle = {dim: slice(size // 2, size // 2 + 1) for dim, size in geometry.sizes.items()}
    centre = SkyCoord(*map(np.ravel, geometry.centres(middle)), unit="deg", frame=geometry.frame())[0]
    with hdu.opened() as opened:
        place = WCS(opened.header, naxis=2, fix=False).world_to_pixel(centre)
        x, y = np.rint(np.nan_to_num(place)).clip(0, np.array(opened.shape[:-3:-1]) - 1).astype(int)
        return np.array(opened.data[..., y, x])


def _in_band_units(label: str, energies: Any, unit: str | None, bands: Axis) -> Floats:
    if bands.low is None or bands.high is None or not bands.units:
        raise InputError(
            f"{label} depends on energy, but the cube's bands have none. Ingest it with --energy-edges."
        )
    axis = Axis("energy", 0, points=energies, units=energy_unit(unit) or "MeV")
    return np.asarray(axis.in_units(bands.units).points, np.float64)


def _within_bands(label: str, energies: Floats, bands: Axis, index: float) -> Floats:
    """For each band, the weights of a table's rows, between which the PSF is linear in log energy."""
    assert bands.low is not None and bands.high is not None
    if bands.high.min() < energies.min() or bands.low.max() > energies.max() * 1.5:
        raise InputError(
            f"{label} covers {energies.min():g} to {energies.max():g} {bands.units}, not the cube's {bands}."
        )
    shares = np.zeros((bands.size, len(energies)))
    for share, low, high in zip(shares, bands.low, bands.high, strict=True):
        inside = np.geomspace(max(low, high * 1e-3), high, 33)[1::2]
        for row, hat in enumerate(np.eye(len(energies))):
            share[row] = np.interp(np.log(inside), np.log(energies), hat) @ (inside / high) ** (1 - index)
    return shares


def _from_profiles(label: str, radii: Floats, profiles: Floats) -> RadialPsf:
    """From the surface brightness at some angles in degrees, by band."""
    from scipy.interpolate import PchipInterpolator

    if not (np.isfinite(profiles).all() and (profiles >= 0).all() and profiles.any(axis=1).all()):
        raise InputError(f"{label} holds negative, blank or empty profiles. Make it again.")
    fine = radii[-1] * np.linspace(0, 1, 4096) ** 2
    rings = PchipInterpolator(radii**2, profiles, axis=1)(fine**2).clip(0) * np.sin(np.radians(fine))
    light = np.cumsum((rings[:, 1:] + rings[:, :-1]) * np.diff(fine), axis=1)
    return RadialPsf.enclosing(label, fine[1:], light, False)
