"""How many rows a true model gives: the peaks of noise above a threshold, not its pixels."""

import math

import numpy as np
from scipy.special import ndtr, ndtri

from skysift.analysis.sources.deblending import Deblender
from skysift.analysis.sources.group import INDICES


def by_apertures(tested: int, chance: float, radius: float) -> float:
    """The apertures above the cut, over the number of those in one peak. `radius` is in pixels.

    That number is Siegmund and Yakir's (2007), for a scan in steps along two axes.
    """
    if not 0 < chance < 0.5:
        return tested * chance
    loss = min(2 / (math.pi * radius), 1.0)  # of the correlation, in a step of one pixel
    half = -float(ndtri(chance)) * math.sqrt(loss / 2)
    below, density = float(ndtr(half)), math.exp(-half * half / 2) / math.sqrt(2 * math.pi)
    along = 2 * half * (below - 0.5) / (half * below + density)
    return tested * chance * along**2


def by_fits(deblender: Deblender, tested: int) -> float:
    """The expected Euler characteristic of a smooth Gaussian field above √min_ts (Adler 1981).

    A free index is a third dimension of the field. Its length is the angle through which the bands' weights
    turn over its range, for a background with the source's spectrum.
    """
    footprints, ts = deblender.footprints, deblender.min_ts
    area = tested * footprints.roughness * math.exp(-ts / 2)
    peaks = area * math.sqrt(ts) / (2 * math.pi) ** 1.5
    if deblender.free_index:
        shares = np.sqrt(footprints.forward.spectrum.shares_of(np.linspace(*INDICES, 100)))
        length = float(np.linalg.norm(np.diff(shares, axis=0), axis=1).sum())
        peaks += area * length * max(ts - 1, 0) / (2 * math.pi) ** 2
    return peaks
