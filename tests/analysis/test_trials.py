"""Apertures and error control."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_cube, save, scipy_scan, unmasked
from scipy.stats import false_discovery_control, norm, poisson
from skies import SKIES, distances, galactic_centre, sky_cube

import skysift
from skysift.analysis import corrections


def brute_force(cube, within):
    counts, model = (a.values.ravel() for a in unmasked(cube))
    sums = [np.where(np.isnan(a), np.nan, within @ np.nan_to_num(a)) for a in (counts, model)]
    return [a.reshape(cube.counts.shape) for a in sums]


@pytest.mark.parametrize("name", SKIES)
@pytest.mark.parametrize("pixels", [1, 2.6, 9])
def test_apertures_equal_sums_by_angular_distance(name, pixels, tiny_blocks):
    cube, scale = sky_cube(name)
    counts, model = brute_force(cube, distances(cube) <= pixels * scale * (1 + 1e-6))
    signed, residual = scipy_scan(counts, model, 0.1)

    for form in (cube, cube.chunk({dim: 2 + size // 3 for dim, size in cube.sizes.items()})):
        result = skysift.scan(form, alpha=0.1, radius=f"{pixels * scale}deg")
        assert_allclose(result.signed_logp, signed, rtol=1e-5, atol=1e-5)
        assert_allclose(result.residual, residual, rtol=1e-5)
    assert result.skysift.summary()["counts_total"] == unmasked(cube)[0].sum()


@pytest.mark.parametrize("name", ["all sky", "healpix", "aitoff"])
def test_an_aperture_may_hold_the_whole_sky(name):
    cube, _ = sky_cube(name)
    counts, model = unmasked(cube)
    residual = skysift.scan(cube, alpha=1, radius="180deg").residual
    assert_allclose(residual, xr.where(counts.notnull(), counts.sum() - model.sum(), np.nan), rtol=1e-5)


@pytest.mark.parametrize("radius", ["2px", "2 pixels", "2.0PIX", "500px"])
def test_pixel_radii_need_no_sky(radius):
    cube = make_cube((11, 13), masked=True)
    y, x = np.indices((11, 13)).reshape(2, -1)
    counts, model = brute_force(
        cube, np.hypot(x - x[:, None], y - y[:, None]) <= (500 if "500" in radius else 2)
    )
    assert_allclose(skysift.scan(cube, radius=radius).signed_logp, scipy_scan(counts, model, 1)[0], rtol=1e-5)


def test_every_spelling_of_an_angle_agrees():
    import astropy.units as u

    cube, _ = sky_cube("field")
    for radius in ("12arcmin", '720"', "0.2 Degrees", "12'", 0.2 * u.deg, "2e-1°"):
        assert_array_equal(
            skysift.scan(cube, radius=radius).signed_logp, skysift.scan(cube, radius="0.2deg").signed_logp
        )
    for radius in (2, "2", "-1deg", "0px", "200deg", "1,5deg", "nan deg", "2 m"):
        with pytest.raises(skysift.OptionError, match="radius must be a size with its unit"):
            skysift.scan(cube, radius=radius)
    with pytest.raises(skysift.OptionError, match="overlap itself"):
        skysift.scan(sky_cube("all sky")[0], radius="10px")
    with pytest.raises(skysift.InputError, match="no sky coordinates"):
        skysift.scan(make_cube(), radius="1deg")


@pytest.mark.parametrize("name", ["field", "healpix"])
def test_a_faint_model_keeps_its_digits_beside_a_bright_one(name):
    cube, scale = sky_cube(name, masked=False)
    cube = cube.assign(counts=0 * cube.counts, model=0 * cube.model.astype(float) + 1e-12)
    cube.model.values.flat[5], cube.counts.values.flat[-9] = 1e9, 1
    _, model = brute_force(cube, distances(cube) <= 2.1 * scale)
    found = skysift.scan(cube, radius=f"{2.1 * scale}deg").signed_logp
    assert float(found.values.flat[-9]) == pytest.approx(-np.log10(model.flat[-9]), rel=1e-6)


@pytest.mark.parametrize("alpha", [1e-9, 0.05, 0.6, 1])
@pytest.mark.parametrize(("flat", "radius"), [(False, None), (True, None), (False, "1px")])
def test_fdr_equals_scipys(alpha, flat, radius, monkeypatch, small_blocks):
    monkeypatch.setattr(corrections, "_BINS", 128)  # so that the bins must be refined, perhaps twice
    cube = make_cube((3, 60, 70), level=20, masked=True)
    cube["model"] = 0 * cube.model + 30 if flat else cube.model  # then many p are tied
    cube.model[0, :2] = 0
    summed = [unmasked(cube)[i].fillna(0).pad(x=1, y=1, constant_values=0) for i in (0, 1)]
    if radius:
        summed = [a + a.shift(x=1) + a.shift(x=-1) + a.shift(y=1) + a.shift(y=-1) for a in summed]
    used = unmasked(cube)[0].notnull().values
    counts, model = (a[:, 1:-1, 1:-1].values[used] for a in summed)
    expected = (
        false_discovery_control(np.minimum(2 * 10 ** -abs(scipy_scan(counts, model, 1)[0]), 1)) <= alpha
    )

    result = skysift.scan(cube.chunk(y=25), alpha=alpha, correction="fdr", radius=radius)

    summary = result.skysift.summary()
    assert_array_equal(result.residual.values[used], np.where(expected, counts - model, 0).astype("f4"))
    assert summary["rejected"] == expected.sum() > 0
    assert summary["p_cut"] == pytest.approx(alpha / 2 * expected.mean())


def test_corrections_that_reject_nothing_or_have_nothing_to_test():
    cube = make_cube().assign(counts=lambda c: c.model.round())
    for form in (cube, cube.assign(mask=False)):
        for correction in ("fdr", "bonferroni"):
            assert skysift.scan(form, correction=correction).skysift.summary()["rejected"] == 0


def test_the_galactic_centre(data, tmp_path):
    cube = galactic_centre(data, output=tmp_path / "cube.zarr")
    plain = skysift.scan(cube, alpha=0.05, expected_false=True).skysift.summary()
    assert (plain["rejected"], round(plain["expected_false"])) == (5930, 4863)
    for correction, rejected in [("fdr", 21), ("bonferroni", 16)]:
        summary = skysift.scan(
            cube, alpha=0.05, correction=correction, output=tmp_path / correction
        ).skysift.summary()
        assert summary["rejected"] == rejected
    assert summary["p_cut"] == pytest.approx(0.025 / 880_000)


@pytest.mark.parametrize("alpha", [1, 0.1, 1e-6, 1e-40])
def test_expected_false_is_the_mass_of_the_rejected_counts(alpha):
    model, n = np.r_[0, 3.2, np.geomspace(1e-9, 2000, 60)], np.arange(3000)[:, None]
    rejected = np.minimum(poisson.cdf(n, model), poisson.sf(n - 1, model)) < alpha / 2
    cube = xr.Dataset({"counts": ("energy", np.zeros(model.size)), "model": ("energy", model)})

    bands = skysift.scan(cube, alpha=alpha, expected_false=True).skysift.summary()["bands"]

    assert_allclose(
        [band["expected_false"] for band in bands], (poisson.pmf(n, model) * rejected).sum(axis=0), rtol=1e-8
    )


@pytest.mark.parametrize(("radius", "area"), [(None, 1), ("1px", 5)])
def test_a_true_model_is_rejected_as_often_as_expected(radius, area):
    cube = make_cube((4, 400, 400), level=0.3)
    cube["counts"] = cube.counts.copy(data=np.random.default_rng(1).poisson(cube.model))
    summary = skysift.scan(cube, alpha=0.01, radius=radius, expected_false=True).skysift.summary()
    assert abs(summary["rejected"] - summary["expected_false"]) < 3 * np.sqrt(
        area * summary["expected_false"]
    )
    assert summary["expected_false"] < 0.3 * 0.01 * summary["tested"]


def test_sigma_holds_far_into_the_tail():
    sigmas = np.array([0.5, 5, 40, 3000])
    assert_allclose(skysift.to_sigma(norm.logsf(sigmas) / np.log(10)), -sigmas, rtol=1e-10)
    assert_array_equal(skysift.to_sigma([np.inf, np.nan, -0.01, 0]), [np.inf, np.nan, 0, 0])


def test_the_command(cli, tmp_path):
    cube, _ = sky_cube("all sky")
    save(cube, tmp_path / "cube.zarr")
    done = cli(
        "scan",
        "cube.zarr",
        "-o",
        "out.zarr",
        "--radius",
        "20deg",
        "--alpha",
        0.2,
        "--correction",
        "FDR",
        "--expected-false",
    )
    assert "A true model would give" in done.stdout
    xr.testing.assert_equal(
        xr.open_zarr(tmp_path / "out.zarr"), skysift.scan(cube, alpha=0.2, radius="20deg", correction="fdr")
    )
