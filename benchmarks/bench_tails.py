"""Uncertain scans beside SciPy, and PS maps beside fermipy: python benchmarks/bench_tails.py [PART]..."""

from functools import partial
from pathlib import Path

import dask
import numpy as np
import peers
import xarray as xr
from scipy.ndimage import maximum_filter
from scipy.stats import nbinom
from timing import best, run, scratch, table

import skysift

FERMI = Path(__file__).parents[2] / "shared" / "data" / "fermi-3fhl-gc" / "fermi-3fhl-gc"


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
    return np.argwhere((values == maximum_filter(values, 11)) & (values > least))


def fermipy():
    if not FERMI.parent.is_dir():
        print("\nThe comparison with gtpsmap is left out, since the Fermi files are not in ../shared.")
        return
    files = f"{FERMI}-counts-cube.fits.gz", f"{FERMI}-background-cube.fits.gz"
    with scratch() as folder:
        peer = peers.peer("fermipy_ps", *files, folder / "ps.npy")
        theirs = np.load(folder / "ps.npy")
    radius = [f"{degrees}deg" for degrees in peer["radii"]]

    def from_files():
        return skysift.ps_map(skysift.read_fits(counts=files[0], model=files[1]).compute(), radius=radius)

    cube = skysift.read_fits(counts=files[0], model=files[1]).compute()
    row = table("The PS map of the Galactic centre, 11×200×400, one thread", "", "µs of CPU a pixel", "ratio")
    for name, cost in [
        ("`gtpsmap`", peer["cpu"]),
        ("`ps_map`, from the FITS files", cpu(from_files, 3)),
        ("`ps_map`, in memory", cpu(partial(skysift.ps_map, cube, radius=radius), 5)),
    ]:
        row(name, f"{cost * 1e6 / theirs.size:.2f}", f"{peer['cpu'] / cost:.0f}×")

    ours = from_files().signed_logp.values
    row = table("Peaks above 6.24 (5σ)", "map", "peaks", "within 2 pixels of the other's", "highest")
    for name, values, other in [("`gtpsmap`", theirs, ours), ("`ps_map`", ours, theirs)]:
        own = peaks(values, 6.24)
        apart = np.linalg.norm(own[:, None] - peaks(other, 6.24), axis=-1).min(axis=1)
        row(name, len(own), (apart <= 2).sum(), f"{values.max():.1f}")
    differences = np.percentile(abs(abs(ours) - abs(theirs))[abs(ours) < 15], [50, 99])
    print(
        "\nBelow 15, the maps differ by {:.3f} at the median, and by {:.2f} at most in 99%.".format(
            *differences
        )
    )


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
