"""The pixel test: each pixel's counts against the model, with the exact Poisson tail."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import xarray as xr

from skysift.analysis.corrections import Correction, find_cut
from skysift.analysis.tallies import Planes, totals_warnings
from skysift.analysis.trials import Radius, Trials
from skysift.blocks.grid import Block
from skysift.blocks.passes import Maps, Summary
from skysift.blocks.source import CubeArgument
from skysift.blocks.study import Study, analyse
from skysift.kernels.false_rate import rejection_chance
from skysift.kernels.pixel_test import TALLIES, pixel_test
from skysift.kernels.pixels import Pixels
from skysift.options import Alpha, Bands, Option, Output, Overwrite, SumBands, SumTime, checked, flag
from skysift.schema import VARIABLES, Variable

VERSION = 2


@checked
def scan(
    cube: CubeArgument,
    *,
    alpha: Alpha = 1e-6,
    radius: Radius = None,
    correction: Correction = "none",
    expected_false: Annotated[
        bool, Option("Also count the rejections that a true model would give.", flag)
    ] = False,
    bands: Bands = None,
    sum_bands: SumBands = False,
    sum_time: SumTime = False,
    output: Output = None,
    overwrite: Overwrite = False,
) -> xr.Dataset:
    """Test each pixel's counts against the model.

    For counts n and model λ, p = min(P(N ≤ n), P(N ≥ n)) with N ~ Poisson(λ), and the model is
    rejected where p < alpha/2. With a radius, n and λ are the sums over the pixels whose centres lie
    within it. A correction lowers that cut, to control the errors of the whole cube.

    Returns
    -------
    xarray.Dataset
        `signed_logp` (-log10 p, negative for a deficit, +inf for counts on a zero model) and
        `residual` (counts - model where rejected, else 0), both NaN where masked. They are lazy
        unless the cube is in memory. `result.skysift.summary()` gives the totals.
    """
    arguments = dict(locals())

    def plan(study: Study) -> list[PixelTest]:
        fields = Trials.fields(study, radius)
        level, cut = find_cut(study, fields, alpha, correction)
        told = {"alpha": alpha, "correction": correction, "p_cut": level, "radius": radius and str(radius)}
        return [PixelTest(*fields, Planes.of(study), cut, expected_false, told)]

    return analyse("scan", VERSION, arguments, plan)


@dataclass(frozen=True, eq=False)
class PixelTest(Trials):
    planes: Planes
    cut: float  # in ln p
    expected_false: bool
    told: dict[str, Any]  # how the cut was chosen

    @property
    def maps(self) -> Mapping[str, Variable]:
        return {name: VARIABLES[name] for name in ("signed_logp", "residual")}

    def parameters(self) -> dict[str, Any]:
        return {
            **super().parameters(),
            "planes": list(self.planes.labels),
            "told": None,
        }  # the rest only labels

    def compute(self, block: Block, pixels: Pixels, out: Maps) -> Summary:
        planes = math.prod(self.planes.shape(block))
        tested = self.tested(block, pixels)
        tallies = pixel_test(tested, self.cut, planes, out["signed_logp"], out["residual"])
        if self.nearby is not None:  # the totals are of pixels, which apertures share
            own = self.tested(block, pixels, apertures=False)
            tallies[:, -2:] = np.transpose(
                [values.reshape(planes, -1).sum(axis=1) for values in (own.counts, own.model)]
            )
        if self.expected_false:
            _, model, used = tested.cleaned()
            chance = rejection_chance(model, self.cut) * used
            tallies = np.column_stack([tallies, chance.reshape(planes, -1).sum(axis=1)])
        return self.planes.tally(block, tallies)

    def describe(self, total: Summary) -> dict[str, Any]:
        summary = {**self.told, **self.planes.describe(total, _row)}
        return {**summary, "warnings": totals_warnings(summary)}


def _row(voxels: int, tallies: list[float]) -> dict[str, Any]:
    named = dict(zip((*TALLIES, "expected_false"), tallies, strict=False))
    whole = {name: int(named[name]) for name in TALLIES if name != "model_total"}
    rest = {"masked": voxels - whole["tested"], "rejected": whole["excess"] + whole["deficit"]}
    return {"tested": whole["tested"], **rest, **named, **whole}
