import dask
import numpy as np
import pytest
import scipy.stats
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.polynomial import Legendre, Polynomial
from numpy.testing import assert_allclose
from samples import chunkings

from skysift import Distribution, InputError

pytestmark = pytest.mark.filterwarnings("error")

SIZES = {"t": 3, "v": 11, "x": 5, "z": 4}


def line(masses, edges=None, **coords):
    return Distribution(xr.DataArray(masses, coords, "v"), None if edges is None else {"v": edges})


def plain_p(mass, dims, conditions):
    joint = mass.fillna(0).sum([dim for dim in mass.dims if dim not in (*dims, *conditions)])
    total = joint.sum(dims)
    return (joint / total.where(total > 0)).transpose(*dims, *conditions)


def plain_l_moment(p, edges, order):
    """∫ x(u) P*(u) du, one straight stretch of the quantile function at a time."""
    if np.isnan(p).any():
        return np.nan
    shifted, total = Legendre.basis(order - 1, [0, 1]).convert(kind=Polynomial), 0
    for start, share, low, high in zip(np.cumsum(p) - p, p, edges[:-1], edges[1:], strict=True):
        total += share * (shifted(Polynomial([start, share])) * Polynomial([low, high - low])).integ()(1)
    return total


@settings(max_examples=25)
@given(
    chunks=st.none() | chunkings(SIZES, 3),
    roles=st.permutations(list(SIZES)),
    memory=st.permutations(list(SIZES)),
    count=st.integers(0, 2),
    log=st.booleans(),
)
def test_results_match_plain_xarray_for_any_chunks_and_order(
    galaxy, tiny_tasks, chunks, roles, memory, count, log
):
    mass, edges, light = galaxy
    (a, b), conditions = roles[:2], roles[2 : 2 + count]
    values = mass
    for dim in SIZES if log else ():
        values = values / xr.DataArray(np.diff(edges[dim]), dims=dim)
    with np.errstate(divide="ignore"):
        values = (np.log(values) - 2000 if log else values).transpose(*memory)
    values = values.copy(data=np.ascontiguousarray(values)).transpose(*SIZES)
    build = Distribution.from_log_density if log else Distribution
    d = build(values.chunk(chunks) if chunks else values, edges, light)

    p = plain_p(mass * light, [a, b], conditions)

    def mean(values):
        return (p * values).sum([a, b], skipna=False)

    da, db = (p[dim] - mean(p[dim]) for dim in (a, b))
    l4 = np.apply_along_axis(plain_l_moment, 0, p.sum(b, skipna=False).values, edges[a], 4)
    pairs = [
        (d.p(a, b, given=conditions, density=False), p),
        (np.exp(d.log_p(a, b, given=conditions, density=False)), p),
        (d.mean(a, conditions), mean(p[a])),
        (d.excess_moment(a, 4, conditions), mean(da**4) / mean(da**2) ** 2 - 3),
        (d.correlation(a, b, conditions), mean(da * db) / np.sqrt(mean(da**2) * mean(db**2))),
        (d.l_moment(a, 4, conditions), l4),
    ]
    for found, expected in pairs:
        assert (found.chunks is not None) == (chunks is not None)
        assert found.dims[found.ndim - count :] == tuple(conditions)
        assert_allclose(found.compute(scheduler="synchronous"), expected, rtol=1e-10, atol=1e-11)


def test_nothing_is_computed_until_asked(galaxy):
    mass, edges, light = galaxy

    def refuse(*_, **__):
        raise AssertionError("computed")

    with dask.config.set(scheduler=refuse):
        d = Distribution(mass.chunk(t=1), edges, light.chunk())
        results = [d.p("v"), d.log_p("t", "z"), d.l_skewness(["v", "x"]), d.covariance("t", "z", given="x")]
        results.append(Distribution.mixture([d, d], [1, 2]).mean("v"))
    assert all(result.chunks is not None for result in results)


def test_densities_integrate_to_one_and_keep_their_labels(galaxy):
    mass, edges, light = galaxy
    p = Distribution(mass.assign_coords(sky=7), edges, light).p("z", "v", given=["x", "t"])
    total = np.einsum("zvxt,z,v->xt", p, np.diff(edges["z"]), np.diff(edges["v"]))
    assert p.dims == ("z", "v", "x", "t") and set(p.coords) == {*p.dims, "sky"}
    assert_allclose(np.delete(total, 2, 0), 1, rtol=1e-14)
    assert np.isnan(total[2]).all()


def test_the_input_is_left_as_it_was(galaxy):
    mass = galaxy[0]
    before = mass.copy()
    Distribution(mass).p(*mass.dims)
    xr.testing.assert_identical(mass, before)


@pytest.mark.parametrize("chunks", [None, {"v": 3}])
def test_a_far_origin_changes_no_central_moment_or_l_moment(galaxy, tiny_tasks, chunks):
    mass = galaxy[0].drop_vars("v").isel(x=[0, 1])
    edges = np.cumsum(np.random.default_rng(0).integers(1, 9, 12)) / 4  # these move without rounding
    near, far = (Distribution(mass.chunk(chunks) if chunks else mass, {"v": edges + s}) for s in (0, 2e6))
    for method in (Distribution.central_moment, Distribution.l_moment):
        for order in (2, 3, 6):
            assert_allclose(method(far, "v", order, "x"), method(near, "v", order, "x"), rtol=1e-13)
    assert_allclose(far.covariance("v", "t"), near.covariance("v", "t"), rtol=1e-13)
    assert_allclose(far.l_mean("v") - 2e6, near.l_mean("v"), atol=1e-9)


def test_l_moments_agree_with_scipy_on_a_large_sample():
    sample = np.random.default_rng(0).gamma(2, 3, 300_000)
    d = line(*np.histogram(sample, np.geomspace(1e-3, 80, 4000)))
    found = [d.l_mean("v"), d.l_variance("v"), d.l_skewness("v"), d.l_kurtosis("v")]
    assert_allclose(found, scipy.stats.lmoment(sample), rtol=1e-4)


def test_a_gaussian_has_no_excess():
    v = np.linspace(-12, 12, 24001)
    d = line(np.exp(-v * v / 2), v=v)
    excesses = [d.excess_kurtosis("v"), d.excess_l_kurtosis("v"), d.kurtosis("v") - 3]
    excesses += [method("v", n) for method in (d.excess_moment, d.excess_l_moment) for n in (2, 3, 6, 8)]
    assert_allclose(excesses, 0, atol=1e-7)


def test_moments_about_any_point(galaxy):
    mass = galaxy[0]
    p, about = plain_p(mass, ["v"], ["t"]), 2 * mass.t
    found = Distribution(mass).moment("v", 3, given="t", about=about)
    assert_allclose(found, (p * (p.v - about) ** 3).sum("v"), rtol=1e-12)
    d, both = Distribution(mass), ["x", "z"]
    assert_allclose(d.moment(both, 2, "t", about=d.mean(both, "t")), d.variance(both, "t"))


def test_log_p_is_finite_where_p_underflows():
    logs = xr.DataArray([[0.0, -1], [-3000, -3002]], dims=["t", "v"])
    d = Distribution.from_log_density(logs)
    assert d.p("t")[1] == 0
    assert_allclose(d.log_p("t"), scipy.special.log_softmax(scipy.special.logsumexp(logs, 1)))
    assert_allclose(d.mean("v", given="t"), scipy.special.expit([-1, -2]))
    tiny = xr.DataArray([1, 1e-200], dims="v")
    assert_allclose(Distribution(tiny, weights=tiny).log_p("v"), [0, -400 * np.log(10)])


def test_one_bin_has_no_spread_and_no_mass_has_nothing(tiny_tasks):
    mass = xr.DataArray(np.zeros((30, 3)), {"v": np.geomspace(0.1, 77, 30)}, ["v", "x"])
    mass[17, 0], mass[:, 2] = 0.3, np.nan
    d = Distribution(mass)
    np.testing.assert_array_equal(d.variance("v", "x"), [0, np.nan, np.nan])
    np.testing.assert_array_equal(d.mean("v", "x"), [mass.v[17], np.nan, np.nan])
    assert d.skewness("v", "x").isnull().all() and d.correlation("v", "x").isnull()
    assert_allclose(d.l_skewness("v", "x"), [0, np.nan, np.nan], atol=1e-15)
    assert d.log_p("v", given="x")[:, 1:].isnull().all()


@pytest.mark.parametrize("faint", [1, 1e-30, 1e-250])
def test_a_perfect_correlation_stays_within_one(faint):
    mass = xr.DataArray(np.diag([faint, 0.7, 0.3 * faint]), {"a": [0.1, 0.2, 0.3], "b": [9.0, 6, 3]})
    assert -1 <= Distribution(mass).correlation("a", "b") < -1 + 1e-12


def test_lists_stack(galaxy):
    d = Distribution(galaxy[0].assign_coords(sky=((), 7, {"header": "text"})), *galaxy[1:])
    means, matrix = d.mean(["z", "v"], given="t"), d.covariance(["v", "z"], ["v", "z"])
    assert means.dims == ("variable", "t") and matrix.dims == ("variable", "other")
    assert means.sky.header == matrix.sky.header == "text"
    assert_allclose(means.sel(variable="v"), d.mean("v", given="t"))
    assert_allclose(np.diag(matrix), d.variance(["v", "z"]))
    assert_allclose(matrix.sel(variable="z", other="v"), d.covariance("v", "z"))


def test_falling_bins_describe_the_same_distribution():
    masses, edges = np.array([1.0, 5, 2, 0.5]), np.array([0, 1, 3, 4, 9.0])
    falling = line(masses[::-1], edges[::-1])
    for order in range(1, 5):
        assert_allclose(falling.l_moment("v", order), plain_l_moment(masses / masses.sum(), edges, order))
    assert_allclose(falling.p("v")[::-1], masses / masses.sum() / np.diff(edges))


def test_edges_come_from_bands_with_gaps_or_from_the_coordinate(tiny_tasks):
    bands = line([1, 3], v=[0.7, 6], v_min=("v", [0, 4]), v_max=("v", [1, 9]))
    assert_allclose(bands.mean("v"), (0.7 + 18) / 4)
    for order in (1, 2, 3):
        assert_allclose(
            bands.l_moment("v", order), plain_l_moment(np.array([0.25, 0, 0.75]), [0, 1, 4, 9], order)
        )
    assert_allclose(line([1, 1, 2], v=[0, 2, 6]).p("v"), [0.25 / 2, 0.25 / 3, 0.5 / 4])


def test_dates_are_measured_in_seconds():
    d = line([1, 3], v=np.array(["2020-01-01", "2020-01-05"], "datetime64[ns]"))
    assert xr.decode_cf(d.mean("v").to_dataset())["mean"] == np.datetime64("2020-01-04")
    assert d.variance("v") == 3 * 86400**2 and d.variance("v").units == "s^2"


MASS = xr.DataArray(np.ones((2, 3)), {"v": [1.0, 2, 3]}, ["t", "v"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Distribution(MASS.where(MASS.v < 3, -2)).mean("t"), "-2 in the mass at t=0, v=2"),
        (lambda: Distribution(-MASS.chunk()).log_p("t").values, "not negative"),
        (lambda: Distribution(MASS * np.inf).p("t"), "finite"),
        (lambda: Distribution(MASS * 1e308).p("v"), "overflows"),
        (lambda: Distribution.from_log_density(MASS * np.inf).p("t"), "below infinity"),
        (lambda: Distribution(MASS, weights=1 - MASS.v).mean("v"), "-1 in the weights at v=1"),
        (lambda: Distribution(MASS, weights=MASS.rename(t="u")), "same dimension names"),
        (lambda: Distribution(MASS, weights=MASS.assign_coords(v=[2, 3, 4.0])), "coordinate v differs"),
        (lambda: Distribution(MASS.values), "must be an xarray.DataArray"),
        (lambda: Distribution(MASS[:0]), "no cells"),
        (lambda: Distribution(MASS).mean("w"), "no dimension 'w'. It has t, v"),
        (lambda: Distribution(MASS).p("v", given="w"), "no dimension 'w'"),
        (lambda: Distribution(MASS).p(), "at least one"),
        (lambda: Distribution(MASS).p("v", "v"), "twice"),
        (lambda: Distribution(MASS).skewness("v", given=["t", "v"]), "among its own conditions"),
        (lambda: Distribution(MASS).covariance("t", "v", given="v"), "among its own conditions"),
        (lambda: Distribution(MASS, {"w": [0, 1]}), "no dimension 'w'"),
        (lambda: Distribution(MASS, {"v": [0, 1, 2]}), "3 bins need 4 edges"),
        (lambda: Distribution(MASS, {"v": [0, 2, 1, 3]}), "only rise or only fall"),
        (lambda: Distribution(MASS, {"v": [10, 20, 30, 40]}), "do not fit"),
        (lambda: Distribution(MASS, {"v": [0, 2, 3, np.inf]}), "finite"),
        (lambda: Distribution(MASS[:, [0, 2, 1]]).l_mean("v"), "unsorted"),
        (lambda: Distribution(MASS.assign_coords(t=["a", "b"])).mean("t"), "labels"),
        (lambda: Distribution(MASS).l_moment("v", 0), "from 1 to"),
        (lambda: Distribution(MASS).central_moment("v", 2.5), "whole number"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(InputError, match=message):
        call()
