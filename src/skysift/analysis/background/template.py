"""The shape that the estimate scales: the cube's model, else its exposure times each pixel's solid angle."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from skysift.analysis.background.cells import Multiplied
from skysift.analysis.background.levels import PlaneSums, levels_of
from skysift.cube.arrays import GATES, MemoryArray
from skysift.cube.selection import Cube
from skysift.engine.runners import Runner
from skysift.errors import InputError
from skysift.schema import LEADING, Region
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
        cube.arrays | {"model": Multiplied(cube.arrays["model"], SolidAngles(geometry, cube.label))}
    )


def lacks_planes(cube: Cube, *dims: str) -> bool:
    """Whether the input has no model, or one that is a total over any of these dimensions."""
    model, sizes = cube.contents.model(), cube.contents.arrays["counts"].sizes
    return model is None or any(sizes.get(dim, 1) > 1 and dim not in model.dims for dim in dims)


def with_bands_weighted(runner: Runner, cube: Cube, sample: Cube) -> tuple[Cube, Cube]:
    """Give the template of a sum the counts' spectrum, where it has none and the bands cover different sky.

    Otherwise a gap in one band would take the same share from the sum, however bright that band is.
    """
    differs = any("energy" in array.dims for name, array in sample.arrays.items() if name in GATES)
    if "energy" not in cube.summed or not differs or not lacks_planes(cube, "energy"):
        return cube, sample
    summed = tuple(dim for dim in cube.summed if dim != "energy")
    bands = sample.with_arrays(sample.arrays, summed)
    sizes = {dim: size for dim, size in bands.sizes.items() if dim in LEADING}
    levels = levels_of(runner.summary(PlaneSums(bands)), "time" in sizes)
    ratios = np.zeros(tuple(sizes.values()))
    for plane in np.ndindex(ratios.shape):
        ratios[plane] = level.ratio if (level := levels[",".join(map(str, plane))]) else 0.0
    if not ratios.all():
        sums = runner.summary(PlaneSums(cube.with_arrays(cube.arrays, summed)))
        if any(level is None and sums[key][1] for key, level in levels.items()):
            raise InputError(
                f"{cube.label} has a band with no pixel left to learn from. Exclude less, or choose the "
                "others with --bands."
            )
    model = {"model": Multiplied(cube.arrays["model"], _PlaneRatios(xr.Variable(tuple(sizes), ratios)))}
    return cube.with_arrays(cube.arrays | model), sample.with_arrays(sample.arrays | model)


class _PlaneRatios(MemoryArray):
    """A block depends on those of its own planes only, so a workflow keeps the other epochs."""

    def touches(self, region: Region) -> Iterator[tuple[Array, Index]]:
        spans = (range(part.start, part.stop) for part in self.slices(region))
        return ((self, plane) for plane in itertools.product(*spans))

    def stamp(self, index: Index) -> tuple[str, str | None]:
        return f".ratio{index}", str(self.variable.data[index])

    def form(self, region: Region) -> Any:
        return self.dims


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
