"""A 4 GB FITS cube, beside astropy's memory map with to_zarr: python benchmarks/bench_ingest.py"""

import sys
import warnings

import numpy as np
from astropy.io import fits
from timing import SKYSIFT, command, removing, run, scratch, table

SHAPE = (62, 4000, 4000)


def baseline(source, target):
    import dask.array
    import xarray as xr

    counts = dask.array.from_array(
        fits.getdata(source, memmap=True), (1, 1000, 1000), name=False, asarray=False
    )
    with warnings.catch_warnings(action="ignore"):
        xr.Dataset({"counts": (("energy", "y", "x"), counts.astype("int32"))}).to_zarr(target)


def write_cube(path, shape):
    header = fits.PrimaryHDU(np.zeros((1, 1, 1), "i4")).header
    header.update({f"NAXIS{i}": size for i, size in enumerate(reversed(shape), 1)})
    header.update(
        CTYPE1="GLON-CAR", CTYPE2="GLAT-CAR", CDELT1=-0.01, CDELT2=0.01, CRPIX1=2000.5, CRPIX2=2000.5
    )
    header.update(CTYPE3="ENER", CUNIT3="keV", CRPIX3=1, CRVAL3=1, CDELT3=0.1)
    plane = np.random.default_rng(0).poisson(0.25, shape[1:]).astype(">i4")
    with fits.StreamingHDU(str(path), header) as stream:
        for band in range(shape[0]):
            stream.write(np.roll(plane, band, 1))


def ingest():
    row = table(
        "FITS to Zarr and back, 62×4000×4000 int32 (4 GB)", "", "wall s", "peak MB", "against the baseline"
    )
    with scratch() as folder:
        source, cube, back = folder / "cube.fits", folder / "cube.zarr", folder / "back.fits"
        write_cube(source, SHAPE)
        theirs = command(
            sys.executable, __file__, "--baseline", source, cube, repeats=2, before=removing(cube)
        )
        ours = command(SKYSIFT, "ingest", source, "-o", cube, repeats=2, before=removing(cube))
        source.unlink()
        exported = command(SKYSIFT, "export", cube, "-o", back, repeats=1)
        for name, cost in [("astropy and `to_zarr`", theirs), ("`ingest`", ours), ("`export`", exported)]:
            row(name, f"{cost.wall:.1f}", f"{cost.megabytes:.0f}", f"{cost.wall / theirs.wall:.2f}×")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--baseline"]:
        baseline(*sys.argv[2:])
    else:
        run(ingest)
