"""Tests of a model that is not exact."""

import astropy.units as u
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_cube, save, unmasked
from scipy.ndimage import gaussian_filter
from scipy.stats import false_discovery_control, nbinom, norm
from skies import distances, sky_cube

import skysift


def law(model, sigma):
    model, variance = np.asarray(model, float), np.asarray(sigma, float) ** 2
    return nbinom(model**2 / variance, model / (model + variance))


def signed_logp(counts, model, sigma):
    counts = np.asarray(counts, float)
    lower, upper = law(model, sigma).cdf(counts), law(model, sigma).sf(counts - 1)
    return np.where(lower < upper, np.log10(lower), -np.log10(upper))


def with_errors(cube):
    shares = np.random.default_rng(5).uniform(0.05, 0.6, cube.counts.shape)
    return cube.assign(uncertainty=(cube.model.fillna(1) * shares).astype("float32"))


def sums(cube, share, summed=()):
    """Counts, model and σ. A share adds in quadrature within a pixel, and pixels add linearly."""
    counts, model = unmasked(cube)
    sigma = np.hypot(share * model, cube.get("uncertainty", 0))
    return [values.sum(summed, min_count=1) if summed else values for values in (counts, model, sigma)]


ERRORS = pytest.mark.parametrize(("own", "share"), [(True, 0), (False, 0.2), (True, 0.2)])


@ERRORS
@pytest.mark.parametrize("summed", [(), ("energy",), ("time", "energy")])
def test_scan_matches_scipy_in_memory_in_chunks_and_from_a_store(own, share, summed, tmp_path, small_blocks):
    cube = make_cube((2, 3, 12, 15), masked=True)
    cube = with_errors(cube) if own else cube
    options = {"uncertainty": share, "sum_bands": "energy" in summed, "sum_time": "time" in summed}

    for form in (cube, cube.chunk(energy=2, x=4), save(cube, tmp_path / "c.zarr", {"energy": 1, "y": 5})):
        result = skysift.scan(form, **options)
        assert_allclose(result.signed_logp, signed_logp(*sums(cube, share, summed)), rtol=1e-5, atol=1e-6)
        assert result.skysift.summary()["model_taken_as"] == "uncertain"


@ERRORS
@pytest.mark.parametrize("name", ["field", "all sky", "healpix patch"])
def test_an_aperture_adds_the_errors_of_its_usable_pixels(own, share, name, tiny_blocks):
    cube, scale = sky_cube(name)
    cube = with_errors(cube) if own else cube
    within = distances(cube) <= 2.3 * scale
    flat = [values.values.ravel() for values in sums(cube, share)]
    expected = signed_logp(*(np.where(np.isnan(a), np.nan, within @ np.nan_to_num(a)) for a in flat))
    chunked = cube.chunk({dim: 2 + size // 2 for dim, size in cube.sizes.items()})

    result = skysift.scan(chunked, radius=f"{2.3 * scale}deg", uncertainty=share)

    assert_allclose(result.signed_logp.values.ravel(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("radius", [None, "2px"])
def test_no_uncertainty_is_the_poisson_test_to_the_last_bit(radius):
    cube = make_cube(masked=True)
    options = {"radius": radius, "alpha": 0.01, "expected_false": True}
    exact, zero = (skysift.scan(c, **options) for c in (cube, cube.assign(uncertainty=0 * cube.model)))

    assert_array_equal(zero.signed_logp, exact.signed_logp)
    assert zero.skysift.summary()["expected_false"] == exact.skysift.summary()["expected_false"]
    assert exact.skysift.summary()["model_taken_as"] == "exact"


def test_corrections_and_expected_false_use_the_law_of_the_test():
    cube = with_errors(make_cube((2, 30, 40), level=8, masked=True))
    counts, model, sigma = (a.values[np.isfinite(a.values)] for a in sums(cube, 0.1))
    p = 10 ** -abs(signed_logp(counts, model, sigma))

    found = skysift.scan(cube, alpha=0.2, uncertainty="10%", correction="fdr", expected_false=True)
    summary = found.skysift.summary()

    assert summary["rejected"] == (false_discovery_control(np.minimum(2 * p, 1)) <= 0.2).sum() > 10
    drawn, cut = law(model, sigma), summary["p_cut"]
    chances = drawn.sf(drawn.isf(cut)) + drawn.cdf(drawn.ppf(cut) - 1)
    assert summary["expected_false"] == pytest.approx(chances.sum(), rel=1e-6)


@pytest.mark.parametrize("radius", [None, "2px"])
def test_a_smooth_error_of_five_per_cent_keeps_rejections_near_alpha(radius):
    random, shape = np.random.default_rng(0), (600, 600)
    error = gaussian_filter(random.normal(size=shape), 5, mode="wrap")
    counts = random.poisson(1000 * (1 + 0.05 * error / error.std()))
    cube = xr.Dataset({"counts": (("y", "x"), counts), "model": (("y", "x"), np.full(shape, 1000.0))})

    allowed, exact = (
        skysift.scan(cube, alpha=0.01, radius=radius, uncertainty=share).skysift.summary()["rejected"]
        / counts.size
        for share in ("5%", 0)
    )

    assert 0.006 < allowed < 0.014
    assert exact > 0.15


def test_detect_with_an_aperture_keeps_the_source_and_not_the_model_error():
    y, x = np.indices((60, 80))
    truth = 1000 * (1 + 0.05 * np.sin(x / 5) * np.cos(y / 4)) + 1500 * np.exp(
        -((x - 50) ** 2 + (y - 20) ** 2) / 4
    )
    counts = np.random.default_rng(1).poisson(truth)
    cube = xr.Dataset({"counts": (("y", "x"), counts), "model": (("y", "x"), np.full(truth.shape, 1000.0))})

    (row,) = skysift.detect(cube, radius="2px", uncertainty="5%")
    (same,) = skysift.detect(cube.assign(uncertainty=0.05 * cube.model), radius="2px")

    assert len(skysift.detect(cube, radius="2px")) > 5
    assert (round(row["x"]), round(row["y"])) == (50, 20)
    expected = signed_logp(row["counts"], 13_000, 650)
    assert_allclose([row["signed_logp"], same["signed_logp"]], expected, rtol=1e-6)


def test_multiscale_says_that_it_takes_the_model_as_exact():
    cube = make_cube()
    result = skysift.multiscale(with_errors(cube))

    assert_array_equal(result.residual, skysift.multiscale(cube).residual)
    assert result.skysift.summary()["model_taken_as"] == "exact"


def test_the_commands_take_a_percentage_and_export_keeps_the_map(cli, tmp_path):
    cube = with_errors(sky_cube("field", masked=False)[0])
    save(cube, tmp_path / "cube.zarr")

    done = cli("scan", "cube.zarr", "--uncertainty", "3%", "-o", "scan.zarr")
    skysift.to_fits(tmp_path / "cube.zarr", tmp_path / "cube.fits")

    assert "allowing for its uncertainty" in done.stdout
    found = skysift.open_cube(tmp_path / "scan.zarr").signed_logp
    assert_allclose(found, signed_logp(*sums(cube, 0.03)), rtol=1e-5, atol=1e-6)
    assert_array_equal(fits.getdata(tmp_path / "cube.fits", "UNCERTAINTY"), cube.uncertainty)


def test_pvalue_takes_counts_a_percentage_and_labelled_chunks():
    counts, model = xr.DataArray([0, 9, 70], dims="x"), xr.DataArray([2.0, 40.0], dims="y")
    expected = 10 ** -abs(signed_logp(counts.values[:, None], model, 0.25 * model))

    assert_allclose(skysift.pvalue(counts, model, uncertainty="25%"), expected, rtol=1e-10)
    assert_allclose(skysift.pvalue(counts.chunk(2), model, uncertainty=model / 4), expected, rtol=1e-10)
    assert skysift.log_pvalue(9, 2, uncertainty=0.5) == pytest.approx(np.log(expected[1, 0]), rel=1e-10)
    assert_array_equal(
        skysift.log_pvalue([3, 3, 0], [2, 0, 0], uncertainty=[np.nan, 1, 1]), [np.nan, -np.inf, 0]
    )


@pytest.mark.parametrize(
    ("value", "said"),
    [(-1, "uncertainty holds -1"), (np.inf, "uncertainty holds inf"), ("0.03", "percentage")],
)
def test_pvalue_refuses_an_impossible_uncertainty(value, said):
    with pytest.raises(skysift.SkysiftError, match=said):
        skysift.pvalue(3, 2, uncertainty=value)


def test_onoff_by_hand_and_its_refusals():
    assert_allclose(
        np.exp(skysift.onoff_log_pvalue([3, 0, 2, 0], [0, 2, 1, 0], 0.25)), [0.008, 0.64, 0.104, 1]
    )
    assert isinstance(skysift.onoff_log_pvalue(3, 9, 0.2), float)
    for arguments, said in [((1.5, 2, 1), "n_on"), ((1, -2, 1), "n_off"), ((1, 2, -0.1), "alpha")]:
        with pytest.raises(skysift.InputError, match=f"{said} must be"):
            skysift.onoff_log_pvalue(*arguments)


def test_onoff_brackets_li_and_ma_on_the_hess_survey(data):
    """Their formula lies between the exact tails with and without the observed count."""
    with fits.open(data / "hess-survey/hess_survey_snippet.fits.gz") as hdus:
        names = ("ONCORRELATED", "OFF", "ALPHACORRELATED", "SIGNIFICANCE")
        on, off, alpha, theirs = (hdus[name].data.astype(float) for name in names)
    clear = (alpha > 0) & (abs(theirs) > 1) & (on > 0)
    on, off, alpha, theirs = (values[clear] for values in (on, off, alpha, theirs))
    step = np.sign(theirs)

    ours, beyond = (
        norm.isf(np.exp(skysift.onoff_log_pvalue(on + k * step, off - k * step, alpha))) for k in (0, 1)
    )

    assert clear.sum() > 5000
    assert (ours < abs(theirs)).all() and (abs(theirs) < beyond).all()
    assert np.corrcoef(ours * step, theirs)[0, 1] > 0.995


@pytest.mark.parametrize("options", [{}, {"sum_bands": True}, {"radius": "2px"}, {"uncertainty": "3%"}])
def test_a_blank_uncertainty_masks_and_an_impossible_one_is_refused(options):
    cube = with_errors(make_cube()).assign(mask=lambda cube: cube.counts >= 0)
    cube.uncertainty[1, 4, 7] = -2
    with pytest.raises(skysift.InputError, match="uncertainty holds -2 at energy=1, y=4, x=7"):
        skysift.scan(cube, **options)

    cube.mask[1, 4, 7] = False
    masked = skysift.scan(cube, correction="bonferroni", **options)
    cube.uncertainty[1, 4, 7] = np.nan
    blank = skysift.scan(cube.drop_vars("mask"), correction="bonferroni", **options)

    assert_array_equal(blank.signed_logp, masked.signed_logp)
    assert blank.skysift.summary() == masked.skysift.summary()


@pytest.mark.parametrize("percent", [5, [5, 20]])
def test_a_quantity_in_percent_is_a_share_of_the_model(percent):
    found = skysift.log_pvalue(1200, 1000, uncertainty=percent * u.percent)
    assert_allclose(found, law(1000, 10 * np.array(percent)).logsf(1199), rtol=1e-9)
