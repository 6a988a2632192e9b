"""The cut that controls errors over the whole cube: Bonferroni, or Benjamini-Hochberg in bounded memory."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from skysift.analysis.trials import TrialFields, Trials
from skysift.blocks.grid import Block
from skysift.blocks.passes import CubePass, Maps, Summary
from skysift.blocks.study import Study
from skysift.kernels.pixel_test import log_cut
from skysift.kernels.pixels import Pixels
from skysift.kernels.poisson import log_tail
from skysift.kernels.types import Floats
from skysift.options import Option, choice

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


def find_cut(study: Study, fields: TrialFields, alpha: float, correction: str) -> tuple[float, float]:
    """The p below which a test is rejected, and the same as a bound on ln p."""
    if correction == "none":
        return alpha / 2, log_cut(alpha / 2)
    if correction == "bonferroni":
        grid, cube, _ = fields
        level = alpha / 2 / max(study.driver(_Count(grid, cube))["tested"], 1)
        return level, log_cut(level)
    return _benjamini_hochberg(study, fields, alpha)


@dataclass(frozen=True, eq=False)
class _Count(CubePass):
    def compute(self, block: Block, pixels: Pixels, out: Maps) -> Summary:
        return {"tested": int(np.count_nonzero(pixels.cleaned()[2]))}


@dataclass(frozen=True, eq=False)
class _Histogram(Trials):
    """The bins that hold any ln p, each up to its upper edge: which, how many, the least and the greatest."""

    edges: Floats

    def compute(self, block: Block, pixels: Pixels, out: Maps) -> Summary:
        log_p = log_tail(self.tested(block, pixels))
        small = log_p[log_p <= self.edges[-1]].clip(_LOWEST)
        small = np.sort(small[small > self.edges[0]])
        ends = np.searchsorted(small, self.edges, side="right")
        filled = np.flatnonzero(np.diff(ends))
        bins = [filled, np.diff(ends)[filled], small[ends[filled]], small[ends[filled + 1] - 1]]
        return {"tested": int(np.count_nonzero(log_p == log_p)), "bins": np.array(bins).tolist()}

    def merge(self, total: Summary, part: Summary) -> Summary:
        bins = np.hstack([total.get("bins", np.empty((4, 0))), part["bins"]])
        numbers, counts, least, most = bins[:, np.argsort(bins[0], kind="stable")]
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        joins = ((np.add, counts), (np.minimum, least), (np.maximum, most))
        joined = np.array([numbers[starts], *(join.reduceat(row, starts) for join, row in joins)])
        return {"tested": total.get("tested", 0) + part["tested"], "bins": joined}


def _benjamini_hochberg(study: Study, fields: TrialFields, alpha: float) -> tuple[float, float]:
    """Narrow the bins that could hold the largest rank k whose two-sided p is at most k·alpha/tested."""
    top = min(math.log(alpha / 2) + 1e-9, 0.0) if alpha < 1 else 0.0
    span = math.log(math.prod(study.cube.sizes.values())) + 1
    edges = np.r_[-np.inf, np.linspace(top - span - (alpha == 1), top, _BINS)]
    total = study.driver(_Histogram(*fields, edges))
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
        finer = study.driver(_Histogram(*fields, np.unique(np.r_[(*cuts, bins[doubtful, 1])])))["bins"]
        bins = np.vstack([bins[: doubtful[0]], finer[1:].T])
