"""The multiscale test beside its plain SciPy version: python benchmarks/bench_multiscale.py [PART]..."""

import sys
from pathlib import Path

import dask
import numpy as np
import xarray as xr
from timing import SKYSIFT, best, command, removing, run, scratch, table

import skysift

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from plain_multiscale import periodic


def sky(level, side, kind):
    """A smooth model that lacks nothing; or blobs and sources; or ripples, edges and many sources."""
    random = np.random.default_rng(2)
    y, x = np.indices((side, side))
    model = level * (1 + 0.5 * np.sin(x / 90) * np.cos(y / 70))
    truth = model.copy()
    if kind == "residuals":
        truth *= 1 + np.exp(-((x % 256 - 100) ** 2 + (y % 256 - 100) ** 2) / (2 * 25**2))
        truth[random.random(model.shape) < 3e-5] += 30 + 10 * level
    elif kind == "wrong all over":
        truth *= 1 + 0.3 * np.sin(x / 13 + y / 29) + 0.5 * (x % 256 > 128)
        truth[random.random(model.shape) < 5e-4] += 30 + 10 * level
    return xr.Dataset({"counts": (("y", "x"), random.poisson(truth)), "model": (("y", "x"), model)})


def nanoseconds(cube, **options):
    with dask.config.set(scheduler="synchronous"):
        return best(lambda: skysift.multiscale(cube, **options)).wall * 1e9 / cube.counts.size


def scipy():
    row = table("6 levels, one thread, ns a pixel", "mean", "sky", "SciPy", "`multiscale`", "ratio", "kept")
    for level in (0.001, 0.01, 0.1, 1, 100):
        for kind in ("noise", "residuals", "wrong all over"):
            cube = sky(level, 1024, kind)
            part = [cube[name].values[:256, :256].astype(float) for name in ("counts", "model")]
            slow = best(lambda part=part: periodic(*part, 1e-6, 6), 1).wall * 1e9 / 256**2  # with no padding
            ours, summary = nanoseconds(cube), skysift.multiscale(cube).skysift.summary()
            kept = f"{summary['kept'] / summary['tested']:.1%}"
            row(level, kind, f"{slow:,.0f}", f"{ours:.1f}", f"{slow / ours:.0f}×", kept)


def growth():
    row = table("Growth, one thread, ns a pixel", "side", *(f"{levels} levels" for levels in (2, 4, 6, 8)))
    for side in (1024, 3240):
        cube = sky(1, side, "noise")
        row(side, *(f"{nanoseconds(cube, levels=levels):.1f}" for levels in (2, 4, 6, 8)))


def large():
    row = table("The command, two threads", "cube", "levels", "wall s", "peak MB")
    with scratch() as folder:
        cube, out = folder / "cube.zarr", folder / "out.zarr"
        for shape, levels in [((16384, 16384), 8), ((1800, 3600), 10), ((8, 1800, 3600), 6)]:
            skysift.simulate(shape, output=cube, overwrite=True)
            words = SKYSIFT, "multiscale", cube, "-o", out, "--levels", levels
            cost = command(*words, repeats=1, before=removing(out), DASK_NUM_WORKERS="2")
            row("×".join(map(str, shape)), levels, f"{cost.wall:.1f}", f"{cost.megabytes:.0f}")


def fidelity():
    """What the estimate keeps of a Gaussian blob and of a point source, on one count a pixel."""
    random, (y, x) = np.random.default_rng(3), np.indices((384, 384)) - 192
    distance = np.hypot(x, y)

    def recovered(excess):
        counts = random.poisson(1 + excess, (30, *excess.shape))
        cube = xr.Dataset({"counts": (("time", "y", "x"), counts), "model": ("time", np.ones(30))})
        return skysift.multiscale(cube).residual.values.mean(axis=0)

    row = table(
        "Flux of a blob of σ = 10 pixels that is kept",
        "counts",
        "matched-filter σ",
        "within 3σ",
        "in all",
        "at the peak",
    )
    for counts in (150, 300, 600, 1500, 6000):
        blob = counts * np.exp(-(distance**2) / 200) / (200 * np.pi)
        found, near = recovered(blob), distance <= 30
        shares = found[near].sum() / blob[near].sum(), found.sum() / counts, found[192, 192] / blob.max()
        row(counts, f"{np.sqrt((blob**2).sum()):.1f}", *(f"{share:.0%}" for share in shares))
    row = table(
        "Ringing around a source in one pixel",
        "counts",
        "kept in that pixel",
        "deepest trough",
        "at pixels",
        "highest halo",
    )
    for counts in (30, 100, 1000, 100_000):
        found = recovered(counts * (distance == 0))
        row(
            counts,
            f"{found[192, 192] / counts:.0%}",
            f"{found.min():.3f}",
            f"{distance.flat[found.argmin()]:.0f}",
            f"{found[distance > 0].max():.3f}",
        )


if __name__ == "__main__":
    run(scipy, growth, large, fidelity)
