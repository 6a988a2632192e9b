"""False rows, split flares, speed and memory of `flares`: python benchmarks/bench_flares.py [PART]..."""

import sys
from pathlib import Path

import dask
import numpy as np
import xarray as xr
from timing import SKYSIFT, best, command, removing, run, scratch, table

import skysift

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from steady_skies import TROUBLES, as_cube, source, steady_sky

DRAWS = 150


def steady():
    title = f"Draws of {DRAWS} in which twenty steady sources give any row, at α = 0.05"
    row, rng = table(title, "epochs have", "with an exposure", "without"), np.random.default_rng(1000)
    for trouble in TROUBLES:
        levels = np.geomspace(0.01, 3, DRAWS)
        row(
            trouble,
            *(
                sum(
                    len(skysift.flares(steady_sky(rng, trouble, known, background=b), radius="2px")) > 0
                    for b in levels
                )
                for known in (True, False)
            ),
        )


def rows():
    t, rng = np.arange(200), np.random.default_rng(1000)
    curves = {
        "one epoch": (t == 80, 1),
        "a plateau of 45": ((t >= 80) & (t < 125), 1),
        "a decay": (np.exp(-(t - 80) / 10) * (t >= 80), 1),
        "two, 4 apart": ((t == 80) | (t == 84), 2),
        "two of 6, 30 apart": ((t >= 80) & (t < 86) | (t >= 110) & (t < 116), 2),
    }
    peaks = (15, 60, 1000, 100_000)
    row = table(
        "Of 20 draws: too few rows, right, too many", "flare", *(f"{n:,} counts an epoch" for n in peaks)
    )
    for name, (curve, wanted) in curves.items():
        cells = []
        for peak in peaks:
            light = (5 + peak * curve)[:, None, None]
            skies = (0.2 + light * source((48, 48), *rng.uniform(20, 28, 2), beta=1.8) for _ in range(20))
            found = np.array(
                [len(skysift.flares(as_cube(rng.poisson(mean)), radius="2px")) for mean in skies]
            )
            cells.append(f"{(found < wanted).sum()}, {(found == wanted).sum()}, {(found > wanted).sum()}")
        row(name, *cells)


def write_cube(path, epochs, side, level):
    """In the chunks of `bin`, with a flare."""
    counts = np.random.default_rng(0).poisson(level, (epochs, side, side)).astype(np.int32)
    counts[epochs // 2, side // 2, side // 2] += 100
    model = np.broadcast_to(np.float32(level), counts.shape)
    cube = xr.Dataset({"counts": (("time", "y", "x"), counts), "model": (("time", "y", "x"), model)})
    cube.chunk(time=max(2**17 // side**2, 1)).to_zarr(path, mode="w", consolidated=False)


def speed():
    columns = "cube", "counts a voxel", "radius", "`flares`", "`scan --radius`", "ratio (at most 5)"
    row = table("CPU seconds on one thread, from a store", *columns)
    with scratch() as folder, dask.config.set(scheduler="synchronous"):
        cube, out = folder / "cube.zarr", folder / "scan.zarr"
        for epochs, side in (100, 400), (10_000, 64):
            for level, radii in (1, ("2px", "6px")), (1e-3, ("2px",)):
                write_cube(cube, epochs, side, level)
                for radius in radii:
                    flares = best(lambda: skysift.flares(cube, radius=radius), 2).cpu  # noqa: B023
                    scan = best(lambda: skysift.scan(cube, radius=radius, output=out), 2, removing(out)).cpu  # noqa: B023
                    row(
                        f"{epochs:,}×{side}²",
                        level,
                        radius,
                        f"{flares:.2f}",
                        f"{scan:.2f}",
                        f"{flares / scan:.1f}",
                    )


def memory():
    row = table("`skysift flares --radius 2px`", "cube", "CPU seconds", "MB")
    with scratch() as folder:
        for epochs, side in (1_000, 128), (10_000, 128), (100, 1024):
            write_cube(cube := folder / "cube.zarr", epochs, side, 0.3)
            cost = command(SKYSIFT, "flares", cube, "--radius", "2px", repeats=1)
            row(f"{epochs:,}×{side}²", f"{cost.cpu:.1f}", f"{cost.megabytes:.0f}")


if __name__ == "__main__":
    run(steady, rows, speed, memory)
