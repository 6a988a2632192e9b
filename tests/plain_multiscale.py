"""The multiscale test in plain NumPy and SciPy, from its definition."""

import numpy as np
from scipy.stats import poisson, skellam

SIGNS = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])


def significant(k, mean1, mean2, alpha):
    """SciPy's Skellam is NaN at a zero mean, where the law is Poisson's."""
    p = np.empty(k.shape)
    both = (mean1 > 0) & (mean2 > 0)
    p[both] = np.minimum(
        skellam.cdf(k[both], mean1[both], mean2[both]), skellam.sf(k[both] - 1, mean1[both], mean2[both])
    )
    n, mean = np.where(mean2 > 0, -k, k)[~both], (mean1 + mean2)[~both]
    p[~both] = np.minimum(poisson.cdf(n, mean), poisson.sf(n - 1, mean))
    return p < alpha / 2


def kept_contrasts(n, m, alpha):
    """For the four parts of each window: what the kept contrasts add to each part."""
    added = np.zeros(n.shape)
    for signs in SIGNS:
        k, mean1, mean2 = np.tensordot(signs, n, 1), m[signs > 0].sum(axis=0), m[signs < 0].sum(axis=0)
        added += np.multiply.outer(
            signs, np.where(significant(k, mean1, mean2, alpha), k - (mean1 - mean2), 0)
        )
    return added


def kept_sums(n, m, alpha):
    return np.where(significant(n, m, np.zeros(n.shape), alpha), n - m, 0)


def periodic(n, m, alpha, levels, s=1):
    if not levels:
        return kept_sums(n, m, alpha)
    shifts = [(0, 0), (0, s), (s, 0), (s, s)]
    n, m = (np.array([np.roll(a, (-dy, -dx), (0, 1)) for dy, dx in shifts]) for a in (n, m))
    parts = (
        periodic(n.sum(axis=0), m.sum(axis=0), alpha, levels - 1, 2 * s) + kept_contrasts(n, m, alpha)
    ) / 4
    return sum(np.roll(part, shift, (0, 1)) for part, shift in zip(parts, shifts, strict=True)) / 4


def plain_image(counts, model, alpha, levels, sphere=False):
    """NaN is masked. A sphere is a torus of the map and its mirror image, turned by 180°."""
    masked = np.isnan(counts + model)
    pair = [np.where(masked, 0.0, a) for a in (counts, model)]
    if sphere:
        pair = [np.vstack([a, np.roll(a[::-1], a.shape[1] // 2, 1)]) for a in pair]
    else:
        pair = [np.pad(a, (0, 2**levels)) for a in pair]
    return np.where(masked, np.nan, periodic(*pair, alpha, levels)[: masked.shape[0], : masked.shape[1]])


def plain_healpix(counts, model, alpha, levels):
    masked = np.isnan(counts + model)

    def nested(n, m, levels):
        if not levels:
            return kept_sums(n, m, alpha)
        n, m = n.reshape(-1, 4).T, m.reshape(-1, 4).T
        return (
            (nested(n.sum(axis=0), m.sum(axis=0), levels - 1) + kept_contrasts(n, m, alpha)) / 4
        ).T.ravel()

    return np.where(masked, np.nan, nested(*(np.where(masked, 0.0, a) for a in (counts, model)), levels))
