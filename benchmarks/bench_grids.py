"""Mosaics, resampling and regions, on one thread: python benchmarks/bench_grids.py"""

import math

import dask
import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from peers import peer
from timing import SKYSIFT, Cost, best, command, removing, run, scratch, table

import skysift
from skysift.formats.regions.masks import RegionMask
from skysift.formats.regions.reading import text_regions
from skysift.sky.geometry import geometry_of
from skysift.store.arrays import Cache

PIXEL = 0.001


def header(shape, scale, centre, axes=("RA---TAN", "DEC--TAN"), angle=0.0):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.cdelt = axes, centre, [-scale, scale]
    wcs.wcs.crpix = [(shape[1] + 1) / 2, (shape[0] + 1) / 2]
    wcs.wcs.pc = [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
    return wcs.to_header()


def write_pointings(folder, count, side, names=("COUNTS", "MODEL", "EXPOSURE")):
    """Rotated and overlapping, as FITS and as stores."""
    random, across = np.random.default_rng(0), math.ceil(math.sqrt(count))
    y, x = np.indices((side, side)) / side - 0.5
    vignetting = np.exp(-2 * (x * x + y * y)).astype("f4")
    maps = {
        "COUNTS": random.poisson(0.3 * vignetting).astype("i4"),
        "MODEL": 0.3 * vignetting,
        "EXPOSURE": 1e4 * vignetting,
    }
    folder.mkdir()
    for i in range(count):
        centre = np.array(divmod(i, across)) * 0.7 * side * PIXEL
        cards = header((side, side), PIXEL, centre, angle=random.uniform(0, 6.3))
        hdus = [fits.ImageHDU(maps[name], cards, name) for name in names]
        fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(folder / f"p{i}.fits")
        skysift.read_fits(folder / f"p{i}.fits", output=folder / f"p{i}.zarr")


def compare(row, name, ours, theirs):
    theirs = Cost(**theirs)
    row(name, f"{ours.cpu:.2f}", f"{theirs.cpu:.1f}", f"{theirs.cpu / ours.cpu:.1f}×")


def mosaic():
    row = table(
        "`mosaic` from stores to a store, beside `reproject_and_coadd` in memory",
        "",
        "CPU s",
        "reproject",
        "ratio",
    )
    cases = [
        (16, 600, ("COUNTS", "MODEL", "EXPOSURE")),
        (16, 600, ("COUNTS",)),
        (64, 200, ("COUNTS", "MODEL", "EXPOSURE")),
    ]
    for count, side, names in cases:
        with scratch() as folder:
            write_pointings(folder / "in", count, side, names)
            out = folder / "mosaic.zarr"
            ours = best(lambda: skysift.mosaic(folder / "in/*.zarr", output=out), before=removing(out))  # noqa: B023
            skysift.to_fits(out, folder / "grid.fits")
            theirs = peer("reproject_maps", "mosaic", folder / "grid.fits", *folder.glob("in/*.fits"))
            compare(row, f"{count} pointings of {side}×{side}: {', '.join(names).lower()}", ours, theirs)


def resample():
    row = table(
        "All of `ingest --resample` to 1800×3600, beside `reproject` in memory",
        "",
        "CPU s",
        "reproject",
        "ratio",
    )
    with scratch() as folder:
        random, out, counts = np.random.default_rng(0), folder / "cube.zarr", folder / "counts.fits"
        cards = header((1800, 3600), 0.1, (0, 0), ("RA---CAR", "DEC--CAR"))
        fits.writeto(counts, random.poisson(0.1, (1800, 3600)).astype("i4"), cards)
        cards = header((360, 720), 0.5, (0, 0), ("GLON-CAR", "GLAT-CAR"))
        fits.writeto(folder / "image.fits", random.uniform(1, 2, (360, 720)).astype("f4"), cards)
        cases = {"an image of 0.5°": ("image", folder / "image.fits")}
        for nside in (64, 512):
            column = fits.Column("EXPOSURE", "E", array=random.uniform(1, 2, 12 * nside**2))
            cards = fits.Header({"PIXTYPE": "HEALPIX", "ORDERING": "RING", "NSIDE": nside, "COORDSYS": "G"})
            fits.BinTableHDU.from_columns([column], cards).writeto(folder / f"{nside}.fits")
            cases[f"HEALPix NSIDE {nside}"] = "healpix", folder / f"{nside}.fits"
        for name, (task, file) in cases.items():
            ours = best(
                lambda file=file: skysift.read_fits(counts, exposure=file, resample=True, output=out),
                before=removing(out),
            )
            compare(row, f"exposure from {name}", ours, peer("reproject_maps", task, counts, file))


def many_pointings():
    row = table(
        "The command `mosaic` on pointings of 200×200",
        "pointings",
        "CPU s",
        "ms each, without start-up",
        "peak MB",
    )
    with scratch() as folder:
        out, costs = folder / "mosaic.zarr", {}
        for count in (1, 100, 1000):
            write_pointings(folder / str(count), count, 200)
            words = SKYSIFT, "mosaic", folder / f"{count}/*.zarr", "-o", out
            costs[count] = cost = command(*words, repeats=2, before=removing(out), DASK_NUM_WORKERS="1")
            each = f"{(cost.cpu - costs[1].cpu) / (count - 1) * 1e3:.1f}" if count > 1 else ""
            row(count, f"{cost.cpu:.1f}", each, f"{cost.megabytes:.0f}")


def regions():
    row = table("10,000 circles of 0.1° to 1° on 1800×3600", "", "CPU s", "in stored scans")
    random = np.random.default_rng(0)
    places = random.uniform([0, -1, 0.1], [360, 1, 1], (10_000, 3))
    text = "fk5\n" + "\n".join(
        f"circle({a:.5f},{math.degrees(math.asin(b)):.5f},{r:.3f})" for a, b, r in places
    )
    with scratch() as folder:
        cube, out = skysift.simulate((1, 1800, 3600), output=folder / "cube.zarr"), folder / "scan.zarr"
        scan = best(lambda: skysift.scan(folder / "cube.zarr", output=out), before=removing(out))
        parsed = text_regions(text, "circles")
        costs = {
            "`scan`": scan,
            "the mask, once parsed": best(
                lambda: RegionMask(parsed, geometry_of(cube), None).read({}, Cache())
            ),
            "parsing": best(lambda: text_regions(text, "circles"), repeats=1),
        }
        for name, cost in costs.items():
            row(name, f"{cost.cpu:.3f}", f"{cost.cpu / scan.cpu:.1f}")


if __name__ == "__main__":
    with dask.config.set(num_workers=1):
        run(mosaic, resample, many_pointings, regions)
