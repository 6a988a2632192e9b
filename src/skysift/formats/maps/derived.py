"""Arrays that ingest makes of others: stacked, scaled or interpolated."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from skysift.cube.arrays import Derived
from skysift.schema import Region, extent, in_order
from skysift.sky.geometry import Geometry
from skysift.sky.projection import projection_of
from skysift.store.arrays import Array, Cache


class Squeezed(Derived):
    """Without a dimension of length 1."""

    def __init__(self, array: Array, dim: str) -> None:
        super().__init__([array], {d: size for d, size in array.sizes.items() if d != dim}, array.dtype)
        self._dim = dim

    def parts(self, region: Region) -> Iterator[tuple[Array, Region]]:
        yield self.inputs[0], {**region, self._dim: slice(0, 1)}

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        ((array, part),) = self.parts(region)
        return array.read(part, cache).squeeze(array.dims.index(self._dim))


class Stacked(Derived):
    """Arrays one after another along a dimension, which is new to those that lack it."""

    def __init__(self, arrays: Sequence[Array], dim: str) -> None:
        self._dim, self._ends = dim, np.cumsum([array.sizes.get(dim, 1) for array in arrays]).tolist()
        sizes = {**arrays[0].sizes, dim: self._ends[-1]}
        super().__init__(
            arrays, {d: sizes[d] for d in in_order(sizes)}, np.result_type(*{a.dtype for a in arrays})
        )

    def parts(self, region: Region) -> Iterator[tuple[Array, Region]]:
        wanted = region.get(self._dim) or slice(0, self._ends[-1])
        first, last = np.searchsorted(self._ends, [wanted.start, wanted.stop - 1], side="right")
        for i in range(first, last + 1):
            start = self._ends[i - 1] if i else 0
            span = slice(max(wanted.start, start) - start, min(wanted.stop, self._ends[i]) - start)
            yield self.inputs[i], {**region, self._dim: span}

    def conversion(self) -> dict[str, Any]:
        return {"dims": self.dims, "along": self._dim, "dtype": self.dtype}  # a later file changes no plane

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        parts = [array.aligned(part, self.dims, cache) for array, part in self.parts(region)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, self.dims.index(self._dim))


class Scaled(Derived):
    """Multiplied by a factor, as into another unit."""

    def __init__(self, array: Array, factor: float) -> None:
        super().__init__([array], array.sizes, np.result_type(array.dtype, np.float32))
        self._factor = np.float64(factor)

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        return (self.inputs[0].read(region, cache) * self._factor).astype(self.dtype)


class SharedOut(Derived):
    """A map without epochs, times each epoch's share of it."""

    def __init__(self, array: Array, shares: NDArray[np.float64]) -> None:
        super().__init__(
            [array], {"time": len(shares), **array.sizes}, np.result_type(array.dtype, np.float32)
        )
        self._shares = shares

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        shares = self._shares[region.get("time", slice(None))]
        return np.multiply.outer(shares, self.inputs[0].read(region, cache)).astype(self.dtype)


class PerPixel(Derived):
    """A surface brightness times each pixel's solid angle. `factor` brings it to one steradian."""

    def __init__(self, array: Array, geometry: Geometry, factor: float) -> None:
        super().__init__([array], array.sizes, np.result_type(array.dtype, np.float32))
        self._geometry, self._factor = geometry, factor

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        sky = {dim: region.get(dim, slice(0, size)) for dim, size in self._geometry.sizes.items()}
        areas = xr.Variable(tuple(sky), projection_of(self._geometry).areas(sky).reshape(extent(sky)))
        values = self.inputs[0].read(region, cache) * areas.set_dims(self.dims).values
        return (values * self._factor).astype(self.dtype)


class Interpolated(Derived):
    """Linear between the planes along energy. `positions` are fractional plane numbers."""

    def __init__(self, array: Array, positions: NDArray[np.float64]) -> None:
        sizes = {**array.sizes, "energy": len(positions)}
        super().__init__([array], sizes, np.result_type(array.dtype, np.float32))
        self._positions = positions

    def parts(self, region: Region) -> Iterator[tuple[Array, Region]]:
        for position in self._positions[region.get("energy", slice(None))]:
            yield (
                self.inputs[0],
                {**region, "energy": slice(int(np.floor(position)), int(np.ceil(position)) + 1)},
            )

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        axis, planes = self.dims.index("energy"), []
        shares = self._positions[region.get("energy", slice(None))] % 1
        for share, (array, part) in zip(shares, self.parts(region), strict=True):
            pair = array.read(part, cache).astype(np.float64)
            planes.append((1 - share) * pair.take(0, axis) + share * pair.take(-1, axis))
        return np.stack(planes, axis).astype(self.dtype)
