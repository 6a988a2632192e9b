"""The pixels of a grid whose centres lie inside the regions of a file."""

import numpy as np
from numpy.typing import NDArray

from skysift.errors import InputError
from skysift.formats.regions.reading import RegionFile
from skysift.formats.sky_masks import SkyMask
from skysift.kernels.types import Floats
from skysift.schema import Region
from skysift.sky.geometry import Geometry
from skysift.sky.image import ImageGeometry
from skysift.sky.physical import Physical, PhysicalAxis
from skysift.sky.projection import Projection, projection_of
from skysift.sky.shapes import IMAGE, PHYSICAL, SKY, Shape, Shapes
from skysift.store.checksum import digest


class RegionMask(SkyMask):
    """True inside."""

    def __init__(self, regions: RegionFile, geometry: Geometry, physical: Physical | None) -> None:
        super().__init__(geometry)
        spaces = {shape.space: shape for shape in reversed(regions.shapes)}
        for shape in regions.shapes:
            if shape.kind in ("point", "line"):
                raise InputError(
                    f"{shape.origin}: a {shape.kind} has no area to hold a pixel. Draw a circle or a box."
                )
        self._axes = {
            space: pixel_axes(shape, geometry, physical) for space, shape in spaces.items() if space != SKY
        }
        self._projection: Projection | None = None
        if SKY in spaces:
            if not geometry.on_sky:
                raise InputError(
                    f"{spaces[SKY].origin} is on the sky, but the cube has no sky coordinates. Use image "
                    "coordinates, or for HEALPix name the frame with --frame."
                )
            self._projection = projection_of(geometry)
        self._starts_full = bool(regions.excluded and not regions.terms)
        self._layers: dict[str, list[Shapes | None]] = {space: [] for space in spaces}
        for space, layers in self._layers.items():
            frame = self._projection.frame if self._projection and space == SKY else None
            for terms in (regions.terms, [[shape] for shape in regions.excluded]):
                own = [term for term in terms if term[0].space == space]
                layers.append(Shapes.of(own, frame) if own else None)

    def inside(self, region: Region) -> NDArray[np.bool_]:
        shape = (1, *self.shape_of(region))[-2:]
        included, excluded = np.full(shape, self._starts_full), np.zeros(shape, bool)
        for space, layers in self._layers.items():
            points = self._points(space, region).reshape(3, *shape)
            for shapes, out in zip(layers, (included, excluded), strict=True):
                if shapes is not None:
                    shapes.paint(points, out)
        return (included & ~excluded).reshape(self.shape_of(region))

    def is_empty(self) -> bool:
        """Whether all shapes are in pixels and far from the image, as in coordinates of the wrong kind."""
        if self._starts_full or SKY in self._layers:
            return False
        for space, (shapes, _) in self._layers.items():
            if shapes is not None:
                ends = [np.asarray(self.geometry.pixels[dim], float)[[0, -1]] for dim in "xy"]
                low, high = np.sort(
                    [axis.at(end) for axis, end in zip(self._axes[space], ends, strict=True)]
                ).T
                if shapes.reaches(low, high):
                    return False
        return True

    def identity(self) -> str:
        return digest(self.geometry, self._axes, self._layers)

    def _points(self, space: str, region: Region) -> Floats:
        if space == SKY and self._projection:
            return self._projection.vectors(region, self._projection.frame)
        axes = zip(self._axes[space], "xy", strict=True)
        x, y = (axis.at(np.asarray(self.geometry.pixels[dim][region[dim]], float)) for axis, dim in axes)
        return np.array(np.broadcast_arrays(x, y[:, None], 0.0), order="C")


def pixel_axes(shape: Shape, geometry: Geometry | None, physical: Physical | None) -> Physical:
    """How the pixel numbers of a cube become the coordinates of a shape that is not on the sky."""
    if geometry is not None and not isinstance(geometry, ImageGeometry):
        raise InputError(
            f"{shape.origin} is in {shape.system} coordinates, which a HEALPix map does not have. Save the "
            "regions in sky coordinates, such as fk5."
        )
    if shape.system == PHYSICAL and physical is not None:
        return physical
    if shape.system == IMAGE or geometry is None or not geometry.header:
        return PhysicalAxis(), PhysicalAxis()
    raise InputError(
        f"{shape.origin} is in physical coordinates, which a cube has only if it was ingested from a FITS "
        "image. Save the regions in sky coordinates, or name their system, such as fk5, in the first line."
    )
