"""Binning beside astropy and np.histogramdd: python benchmarks/bench_events.py [PART]...

SKYSIFT_BENCH_EVENTS sets the number of events.
"""

import os

import dask
import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.wcs import WCS
from timing import SKYSIFT, best, command, removing, run, scratch, table

import skysift

EVENTS = int(float(os.environ.get("SKYSIFT_BENCH_EVENTS", "2e7")))
EDGES = np.geomspace(1e3, 1e5, 9)  # MeV
BANDS = ",".join(map(str, EDGES)) + "MeV"
FIELD = {"center": "80,20", "width": 10, "pixel_size": 0.02}


def write_events(path, size, seed=0, field=False):
    """Photons from the whole sky or from one field, with the columns that Fermi users bin and cut on."""
    random = np.random.default_rng(seed)
    ra = random.uniform(*((74, 86) if field else (0, 360)), size)
    dec = random.uniform(14, 26, size) if field else np.degrees(np.arcsin(random.uniform(-1, 1, size)))
    columns = [
        fits.Column("ENERGY", "E", "MeV", array=1e3 / random.uniform(0.005, 1, size)),
        fits.Column("RA", "E", "deg", array=ra),
        fits.Column("DEC", "E", "deg", array=dec),
        fits.Column("ZENITH_ANGLE", "E", "deg", array=random.uniform(0, 105, size)),
        fits.Column("TIME", "D", "s", array=np.linspace(seed, seed + 1, size, endpoint=False)),
    ]
    fits.BinTableHDU.from_columns(columns, name="EVENTS").writeto(path, overwrite=True)


def baseline(events, like):
    rows, header = fits.getdata(events), fits.getheader(like)
    x, y = WCS(header).world_to_pixel(
        SkyCoord(rows["RA"].astype(float), rows["DEC"].astype(float), unit="deg")
    )
    pixels = [np.arange(header[key] + 1) - 0.5 for key in ("NAXIS2", "NAXIS1")]
    return np.histogramdd([rows["ENERGY"].astype(float), y, x], [EDGES, *pixels])[0]


def write_map(path, events, **grid):
    cube = skysift.bin_events(events, **grid)
    fits.writeto(path, np.zeros(cube.counts.shape, "u1"), cube.skysift.wcs.to_header(), overwrite=True)


def against_astropy():
    row = table(
        f"{EVENTS:.0e} events in 8 bands; ours from FITS to Zarr, the baseline from FITS to memory",
        "grid",
        "baseline s",
        "`bin_events` s",
        "ratio",
        "one thread s",
        "ratio",
        "events that differ",
    )
    cases = {"Galactic CAR, 720×1440": {"pixel_size": 0.25, "frame": "galactic"}, "ICRS TAN, 500×500": FIELD}
    with scratch() as folder:
        events, like, out = folder / "events.fits", folder / "map.fits", folder / "cube.zarr"
        for name, grid in cases.items():
            write_events(events, EVENTS, field=grid is FIELD)
            write_map(like, events, **grid)
            expected = []
            theirs = best(lambda expected=expected: expected.append(baseline(events, like)), 1).wall

            def ours():
                return skysift.bin_events(events, like=like, energy_edges=BANDS, output=out)

            threaded = best(ours, 3, removing(out)).wall
            with dask.config.set(scheduler="synchronous"):
                single = best(ours, 2, removing(out)).wall
            differ = int(np.abs(ours().counts.values - expected[0]).sum())
            cells = [(f"{wall:.2f}", f"{theirs / wall:.1f}×") for wall in (threaded, single)]
            row(name, f"{theirs:.2f}", *cells[0], *cells[1], differ)


def commands():
    row = table(f"The whole command on {EVENTS:.0e} events in 20 files", "", "wall s", "peak MB")
    cases = {
        "CAR, 8×1800×3600": ["--pixel-size", 0.1],
        "the same, with a cut and 4 epochs": [
            "--pixel-size",
            0.1,
            "--where",
            "ZENITH_ANGLE<90",
            "--time-edges",
            "0:20:5s",
        ],
        "AIT, with its mask": ["--pixel-size", 0.2, "--projection", "AIT"],
        "MOL, with its mask": ["--pixel-size", 0.2, "--projection", "MOL"],
        "HEALPix, NSIDE 512": ["--nside", 512],
    }
    with scratch() as folder:
        out = folder / "cube.zarr"
        for seed in range(20):
            write_events(folder / f"week{seed}.fits", EVENTS // 20, seed)
        for name, grid in cases.items():
            words = [folder / "week*.fits", *grid, "--frame", "galactic", "--energy-edges", BANDS, "-o", out]
            cost = command(SKYSIFT, "bin", *words, repeats=1, before=removing(out))
            row(name, f"{cost.wall:.2f}", f"{cost.megabytes:.0f}")


if __name__ == "__main__":
    run(against_astropy, commands)
