"""The passes that shrink maps of any size to their tiles, and cut stamps from them on the way."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.cube.selection import Cube
from skysift.engine.grid import Block, Grid
from skysift.engine.passes import BlockOutput, Pass, Summary
from skysift.engine.runners import Runner
from skysift.kernels.deviance import deviation
from skysift.kernels.types import Indices
from skysift.report.tiles import Tiles, bin_axis
from skysift.store.arrays import Array, Cache

Values = NDArray[np.float32]


def farther(high: NDArray[Any], low: NDArray[Any]) -> NDArray[Any]:
    """Of a greatest and a least value, the one farther from 0."""
    return np.where(-low > high, low, high)


def most_extreme(values: NDArray[Any]) -> NDArray[Any]:
    """Along the first axis; NaN only where all are."""
    return farther(np.fmax.reduce(values), np.fmin.reduce(values))


def cube_quantity(name: str, counts: NDArray[Any], model: NDArray[Any]) -> NDArray[Any]:
    if name in ("counts", "model"):
        return counts if name == "counts" else model
    if name == "difference":
        return counts - model

    return deviation(counts, model)


@dataclass(frozen=True, eq=False)
class Reduce(Pass):
    """Gives each tile the most extreme value of each layer; or with `sums`, its sum and its pixels."""

    grid: Grid
    tiles: Tiles
    groups: dict[str, int]  # for each dimension before the sky, how many positions share a panel
    sums: bool
    points: Indices  # flat places in the map to read at full resolution; -1 for none

    nanoseconds = 4.0
    working_bytes = 48

    @abstractmethod
    def layers(self, block: Block, cache: Cache) -> list[NDArray[Any]]:
        """A block's values: NaN where masked, or for `sums` 0, with a last layer that counts the pixels."""

    def run(self, block: Block, cache: Cache, out: BlockOutput) -> Summary:
        with np.errstate(over="ignore"):
            layers = [values.astype(np.float32, copy=False) for values in self.layers(block, cache)]
        corner = tuple(
            part.start // self.groups[dim] if dim in self.groups else self.tiles.first(part)
            for dim, part in block.region.items()
        )
        sky = [block.region[dim] for dim in self.tiles.sizes]
        place = np.unravel_index(self.points.clip(0), tuple(self.tiles.sizes.values()))
        inside = [(at >= part.start) & (at < part.stop) for at, part in zip(place, sky, strict=True)]
        own = np.flatnonzero(np.all([self.points >= 0, *inside], axis=0))
        within: Any = (..., *(at[own] - part.start for at, part in zip(place, sky, strict=True)))
        planes = math.prod(block.shape[: len(self.groups)])
        stamps = [self._joined(values[within].reshape(planes, len(own))) for values in layers]
        tiles = np.stack([self._binned(block, values) for values in layers])
        # Blocks with the same key cover the same places, so a total never outgrows the picture by much.
        return {
            "tiles": {(corner, tiles.shape[1:]): tiles},
            "points": {tuple(part.start for part in sky): np.stack(stamps)},
            "places": {tuple(part.start for part in sky): own},
        }

    def merge(self, total: Summary, part: Summary) -> Summary:
        total.setdefault("places", {}).update(part["places"])
        for kind in ("tiles", "points"):
            kept = total.setdefault(kind, {})
            for key, values in part[kind].items():
                kept[key] = self._joined(np.stack([kept[key], values])) if key in kept else values
        return total

    def reduced(self) -> tuple[Values, Values]:
        """The tiles, as (layer, panel, tile), and the points, as (layer, point), over all panels."""
        total = Runner("plot").summary(self)
        depth, blank = len(next(iter(total["points"].values()))), 0 if self.sums else np.nan
        panels = [-(-self.grid.sizes[dim] // group) for dim, group in self.groups.items()]
        tiles = np.full((depth, *panels, *self.tiles.shape), blank, np.float32)
        while total["tiles"]:
            (corner, shape), values = total["tiles"].popitem()
            into = tiles[:, *(slice(start, start + n) for start, n in zip(corner, shape, strict=True))]
            into[...] = self._joined(np.stack([into, values]))
        points = np.full((depth, len(self.points)), blank, np.float32)
        for key, own in total["places"].items():
            points[:, own] = total["points"][key]
        return tiles.reshape(depth, math.prod(panels), -1), points

    def _joined(self, values: Values) -> Values:
        return values.sum(axis=0) if self.sums else most_extreme(values)

    def _binned(self, block: Block, values: Values) -> Values:
        def by(join: np.ufunc) -> Values:
            binned = values
            for axis, (dim, part) in enumerate(block.region.items()):
                if dim in self.groups:
                    binned = bin_axis(binned, axis, part.start, self.groups[dim], join)
                else:
                    binned = self.tiles.binned(binned, axis, part, join)
            return binned

        return by(np.add) if self.sums else farther(by(np.fmax), by(np.fmin))


@dataclass(frozen=True, eq=False)
class ReduceMap(Reduce):
    array: Array

    @property
    def arrays(self) -> Iterable[Array]:
        return (self.array,)

    def layers(self, block: Block, cache: Cache) -> list[NDArray[Any]]:
        values = self.array.aligned(block.region, self.grid.dims, cache)
        if not self.sums:
            return [values]
        used = values == values
        return [np.where(used, values, 0), used]


@dataclass(frozen=True, eq=False)
class ReduceCube(Reduce):
    """The layers are the named quantities; or for `sums`, counts and model."""

    cube: Cube
    names: tuple[str, ...]

    nanoseconds = 15.0

    @property
    def arrays(self) -> Iterable[Array]:
        return self.cube.arrays.values()

    def layers(self, block: Block, cache: Cache) -> list[NDArray[Any]]:
        with self.cube.refusing(block.region):
            counts, model, used = self.cube.pixels(block.region, cache).cleaned()
        if self.sums:
            return [counts, model, used]
        return [np.where(used, cube_quantity(name, counts, model), np.nan) for name in self.names]
