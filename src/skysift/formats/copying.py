"""The pass that copies one variable into a cube, refusing impossible values."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from skysift import schema
from skysift.blocks.arrays import DaskArray, Usable
from skysift.blocks.grid import Block, Grid, fit_grid, tiled_grid
from skysift.blocks.passes import Maps, Pass, Summary
from skysift.errors import InputError
from skysift.kernels.pixels import BadPixel, Pixels
from skysift.schema import Variable
from skysift.store.arrays import Array, Cache, place_in
from skysift.store.reading import StoredArray


class TooManyCounts(InputError):
    """A count does not fit the type that it is to be stored as."""


def with_counts_type(run: Callable[[str], xr.Dataset]) -> xr.Dataset:
    """Run a job that stores counts in 32 bits, or again in 64 if one does not fit."""
    try:
        return run("int32")
    except TooManyCounts:
        return run("int64")


def copy_passes(
    arrays: Mapping[str, Array], labels: Mapping[str, str], units: str | None, counts_type: str | None
) -> list["Copy"]:
    """`units` are the exposure's. Without `counts_type` the copy is lazy, and masked counts stay NaN."""
    limits = [arrays[name] for name in ("mask", "exposure") if name in arrays]
    steps = []
    for name, array in arrays.items():
        variable = schema.VARIABLES.get(name, schema.VARIABLES["model"])
        if name == "counts":
            dtype = counts_type or (
                "float64" if array.dtype.kind == "f" else np.result_type(array.dtype, np.int32).name
            )
        else:  # float32 where that loses nothing
            dtype = "bool" if name == "mask" else np.result_type(array.dtype, np.float32).name
        attrs = {**variable.attrs, **({"units": str(units)} if name == "exposure" and units else {})}
        use = Usable(limits) if limits and name not in ("mask", "exposure") else None
        grid = copy_grid(array, together=name == "mask" or "cell" in array.dims)
        steps.append(Copy(grid, name, labels[name], Variable(dtype, attrs, variable.shuffle), array, use))
    return steps


def copy_grid(array: Array, together: bool) -> Grid:
    """`together` runs all planes of a tile in one task, for input that is laid out, or cached, by pixel."""
    sizes = {dim: array.sizes[dim] for dim in schema.in_order(array.dims)}
    if any(isinstance(leaf, StoredArray | DaskArray) for leaf in array.leaves()):  # a cube keeps its chunks
        return fit_grid(sizes, [array])
    grid = tiled_grid(sizes)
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
    extensible = True

    @property
    def maps(self) -> Mapping[str, Variable]:
        return {self.name: self.variable}

    @property
    def arrays(self) -> Iterable[Array]:
        return [self.array] if self.use is None else [self.array, self.use]

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "label": None}  # it names all the files of a stack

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
            place = place_in(block.region, bad.index)
            raise schema.bad_value(self.label, bad.variable, place, bad.value) from None
        with np.errstate(invalid="ignore"):
            fine = (values >= 0) & (values % 1 == 0 if self.name == "counts" else np.isfinite(values))
        values = np.where(use | fine, values, np.nan)
        return values, self._total(values, None)
