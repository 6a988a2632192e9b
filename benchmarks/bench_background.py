"""The background's accuracy, speed and memory: python benchmarks/bench_background.py [PART]..."""

import sys
from pathlib import Path

import dask
import numpy as np
import xarray as xr
from astropy.io import fits
from timing import SKYSIFT, best, command, run, scratch, table

import skysift

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from backgrounds import KINDS, TROUBLES, scores, steady_sky

LEVELS = (0.003, 0.03, 0.3, 1, 3, 10, 100)
SEEDS = range(1000, 1005)


def accuracy():
    columns = "total off", "worst", "within 1σ", "false", "most", "with the true model", "faint found"
    title = "`background --radius 20px`, then `detect --radius 2px`, on skies of 60,000 pixels"
    row = table(title, "sky", *columns)
    every = {(kind, level): scores([kind], [level], SEEDS) for kind in KINDS for level in LEVELS}
    groups = {kind: [(kind, level) for level in LEVELS] for kind in KINDS}
    groups |= {f"structured, {level} a pixel": [(kind, level) for kind in KINDS[1:]] for level in LEVELS}
    for name, keys in groups.items():
        total, covered, false, false_if_known, found, found_if_known = np.hstack([every[key] for key in keys])
        row(
            name,
            f"{total.mean() - 1:+.1%}",
            f"{abs(total - 1).max():.1%}",
            f"{covered.mean():.0%}",
            f"{false.mean():.2f}",
            f"{false.max():.0f}",
            f"{false_if_known.mean():.2f}",
            f"{found.sum() / found_if_known.sum():.0%}",
        )


def flat():
    alphas = (1e-3, 1e-4, 1e-5)
    row = table(
        "False sources on 20 flat skies, and with the true model", "a pixel", *(f"α = {a}" for a in alphas)
    )
    for level in LEVELS:
        counts = np.random.default_rng(1000).poisson(level, (20, 200, 300))
        cube = xr.Dataset({"counts": (("time", "y", "x"), counts), "model": ("time", [level] * 20)})
        both = skysift.background(cube[["counts"]], radius="20px"), cube
        rows = ([len(skysift.detect(one, radius="2px", alpha=alpha)) for one in both] for alpha in alphas)
        row(level, *(f"{estimated} / {known}" for estimated, known in rows))


def over_time():
    title = "`background --over time`, then `detect --radius 2px`, on ten draws of twenty steady sources"
    row = table(title, "epochs", "exposure", "most rows", "worst total")
    for trouble in TROUBLES:
        for with_exposure in (True, False):
            cubes = (steady_sky(trouble, with_exposure, seed) for seed in range(1000, 1010))
            models = [skysift.background(cube, radius="3px", over="time") for cube in cubes]
            most = max(len(skysift.detect(one, radius="2px")) for one in models)
            worst = max(abs(float(one.model.sum() / one.counts.sum()) - 1) for one in models)
            row(trouble, "given" if with_exposure else "none", most, f"{worst:.1%}")


def speed():
    """The same counts on each kind of grid."""
    sky = skysift.simulate((1800, 3600)).compute()
    header = sky.skysift.wcs.to_header()
    changes = {
        "field": {"CDELT1": -0.001, "CDELT2": 0.001},
        "Aitoff": {"CTYPE1": "GLON-AIT", "CTYPE2": "GLAT-AIT"},
    }
    cubes = {"plate carrée": sky}
    with scratch() as folder:
        for name, cards in changes.items():
            fits.writeto(folder / f"{name}.fits", sky.counts.values, fits.Header({**header, **cards}))
            cubes[name] = skysift.read_fits(folder / f"{name}.fits").compute()
        np.save(folder / "cells.npy", np.resize(sky.counts.values, 12 * 512**2))
        cubes["HEALPix"] = skysift.read_fits(
            folder / "cells.npy", ordering="nested", frame="galactic"
        ).compute()
    row = table(
        "In memory on one thread, CPU ns a pixel", "grid", "`scan`", "20 pixels", "in scans", "100 pixels"
    )
    for name, counts in cubes.items():
        cube = counts.assign(model=(counts.counts.dims, np.resize(sky.model.values, counts.counts.shape)))
        with dask.config.set(scheduler="synchronous"):
            scan = best(lambda cube=cube: skysift.scan(cube), 5).cpu
            costs = [
                best(lambda cube=cube, r=r: skysift.background(cube, radius=r), 2).cpu
                for r in ("20px", "100px")
            ]
        each = [f"{seconds * 1e9 / cube.counts.size:.3g}" for seconds in (scan, *costs)]
        row(name, *each[:2], f"{costs[0] / scan:.0f}", each[2])


def memory():
    row = table("The command on 3×3600×7200, from store to store", "radius", "wall s", "CPU s", "peak MB")
    with scratch() as folder:
        skysift.simulate((3, 3600, 7200), output=folder / "cube.zarr")
        for radius in ("20px", "3deg"):
            words = (
                SKYSIFT,
                "background",
                folder / "cube.zarr",
                "--radius",
                radius,
                "-o",
                folder / f"{radius}.zarr",
            )
            cost = command(*words, repeats=1)
            row(radius, f"{cost.wall:.1f}", f"{cost.cpu:.1f}", f"{cost.megabytes:.0f}")


if __name__ == "__main__":
    run(accuracy, flat, over_time, speed, memory)
