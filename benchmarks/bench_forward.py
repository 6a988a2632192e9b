"""Drawing and fitting many sources: python benchmarks/bench_forward.py [PART]..."""

import dask
import numpy as np
import xarray as xr
from astropy.table import Table
from timing import best, removing, run, scratch, table

import skysift
from skysift.models import Constant, PointSource


def catalogue(count, seed=0):
    """Sources all over the sky, with N(>S) ∝ 1/S from 10 counts up."""
    random = np.random.default_rng(seed)
    lon, lat = random.uniform(0, 360, count), np.degrees(np.arcsin(random.uniform(-1, 1, count)))
    flux, index = 10 / random.uniform(1e-4, 1, count), random.normal(2.2, 0.3, count)
    return Table({"glon": lon, "glat": lat, "flux": flux, "index": index})


def adding(count=100_000):
    columns = "cube", "PSF", "`add_sources` s", "`scan` s", "ratio", "CPU ratio"
    row, sources = table(f"{count:,} sources, store to store", *columns), catalogue(count)
    for shape in ((1800, 3600), (8, 1800, 3600)):
        with scratch() as folder:
            cube, out = folder / "cube.zarr", folder / "out.zarr"
            skysift.simulate(shape, output=cube)
            scan = best(lambda cube=cube, out=out: skysift.scan(cube, output=out), 3, removing(out))
            for psf in ("gaussian:0.12deg", "king:0.1deg,2"):
                skysift.add_sources(
                    skysift.simulate((18, 36)).compute(), sources[:9], psf
                )  # loads the kernels

                def add(cube=cube, out=out, psf=psf):
                    skysift.add_sources(cube, sources, psf, output=out)

                cost = best(add, 1, removing(out))
                ratios = (f"{getattr(cost, clock) / getattr(scan, clock):.0f}×" for clock in ("wall", "cpu"))
                row("×".join(map(str, shape)), psf, f"{cost.wall:.2f}", f"{scan.wall:.3f}", *ratios)


def fitting(side=1024):
    columns = "PSF", "20 sources s", "200 sources s", "ratio", "CPU ratio", "passes", "converged"
    row = table(f"Positions and fluxes of scattered sources on {side}², one thread", *columns)
    blank = xr.Dataset({"model": (("y", "x"), np.full((side, side), 0.1))})
    for psf in ("gaussian:1.5px", "king:2px,2"):
        costs, fits = [], []
        for count in (20, 200):
            random = np.random.default_rng(count)
            x, y = random.uniform(10, side - 10, (2, count))
            truth = Table({"x": x, "y": y, "flux": random.uniform(200, 2000, count)})
            cube = skysift.simulate(like=skysift.add_sources(skysift.simulate(like=blank), truth, psf))[
                ["counts"]
            ]
            places = enumerate(zip(x.round(), y.round(), strict=True))
            model = [*(PointSource(f"s{i}", x=x, y=y) for i, (x, y) in places), Constant()]
            with dask.config.set(scheduler="synchronous"):
                fits.append(skysift.fit(cube := cube.compute(), model, psf=psf))
                costs.append(
                    best(lambda cube=cube, model=model, psf=psf: skysift.fit(cube, model, psf=psf), 2)
                )
        few, many = costs
        ratios = (f"{getattr(many, clock) / getattr(few, clock):.1f}×" for clock in ("wall", "cpu"))
        passes = " and ".join(str(len(fit.history)) for fit in fits)
        row(psf, f"{few.wall:.2f}", f"{many.wall:.2f}", *ratios, passes, all(fit.converged for fit in fits))


if __name__ == "__main__":
    run(adding, fitting)
