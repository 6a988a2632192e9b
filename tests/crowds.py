"""Skies of King sources whose truth is drawn with NumPy alone."""

import numpy as np
import xarray as xr

KING = "king:3px,1.8"
EDGES = np.array([1.0, 3.0, 10.0, 30.0])


def king(shape, x, y, scale=1.0):
    """The share of a source's light in each pixel, by Gauss-Legendre nodes."""
    nodes, core = np.array([-0.5, 0.5]) / np.sqrt(3), 3.0 * scale
    dy, dx = ((np.arange(size)[:, None] + nodes - at) ** 2 / core**2 for size, at in zip(shape, (y, x), strict=True))
    light = sum((1 + a[:, None] + b) ** -1.8 for a in dy.T for b in dx.T)
    return light * 0.8 / (4 * np.pi * core**2)


def cluster(shape, x, y, sigma):
    from scipy.ndimage import gaussian_filter

    return gaussian_filter(king(shape, x, y), sigma, mode="nearest", truncate=6)


def draws(light, count, seed, background=0.1):
    """Each epoch is one draw."""
    counts = np.random.default_rng(seed).poisson(background + light, (count, *light.shape))
    return xr.Dataset({"counts": (("time", "y", "x"), counts), "model": (("time", "y", "x"), np.full(counts.shape, background))})


def crowded_field(side, count, seed, brightest=1e5):
    """A logN-logS of slope 1 in three bands, with vignetting, gaps and a PSF that widens outwards.

    Gives the cube and the truth, with the TS that each source is worth on top of all the others.
    """
    rng, shape = np.random.default_rng(seed), (side, side)
    off_axis = np.hypot(*(np.indices(shape) - side / 2)) / side
    scale, exposure = 1 + 0.8 * off_axis**2, 1 - 0.9 * off_axis**2
    exposure[:, side // 3 : side // 3 + 2] = exposure[side // 2 : side // 2 + 3] = 0
    x, y = rng.uniform(0, side - 1, (2, count))
    flux, index = np.minimum(30 / rng.uniform(size=count), brightest), rng.uniform(1.5, 2.5, count)
    flux[0] = brightest
    shares = -np.diff(EDGES ** (1 - index[:, None]))
    spectra = flux[:, None] * shares / shares.sum(axis=1, keepdims=True)
    model = np.array([0.06, 0.03, 0.01])[:, None, None] * exposure

    def light(i):
        return spectra[i, :, None, None] * (exposure * king(shape, x[i], y[i], scale[round(y[i]), round(x[i])]))

    total = model + sum(map(light, range(count)))
    worth = np.zeros(count)
    for i in range(count):
        own, whole = light(i)[:, exposure > 0], total[:, exposure > 0]
        worth[i] = 2 * np.sum(whole * np.log(whole / (whole - own)) - own)
    dims = ("energy", "y", "x")
    cube = xr.Dataset(
        {
            "counts": (dims, rng.poisson(total)),
            "model": (dims, model),
            "exposure": (dims[1:], exposure),
            "psf_scale": (dims[1:], scale),
        },
        {"energy_min": ("energy", EDGES[:-1]), "energy_max": ("energy", EDGES[1:])},
    )
    return cube, {"x": x, "y": y, "flux": flux, "index": index, "ts": worth}
