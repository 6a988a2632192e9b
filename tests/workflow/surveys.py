"""Small surveys to run workflows on, and the run from scratch that their products must equal."""

import shutil
from pathlib import Path

import numpy as np
import xarray as xr
import zarr
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

import skysift

SIDE, CHUNK = 32, 8
SCAN = "{name: pixels, run: scan, alpha: 1e-3}"
MULTISCALE = "{name: structure, run: multiscale, levels: 2, alpha: 1e-3}"
DETECT = "{name: sources, run: detect, radius: 1px}"


def wcs(ra=30.0):
    grid = WCS(naxis=2)
    grid.wcs.ctype, grid.wcs.cdelt = ["RA---TAN", "DEC--TAN"], [-0.01, 0.01]
    grid.wcs.crval, grid.wcs.crpix = [ra, 0.0], [(SIDE + 1) / 2] * 2
    return grid


class Survey:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.file, self.cube = self.folder / "workflow.yaml", self.folder / "cube.zarr"
        self.products = self.folder / "products"

    def with_cube(self):
        counts = np.random.default_rng(0).poisson(2.0, (2, SIDE, SIDE)).astype("i4")
        dims = ("energy", "y", "x")
        cube = xr.Dataset({"counts": (dims, counts), "model": (dims, np.full(counts.shape, 2.0, "f4"))})
        encoding = {name: {"chunks": (1, CHUNK, CHUNK), "compressors": None} for name in cube}
        cube.to_zarr(self.cube, encoding=encoding, consolidated=False)
        return self

    def set(self, place, value, name="counts"):
        zarr.open_array(self.cube / name, mode="r+")[place] = value

    def describe(self, *steps, head="cube: cube.zarr", output="products"):
        listed = "steps:\n" + "".join(f"  - {step}\n" for step in steps) if steps else ""
        self.file.write_text(f"{head}\noutput: {output}\n{listed}", encoding="utf-8")
        self._described = steps, head

    def run(self, **options):
        summary = skysift.run_workflow(self.file, **options)
        assert "error" not in summary, summary["error"]
        return summary["steps"]

    def computed(self, **options):
        return {name: step["computed"] for name, step in self.run(**options).items()}

    def image(self, name, values, grid=None):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        fits.writeto(self.folder / name, values, (grid or wcs()).to_header(), overwrite=True)

    def week(self, number, seed=0, model=True):
        counts = np.random.default_rng([number, seed]).poisson(2.0, (SIDE, SIDE))
        self.image(f"counts_{number}.fits", counts.astype("i2"))
        if model:
            self.image(f"model_{number}.fits", np.full((SIDE, SIDE), 2.0 + number / 100, "f4"))

    def events(self, number, count, seed=0):
        ra, dec = np.random.default_rng([number, seed]).uniform(-0.15, 0.15, (2, count))
        table = Table({"RA": 30 + ra, "DEC": dec}, units={"RA": "deg", "DEC": "deg"})
        table.meta["EXTNAME"] = "EVENTS"
        table.write(self.folder / f"events_{number}.fits", overwrite=True)

    def check_against_scratch(self):
        """Run, and compare with a run into an empty folder."""
        steps, fresh = self.run(), Survey(self.folder)
        fresh.file = self.folder / "fresh.yaml"
        fresh.describe(*self._described[0], head=self._described[1], output="fresh")
        try:
            expected = fresh.run()
            assert all(step["reused"] == 0 for step in expected.values())
            assert list(steps) == list(expected)
            for name, step in steps.items():
                assert_same(step, expected[name])
        finally:
            for folder in (self.folder / "fresh").rglob("*/"):
                folder.chmod(0o755)
            shutil.rmtree(self.folder / "fresh", ignore_errors=True)
        return steps


def assert_same(step, expected):
    np.testing.assert_equal(step["summary"], expected["summary"])
    if step["path"].endswith((".ecsv", ".fits")):
        assert Path(step["path"]).read_bytes() == Path(expected["path"]).read_bytes()
    else:
        xr.testing.assert_equal(*(skysift.open_cube(one["path"]).compute() for one in (step, expected)))
        report = skysift.verify(step["path"])
        assert report["ok"] and not report["edited"]


def flip_a_byte(file):
    file.chmod(0o644)
    with file.open("r+b") as opened:
        first = opened.read(1)
        opened.seek(0)
        opened.write(bytes([first[0] ^ 0xFF]))
