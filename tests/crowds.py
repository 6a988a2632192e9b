"""Skies of King sources whose truth is drawn with NumPy alone."""

import numpy as np
import xarray as xr

KING = "king:3px,1.8"
EDGES = np.array([1.0, 3.0, 10.0, 30.0])


def king(shape, x, y, scale=1.0):
    """The share of a source's light in each pixel, by Gauss-Legendre nodes."""
    nodes, core = np.array([-0.5, 0.5]) / np.sqrt(3), 3.0 * scale
    dy, dx = (
        (np.arange(size)[:, None] + nodes - at) ** 2 / core**2 for size, at in zip(shape, (y, x), strict=True)
    )
    light = sum((1 + a[:, None] + b) ** -1.8 for a in dy.T for b in dx.T)
    return light * 0.8 / (4 * np.pi * core**2)


def cluster(shape, x, y, sigma):
    from scipy.ndimage import gaussian_filter

    return gaussian_filter(king(shape, x, y), sigma, mode="nearest", truncate=6)


def draws(light, count, seed, background=0.1):
    """Each epoch is one draw."""
    counts = np.random.default_rng(seed).poisson(background + light, (count, *light.shape))
    return xr.Dataset(
        {
            "counts": (("time", "y", "x"), counts),
            "model": (("time", "y", "x"), np.full(counts.shape, background)),
        }
    )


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
        return spectra[i, :, None, None] * (
            exposure * king(shape, x[i], y[i], scale[round(y[i]), round(x[i])])
        )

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


def against_truth(table, truth):
    """The figures by which a catalogue of `crowded_field` is judged."""
    dx, dy = (table[axis].value[:, None] - truth[axis] for axis in "xy")
    apart, among = np.hypot(dx, dy), np.hypot(*(truth[axis][:, None] - truth[axis] for axis in "xy"))
    is_isolated = np.sort(among, axis=1)[:, 1] > 10
    wanted = is_isolated & (truth["ts"] > 60)
    nearest, rows = apart.argmin(axis=1), np.arange(len(table))
    good = wanted[nearest] & (apart.min(axis=1) < 4)
    angle, dx, dy = np.radians(table["position_angle"].value), dx[rows, nearest], dy[rows, nearest]
    along, across = dy * np.cos(angle) - dx * np.sin(angle), dx * np.cos(angle) + dy * np.sin(angle)
    chi2 = (along / table["position_major"].value) ** 2 + (across / table["position_minor"].value) ** 2
    figures = {
        "rows": len(table),
        "wanted": int(wanted.sum()),
        "found": np.mean(apart.min(axis=0)[wanted] < 4),
        "spurious": np.mean(apart.min(axis=1) > 4),
        "extended": np.mean(table["extent"] > 0),
        "in_ellipse": np.mean(chi2[good] < 2.279),
    }
    for name in ("flux", "index"):
        pulls = ((table[name].value - truth[name][nearest]) / table[f"{name}_err"].value)[good]
        figures |= {f"{name}_mean": pulls.mean(), f"{name}_width": pulls.std()}
    return figures
