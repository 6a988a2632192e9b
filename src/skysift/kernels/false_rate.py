"""The exact chance that the pixel test rejects a true model. At low counts it is far below α."""

from collections.abc import Callable

import numpy as np

from skysift.kernels.negative_binomial import signed_log_tail
from skysift.kernels.pixels import ModelSigma, Pixels
from skysift.kernels.poisson import log_tail
from skysift.kernels.types import Floats

_BATCH = 1 << 15
_MOST_COUNTS = 1e30


def rejection_chance(model: Floats, cut: float, sigma: Floats | None = None) -> Floats:
    """P(ln p < cut) for counts drawn from each mean: the two tails beyond the last counts that pass.

    With `sigma`, the model's uncertainty, the counts and the test both follow the negative binomial.
    """
    if cut > 0:
        return np.ones(model.shape)
    flat, errors = model.ravel(), None if sigma is None else sigma.ravel()
    chance = np.zeros(flat.size)
    for start in range(0, flat.size, _BATCH):
        batch = slice(start, start + _BATCH)
        if errors is None:
            chance[batch] = _exact_chance(flat[batch], -cut)
        else:
            chance[batch] = _uncertain_chance(flat[batch], errors[batch], -cut)
    return chance.reshape(model.shape)


def _exact_chance(mean: Floats, depth: float) -> Floats:
    def depth_on(means: Floats) -> Callable[[Floats], Floats]:
        return lambda counts: -log_tail(Pixels(counts, means))

    chance = _tail(depth_on(mean), np.floor(mean), _surely_high(mean, mean, 1 / 3, depth), depth)
    bright = mean > depth  # else not even 0 counts is a deficit
    mean = mean[bright]
    chance[bright] += _tail(depth_on(mean), np.ceil(mean), _surely_low(mean, mean, depth), depth)
    return chance


def _uncertain_chance(mean: Floats, sigma: Floats, depth: float) -> Floats:
    def depth_on(means: Floats, sigmas: Floats, side: int) -> Callable[[Floats], Floats]:
        return lambda counts: side * signed_log_tail(Pixels(counts, means), ModelSigma(sigmas))

    with np.errstate(over="ignore"):
        variance = mean + np.where(mean > 0, sigma, 0) ** 2
        high = np.minimum(_surely_high(mean, variance, variance / mean.clip(1e-300), depth), _MOST_COUNTS)
    # A skewed law may reject its own mean as an excess. The median lies within 1σ of that.
    passing = np.floor(mean - np.sqrt(variance)).clip(0)
    chance = _tail(depth_on(mean, sigma, 1), passing, high, depth)
    bright = depth_on(mean, sigma, -1)(np.zeros(mean.shape)) > depth
    mean, sigma, variance = mean[bright], sigma[bright], variance[bright]
    chance[bright] += _tail(
        depth_on(mean, sigma, -1), np.ceil(mean), _surely_low(mean, variance, depth), depth
    )
    return chance


def _surely_high(mean: Floats, variance: Floats, scale: Floats | float, depth: float) -> Floats:
    """Counts that Bernstein's inequality rejects."""
    return np.ceil(mean + scale * depth + np.sqrt((scale * depth) ** 2 + 2 * depth * variance)) + 1


def _surely_low(mean: Floats, variance: Floats, depth: float) -> Floats:
    return np.maximum(np.floor(mean - np.sqrt(2 * depth * variance)) - 1, 0)


def _tail(depth_at: Callable[[Floats], Floats], passing: Floats, rejected: Floats, depth: float) -> Floats:
    """Bisect between counts that pass and counts that are rejected, where -ln p exceeds `depth`."""
    while (open_ := np.abs(rejected - passing) > np.maximum(1, rejected * 1e-15)).any():
        middle = np.floor((passing + rejected) / 2)
        rejects = depth_at(middle) > depth
        passing, rejected = (
            np.where(open_ & ~rejects, middle, passing),
            np.where(open_ & rejects, middle, rejected),
        )
    return np.exp(-np.abs(depth_at(rejected)))
