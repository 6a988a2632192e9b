"""What is tested at each pixel: its own counts, or those of an aperture."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from skysift.blocks.cube import Cube
from skysift.blocks.grid import Block, Grid
from skysift.blocks.passes import CubePass
from skysift.blocks.study import Study
from skysift.blocks.windows import Window
from skysift.kernels.pixels import Pixels
from skysift.options import Option
from skysift.sky.lengths import Length, length

if TYPE_CHECKING:
    from skysift.blocks.nearby.patch import Neighbourhood

TrialFields = tuple[Grid, Cube, "Neighbourhood | None"]
Radius = Annotated[Any, Option("Test the sums within this radius: 0.1deg, 6arcmin or 2px.", length, "R")]


@dataclass(frozen=True, eq=False)
class Trials(CubePass):
    """A pass with one test for each pixel: of its own counts, or with `nearby` of an aperture's."""

    nearby: "Neighbourhood | None"

    @staticmethod
    def fields(study: Study, radius: Length | None) -> TrialFields:
        if radius is None:
            return study.cube.grid(), study.cube, None
        from skysift.blocks.nearby.choosing import for_discs  # astropy is slow to load
        from skysift.sky.scales import map_geometry

        nearby = for_discs(map_geometry(study.cube.label, study.coords, study.cube.sizes), radius)
        return nearby.grid(study.cube), study.cube, nearby

    @property
    def nanoseconds(self) -> float:  # type: ignore[override]
        return 8.0 if self.nearby is None else 40.0

    @property
    def working_bytes(self) -> int:  # type: ignore[override]
        return 16 if self.nearby is None else 80

    def window(self, block: Block) -> Window | None:
        if self.nearby is None:
            return None
        leading = {dim: part for dim, part in block.region.items() if dim not in self.nearby.geometry.sizes}
        return self.nearby.patch(block).window(leading)

    def tested(self, block: Block, pixels: Pixels, apertures: bool = True) -> Pixels:
        """The counts and model of each of the block's tests, or without `apertures` of its pixels."""
        if self.nearby is None:
            return pixels
        patch = self.nearby.patch(block)
        out = Pixels(np.empty(block.shape), np.empty(block.shape), np.empty(block.shape, bool))
        for plane in np.ndindex(block.shape[: -len(self.nearby.geometry.sizes)]):
            counts, model, used = (np.asarray(values)[plane] for values in pixels)
            sums = (
                patch.disc_sums(counts, model, self.nearby.reach)
                if apertures
                else map(patch.at_targets, (counts, model))
            )
            for target, values in zip(out, (*sums, patch.at_targets(used)), strict=True):
                np.asarray(target)[plane] = patch.own(values)
        return out
