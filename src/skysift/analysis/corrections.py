"""The cut that controls errors over the whole cube: Bonferroni, or Benjamini-Hochberg in bounded memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from skysift.analysis.trials import tested_pixels
from skysift.config.options import Option, choice
from skysift.cube.selection import Cube
from skysift.engine.cube_passes import BlockData, CubePass
from skysift.engine.grid import Block
from skysift.engine.passes import BlockOutput, Pass, Summary
from skysift.engine.plans import Passes
from skysift.engine.runners import Runner
from skysift.kernels.negative_binomial import uncertain_log_tail
from skysift.kernels.pixel_test import log_cut
from skysift.kernels.types import Floats

if TYPE_CHECKING:
    from skysift.sky.neighbours.base import Neighbourhood

Correction = Annotated[
    str,
    Option(
        "Make alpha the chance of any false rejection (bonferroni), or their share (fdr).",
        choice("none", "bonferroni", "fdr"),
        "none|bonferroni|fdr",
    ),
]


_BINS, _REFINED = 4096, 64
_LOWEST = -1e300  # stands for ln 0


@dataclass(frozen=True)
class Cut:
    """The p below which a test is rejected, and how it was chosen."""

    alpha: float
    correction: str
    p: float
    log_p: float  # the bound that kernels apply

    def describe(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "correction": self.correction, "p_cut": self.p}


def with_cut(
    cube: Cube, nearby: "Neighbourhood | None", alpha: float, correction: str, make: Callable[[Cut], Pass]
) -> Passes:
    """The pass that `make` gives for the cut, after any passes that are needed to find it."""
    if correction == "none":
        return [make(Cut(alpha, correction, alpha / 2, log_cut(alpha / 2)))]

    def passes(runner: Runner) -> list[Pass]:
        if correction == "fdr":
            return [make(Cut(alpha, correction, *_benjamini_hochberg(runner, cube, nearby, alpha)))]
        level = alpha / 2 / max(runner.summary(_Count(cube))["tested"], 1)
        return [make(Cut(alpha, correction, level, log_cut(level)))]

    return passes


@dataclass(frozen=True, eq=False)
class _Count(CubePass):
    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        return {"tested": int(np.count_nonzero(data.pixels.cleaned()[2]))}


@dataclass(frozen=True, eq=False)
class _Histogram(CubePass):
    """The bins that hold any ln p, each up to its upper edge: which, how many, the least and the greatest."""

    edges: Floats

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        log_p = uncertain_log_tail(*tested_pixels(self, block, data))
        small = log_p[log_p <= self.edges[-1]].clip(_LOWEST)
        small = np.sort(small[small > self.edges[0]])
        ends = np.searchsorted(small, self.edges, side="right")
        filled = np.flatnonzero(np.diff(ends))
        bins = [filled, np.diff(ends)[filled], small[ends[filled]], small[ends[filled + 1] - 1]]
        return {"tested": int(np.count_nonzero(log_p == log_p)), "bins": np.array(bins, float)}

    def merge(self, total: Summary, part: Summary) -> Summary:
        bins = np.hstack([total.get("bins", np.empty((4, 0))), part["bins"]])
        numbers, counts, least, most = bins[:, np.argsort(bins[0], kind="stable")]
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        joins = ((np.add, counts), (np.minimum, least), (np.maximum, most))
        joined = np.array([numbers[starts], *(join.reduceat(row, starts) for join, row in joins)])
        return {"tested": total.get("tested", 0) + part["tested"], "bins": joined}


def _benjamini_hochberg(
    runner: Runner, cube: Cube, nearby: "Neighbourhood | None", alpha: float
) -> tuple[float, float]:
    """Narrow the bins that could hold the largest rank k whose two-sided p is at most k·alpha/tested."""
    top = min(math.log(alpha / 2) + 1e-9, 0.0) if alpha < 1 else 0.0
    span = math.log(math.prod(cube.sizes.values())) + 1
    edges = np.r_[-np.inf, np.linspace(top - span - (alpha == 1), top, _BINS)]
    total = runner.summary(_Histogram(cube, edges, nearby=nearby))
    tested, bins = max(total["tested"], 1), total["bins"][1:].T
    while True:
        ranks = np.cumsum(bins[:, 0])
        possible, certain = (
            np.minimum(2 * np.exp(bins[:, end]), 1) * (tested / ranks) <= alpha for end in (1, 2)
        )
        last = np.flatnonzero(certain).max(initial=-1)
        doubtful = np.flatnonzero(possible & (np.arange(len(bins)) > last))[-_REFINED:]
        if not len(doubtful):
            level = alpha / 2 * (ranks[last] if last >= 0 else 1) / tested
            return float(level), max(
                log_cut(level), math.nextafter(bins[last, 2], 1) if last >= 0 else -math.inf
            )
        cuts = [
            np.linspace(math.nextafter(low, -math.inf), high, _BINS // len(doubtful))
            for _, low, high in bins[doubtful]
        ]
        edges = np.unique(np.r_[(*cuts, bins[doubtful, 1])])
        finer = runner.summary(_Histogram(cube, edges, nearby=nearby))["bins"]
        bins = np.vstack([bins[: doubtful[0]], finer[1:].T])
