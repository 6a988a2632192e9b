"""The tail of L = -Σ ln Poisson(n; m), the plain and slow way."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import poisson


def statistic(counts, model):
    return -poisson.logpmf(counts, model).sum(axis=-1)


def _terms(mean, reach):
    """-ln P of every count that matters up to `reach`."""
    depth = reach + 40
    counts = np.arange(
        max(int(mean - (2 * depth * mean) ** 0.5), 0), int(mean + depth + (2 * depth * mean) ** 0.5)
    )
    terms = -poisson.logpmf(counts, mean)
    return terms[terms <= max(terms[terms > depth].min(initial=np.inf), depth)]


def enumerated_log_tails(model, levels):
    """ln P(L >= level) for each level, over every spectrum."""
    sums = np.zeros(1)
    for mean in model[:-1]:
        sums = np.add.outer(sums, _terms(mean, max(levels))).ravel()
    last = np.sort(_terms(model[-1], max(levels)))
    from_each = np.r_[np.logaddexp.accumulate(-last[::-1])[::-1], -np.inf]
    return [logsumexp(from_each[np.searchsorted(last, level - sums)] - sums) for level in levels]


def gridded_log_tails(model, first, second, step):
    """An upper bound on ln P(L >= first) and a lower one on ln P(L >= second), for many bands.

    Rounding every term up can only raise the tail, and rounding down only lower it.
    """
    bounds = []
    for level, rounding in ((first, np.ceil), (second, np.floor)):
        size = int((level + 40) / step)
        tilted = np.r_[1.0, np.zeros(size - 1)]  # times e^L, so that nothing underflows
        log_scale = 0.0
        for mean in model:
            terms = _terms(mean, level)
            points = rounding(terms / step).astype(int)
            weights = np.bincount(points, np.exp(points * step - terms), size)[:size]
            tilted = np.convolve(tilted, weights)[:size]
            log_scale += np.log(tilted.max())
            tilted /= tilted.max()
        values = np.arange(size) * step
        bounds.append(log_scale + logsumexp(-values[values >= level], b=tilted[values >= level]))
    return bounds


def allowed(counts, model, tails=enumerated_log_tails):
    """The greatest and least ln P that lie within 0.1 + 0.01 L of L."""
    level = statistic(counts, model)
    return tails(model, [0.99 * level - 0.1, 1.01 * level + 0.1])
