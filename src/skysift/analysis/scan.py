"""The pixel test: each pixel's counts against the model, with the exact Poisson tail."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xarray as xr

from skysift.analysis.tallies import Planes, totals_warnings
from skysift.blocks.grid import Block
from skysift.blocks.passes import CubePass, Maps, Summary
from skysift.blocks.source import CubeArgument
from skysift.blocks.study import Study, analyse
from skysift.kernels.pixel_test import TALLIES, log_cut, pixel_test
from skysift.kernels.pixels import Pixels
from skysift.options import Alpha, Bands, Output, Overwrite, SumBands, SumTime, checked
from skysift.schema import VARIABLES, Variable

VERSION = 1


@checked
def scan(
    cube: CubeArgument,
    *,
    alpha: Alpha = 1e-6,
    bands: Bands = None,
    sum_bands: SumBands = False,
    sum_time: SumTime = False,
    output: Output = None,
    overwrite: Overwrite = False,
) -> xr.Dataset:
    """Test each pixel's counts against the model.

    For counts n and model λ, p = min(P(N ≤ n), P(N ≥ n)) with N ~ Poisson(λ), and the model is
    rejected where p < alpha/2.

    Returns
    -------
    xarray.Dataset
        `signed_logp` (-log10 p, negative for a deficit, +inf for counts on a zero model) and
        `residual` (counts - model where rejected, else 0), both NaN where masked. They are lazy
        unless the cube is in memory. `result.skysift.summary()` gives the totals.
    """
    arguments = dict(locals())

    def plan(study: Study) -> list[PixelTest]:
        return [PixelTest(study.cube.grid(), study.cube, Planes.of(study), alpha)]

    return analyse("scan", VERSION, arguments, plan)


@dataclass(frozen=True, eq=False)
class PixelTest(CubePass):
    planes: Planes
    alpha: float

    @property
    def maps(self) -> Mapping[str, Variable]:
        return {name: VARIABLES[name] for name in ("signed_logp", "residual")}

    def compute(self, block: Block, pixels: Pixels, out: Maps) -> Summary:
        planes = math.prod(self.planes.shape(block))
        tallies = pixel_test(pixels, log_cut(self.alpha / 2), planes, out["signed_logp"], out["residual"])
        return self.planes.tally(block, tallies)

    def describe(self, total: Summary) -> dict[str, Any]:
        summary = {"alpha": self.alpha, **self.planes.describe(total, _row)}
        return {**summary, "warnings": totals_warnings(summary)}


def _row(voxels: int, tallies: list[float]) -> dict[str, Any]:
    named = dict(zip(TALLIES, tallies, strict=True))
    whole = {name: int(value) for name, value in named.items() if name != "model_total"}
    rest = {"masked": voxels - whole["tested"], "rejected": whole["excess"] + whole["deficit"]}
    return {"tested": whole["tested"], **rest, **whole, "model_total": named["model_total"]}
