"""The stored cube, the command, clusters, plots and the manual."""

import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from galaxies import image_cube, sersic_image, template_cube
from numpy.testing import assert_allclose, assert_array_equal
from samples import save

import skysift
from skysift.engine.progress import watching
from skysift.models import Constant, Template

GALAXY = {"x": 25.2, "y": 21.7, "q": 0.6, "pa": 0.9, "n": 1.5, "r_eff": 8.0, "i_eff": 6.0}


@pytest.fixture
def pyplot():
    module = pytest.importorskip("matplotlib.pyplot")
    module.switch_backend("agg")
    yield module
    module.close("all")


def test_the_stored_cube_keeps_excluded_pixels_and_is_not_made_twice(tmp_path):
    cube = template_cube().assign(mask=(("y", "x"), np.eye(20, 30) == 0))
    cube["counts"] = cube.counts.where(cube.model_a < 5)
    store, out, left = save(cube, tmp_path / "in.zarr", {"y": 8}), tmp_path / "out.zarr", np.tri(20, 30)

    fit = skysift.fit(store, exclude=left, output=out)

    stored = xr.open_zarr(out)
    assert fit.values == pytest.approx(skysift.fit(cube.assign(mask=cube.mask & (left == 0))).values)
    assert_array_equal(stored.counts, cube.counts)
    assert_array_equal(stored.mask, cube.mask)
    assert_allclose(stored.model_a, fit.values["a.norm"] * cube.model_a, rtol=1e-6)
    assert_allclose(stored.model, stored.model_a + stored.model_b, rtol=1e-6)
    assert skysift.scan(out).skysift.summary()["tested"] == cube.counts.where(cube.mask).count()

    passes = []
    with watching(passes.append):
        assert skysift.fit(store, exclude=left, output=out).summary() == fit.summary()
    assert not passes
    with pytest.raises(skysift.OutputError, match="overwrite"):
        skysift.fit(store, exclude=1 - left, output=out)


def test_a_fitted_cube_fits_again_with_norms_of_1():
    cube = template_cube().rename(model_a="model")
    fitted = skysift.fit(cube, [Template(), Constant()]).cube
    assert skysift.fit(fitted).values == pytest.approx({"model.norm": 1, "constant.norm": 1}, abs=1e-4)


def test_an_interrupted_fit_resumes(tmp_path):
    store, out, passes = save(template_cube(), tmp_path / "in.zarr"), tmp_path / "out.zarr", {}

    def interrupt(state):
        passes[id(state)] = state
        if len(passes) == 4:
            raise KeyboardInterrupt

    with watching(interrupt), pytest.raises(KeyboardInterrupt):
        skysift.fit(store, output=out)
    passes.clear()
    with watching(lambda state: passes.setdefault(id(state), state)):
        fit = skysift.fit(store, output=out)

    assert sum(state.reused for state in passes.values()) == 3
    assert fit.values == skysift.fit(store).values


@pytest.mark.parametrize(
    ("cut", "rule"),
    [("|b|<10deg", lambda sky: abs(sky.b.deg) < 10), ("dec >= -20.5", lambda sky: sky.icrs.dec.deg >= -20.5)],
)
def test_a_latitude_cut_matches_astropy(cut, rule):
    cube = skysift.simulate((2, 40, 80)).compute()
    kept = cube.where(xr.DataArray(~rule(cube.skysift.sky_coords()), dims=("y", "x")))

    fit = cube.skysift.fit(Template(), exclude=cut)

    assert fit.values["model.norm"] == pytest.approx(
        float(kept.counts.sum() / kept.model.astype(float).sum())
    )


def test_the_command_fits_templates_on_a_cluster(cli, tmp_path):
    cube = template_cube(shape=(3, 300, 400), dispersion=0.1)
    save(cube, tmp_path / "in.zarr", {"energy": 1})
    fits.writeto(tmp_path / "left.fits", left := np.tri(300, 400, dtype="uint8"))
    expected = skysift.fit(cube, exclude=left, likelihood="negative-binomial")
    words = [
        "--template",
        "a",
        "--template",
        "b",
        "--exclude",
        "left.fits",
        "--likelihood",
        "negative-binomial",
        "-o",
        "out.zarr",
    ]

    summary = cli("fit", "in.zarr", *words, "--cluster", "local", "--json")

    assert summary["converged"] is True and summary["nll"] == pytest.approx(expected.nll, rel=1e-12)
    assert summary["values"] == pytest.approx(expected.values)
    assert summary["errors"] == pytest.approx(expected.errors)
    assert_allclose(xr.open_zarr(tmp_path / "out.zarr").model, expected.model, rtol=1e-6)


def test_the_command_prints_a_galaxy_and_its_warnings(cli, tmp_path):
    random = np.random.default_rng(0)
    counts = random.poisson(sersic_image((48, 56), GALAXY) * random.gamma(2, 0.5, (48, 56)))
    save(image_cube(counts), tmp_path / "in.zarr")

    done = cli("fit", "in.zarr", "--sersic", "--psf", "gaussian:0.6px", "--intervals", "-o", "out.zarr")

    assert re.search(r"sersic.r_eff +[78]\.\d+ ± 0\.\d+ +\[[78]\.\d+, [78]\.\d+\]", done.stdout)
    assert "--likelihood negative-binomial" in done.stderr


def test_plots_show_the_data_the_model_and_the_truth(pyplot):
    cube = template_cube()
    fit = skysift.fit(cube)

    counts, model, residual = (axis.images[0].get_array() for axis in fit.plot().axes[:3])
    pair = fit.corner({"a.norm": 2.0, "b.norm": 0.5}).axes[2]

    assert_allclose(counts, cube.counts.sum("energy"))
    assert_allclose(model, fit.model.sum("energy"), rtol=1e-6)
    assert_array_equal(residual > 0, counts > model)
    assert_allclose(np.cov(pair.patches[0].get_xy()[:99].T, bias=True) * 2, fit.covariance, rtol=1e-6)
    assert (pair.lines[0].get_ydata()[0], pair.lines[1].get_xdata()[0]) == (0.5, 2.0)


def test_a_healpix_map_is_plotted_on_the_sky(pyplot, tmp_path):
    np.save(tmp_path / "map.npy", np.arange(192) < 88)  # in RING order, the north
    cube = skysift.read_fits(counts=tmp_path / "map.npy", ordering="ring", frame="galactic")

    image = skysift.fit(cube.assign(model=xr.ones_like(cube.counts))).plot().axes[0].images[0].get_array()

    assert image[-200:].all() and not image[:200].any()


def test_the_examples_of_the_manual_run(pyplot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (Path(__file__).parents[3] / "docs" / "fitting.md").read_text()
    names = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
        assert names["fit"].converged
