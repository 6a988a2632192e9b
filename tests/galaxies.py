"""Galaxies to fit, drawn by plain NumPy from the definition of the profile."""

import functools

import numpy as np
import xarray as xr
from scipy.special import gammaincinv, xlogy

gauss_legendre = functools.cache(np.polynomial.legendre.leggauss)
NAMES = ("x", "y", "q", "pa", "n", "r_eff", "i_eff")


def profile(px, py, x, y, q, pa, n, r_eff, i_eff):
    dx, dy = px - x, py - y
    r = np.hypot(dx * np.sin(pa) - dy * np.cos(pa), (dx * np.cos(pa) + dy * np.sin(pa)) / q)
    return i_eff * np.exp(-gammaincinv(2 * n, 0.5) * ((r / r_eff) ** (1 / n) - 1))


def averaged(rows, columns, order, values):
    nodes, weights = gauss_legendre(order)
    px, py = ((np.asarray(along)[:, None] + nodes / 2).ravel() for along in (columns, rows))
    fine = profile(px, py[:, None], **values).reshape(len(rows), order, len(columns), order)
    return np.einsum("iajb,a,b->ij", fine, weights / 2, weights / 2)


def sersic_image(shape, values, orders=(3, 12, 150)):
    """Gauss-Legendre rules of rising order: everywhere, within 6 pixels of the centre, and within 1."""
    image = averaged(range(shape[0]), range(shape[1]), orders[0], values)
    for reach, order in zip((6, 1), orders[1:], strict=True):
        near = [
            np.flatnonzero(abs(np.arange(size) - round(values[key])) <= reach)
            for size, key in zip(shape, "yx", strict=True)
        ]
        image[np.ix_(*near)] = averaged(*near, order, values)
    return image


def image_cube(counts, **variables):
    return xr.Dataset(
        {name: (("y", "x"), values) for name, values in {"counts": counts, **variables}.items()}
    )


def plain_nll(counts, model):
    return float(np.sum(model - xlogy(counts, model)))


def gaussian_psf(sigma, half=8):
    along = np.exp(-(np.arange(-half, half + 1) ** 2) / (2 * sigma**2))
    return np.outer(along, along) / along.sum() ** 2


def template_cube(seed=0, shape=(3, 20, 30), norms=(2.0, 0.5), dispersion=0.0):
    """Counts of two templates, `a` and `b`."""
    random, dims = np.random.default_rng(seed), ("energy", "y", "x")[-len(shape) :]
    a, b = random.lognormal(0, 1, (2, *shape))
    mean = norms[0] * a + norms[1] * b
    counts = random.poisson(mean * (random.gamma(1 / dispersion, dispersion, shape) if dispersion else 1))
    return xr.Dataset({"counts": (dims, counts), "model_a": (dims, a), "model_b": (dims, b)})
