"""How many rows a true model gives: the peaks of noise above a threshold, not its pixels."""

import math

import numpy as np

from skysift.analysis.sources.deblending import Deblender
from skysift.analysis.sources.group import INDICES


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
