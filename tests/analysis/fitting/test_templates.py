"""Fits of linear models, and of users' own components."""

from typing import ClassVar

import numpy as np
import pytest
import xarray as xr
from galaxies import plain_nll, template_cube
from hypothesis import given, settings
from numpy.testing import assert_allclose
from samples import chunkings, save
from scipy.optimize import brentq, minimize, minimize_scalar
from scipy.stats import nbinom

import skysift
from skysift.engine.progress import watching
from skysift.models import Component, Constant, Parameter, Sersic, Template

CUBE = template_cube()


def scipy_norms(counts, *templates):
    n, rows = np.ravel(counts), np.array([np.ravel(template) for template in templates])
    used = np.isfinite(n + rows.sum(axis=0))
    n, rows = n[used], rows[:, used]
    found = minimize(
        lambda norms: plain_nll(n, norms @ rows),
        np.ones(len(rows)),
        jac=lambda norms: rows @ (1 - n / (norms @ rows)),
        bounds=[(1e-12, None)] * len(rows),
        tol=1e-15,
    )
    return found.x, np.linalg.inv(rows / (found.x @ rows) @ rows.T)


def values(fit):
    return list(fit.values.values())


@pytest.fixture(scope="module")
def fermi(data):
    folder = data / "fermi-allsky-nptfit"
    return skysift.read_fits(
        counts=folder / "fermidata_counts.npy",
        model={name: folder / f"template_{name}.npy" for name in ("dif", "iso", "psc", "bub")},
        exclude=folder / "fermidata_pscmask.npy",
        ordering="ring",
        frame="galactic",
    ).compute()


@pytest.mark.parametrize("chunk", [None, 49152, 7001])
def test_the_fermi_sky(fermi, chunk, small_blocks):
    sky = fermi.chunk(cell=chunk) if chunk else fermi
    templates = [Template(name) for name in ("dif", "iso", "psc", "bub")]

    four, three = (skysift.fit(sky, chosen, exclude="|b|<2") for chosen in (templates, templates[:3]))

    assert_allclose(values(four), [12.73453, 0.86783, 1.31858, 0.66396], atol=1e-5)
    assert_allclose(list(four.errors.values()), [0.02115, 0.00504, 0.02618, 0.01278], atol=1e-5)
    assert_allclose(values(three), [12.92055, 0.89101, 1.31627], atol=1e-5)
    assert_allclose([four.nll, three.nll], [-879_456.141, -877_885.814], rtol=0, atol=1e-3)
    assert four.converged and four.dof == 179_695 - 4 and four.overdispersed
    assert four.pearson_chi2 / four.dof == pytest.approx(1.124, abs=5e-4)
    dispersed = skysift.fit(sky, templates, exclude="|b|<2", likelihood="negative-binomial")
    assert dispersed.converged and dispersed.values["dispersion"] == pytest.approx(0.0201, abs=1e-4)


def test_a_healpix_map_to_exclude_is_brought_into_the_cubes_order(fermi, data):
    folder = data / "fermi-allsky-nptfit"
    cuts = [folder / "fermidata_pscmask.npy", "|b|<2"]
    fit = skysift.fit(fermi.drop_vars("mask"), exclude=cuts, ordering="ring")
    assert fit.nll == pytest.approx(-879_456.141, abs=1e-3)


@settings(max_examples=10)
@given(chunks=chunkings(CUBE.sizes, most=3))
def test_masked_cubes_match_scipy_for_any_chunking(chunks, small_blocks):
    random = np.random.default_rng(1)
    hide = [xr.DataArray(random.random((20, 30)) < 0.1, dims=("y", "x")) for _ in range(5)]
    cube = CUBE.assign(
        counts=CUBE.counts.where(~hide[0]),
        model_b=CUBE.model_b.where(~hide[1]),
        mask=~hide[2],
        exposure=5.0 * ~hide[3],
    )
    kept = CUBE.counts.where(sum(hide) == 0)
    norms, covariance = scipy_norms(kept, CUBE.model_a, CUBE.model_b)

    fit = skysift.fit(cube.chunk(chunks), exclude=hide[4])

    assert_allclose(values(fit), norms, rtol=1e-5)
    assert_allclose(fit.covariance, covariance, rtol=1e-4)
    assert fit.converged and not fit.warnings and fit.dof == kept.count() - 2
    assert_allclose([fit.total_flux, fit.total_flux_error**2], float(kept.sum()), rtol=1e-5)
    assert_allclose(fit.model, norms[0] * cube.model_a + norms[1] * cube.model_b, rtol=1e-5)


def test_one_norm_a_band_keeps_the_numbers_of_the_chosen_bands():
    fit = skysift.fit(CUBE, [Template("a", per_band=True), Template("b", per_band=True)], bands=[0, 2])

    for band in (0, 2):
        norms, _ = scipy_norms(*(CUBE[name][band] for name in ("counts", "model_a", "model_b")))
        assert_allclose([fit.values[f"{name}.norm[{band}]"] for name in "ab"], norms, rtol=1e-5)


def test_summed_bands_leave_out_the_same_planes_of_every_template():
    cube = CUBE.assign(model_b=CUBE.model_b.where(CUBE.model_b < 3))
    sums = CUBE.where(cube.model_b.notnull()).sum("energy", min_count=1)

    fit = skysift.fit(cube.chunk(energy=1), sum_bands=True)

    assert_allclose(values(fit), scipy_norms(sums.counts, sums.model_a, sums.model_b)[0], rtol=1e-5)
    assert_allclose(fit.cube.counts, sums.counts)


def test_a_model_of_the_total_needs_summed_bands():
    cube = CUBE[["counts"]].assign(model=CUBE.model_a.sum("energy"))
    with pytest.raises(skysift.InputError, match="sum_bands"):
        skysift.fit(cube)
    norm = skysift.fit(cube, sum_bands=True).values["model.norm"]
    assert norm == pytest.approx(float(cube.counts.sum() / cube.model.sum()))


@pytest.mark.parametrize(("level", "misfit"), [(0.02, 0), (300, 0), (300, 0.3)])
def test_five_templates_in_any_units_need_at_most_8_passes(level, misfit):
    random = np.random.default_rng(2)
    shapes = random.lognormal(0, [[1.5], [0.1], [2], [1], [0.5]], (5, 300_000))
    mean = level * np.array([1, 0.5, 0.05, 0.01, 0.2]) @ shapes * random.lognormal(0, misfit, 300_000)
    templates = {f"model_{i}": ("pixel", shape * 1e4**i) for i, shape in enumerate(shapes)}
    passes = {}

    with watching(lambda state: passes.setdefault(id(state), state)):
        fit = skysift.fit(xr.Dataset({"counts": ("pixel", random.poisson(mean)), **templates}))

    assert fit.converged and len(passes) <= 8


def test_the_negative_binomial_matches_scipy_and_poisson_points_to_it():
    cube = template_cube(dispersion=0.3)

    def objective(p):
        mean = p[0] * cube.model_a.values + p[1] * cube.model_b.values
        return -nbinom.logpmf(cube.counts.values, 1 / p[2], 1 / (1 + p[2] * mean)).sum()

    fit, poisson = skysift.fit(cube, likelihood="negative-binomial"), skysift.fit(cube)

    best = minimize(objective, [2, 0.5, 0.3], method="Nelder-Mead", tol=1e-7)
    assert_allclose(values(fit), best.x, rtol=2e-4)
    assert fit.nll == pytest.approx(skysift.nll(cube.counts, fit.model, fit.values["dispersion"]))
    assert not fit.warnings and poisson.overdispersed and "negative binomial" in poisson.warnings[0]


def test_counts_that_scatter_too_little_have_no_dispersion():
    fit = skysift.fit(
        CUBE.assign(counts=(5 * CUBE.model_a).round()), Template("a"), likelihood="negative-binomial"
    )
    assert fit.converged and fit.values["dispersion"] == 0 and fit.at_bound == ["dispersion"]


def test_a_norm_stops_at_0_unless_it_may_be_negative():
    cube = template_cube(norms=(5, 0))
    cube["model_b"] = cube.model_a * (cube.counts < 4 * cube.model_a)

    held = skysift.fit(cube)
    free = skysift.fit(cube, [Template("a"), Template("b", bounds={"norm": (-np.inf, None)})])

    assert held.converged and held.at_bound == ["b.norm"] and held.values["b.norm"] == 0
    assert held.values["a.norm"] == pytest.approx(float(cube.counts.sum() / cube.model_a.sum()), rel=1e-5)
    assert free.converged and not free.at_bound and free.values["b.norm"] < 0


def test_degenerate_templates_are_named_and_spoil_no_other_error():
    fit, plain = (
        skysift.fit(CUBE.assign(model_c=3 * CUBE.model_b, model_d=0 * CUBE.model_b)),
        skysift.fit(CUBE),
    )

    assert fit.degenerate == ["b.norm", "c.norm", "d.norm"] and fit.errors["b.norm"] == np.inf
    assert fit.flux_errors["b"] == np.inf and "b.norm, c.norm, d.norm" in fit.warnings[0]
    assert_allclose(*([f.nll, f.errors["a.norm"], f.total_flux_error] for f in (fit, plain)), rtol=1e-5)


def test_counts_that_nothing_explains_are_named_and_left_out(small_blocks):
    cube = CUBE.copy(deep=True)
    for place in [(2, 15, 3), (1, 4, 25)]:
        cube.counts[place], cube.model_a[place], cube.model_b[place] = 7, 0, 0

    fit = skysift.fit(cube.chunk(x=10), bands=[1, 2])

    assert fit.unmodelled_pixels == [{"energy": 1, "y": 4, "x": 25}, {"energy": 2, "y": 15, "x": 3}]
    assert fit.unmodelled == 2 and "energy=1, y=4, x=25" in fit.warnings[0]
    assert fit.values == pytest.approx(skysift.fit(cube.assign(mask=cube.model_a > 0), bands=[1, 2]).values)


def test_a_template_that_alone_explains_a_count_keeps_a_norm():
    cube = xr.Dataset(
        {"counts": ("i", [50, 0, 1]), "model_a": ("i", [1.0, 0, 0]), "model_b": ("i", [1.0, 900, 1])}
    )
    fit = skysift.fit(cube, [Template("a"), Template("b", norm=1e4)])
    assert fit.converged and fit.values["b.norm"] == pytest.approx(1 / 901, rel=1e-3)


@pytest.mark.parametrize("sigma", [1, 2])
def test_intervals_match_a_profile_by_scipy(sigma):
    cube = template_cube(shape=(3, 4), seed=3, norms=(1, 1))
    n, a, b = (cube[name].values for name in ("counts", "model_a", "model_b"))
    fit = skysift.fit(cube)

    def excess(norm):
        best = minimize_scalar(lambda other: plain_nll(n, norm * a + other * b), bounds=(0, 20))
        return best.fun - fit.nll - sigma**2 / 2

    middle = fit.values["a.norm"]
    expected = [brentq(excess, 0, middle) if excess(0) > 0 else 0, brentq(excess, middle, 20)]
    assert_allclose(fit.intervals("a.norm", sigma)["a.norm"], expected, atol=2e-3 * fit.errors["a.norm"])


class Line(Component):
    parameters: ClassVar = {
        "area": Parameter(50, low=0),
        "centre": Parameter(6.0),
        "width": Parameter(0.5, relative=True),
    }

    def evaluate(self, at, values):
        return (
            values["area"]
            * np.exp(-0.5 * ((at["energy"] - values["centre"]) / values["width"]) ** 2)
            / values["width"]
        )


def test_a_users_component_needs_no_derivatives(small_blocks, tmp_path):
    energy = np.linspace(4, 9, 120)

    def mean(p):
        return p[0] * np.exp(-0.5 * ((energy - p[1]) / p[2]) ** 2) / p[2] + p[3]

    counts = np.random.default_rng(0).poisson(mean([4, 6.4, 0.2, 1.5]))
    spectrum = xr.Dataset({"counts": ("energy", counts)}, {"energy": energy})

    fit = skysift.fit(save(spectrum, tmp_path / "spectrum.zarr", {"energy": 50}), [Line(), Constant()])

    best = minimize(lambda p: plain_nll(counts, mean(p)), [4, 6.4, 0.2, 1.5], method="Nelder-Mead", tol=1e-8)
    assert fit.converged and fit.total_flux == pytest.approx(counts.sum(), rel=1e-4)
    assert_allclose(values(fit), best.x, rtol=2e-4)


@pytest.mark.parametrize(
    ("cube", "arguments", "message"),
    [
        (CUBE, {"components": [Template("dif")]}, "no variable 'model_dif' .it has counts, model_a"),
        (CUBE, {"components": [Sersic(), Sersic()]}, "Two components are named 'sersic'"),
        (CUBE, {"components": [Sersic]}, "a list of components"),
        (CUBE, {"components": [Template("a", norm=0)]}, "starting values"),
        (CUBE, {"likelihood": "gauss"}, "likelihood must be one of"),
        (CUBE, {"psf": np.ones((3, 3))}, "No component uses the PSF"),
        (CUBE, {"exclude": np.ones((20, 30))}, "every pixel is masked or excluded"),
        (CUBE, {"exclude": np.ones((20, 31))}, "different grids"),
        (CUBE, {"exclude": "|b|<two"}, "cut in degrees"),
        (CUBE, {"exclude": "|b|<2"}, "no sky coordinates"),
        (CUBE[["counts"]], {}, "no model to scale"),
        (CUBE.isel(energy=0), {"components": Template("a", per_band=True)}, "no bands"),
        (CUBE.assign(counts=CUBE.counts + 0.5), {}, "counts holds .* at energy=0, y=0, x=0"),
        (CUBE.assign(model_b=-CUBE.model_b), {}, "model_b holds -"),
        (CUBE.assign(model_b=CUBE.model_b[0]), {}, "model_b has no energy dimension"),
        (
            CUBE.assign_coords(energy_min=("energy", [1, 2, 3]), energy_max=("energy", [3, 3, 4])),
            {},
            "overlap",
        ),
    ],
)
def test_bad_input_is_refused(cube, arguments, message):
    with pytest.raises(skysift.InputError, match=message):
        skysift.fit(cube, **arguments)
