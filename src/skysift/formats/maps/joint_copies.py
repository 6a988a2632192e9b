"""Copy variables in one pass. Each is checked against the others, so apart they would resample twice."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from skysift.engine.copying import Copy
from skysift.engine.grid import Block, Grid
from skysift.engine.passes import BlockOutput, Pass, Summary
from skysift.schema import SPATIAL, Variable
from skysift.store.arrays import Array, Cache


@dataclass(frozen=True, eq=False)
class JointCopy(Pass):
    grid: Grid
    copies: Sequence[Copy]

    nanoseconds = 30.0
    working_bytes = 200
    extensible = True

    @property
    def maps(self) -> Mapping[str, Variable]:
        return {copy.name: copy.variable for copy in self.copies}

    @property
    def arrays(self) -> Iterable[Array]:
        return [array for copy in self.copies for array in copy.arrays]

    def parameters(self) -> dict[str, Any]:
        return {copy.name: copy.parameters() for copy in self.copies}

    def in_64_bits(self) -> "JointCopy":
        return JointCopy(
            self.grid, [copy.in_64_bits() if copy.name == "counts" else copy for copy in self.copies]
        )

    def run(self, block: Block, cache: Cache, out: BlockOutput) -> Summary:
        return {copy.name: copy.run(block, cache, out) for copy in self.copies}

    def describe(self, total: Summary) -> dict[str, Any]:
        return {key: value for copy in self.copies for key, value in copy.describe(total[copy.name]).items()}


def joint_copies(copies: Sequence[Copy]) -> list[JointCopy]:
    """One for each shape of block. A task takes all bands and epochs of a tile, which share its stencil."""
    alike = defaultdict(list)
    for copy in copies:
        alike[copy.grid.dims, copy.grid.block_shape].append(copy)
    passes = []
    for group in alike.values():
        grid = group[0].grid
        spans = zip(grid.dims, grid.group, grid.counts, strict=True)
        together = tuple(own if dim in SPATIAL else count for dim, own, count in spans)
        passes.append(JointCopy(dataclasses.replace(grid, group=together), group))
    return passes
