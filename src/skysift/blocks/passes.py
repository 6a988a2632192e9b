"""The pass: what each block reads, what it computes, and how its summary merges with the others."""

import dataclasses
import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from skysift.blocks.cube import Cube
from skysift.blocks.grid import Block, Grid
from skysift.blocks.windows import Window
from skysift.kernels.pixels import Pixels
from skysift.schema import LEADING, Variable
from skysift.store.arrays import Array, Cache, Region
from skysift.store.checksum import digest
from skysift.store.layout import Index

Summary = dict[str, Any]  # JSON data, since a block's record stores it
Maps = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Pass(ABC):
    """One trip over a grid of blocks. Its fields are its parameters."""

    grid: Grid

    # Rough figures for one voxel of a block, which size the tasks and predict their memory.
    nanoseconds: ClassVar[float] = 8.0
    working_bytes: ClassVar[int] = 16
    # Whether epochs and bands that a block does not read leave its result as it is.
    extensible: ClassVar[bool] = False

    @property
    def maps(self) -> Mapping[str, Variable]:
        """The variables that it fills, on its grid."""
        return {}

    @property
    def arrays(self) -> Iterable[Array]:
        """What it reads."""
        return ()

    def regions(self, block: Block) -> Iterable[Region]:
        """The parts of `arrays` that a block reads."""
        return (block.region,)

    def reach(self, block: Block) -> int:
        """How many voxels a block works on."""
        return math.prod(block.shape)

    @abstractmethod
    def run(self, block: Block, cache: Cache, out: Maps) -> Summary:
        """Fill `out`, a contiguous array of the block's shape for each map, and summarise the block."""

    def merge(self, total: Summary, part: Summary) -> Summary:
        """Add a summary to the total, which starts empty and may be changed. Lists add place by place."""
        return _add(total, part)

    def merged(self, parts: Iterable[Summary]) -> Summary:
        return functools.reduce(self.merge, parts, {})

    def describe(self, total: Summary) -> dict[str, Any]:
        """The merged summary as users see it."""
        return total

    def touches(self, block: Block) -> Iterator[tuple[Array, Index]]:
        """The input chunks of a block, perhaps repeated."""
        for region in self.regions(block):
            for array in self.arrays:
                yield from array.touches(region)

    def leaves(self) -> list[Array]:
        return list(dict.fromkeys(leaf for array in self.arrays for leaf in array.leaves()))

    def parameters(self) -> dict[str, Any]:
        """All that a block's result depends on, besides the values that it reads."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if self.extensible:
            sky = {dim: size for dim, size in self.grid.sizes.items() if dim not in LEADING}
            values["grid"] = [self.grid.dims, self.grid.block_shape, sky]
        return {name: value for name, value in values.items() if not isinstance(value, Array | Cube)}

    def context(self, block: Block) -> Any:
        """What only some blocks depend on, and `parameters` therefore leaves out."""
        return None

    def fingerprint(self) -> str:
        return f"{type(self).__name__}-{digest(self.parameters())[:12]}"


@dataclass(frozen=True, eq=False)
class OverCube(Pass):
    """A pass that reads counts and model."""

    cube: Cube

    extensible = True

    def window(self, block: Block) -> Window | None:
        """What a block reads, if more than itself."""
        return None

    @property
    def arrays(self) -> Iterable[Array]:
        return self.cube.arrays.values()

    def regions(self, block: Block) -> Iterable[Region]:
        window = self.window(block)
        return [block.region] if window is None else [piece.source for piece in window.pieces]

    def reach(self, block: Block) -> int:
        return math.prod((self.window(block) or block).shape)

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "cube": [list(self.cube.arrays), self.cube.bands, self.cube.summed]}


@dataclass(frozen=True, eq=False)
class CubePass(OverCube):
    """A pass whose blocks need nothing but their pixels."""

    @abstractmethod
    def compute(self, block: Block, pixels: Pixels, out: Maps) -> Summary:
        """The block function. A window's pixels are clean; a block's own are for a kernel to load."""

    def run(self, block: Block, cache: Cache, out: Maps) -> Summary:
        window = self.window(block)
        with self.cube.refusing(block.region):
            pixels = (
                self.cube.pixels(block.region, cache) if window is None else self.cube.window(window, cache)
            )
            return self.compute(block, pixels, out)


def _add(total: Any, part: Any) -> Any:
    if isinstance(part, dict):
        total = {} if total is None else total
        for key, value in part.items():
            total[key] = _add(total.get(key), value)
        return total
    if total is None:
        return part
    return list(map(operator.add, total, part)) if isinstance(part, list) else total + part
