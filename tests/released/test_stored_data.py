"""What skysift 0.1.0 stored opens whole, and its workflows carry on."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import poisson

import skysift


@pytest.fixture
def survey(tmp_path):
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="tar")
    return tmp_path


def check_scan(result, counts):
    p = np.minimum(poisson.cdf(counts, 2), poisson.sf(counts - 1, 2))
    assert_allclose(abs(result.signed_logp), -np.log10(p), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["cube.zarr", "scan.zarr", "ts.zarr", "fit.zarr", "products/cube", "products/pixels"]
)
def test_a_store_is_whole_and_knows_its_sky_and_summary(survey, name):
    assert skysift.verify(survey / name)["ok"]
    stored = skysift.open_cube(survey / name).compute()
    assert stored.attrs["skysift_version"] == "0.1.0" and stored.skysift.summary()
    assert_allclose(stored.skysift.wcs.wcs.crval, [80, 20])


def test_stores_hold_their_values_and_serve_as_input(survey):
    counts = fits.getdata(survey / "counts.fits")
    assert_array_equal(skysift.open_cube(survey / "cube.zarr").counts, counts)
    check_scan(skysift.open_cube(survey / "scan.zarr"), counts)
    check_scan(skysift.scan(survey / "cube.zarr", output=survey / "scan.zarr", overwrite=True), counts)
    assert_allclose(skysift.open_cube(survey / "fit.zarr").model, counts.mean(), rtol=1e-4)
    names = ("ts.zarr", "fit.zarr", "products/sources")
    assert skysift.make_report([survey / name for name in names], output=survey / "report.html")["findings"]


def test_a_workflow_carries_on_and_remembers_its_sources(survey):
    with fits.open(survey / "counts.fits", "update") as hdus:
        hdus[0].data[15, 22] = 50
        counts = hdus[0].data.copy()

    summary = skysift.run_workflow(survey / "survey.yaml")

    assert "error" not in summary
    steps = summary["steps"]
    assert all("v000002" in step["path"] for step in steps.values())
    check_scan(skysift.open_cube(survey / "products/pixels"), counts)
    assert [(round(row["x"]), round(row["y"])) for row in steps["sources"]["appeared"]] == [(22, 15)]
    assert steps["sources"]["went"] == [] and len(Table.read(steps["sources"]["path"])) == 2
    assert not any(step["changed"] for step in skysift.run_workflow(survey / "survey.yaml")["steps"].values())
