"""Uncertain scans beside SciPy, and PS maps beside fermipy: python benchmarks/bench_tails.py [PART]..."""

from functools import partial
from pathlib import Path

import dask
import numpy as np
import peers
import xarray as xr
from astropy.io import fits
from scipy.ndimage import maximum_filter
from scipy.stats import nbinom
from timing import best, run, scratch, table

import skysift

FERMI = Path(__file__).parents[2] / "shared" / "data" / "fermi-3fhl-gc" / "fermi-3fhl-gc"
FIVE_SIGMA = 6.24


def formula(n, lam, sigma):
    variance = sigma**2
    shape, p = lam**2 / variance, lam / (lam + variance)
    return np.minimum(nbinom.cdf(n, shape, p), nbinom.sf(n - 1, shape, p))


def cpu(function, repeats):
    with dask.config.set(scheduler="synchronous"):
        return best(function, repeats).cpu


def uncertain():
    columns = "σ/λ", "λ", "SciPy", "`scan`, a share", "ratio", "`scan`, a map", "ratio"
    row = table("An uncertain model, in memory, one thread, ns of CPU a pixel", *columns)
    random, shape, dims = np.random.default_rng(1), (2000, 2000), ("y", "x")
    for share in (0.03, 0.3):
        for level in (0.01, 0.1, 1, 10, 100, 1e3, 1e5):
            model = level * random.uniform(0.5, 1.5, shape)
            counts = random.poisson(random.gamma(share**-2, model * share**2))
            cube = xr.Dataset({"counts": (dims, counts), "model": (dims, model)})
            slow = cpu(partial(formula, counts, model, share * model), 1)
            by_share = cpu(partial(skysift.scan, cube, uncertainty=share), 5)
            by_map = cpu(partial(skysift.scan, cube.assign(uncertainty=share * cube.model)), 5)
            cells = (
                c for t in (by_share, by_map) for c in (f"{t * 1e9 / model.size:.1f}", f"{slow / t:.0f}×")
            )
            row(share, f"{level:g}", f"{slow * 1e9 / model.size:.0f}", *cells)


def peaks(values, least):
    return (values == maximum_filter(values, 11)) & (values > least)


def square_of(kind, first, folder):
    """200 columns of a Fermi cube. gtpsmap trims its apertures on a map that is not square."""
    with fits.open(f"{FERMI}-{kind}-cube.fits.gz") as hdus:
        hdus[0].data = hdus[0].data[..., first : first + 200]
        hdus[0].header["CRPIX1"] -= first
        hdus[:2].writeto(path := folder / f"{kind}-{first}.fits")
    return path


def fermipy():
    if not FERMI.parent.is_dir():
        print("\nThe comparison with gtpsmap is left out, since the Fermi files are not in ../shared.")
        return
    theirs, ours, costs = [], [], np.zeros(2)
    with scratch() as folder:
        for first in (0, 200):
            counts, model = (square_of(kind, first, folder) for kind in ("counts", "background"))
            peer = peers.peer("fermipy_ps", counts, model, folder / "ps.npy")

            def from_files(counts=counts, model=model, radii=peer["radii"]):
                cube = skysift.read_fits(counts=counts, model=model)
                return skysift.ps_map(cube, radius=[f"{degrees}deg" for degrees in radii]).signed_logp.values

            theirs.append(np.load(folder / "ps.npy"))
            ours.append(from_files())
            costs += peer["cpu"], cpu(from_files, 3)
    theirs, ours = np.hstack(theirs), np.hstack(ours)
    columns = "", "µs of CPU a pixel", "ratio", "peaks above 5σ", "shared", "highest"
    row = table("The PS map of the Galactic centre, 11×200×400, from FITS files, one thread", *columns)
    for name, cost, values, other in [
        ("`gtpsmap`", costs[0], theirs, ours),
        ("`ps_map`", costs[1], ours, theirs),
    ]:
        found = peaks(values, FIVE_SIGMA)
        shared = np.count_nonzero(maximum_filter(other, 3)[found] > FIVE_SIGMA)
        row(
            name,
            f"{cost * 1e6 / ours.size:.2f}",
            f"{costs[0] / cost:.0f}×",
            found.sum(),
            shared,
            f"{values.max():.1f}",
        )
    median, most = np.percentile(abs(abs(ours) - abs(theirs))[abs(ours) < 15], [50, 99])
    print(f"\nBelow 15, the maps differ by {median:.3f} at the median, and by under {most:.2f} in 99%.")


def spectra():
    row = table(
        "The PS map of simulated skies, 2 pixels, one thread", "model in an aperture", "µs of CPU a pixel"
    )
    random, dims = np.random.default_rng(1), ("energy", "y", "x")
    for name, spectrum, error in [
        ("11 bands, 1 to 0.003", 0.55 ** np.arange(11), 1),
        ("10 bands of 100", np.full(10, 100), 1),
        ("10 bands of a million", np.full(10, 1e6), 1),
        ("20 bands, 10,000 to 0.02", 1e4 * 0.5 ** np.arange(20), 1),
        ("the same, 5% too low", 1e4 * 0.5 ** np.arange(20), 1.05),
    ]:
        model = spectrum[:, None, None] / 13 * random.uniform(0.5, 1.5, (len(spectrum), 200, 200))
        cube = xr.Dataset({"counts": (dims, random.poisson(model * error)), "model": (dims, model)})
        row(name, f"{cpu(partial(skysift.ps_map, cube, radius='2px'), 2) * 1e6 / 200**2:.1f}")


if __name__ == "__main__":
    run(uncertain, fermipy, spectra)
