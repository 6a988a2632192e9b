"""A point-spread function, from an image, a Fermi gtpsf table, or `gaussian:SIGMA`."""

import math
import os
import re
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import xarray as xr

from skysift.errors import InputError, OptionError
from skysift.formats.axes import Axis, energy_unit
from skysift.formats.hdus import find_hdu
from skysift.formats.maps import MapReader
from skysift.formats.naming import expand
from skysift.kernels.types import Floats
from skysift.options import Option
from skysift.sky.geometry import Geometry
from skysift.sky.image import ImageGeometry
from skysift.sky.lengths import Length, length
from skysift.sky.scales import in_degrees, metrics_at, pixel_degrees
from skysift.store.arrays import Cache

WIDEST = 2001  # pixels
TABLE_CONTAINMENT = 0.99  # a gtpsf table's wings reach tens of degrees
_SAMPLES = 2048


@dataclass(frozen=True, eq=False)
class Spread:
    """A PSF for all bands or for each: images, or else radial profiles."""

    label: str
    images: Floats | None = None  # odd-sized, centred, of unit sum
    profiles: Floats | None = None  # surface brightness at even steps from 0 to `reach`
    reach: float = 0.0
    in_pixels: bool = False  # the unit of `reach`, or else degrees
    smooth: bool = True  # a cusp must be averaged over each pixel
    image_scale: float | None = None  # degrees, if the images' file says

    def __len__(self) -> int:
        return len(self.profiles if self.images is None else self.images)  # type: ignore[arg-type]

    def chosen(self, weights: Floats) -> "Spread":
        """Mixtures of its bands: a row of `weights` for each."""
        if len(self) == 1:
            return self
        name = "profiles" if self.images is None else "images"
        mixed = np.tensordot(weights / weights.sum(axis=1, keepdims=True), getattr(self, name), 1)
        return Spread(**{**self.__dict__, name: mixed})

    def as_images(self, geometry: Geometry) -> Floats:
        """On the pixels at the centre of an image."""
        if not isinstance(geometry, ImageGeometry):
            raise InputError(f"{self.label} cannot be drawn as an image on a HEALPix map.")
        scale = pixel_degrees(geometry)
        if self.images is not None:
            if self.image_scale and scale and abs(self.image_scale / scale - 1) > 0.01:
                raise InputError(
                    f"{self.label} has pixels of {self.image_scale:.6g}°, but the cube's are {scale:.6g}°. "
                    "Make the PSF on the cube's pixel scale."
                )
            # A file is the way up of the image that the cube was cut from.
            steps = [
                np.sign(run.step) if self.image_scale else 1 for run in (geometry.rows, geometry.columns)
            ]
            return np.ascontiguousarray(self.images[:, :: steps[0], :: steps[1]])
        metric = np.eye(2)
        if not self.in_pixels:
            in_degrees(Length(self.reach, False), geometry)  # which refuses a cube with no sky
            metric = metrics_at(geometry, (len(geometry.columns) - 1) / 2, (len(geometry.rows) - 1) / 2)
        return _drawn(self, metric)

    def as_profiles(self, geometry: Geometry) -> tuple[Floats, float]:
        """Profiles, and their reach in degrees."""
        if self.images is None:
            return np.asarray(self.profiles), in_degrees(Length(self.reach, self.in_pixels), geometry)
        if isinstance(geometry, ImageGeometry):
            self.as_images(geometry)  # which refuses another pixel scale
        if not self.is_round():
            raise InputError(
                f"{self.label} is not round, but on an all-sky or HEALPix map a PSF has no direction. "
                "Give a radial one: a round image, a gtpsf table or gaussian:SIGMA."
            )
        profiles, reach = _radial(self.images)
        return profiles, reach * self.image_scale if self.image_scale else in_degrees(
            Length(reach, True), geometry
        )

    def is_round(self) -> bool:
        if (images := self.images) is None:
            return True
        dy, dx = np.indices(images.shape[1:]) - (np.array(images.shape[1:])[:, None, None] - 1) / 2
        stretch, size = (
            np.abs((images * moment).sum(axis=(1, 2))) for moment in ((dx + 1j * dy) ** 2, dx**2 + dy**2)
        )
        return bool(
            (stretch <= 0.1 * size).all()
            and np.abs(_rings(images)[2] - images).sum(axis=(1, 2)).max() <= 0.15
        )

    def containment(self, share: float) -> Length:
        """The radius that holds a share of the light, with the bands weighted equally."""
        if self.images is None:
            radii = np.linspace(0, self.reach, _SAMPLES)
            light = np.asarray(self.profiles).sum(axis=0) * radii
        else:
            distances = _distances(self.images.shape[1:]).ravel()
            order = np.argsort(distances)
            radii, light = distances[order], self.images.sum(axis=0).ravel()[order]
        inside = np.cumsum(light) / light.sum()
        return Length(float(radii[np.searchsorted(inside, share)]), self.in_pixels or self.images is not None)


def _psf_option(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    try:
        if isinstance(value, xr.DataArray) and {"y", "x"} <= set(value.dims):
            value = value.transpose(..., "y", "x")
        return value if isinstance(value, Spread) else np.array(value, np.float64)
    except (TypeError, ValueError):
        raise ValueError("an array, a file or gaussian:SIGMA") from None


Psf = Annotated[
    Any,
    Option("A PSF image, one a band, a gtpsf table, or gaussian:0.1deg (σ).", _psf_option, "SRC", named=True),
]


def read_psf(psf: Any, coords: xr.Dataset, bands: int | None, index: float = 2.0) -> Spread:
    """`index` is that of the power law that weights a table's energies within each band."""
    psf = _psf_option(psf)
    if isinstance(psf, Spread):
        spread = psf
    elif not isinstance(psf, str):
        spread = Spread("the PSF", _centred("the PSF", psf))
    elif (match := re.fullmatch(r"(?i)\s*gauss(?:ian)?\s*[:=](.*)", psf)) and not os.path.exists(psf):
        spread = _gaussian(psf, match[1])
    else:
        spread = _from_files(psf, Axis.from_coords(coords, "energy", bands or 1), index)
    if len(spread) not in (1, bands):
        raise InputError(
            f"{spread.label} has {len(spread)} bands, but the cube has {bands or 'none'}. Give one PSF, or "
            "one a band."
        )
    return spread


def _gaussian(label: str, text: str) -> Spread:
    try:
        sigma = length(text)
    except ValueError as error:
        raise OptionError(f"The σ of {label!r} must be {error}.") from None
    profile = np.exp(-(np.linspace(0, 4.5, _SAMPLES) ** 2) / 2)
    return Spread(label, None, profile[None], 4.5 * sigma.value, sigma.in_pixels)


def _from_files(text: str, bands: Axis, index: float) -> Spread:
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
    return Spread(
        maps[0].label, _centred(maps[0].label, stacked), image_scale=pixel_degrees(maps[0].geometry)
    )


def _from_table(
    label: str, table: dict[str, Any], angles: dict[str, Any], bands: Axis, index: float
) -> Spread:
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
    profiles = np.array([np.interp(np.linspace(0, reach, _SAMPLES), theta, curve) for curve in curves])
    return Spread(label, None, profiles, reach, smooth=False)


def _centred(label: str, images: Floats) -> Floats:
    if images.ndim not in (2, 3) or not images.size or max(images.shape) > WIDEST:
        raise InputError(
            f"{label} has the shape {images.shape}. Give an image of up to {WIDEST} pixels, or one a band."
        )
    images = images.reshape(-1, *images.shape[-2:]).astype(np.float64)
    peaks = images.max(axis=(1, 2), keepdims=True)
    if not (np.isfinite(images).all() and (peaks > 0).all() and (images >= -1e-3 * peaks).all()):
        raise InputError(
            f"{label} has negative, blank or infinite values, or no light. A PSF is positive: mend it."
        )
    for axis in (1, 2):
        if images.shape[axis] % 2 == 0:
            images = np.moveaxis(_made_odd(np.moveaxis(images, axis, -1)), -1, axis)
    images = images.clip(0)
    return np.ascontiguousarray(images / images.sum(axis=(1, 2), keepdims=True))


def _made_odd(images: Floats) -> Floats:
    """Tools centre an even axis on either middle pixel or between them, so the core of the light decides."""
    size = images.shape[-1]
    core = (images.clip(0) ** 2).sum(axis=(0, 1))
    offset = core @ np.arange(size) / core.sum() - (size - 1) / 2
    if abs(offset) > 0.25:
        return np.pad(images, [(0, 0), (0, 0), (0, 1) if offset > 0 else (1, 0)])
    padded = np.pad(images, [(0, 0), (0, 0), (2, 2)])  # a cubic half-pixel shift hardly widens the core
    return (9 * (padded[..., 1:-2] + padded[..., 2:-1]) - padded[..., :-3] - padded[..., 3:]) / 16


def _drawn(spread: Spread, metric: Floats) -> Floats:
    half_x, half_y = np.ceil(spread.reach * np.sqrt(np.linalg.inv(metric).diagonal()) - 0.5)
    if not 2 * max(half_x, half_y) + 1 <= WIDEST:
        raise InputError(f"{spread.label} would be wider than {WIDEST} pixels on this cube. Check its unit.")
    narrow = spread.containment(0.68).value < 1.2 * math.sqrt(metric.diagonal().max())
    steps = np.zeros(1) if spread.smooth and not narrow else (np.arange(9) - 4) / 9
    dx, dy = ((np.arange(-half, half + 1)[:, None] + steps).ravel() for half in (half_x, half_y))
    radii = np.sqrt(
        metric[0, 0] * dx**2 + 2 * metric[0, 1] * dx * dy[:, None] + metric[1, 1] * dy[:, None] ** 2
    )
    nodes, shape = np.linspace(0, spread.reach, _SAMPLES), (-1, len(steps), len(dx) // len(steps), len(steps))
    images = [
        np.interp(radii, nodes, p, right=0).reshape(shape).sum(axis=(1, 3))
        for p in np.asarray(spread.profiles)
    ]
    return _centred(spread.label, np.array(images))


def _rings(images: Floats) -> tuple[Floats, Floats, Floats]:
    """The distances of pixels from the centre, each image's mean at each, and the images made of those."""
    radii, ring = np.unique(_distances(images.shape[1:]), return_inverse=True)
    rings = np.array(
        [np.bincount(ring.ravel(), image.ravel()) / np.bincount(ring.ravel()) for image in images]
    )
    return radii, rings, rings[:, ring.reshape(images.shape[1:])]


def _radial(images: Floats) -> tuple[Floats, float]:
    """The profiles of images that are round, and their reach in pixels."""
    radii, rings, _ = _rings(images)
    reach = min(images.shape[1:]) / 2
    nodes = np.linspace(0, reach, _SAMPLES)
    # The logarithm of a PSF's core is nearly straight in the square of the radius.
    return np.exp([np.interp(nodes**2, radii**2, np.log(values.clip(1e-300))) for values in rings]), reach


def _distances(shape: tuple[int, ...]) -> Floats:
    return np.hypot(*np.meshgrid(*(np.arange(size) - (size - 1) / 2 for size in shape), indexing="ij"))
