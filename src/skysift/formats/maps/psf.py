"""Read a point-spread function: an image, a Fermi gtpsf table, or `gaussian:SIGMA`."""

import os
import re
from typing import Annotated, Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from skysift.config.options import Option, PathLike
from skysift.errors import InputError, OptionError
from skysift.formats.fits.axes import Axis, energy_unit
from skysift.formats.fits.hdus import find_hdu
from skysift.formats.maps.reader import MapReader
from skysift.formats.naming import expand
from skysift.sky.lengths import length
from skysift.sky.point_spread import SAMPLES, WIDEST, PointSpread, centred
from skysift.sky.scales import pixel_degrees
from skysift.store.arrays import Cache

TABLE_CONTAINMENT = 0.99  # a gtpsf table's wings reach tens of degrees

_GAUSSIAN = r"\s*(?i:gauss(?:ian)?)\s*[:=]"


def _psf_option(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    try:
        if isinstance(value, xr.DataArray) and {"y", "x"} <= set(value.dims):
            value = value.transpose(..., "y", "x")
        return value if isinstance(value, PointSpread) else np.array(value, np.float64)
    except (TypeError, ValueError):
        raise ValueError("an array, a file or gaussian:SIGMA") from None


Psf = Annotated[
    PathLike | ArrayLike | None,
    Option(
        "A PSF image, one a band, a gtpsf table, or gaussian:0.1deg (σ).",
        _psf_option,
        "SRC",
        named=True,
        paths=f"(?!{_GAUSSIAN})(?P<path>.*)",
    ),
]


def read_psf(psf: Any, coords: xr.Dataset, bands: int | None, index: float = 2.0) -> PointSpread:
    """`index` is that of the power law that weights a table's energies within each band."""
    psf = _psf_option(psf)
    if isinstance(psf, PointSpread):
        spread = psf
    elif not isinstance(psf, str):
        spread = PointSpread("the PSF", centred("the PSF", psf))
    elif (match := re.fullmatch(f"{_GAUSSIAN}(.*)", psf)) and not os.path.exists(psf):
        spread = _gaussian(psf, match[1])
    else:
        spread = _from_files(psf, Axis.from_coords(coords, "energy", bands or 1), index)
    if len(spread) not in (1, bands):
        raise InputError(
            f"{spread.label} has {len(spread)} bands, but the cube has {bands or 'none'}. Give one PSF, or "
            "one a band."
        )
    return spread


def _gaussian(label: str, text: str) -> PointSpread:
    try:
        sigma = length(text)
    except ValueError as error:
        raise OptionError(f"The σ of {label!r} must be {error}.") from None
    profile = np.exp(-(np.linspace(0, 4.5, SAMPLES) ** 2) / 2)
    return PointSpread(label, None, profile[None], 4.5 * sigma.value, sigma.in_pixels)


def _from_files(text: str, bands: Axis, index: float) -> PointSpread:
    reader, sources = MapReader(ordering="none"), expand(text)
    hdus = reader.hdus(sources[0].path)[1]
    if {"PSF", "THETA"} <= {hdu.name for hdu in hdus if hdu.shape is None}:
        return _from_table(
            str(sources[0]), find_hdu(hdus, "PSF").table(), find_hdu(hdus, "THETA").table(), bands, index
        )
    maps = [reader.read(src, "psf") for src in sources]
    for found in maps:
        if (
            "x" not in found.array.dims
            or found.array.shape[-2:] != maps[0].array.shape[-2:]
            or len(found.axes) > 1
        ):
            raise InputError(
                f"{found.label} is not a PSF image, or a stack of them of one size. Give one image a band."
            )
        if max(found.array.shape) > WIDEST:
            raise InputError(f"{found.label} is wider than {WIDEST} pixels. Crop the PSF.")
    images = [found.array.aligned({}, (*(a.name for a in found.axes), "y", "x"), Cache()) for found in maps]
    stacked = np.concatenate([image.reshape(-1, *image.shape[-2:]) for image in images])
    return PointSpread(
        maps[0].label, centred(maps[0].label, stacked), image_scale=pixel_degrees(maps[0].geometry)
    )


def _from_table(
    label: str, table: dict[str, Any], angles: dict[str, Any], bands: Axis, index: float
) -> PointSpread:
    if not {"ENERGY", "PSF"} <= set(table) or "THETA" not in angles:
        raise InputError(
            f"{label} is not a gtpsf table with Energy, Psf and Theta. Make it again with gtpsf."
        )
    if bands.low is None or bands.high is None or not bands.units:
        raise InputError(
            f"{label} depends on energy, but the cube's bands have none. Ingest it with --energy-edges."
        )
    (energies, unit), theta = table["ENERGY"], np.ravel(angles["THETA"][0]).astype(np.float64)
    energies = np.asarray(
        Axis("energy", 0, points=energies, units=energy_unit(unit) or "MeV").in_units(bands.units).points
    )
    if bands.high.min() < energies.min() or bands.low.max() > energies.max() * 1.5:
        raise InputError(
            f"{label} covers {energies.min():g} to {energies.max():g} {bands.units}, not the cube's {bands}."
        )
    exposure = np.ravel(table["EXPOSURE"][0]) if "EXPOSURE" in table else np.ones(len(energies))
    shares = np.zeros((bands.size, len(energies)))
    for share, low, high in zip(shares, bands.low, bands.high, strict=True):
        inside = np.geomspace(max(low, high * 1e-3), high, 33)[1::2]
        for row, hat in enumerate(np.eye(len(energies))):  # linear in log energy between the rows
            share[row] = (
                np.interp(np.log(inside), np.log(energies), hat)
                @ (inside / high) ** (1 - index)
                * exposure[row]
            )
    curves = (
        shares
        / shares.sum(axis=1, keepdims=True)
        @ np.asarray(table["PSF"][0], np.float64).reshape(len(energies), -1)
    )
    light = np.cumsum(curves * np.sin(np.radians(theta)) * np.gradient(theta), axis=1)
    if not (np.isfinite(light).all() and (curves >= 0).all() and (light[:, -1] > 0).all()):
        raise InputError(f"{label} holds negative, blank or empty profiles. Make it again with gtpsf.")
    reach = float(theta[np.argmax((light >= TABLE_CONTAINMENT * light[:, -1:]).all(axis=0))])
    profiles = np.array([np.interp(np.linspace(0, reach, SAMPLES), theta, curve) for curve in curves])
    return PointSpread(label, None, profiles, reach, smooth=False)
