"""The pass that copies one variable into a cube, refusing impossible values."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift import schema
from skysift.blocks.grid import Block, Grid, tiled_grid
from skysift.blocks.passes import Maps, Pass, Summary
from skysift.errors import InputError
from skysift.kernels.pixels import BadPixel, Pixels
from skysift.schema import Variable
from skysift.store.arrays import Array, Cache


class TooManyCounts(InputError):
    """A count does not fit the type that it is to be stored as."""


def copy_grid(array: Array, together: bool) -> Grid:
    """`together` runs all planes of a tile in one task, for input that is laid out, or cached, by pixel."""
    grid = tiled_grid({dim: array.sizes[dim] for dim in schema.in_order(array.dims)})
    group = [
        count if together and dim not in schema.SPATIAL else 1
        for dim, count in zip(grid.dims, grid.counts, strict=True)
    ]
    return dataclasses.replace(grid, group=tuple(group))


@dataclass(frozen=True, eq=False)
class Copy(Pass):
    name: str
    label: str
    variable: Variable
    array: Array
    use: Array | None  # read only to excuse a bad value that is masked anyway

    nanoseconds = 4.0
    working_bytes = 32

    @property
    def maps(self) -> Mapping[str, Variable]:
        return {self.name: self.variable}

    @property
    def arrays(self) -> Iterable[Array]:
        return [self.array] if self.use is None else [self.array, self.use]

    def run(self, block: Block, cache: Cache, out: Maps) -> Summary:
        values, target = self.array.aligned(block.region, self.grid.dims, cache), out[self.name]
        if self.name in ("mask", "exposure"):
            target[...] = values
            return (
                {"pixels": target.size, "used": int(np.count_nonzero(target))} if self.name == "mask" else {}
            )
        try:
            total = self._total(values, None)
        except BadPixel:
            values, total = self._excused(block, values, cache)
        if target.dtype.kind == "i":
            if total > (limit := np.iinfo(target.dtype).max) and np.nanmax(values) > np.float64(limit):
                raise TooManyCounts(
                    f"{self.label} holds {np.nanmax(values):g} counts in a pixel, above {limit:,}."
                )
            values = np.where(values == values, values, -1) if values.dtype.kind == "f" else values
        target[...] = values
        return {f"{self.name}_total": int(total) if self.name == "counts" else total}

    def describe(self, total: Summary) -> dict[str, Any]:
        return {"share_unmasked": total["used"] / total["pixels"]} if self.name == "mask" else total

    def _total(self, values: NDArray[Any], use: NDArray[np.bool_] | None) -> float:
        zeros = np.zeros(values.shape, np.uint8)
        return sum(
            (Pixels(values, zeros, use) if self.name == "counts" else Pixels(zeros, values, use)).totals()
        )

    def _excused(self, block: Block, values: NDArray[Any], cache: Cache) -> tuple[NDArray[Any], float]:
        use = np.ones(values.shape, bool)
        if self.use is not None:
            extra = tuple(dim for dim in self.use.dims if dim not in self.grid.dims)
            use &= self.use.aligned(block.region, (*extra, *self.grid.dims), cache).any(
                tuple(range(len(extra)))
            )
        try:
            self._total(values, use)
        except BadPixel as bad:
            place = {
                dim: part.start + i for (dim, part), i in zip(block.region.items(), bad.index, strict=True)
            }
            raise schema.bad_value(self.label, bad.variable, place, bad.value) from None
        with np.errstate(invalid="ignore"):
            fine = (values >= 0) & (values % 1 == 0 if self.name == "counts" else np.isfinite(values))
        values = np.where(use | fine, values, np.nan)
        return values, self._total(values, None)
