"""How a source's photons divide among the bands in use, and so which PSF they have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from skysift import schema
from skysift.cube.arrays import Broadcast
from skysift.cube.selection import Cube, power_law_shares
from skysift.engine.cube_passes import BlockData, CubePass
from skysift.engine.grid import Block
from skysift.engine.passes import BlockOutput, Pass, Summary
from skysift.engine.plans import Passes
from skysift.engine.runners import Runner
from skysift.errors import InputError
from skysift.formats.maps.psf import read_psf
from skysift.kernels.types import Floats
from skysift.sky.point_spread import PointSpread


def cube_psf(cube: Cube, psf: Any, index: float) -> PointSpread:
    """One PSF, or one for each band of the input."""
    contents = cube.contents
    return read_psf(psf, contents.coords, contents.arrays["counts"].sizes.get("energy"), index)


def band_psf(cube: Cube, spread: PointSpread, runner: Runner) -> PointSpread:
    """The PSF of each band that is in use, or that of their sum, which takes a pass."""
    if len(spread) == 1:
        return spread
    rows = np.eye(len(spread))[list(cube.bands or range(len(spread)))]
    if "energy" not in cube.summed:
        return spread.chosen(rows)
    model = Broadcast(cube.arrays["model"], cube.all_sizes)
    totals = runner.summary(_BandExposures(cube.with_arrays({**cube.arrays, "model": model}, summed=())))
    shares = np.array([share * totals[str(band)] for band, share in enumerate(cube.shares)])
    return spread.chosen((shares if shares.any() else shares + 1)[None] @ rows)


def with_psf(cube: Cube, spread: PointSpread, make: Callable[[PointSpread], Pass]) -> Passes:
    """The pass that `make` gives for the bands' PSF, after any pass that is needed to find that."""
    if len(spread) > 1 and "energy" in cube.summed:
        return lambda runner: [make(band_psf(cube, spread, runner))]
    return [make(band_psf(cube, spread, Runner("psf")))]


def spectrum(cube: Cube) -> Floats:
    """The share of a source's photons in each band that is left after any sum."""
    if (count := cube.sizes.get("energy", 1)) == 1:
        return np.ones(1)
    if power_law_shares(cube.coords, count, 2.0) is None:
        raise InputError(
            f"{cube.label} does not give its bands' energies, or one starts at 0, so a source cannot be "
            f"split among them. Sum them ({schema.SUM_OPTION['energy']}), or ingest with --energy-edges."
        )
    return np.array(cube.shares)


@dataclass(frozen=True, eq=False)
class _BandExposures(CubePass):
    """Of each band, the exposure, or 1, summed over the usable pixels."""

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        exposure = np.where(
            data.pixels.cleaned()[2], data["exposure"] if "exposure" in self.cube.arrays else 1, 0
        )
        by_band = np.moveaxis(exposure, self.grid.dims.index("energy"), 0)
        return {
            str(band): float(plane.sum()) for band, plane in enumerate(by_band, block.region["energy"].start)
        }
