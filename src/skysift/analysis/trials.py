"""What is tested at each pixel: its own counts, or those of an aperture."""

from typing import TYPE_CHECKING, Annotated

import numpy as np

from skysift.config.options import Option
from skysift.cube.selection import Cube
from skysift.engine.cube_passes import BlockData, CubePass
from skysift.engine.grid import Block
from skysift.kernels.pixels import Pixels
from skysift.sky.lengths import Length, LengthLike, length

if TYPE_CHECKING:
    from skysift.sky.neighbours.base import Neighbourhood

Radius = Annotated[
    LengthLike | None, Option("Test the sums within this radius: 0.1deg, 6arcmin or 2px.", length, "R")
]


def apertures(cube: Cube, radius: Length | None) -> "Neighbourhood | None":
    """What a pass needs as `nearby` to test the sums within a radius."""
    if radius is None:
        return None
    from skysift.sky.neighbours.choosing import for_discs  # astropy is slow to load

    return for_discs(cube.geometry, radius)


def tested_pixels(pass_: CubePass, block: Block, data: BlockData) -> Pixels:
    """The counts and model of each of a block's tests: its pixels', or with `nearby` their apertures'."""
    if pass_.nearby is None:
        return data.pixels
    around = pass_.surroundings(block)
    tested = Pixels(np.empty(block.shape), np.empty(block.shape), np.empty(block.shape, bool))
    for plane in pass_.planes(block):
        counts, model, used = (np.asarray(values)[plane] for values in data.pixels)
        sums = around.disc_sums(counts, model, pass_.nearby.reach)
        for target, values in zip(tested, (*sums, around.at_targets(used)), strict=True):
            np.asarray(target)[plane] = around.own(values)
    return tested
