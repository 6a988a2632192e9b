"""A point-spread function, as images or as radial profiles, and how it falls on a map."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from skysift.errors import InputError
from skysift.kernels.types import Floats
from skysift.sky.geometry import Geometry
from skysift.sky.image import ImageGeometry
from skysift.sky.lengths import Length
from skysift.sky.scales import in_degrees, metrics_at, pixel_degrees
from skysift.store.checksum import digest

WIDEST = 2001  # pixels
SAMPLES = 2048


@dataclass(frozen=True, eq=False)
class PointSpread:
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

    def as_option(self) -> str:
        """As a result records it, so that a changed file is another option."""
        return f"{self.label} {digest(self)}"

    def chosen(self, weights: Floats) -> "PointSpread":
        """Mixtures of its bands: a row of `weights` for each."""
        if len(self) == 1:
            return self
        name = "profiles" if self.images is None else "images"
        mixed = np.tensordot(weights / weights.sum(axis=1, keepdims=True), getattr(self, name), 1)
        return dataclasses.replace(self, **{name: mixed})  # type: ignore[arg-type]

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
            radii = np.linspace(0, self.reach, SAMPLES)
            light = np.asarray(self.profiles).sum(axis=0) * radii
        else:
            distances = _distances(self.images.shape[1:]).ravel()
            order = np.argsort(distances)
            radii, light = distances[order], self.images.sum(axis=0).ravel()[order]
        inside = np.cumsum(light) / light.sum()
        return Length(float(radii[np.searchsorted(inside, share)]), self.in_pixels or self.images is not None)


def centred(label: str, images: Floats) -> Floats:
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


def _drawn(spread: PointSpread, metric: Floats) -> Floats:
    half_x, half_y = np.ceil(spread.reach * np.sqrt(np.linalg.inv(metric).diagonal()) - 0.5)
    if not 2 * max(half_x, half_y) + 1 <= WIDEST:
        raise InputError(f"{spread.label} would be wider than {WIDEST} pixels on this cube. Check its unit.")
    narrow = spread.containment(0.68).value < 1.2 * math.sqrt(metric.diagonal().max())
    steps = np.zeros(1) if spread.smooth and not narrow else (np.arange(9) - 4) / 9
    dx, dy = ((np.arange(-half, half + 1)[:, None] + steps).ravel() for half in (half_x, half_y))
    radii = np.sqrt(
        metric[0, 0] * dx**2 + 2 * metric[0, 1] * dx * dy[:, None] + metric[1, 1] * dy[:, None] ** 2
    )
    nodes, shape = np.linspace(0, spread.reach, SAMPLES), (-1, len(steps), len(dx) // len(steps), len(steps))
    images = [
        np.interp(radii, nodes, p, right=0).reshape(shape).sum(axis=(1, 3))
        for p in np.asarray(spread.profiles)
    ]
    return centred(spread.label, np.array(images))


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
    nodes = np.linspace(0, reach, SAMPLES)
    # The logarithm of a PSF's core is nearly straight in the square of the radius.
    return np.exp([np.interp(nodes**2, radii**2, np.log(values.clip(1e-300))) for values in rings]), reach


def _distances(shape: tuple[int, ...]) -> Floats:
    return np.hypot(*np.meshgrid(*(np.arange(size) - (size - 1) / 2 for size in shape), indexing="ij"))
