import dask.array
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from samples import chunkings, make_cube
from scipy.special import gammaln
from scipy.stats import nbinom, poisson

import skysift

CUBE = make_cube(masked=True)


@pytest.mark.parametrize("level", [1e-3, 2.0, 3000.0])
@pytest.mark.parametrize("dispersion", [0.0, 0.01, 2.0])
def test_nll_matches_scipy(level, dispersion):
    cube = make_cube(level=level)
    n, mean = cube.counts.values, cube.model.values.astype(float)
    law = nbinom(1 / dispersion, 1 / (1 + dispersion * mean)) if dispersion else poisson(mean)
    full = -law.logpmf(n).sum()

    assert skysift.nll(n, mean, dispersion, full=True) == pytest.approx(full, rel=1e-10)
    assert skysift.nll(n, mean, dispersion) == pytest.approx(full - gammaln(n + 1).sum(), rel=1e-10)


def test_a_vanishing_dispersion_gives_poisson():
    assert skysift.nll(3, 2.0, dispersion=1e-15, full=True) == pytest.approx(1.7123179, abs=1e-7)
    assert skysift.nll(10**6, 1e6, dispersion=1e-300) == pytest.approx(1e6 - 1e6 * np.log(1e6), rel=1e-14)


@given(chunks=chunkings(CUBE.sizes))
def test_any_container_and_chunking_gives_the_sum_over_unmasked_pixels(chunks):
    expected = -np.nansum(poisson.logpmf(CUBE.counts, CUBE.model.astype(float)))
    lazy = CUBE.chunk(chunks)

    for counts, model in [
        (lazy.counts, lazy.model.transpose()),
        (lazy.counts.data, CUBE.model.values),
        (CUBE.counts, lazy.model.data),
        (np.ma.masked_invalid(CUBE.counts.values), CUBE.model.values),
    ]:
        assert skysift.nll(counts, model, full=True) == pytest.approx(expected, rel=1e-12)


def test_arguments_broadcast():
    n, mean = np.arange(6).reshape(2, 3), np.array([[0.5], [2.0]])
    expected = -poisson.logpmf(n, mean).sum()
    assert skysift.nll(dask.array.from_array(n), mean, full=True) == pytest.approx(expected)
    outer = skysift.nll(xr.DataArray(n[0], dims="a"), xr.DataArray(mean[:, 0], dims="b"), full=True)
    assert outer == pytest.approx(-poisson.logpmf(n[0], mean).sum())
    assert skysift.nll(xr.DataArray(3), 2.0) == pytest.approx(2 - 3 * np.log(2))


@pytest.mark.parametrize("dispersion", [0.0, 0.5])
def test_a_zero_model_is_free_without_counts_and_impossible_with_them(dispersion):
    assert skysift.nll([0, 0], [0.0, -1e-5], dispersion) == 0
    assert skysift.nll([0, 1], [1.0, 0.0], dispersion) == np.inf
    assert skysift.nll(1, 1e-320, dispersion) == pytest.approx(-np.log(1e-320))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 0.5], [1, 1]), "counts holds 0.5"),
        ((dask.array.ones(3), np.array([1, 1, -2.0])), "model holds -2 at axis 0=2"),
        ((dask.array.ones(3), np.ones(4)), "different grids"),
        ((xr.DataArray([1, 2], {"x": [0, 1]}), xr.DataArray([1, 2], {"x": [1, 2]})), "different grids"),
        ((1, 1, -0.1), "dispersion must be"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(skysift.InputError, match=message):
        skysift.nll(*arguments)


def test_the_galactic_centre(data):
    stem = data / "fermi-3fhl-gc" / "fermi-3fhl-gc"
    cube = skysift.read_fits(counts=f"{stem}-counts-cube.fits.gz", model=f"{stem}-background-cube.fits.gz")
    assert skysift.nll(cube.counts, cube.model) == pytest.approx(105_945.575, abs=1e-3)
