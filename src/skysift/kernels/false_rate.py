"""The exact chance that the pixel test rejects a true model. At low counts it is far below α."""

import numpy as np

from skysift.kernels.pixels import Pixels
from skysift.kernels.poisson import log_tail
from skysift.kernels.types import Floats

_BATCH = 1 << 15


def rejection_chance(model: Floats, cut: float) -> Floats:
    """P(ln p < cut) for counts drawn from each mean: the two tails beyond the last counts that pass."""
    if cut > 0:
        return np.ones(model.shape)
    flat, depth = model.ravel(), -cut
    chance = np.zeros(flat.size)
    for start in range(0, flat.size, _BATCH):
        mean, out = flat[start : start + _BATCH], chance[start : start + _BATCH]
        # By Bernstein's inequality, counts this far out are rejected.
        beyond = np.ceil(mean + depth / 3 + np.sqrt(depth * (depth / 9 + 2 * mean))) + 1
        out += _tail(mean, np.floor(mean), beyond, cut)
        bright = mean > depth  # else not even 0 counts is a deficit
        below = np.maximum(np.floor(mean - np.sqrt(2 * depth * mean))[bright] - 1, 0)
        out[bright] += _tail(mean[bright], np.ceil(mean[bright]), below, cut)
    return chance.reshape(model.shape)


def _tail(mean: Floats, passing: Floats, rejected: Floats, cut: float) -> Floats:
    """Bisect between counts that pass and counts that are rejected."""
    while (open_ := np.abs(rejected - passing) > np.maximum(1, mean * 1e-15)).any():
        middle = np.floor((passing + rejected) / 2)
        rejects = log_tail(Pixels(middle, mean)) < cut
        passing, rejected = (
            np.where(open_ & ~rejects, middle, passing),
            np.where(open_ & rejects, middle, rejected),
        )
    return np.exp(log_tail(Pixels(rejected, mean)))
