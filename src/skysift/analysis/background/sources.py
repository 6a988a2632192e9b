"""The cells that hold sources, which the background's windows leave out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from skysift.analysis.background.cells import read_window
from skysift.analysis.background.windows import HOLE, SMALLEST
from skysift.engine.cube_passes import BlockData, CubePass
from skysift.engine.grid import Block
from skysift.engine.passes import BlockOutput, Summary
from skysift.kernels.negative_binomial import uncertain_log_tail
from skysift.kernels.pixels import ModelSigma, Pixels
from skysift.kernels.types import Floats
from skysift.schema import Variable
from skysift.sky.geometry import Geometry
from skysift.sky.lengths import Length
from skysift.sky.neighbours.base import Neighbourhood, Surroundings
from skysift.sky.neighbours.choosing import for_discs

APERTURE = 1.2  # source radii, which on any grid takes in a cell's nearest neighbours
LEVEL = 5e-4
FEWEST_COUNTS = 4  # leaving out chance pairs and triples would lower a sparse sky's estimate
RING_ERROR = 0.15  # by which the background may differ from that of the ring around it
ERROR_FACTOR = 1.2  # on the estimate's error, since a ridge that is left out stays too low


@dataclass(frozen=True, eq=False)
class SourceCells(CubePass):
    """The apertures whose sum of the bands exceeds the cube's `estimate`, or without one their ring."""

    source_radius: Length

    whole = ("energy",)
    nanoseconds = 60.0
    working_bytes = 100

    @staticmethod
    def neighbourhood(geometry: Geometry, source_radius: Length) -> Neighbourhood:
        return for_discs(geometry, source_radius * (SMALLEST + APERTURE))

    @property
    def maps(self) -> Mapping[str, Variable]:
        return {"sources": Variable("bool")}

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        around, window, aperture = self.surroundings(block), self.window(block), self.source_radius * APERTURE
        assert window is not None
        values = {name: read_window(array, window, data.cache) for name, array in self.cube.arrays.items()}
        terms = [values["counts"], values["model"]]
        if "estimate" in values:
            ratio, _, variance = values["estimate"]
            model = ratio * values["model"]
            terms[1:] = [model, ERROR_FACTOR * np.sqrt(variance) * model]
        if "energy" in self.cube.sizes:
            terms = [term.sum(axis=list(self.cube.sizes).index("energy")) for term in terms]
        for plane in self.planes(block):
            cells = [term[plane] for term in terms]
            counts, *expected = around.window_sums(cells, aperture)
            if "estimate" not in values:
                expected = self._from_ring(around, cells, expected[0])
            centres = _is_excess(counts, *expected)
            out["sources"][plane] = around.in_block(around.window_sums([centres], aperture)[0]) > 0
        return {}

    def _from_ring(self, around: Surroundings, cells: list[Floats], template: Floats) -> list[Floats]:
        """What the ring around each aperture expects in it, and the error of that."""
        outer, inner = (around.window_sums(cells, self.source_radius * (SMALLEST * r)) for r in (1, HOLE))
        counts, ring = outer[0] - inner[0] + 0.5, outer[1] - inner[1]
        model = np.divide(counts * template, ring, out=np.zeros_like(ring), where=ring > 1e-9 * inner[1])
        return [model, model * np.sqrt(1 / counts + RING_ERROR**2)]


def _is_excess(counts: Floats, model: Floats, error: Floats) -> Floats:
    """1 where the counts are too many for a model with that error, and else 0."""
    # Few apertures are 3σ high, and only those can be below LEVEL.
    chosen = (counts >= FEWEST_COUNTS) & (model > 0) & (counts - model > 3 * np.sqrt(model + error**2))
    found = np.zeros(counts.shape)
    log_p = uncertain_log_tail(Pixels(np.rint(counts[chosen]), model[chosen]), ModelSigma(error[chosen]))
    found[chosen] = log_p < math.log(LEVEL)
    return found
