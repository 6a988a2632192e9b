"""What the whole field says of each epoch: whether it was observed, and how bright its background was."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, xlogy

from skysift.analysis.background.cells import SumPixels, interpolated
from skysift.analysis.background.levels import PlaneSums
from skysift.analysis.background.sources import SourceCells
from skysift.analysis.background.windows import pyramid_of
from skysift.analysis.tallies import check_totals, plane_totals, tally
from skysift.cube.selection import Cube
from skysift.engine.cube_passes import BlockData, CleanCube, CubePass
from skysift.engine.grid import Block
from skysift.engine.passes import BlockOutput, Summary
from skysift.engine.runners import Runner
from skysift.errors import InputError
from skysift.kernels.binomial import signed_binomial_tails
from skysift.kernels.pixels import Pixels
from skysift.kernels.types import Floats
from skysift.sky.geometry import Geometry
from skysift.sky.lengths import Length
from skysift.sky.scales import in_degrees

DEAD_COUNTS = 10  # an empty epoch that should have had this many was not observed
# What a field needs without its sources, to show its background. In less, a flare's wings would pass for it.
FEWEST_COUNTS_AN_EPOCH, FEWEST_APERTURES = 5, 30
VARYING = 0.01  # the chance that a steady background is taken to vary


@dataclass(frozen=True)
class FieldEpochs:
    """Of one band, by epoch. A level is a rate per exposure, over that of all epochs."""

    live: Floats  # 0 for an epoch that was not observed, else 1
    background: Floats  # its level
    sources: Floats  # the level of the steady sources
    counts: Floats  # on which the background's levels rest; empty if it is steady, or does not show

    @property
    def varies(self) -> bool:
        return self.counts.size > 0


def check_epochs(cube: Cube, needed_by: str) -> None:
    if cube.sizes.get("time", 1) < 2:
        raise InputError(
            f"{needed_by} needs two or more epochs, but {cube.label} has one. Make the cube with `bin "
            "--time-edges` or `ingest --stack time`."
        )


def window_lengths(epochs: int) -> list[int]:
    """1, 2, 4, … up to half of the epochs."""
    return [1 << power for power in range((epochs // 2).bit_length())]


def sum_of_epochs(runner: Runner, cube: Cube) -> Cube:
    staged = runner.stage(CleanCube(cube.with_arrays(cube.arrays, summed=("time", *cube.summed))))
    return Cube(cube.label, {name: staged[name] for name in ("counts", "model")})


def survey_field(runner: Runner, cube: Cube, image: Cube, radius: Length) -> list[FieldEpochs]:
    """The epochs of each band. `image` is the cube's sum over them.

    The cube's model stands for the exposure. Sources are sought in `image`, in apertures of `radius`.
    """
    totals = runner.summary(_ImageTotals(image))
    check_totals(image, totals)
    pyramid = pyramid_of(cube.geometry, radius * 2, radius, None)
    cells = pyramid.grids[0].cells
    nearby = SourceCells.neighbourhood(cells.coarse, pyramid.source_radius)
    binned = Cube(cube.label, runner.stage(SumPixels(image, cells)))
    sources = runner.stage(SourceCells(binned, pyramid.source_radius, nearby=nearby))["sources"]
    every, free = (_by_band(runner, part) for part in (cube, cube.without([interpolated(sources, cells)])))
    apertures = totals["all"][0] / len(every) / _pixels_within(radius, cube.geometry)
    return [_epochs_of(*sums, apertures) for sums in zip(every, free, strict=True)]


def _by_band(runner: Runner, cube: Cube) -> Floats:
    """For each band, the counts and the exposure of its epochs."""
    sums = runner.summary(PlaneSums(cube))
    shape = [cube.sizes[dim] for dim in ("time", "energy") if dim in cube.sizes]
    values = np.array([sums[",".join(map(str, plane))] for plane in np.ndindex(*shape)])
    return values.reshape(shape[0], -1, 2).transpose(1, 2, 0)


def _pixels_within(radius: Length, geometry: Geometry) -> float:
    pixels = radius.value if radius.in_pixels else radius.value / in_degrees(Length(1, True), geometry)
    return max(math.pi * pixels**2, 1)


def _epochs_of(every: Floats, free: Floats, apertures: float) -> FieldEpochs:
    """From the counts and exposure of the whole field, and of its part without sources."""
    total = every[1].sum() or 1.0
    live = ((every[0] > 0) | (every[1] * every[0].sum() / total < DEAD_COUNTS)).astype(float)
    even = live * total / (every[1] @ live or total)
    counts, exposure = free[0], free[1] * live
    has_counts = counts.sum() >= FEWEST_COUNTS_AN_EPOCH * np.count_nonzero(exposure)
    if not (
        has_counts and apertures * free[1].sum() / total >= FEWEST_APERTURES and _varies(counts, exposure)
    ):
        return FieldEpochs(live, even, even, np.empty(0))
    some, rate = np.maximum(counts, 0.5), counts.sum() / free[1].sum()
    background = np.divide(some, rate * exposure, out=even.copy(), where=exposure > 0)

    # Sources follow the background through unrecorded gaps, but not through its flares. Ask them which it is.
    lit_counts, lit = every - free
    excess = lit_counts - rate * background * lit
    expected = lit * (excess.sum() / (lit.sum() or 1.0))
    measured = np.divide(excess, expected, out=even.copy(), where=expected > 0)
    noise = 3 * background / np.sqrt(some)
    sources = measured.clip(np.minimum(even, background - noise), np.maximum(even, background + noise))
    return FieldEpochs(live, background, np.maximum(sources, 0) * live, counts)


def _varies(counts: Floats, exposure: Floats) -> bool:
    """Whether the counts scatter too much about the exposure, or stand out in any window."""
    counts, share = counts[exposure > 0], exposure[exposure > 0] / exposure.sum()
    if len(counts) < 2:
        return False
    total = counts.sum()
    scatter = chdtrc(len(counts) - 1, 2 * xlogy(counts, counts / (total * share)).sum())
    running = np.pad(np.cumsum([counts, share], axis=1), ((0, 0), (1, 0)))
    n, w = np.hstack([running[:, size:] - running[:, :-size] for size in window_lengths(len(counts))])
    w = w.clip(1e-12, 1 - 1e-12)
    outlier = 2 * len(n) * np.exp(-np.abs(signed_binomial_tails(n, total - n, w / (1 - w))).max())
    return bool(min(scatter, outlier) < VARYING / 2)


@dataclass(frozen=True, eq=False)
class _ImageTotals(CubePass):
    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        return tally({}, plane_totals({}, Pixels(*data.pixels.cleaned())))
