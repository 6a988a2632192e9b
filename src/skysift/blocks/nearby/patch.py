"""What an analysis of neighbouring pixels asks of any geometry."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.blocks.cube import Cube
from skysift.blocks.grid import MOST_VOXELS, Block, Grid
from skysift.blocks.passes import OverCube
from skysift.blocks.windows import Piece, Window
from skysift.kernels.types import Floats, Indices
from skysift.sky.geometry import Geometry
from skysift.sky.lengths import Length
from skysift.store.arrays import Region, extent

TOLERANCE = 1 + 1e-6  # a pixel centre on a disc's rim is inside


class Patch(ABC):
    """The surroundings of one block. Its *targets* are the block's pixels and a halo around them.

    A *plane* is one image of its window. A *place* is a position in a flattened plane.
    """

    sky: Window  # of the spatial dimensions

    def window(self, leading: Region) -> Window:
        """The window over some epochs and bands."""
        whole = (slice(None),) * len(leading)
        pieces = tuple(
            Piece({**leading, **piece.source}, (*whole, *piece.target)) for piece in self.sky.pieces
        )
        return Window((*extent(leading), *self.sky.shape), pieces)

    @abstractmethod
    def at_targets(self, plane: NDArray[Any]) -> NDArray[Any]:
        """A plane's values at the targets, and 0 at those that are no pixel."""

    @abstractmethod
    def own(self, values: NDArray[Any]) -> NDArray[Any]:
        """The block's part of values at the targets."""

    @abstractmethod
    def disc_sums(self, first: Floats, second: Floats, radius: Length) -> Floats:
        """The sums of two planes, neither negative, over a disc around each target."""

    @abstractmethod
    def own_sums(self, first: Floats, second: Floats, radius: Length, wanted: NDArray[np.bool_]) -> Floats:
        """The same around the block's own pixels. Those that are not `wanted` may get 0."""

    @abstractmethod
    def fit_sources(self, counts: Floats, model: Floats, psf: Any, weights: Floats) -> Floats:
        """ts, amplitude and its error at each target, from planes and weights by band."""

    @abstractmethod
    def pixels(self, places: Indices) -> Indices:
        """Positions in the flattened sky of the whole cube."""

    @abstractmethod
    def positions(self, places: Indices, in_pixels: bool) -> Floats:
        """Rows of unit vectors, or of (x, y, 0)."""

    @abstractmethod
    def around(self, places: Indices) -> Indices:
        """All places within the halo's width of these, each pixel once, and perhaps others."""


@dataclass(frozen=True, eq=False)
class Neighbourhood(ABC):
    """How far blocks look: `reach` around each target, which lie within `halo` of the block."""

    geometry: Geometry
    reach: Length
    halo: Length | None

    @abstractmethod
    def _patch(self, region: Region) -> Patch: ...

    @abstractmethod
    def _least(self) -> dict[str, int]: ...

    def patch(self, block: Block) -> Patch:
        region = {dim: block.region[dim] for dim in self.geometry.sizes}
        key = tuple((part.start, part.stop) for part in region.values())
        if (patch := self._recent.get(key)) is None:
            if len(self._recent) > 2:
                self._recent.clear()
            patch = self._recent[key] = self._patch(region)
        return patch

    def grid(self, cube: Cube, joint: bool = False) -> Grid:
        """`joint` leaves out the bands, which each block then reads together."""
        bands = cube.sizes.get("energy", 1) if joint else 1
        flat = dataclasses.replace(cube, summed=(*cube.summed, "energy")) if joint else cube
        return flat.grid(self._least(), MOST_VOXELS // (3 * bands) if joint else MOST_VOXELS)

    @cached_property
    def _recent(self) -> dict[Any, Patch]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "_recent"}


@dataclass(frozen=True, eq=False)
class NearbyPass(OverCube):
    nearby: Neighbourhood

    nanoseconds = 40.0
    working_bytes = 80

    def leading(self, block: Block, cube: Cube | None = None) -> dict[str, slice]:
        """The block's epochs and bands, or all of them where the grid has no such dimension."""
        sizes = (cube or self.cube).sizes
        return {
            d: block.region.get(d, slice(0, n))
            for d, n in sizes.items()
            if d not in self.nearby.geometry.sizes
        }

    def planes(self, block: Block) -> list[tuple[int, ...]]:
        return list(np.ndindex(block.shape[: -len(self.nearby.geometry.sizes)]))

    def window(self, block: Block) -> Window:
        return self.nearby.patch(block).window(self.leading(block))
