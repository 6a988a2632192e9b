"""A smooth map on another grid, worked out on the pixels of the counts as they are read."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.cube.arrays import Derived
from skysift.engine.grid import tiled_grid
from skysift.schema import SPATIAL, Region, extent, in_order
from skysift.sky.interpolation import Stencil, stencil
from skysift.sky.projection import HealpixProjection, Projection, squares, whole_region
from skysift.store.arrays import Array, Cache

_FAR_FINER = 4
_SIDE = 1024  # points along a side of what is interpolated at once, and pixels of the source under them


class Resampled(Derived):
    """`method` is one of these:

    - "nearest": the value of the pixel that holds each centre;
    - "bilinear": interpolated at each centre;
    - "density": interpolated per unit of solid angle, and averaged over a pixel larger than the map's.

    Pixels that the map does not cover get `outside`.
    """

    def __init__(
        self, array: Array, source: Projection, target: Projection, method: str, outside: float
    ) -> None:
        sizes = {dim: array.sizes[dim] for dim in in_order(array.dims) if dim not in SPATIAL} | target.sizes
        super().__init__([array], sizes, np.result_type(array.dtype, np.float32))
        self.chunks = tiled_grid(sizes).block_shape
        self._source, self._target, self._method, self._outside = source, target, method, outside
        ratio = max(math.ceil(target.scale / source.scale - 0.05), 1)
        if method == "density" and isinstance(target, HealpixProjection):
            ratio = 1 << (ratio - 1).bit_length()
        self._side, self._parts = max(_SIDE // ratio, 1), ratio if method == "density" else 1
        # A far finer map is worked on in many small squares, of which it may reach only a few.
        self._ball = (
            source.patches(whole_region(source.sizes), source.frame).ball() if ratio > _FAR_FINER else None
        )

    def conversion(self) -> dict[str, Any]:
        grids = self._source.geometry, self._target.geometry
        return {"dims": self.dims, "grids": grids, "method": self._method, "outside": self._outside}

    def parts(self, region: Region) -> Iterator[tuple[Array, Region]]:
        yield self.inputs[0], {dim: part for dim, part in region.items() if dim not in SPATIAL}

    def form(self, region: Region) -> Any:
        return [super().form(region), self.slices(region)]

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        spans = dict(zip(self.dims, self.slices(region), strict=True))
        sky = {dim: spans.pop(dim) for dim in self._target.sizes}
        out = np.full((*extent(spans), *extent(sky)), self._outside, self.dtype)
        for square in self._squares(sky):
            within = [
                slice(part.start - sky[dim].start, part.stop - sky[dim].start) for dim, part in square.items()
            ]
            ends = tuple(end for part in square.values() for end in (part.start, part.stop))
            weights = cache.remembered(
                self, ends, functools.partial(self._stencil, square)
            )  # for the next band
            for index in np.ndindex(extent(spans)):
                starts = zip(spans.items(), index, strict=True)
                plane = {dim: slice(part.start + i, part.start + i + 1) for (dim, part), i in starts}
                out[(*index, *within)] = self._plane(weights, plane, square, cache)
        return out

    def _squares(self, region: Region) -> Iterator[Region]:
        """The parts of a region that are interpolated at once, without those that lie far from the map."""
        if self._ball is None:
            yield from squares(region, self._side)
            return
        patches = self._target.patches(region, self._source.frame)
        if not patches.reach(*self._ball):
            return
        side = max(extent(region)) if len(region) == 2 else math.isqrt(extent(region)[0] - 1) + 1
        if side <= self._side:
            yield region
        else:
            for part in squares(region, max(side // 2, self._side)):
                yield from self._squares(part)

    def _stencil(self, square: Region) -> Stencil:
        vectors = self._target.vectors(square, self._source.frame, self._parts)
        return stencil(self._source, vectors.reshape(3, -1), self._method == "nearest")

    def _plane(self, weights: Stencil, plane: Region, square: Region, cache: Cache) -> NDArray[Any]:
        def read(window: Region) -> NDArray[Any]:
            values = self.inputs[0].aligned({**plane, **window}, (*plane, *window), cache)
            return values / self._source.areas(window) if self._method == "density" else values

        values = weights.interpolate(read, self._outside)
        if self._method != "density":
            return values.reshape(extent(square))
        if self._parts > 1 and isinstance(self._target, HealpixProjection):
            values = values.reshape(-1, self._parts**2).mean(axis=1)
        elif self._parts > 1:
            values = values.reshape(-1, self._parts, extent(square)[1], self._parts).mean(axis=(1, 3))
        return values.reshape(extent(square)) * self._target.areas(square)
