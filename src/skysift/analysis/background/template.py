"""The shape that the estimate scales: the cube's model, else its exposure times each pixel's solid angle."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.analysis.background.cells import Product
from skysift.cube.selection import Cube
from skysift.schema import Region
from skysift.sky.image import ImageGeometry
from skysift.sky.projection import ImageProjection
from skysift.sky.scales import even_metric
from skysift.store.arrays import Array, Cache
from skysift.store.checksum import digest
from skysift.store.layout import Index

_EQUAL_AREA = ("AIT", "MOL", "SFL", "PAR", "ZEA", "CEA", "HPX")


def with_template(cube: Cube) -> Cube:
    """The cube with its template as the model. `select` has put the exposure or 1 there, if it had none."""
    geometry = cube.geometry
    if cube.contents.model() is not None or not isinstance(geometry, ImageGeometry) or not geometry.on_sky:
        return cube
    if geometry.wcs().wcs.ctype[0][5:8] in _EQUAL_AREA or even_metric(geometry) is not None:
        return cube
    return cube.with_arrays(
        cube.arrays | {"model": Product(cube.arrays["model"], SolidAngles(geometry, cube.label))}
    )


class SolidAngles(Array):
    """Of an image's pixels, relative to that at the reference point. It is 1 where they are off the sky."""

    def __init__(self, geometry: ImageGeometry, label: str) -> None:
        wcs = geometry.wcs()
        matrix = wcs.pixel_scale_matrix
        by_row = wcs.wcs.ctype[0][5:8] in ("CAR", "MER", "CYP") and not wcs.wcs.lng and not matrix[1, 0]
        sizes = {"y": geometry.sizes["y"]} if by_row else geometry.sizes
        self.dims, self.shape, self.dtype = tuple(sizes), tuple(sizes.values()), np.dtype(np.float32)
        self._projection = ImageProjection.of(geometry, label)

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        projection, middle = self._projection, self._projection.sizes["x"] // 2
        pixels = {"x": slice(middle, middle + 1)} | dict(zip(self.dims, self.slices(region), strict=True))
        areas = projection.vectors_and_areas(pixels, projection.frame)[1] / projection.scale**2
        return np.nan_to_num(areas, nan=1.0).astype(self.dtype).reshape(self.shape_of(region))

    def touches(self, region: Region) -> Iterator[tuple[Array, Index]]:
        return iter(())

    def leaves(self) -> Iterator[Array]:
        return iter(())

    def identity(self) -> str:
        return digest(self._projection.geometry)
