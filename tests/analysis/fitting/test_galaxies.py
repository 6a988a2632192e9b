"""Fits of sources, from automatic starting values."""

import numpy as np
import pytest
from galaxies import NAMES, gaussian_psf, image_cube, plain_nll, sersic_image
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.signal import fftconvolve

import skysift
from skysift.analysis.fitting import optimiser
from skysift.models import Constant, Gaussian, PointSource, Sersic, Template

SHAPE = (48, 56)
DISC = {"x": 25.2, "y": 21.7, "q": 0.6, "pa": 0.9, "n": 1.5, "r_eff": 8.0, "i_eff": 6.0}


def own(numbers, name="sersic"):
    return {
        key.removeprefix(f"{name}."): value for key, value in numbers.items() if key.startswith(f"{name}.")
    }


def pulls(fit, truth, name="sersic"):
    return np.array([(own(fit.values, name)[key] - truth[key]) / own(fit.errors, name)[key] for key in truth])


def noisy(mean, seed=0, **variables):
    return image_cube(np.random.default_rng(seed).poisson(mean), **variables)


def test_astrophots_example(shared):
    reference = np.load(shared / "reference" / "sersic.npz")
    errors = np.sqrt(reference["covariance"].diagonal())

    fit = skysift.fit(image_cube(reference["counts"]), [Sersic()])

    assert fit.converged and not fit.warnings and fit.free == [f"sersic.{key}" for key in NAMES]
    assert abs((list(fit.values.values()) - reference["fitted_params"]) / errors).max() < 0.05
    assert_allclose(list(fit.errors.values()), errors, rtol=0.03)
    assert_allclose(
        *(c / np.outer(errors, errors) for c in (fit.covariance, reference["covariance"])), atol=0.03
    )
    assert 2 * fit.nll / fit.dof == fit.reduced_nll == pytest.approx(1.04935, abs=5e-6)
    assert fit.nll == pytest.approx(plain_nll(reference["counts"], fit.model.values), abs=1e-6)
    assert len(fit.history) <= 6


def test_300_galaxies_reach_the_likelihood_of_the_truth():
    reached = 0
    for seed in range(300):
        random = np.random.default_rng(seed)
        truth = dict(
            zip(
                NAMES, random.uniform([10, 10, 0.25, 0, 0.5, 2, 1], [46, 38, 1, np.pi, 4, 14, 1]), strict=True
            )
        )
        mean = sersic_image(SHAPE, truth)
        counts = random.poisson(mean := mean * 300 * (1e6 / 300) ** random.random() / mean.sum())

        fit = skysift.fit(image_cube(counts), Sersic())

        best, errors = own(fit.values), own(fit.errors)
        good = plain_nll(counts, sersic_image(SHAPE, best)) <= plain_nll(counts, mean)
        reached += good and fit.converged
        assert good or not fit.converged, seed
        assert 0 <= best["pa"] < np.pi and best["q"] <= 1 and not fit.overdispersed, seed
        if fit.converged:  # then no step along the covariance, either way, does better
            for direction in np.array(fit.covariance[seed % 7] / errors[NAMES[seed % 7]]) * [[0.1], [-0.1]]:
                near = {
                    key: Sersic.parameters[key].clip(best[key] + h)
                    for key, h in zip(NAMES, direction, strict=True)
                }
                assert plain_nll(counts, Sersic(**near).render(SHAPE)) > fit.nll - 1e-4, seed
    assert reached >= 297


@pytest.mark.parametrize(("dispersion", "likelihood"), [(0, "poisson"), (0.2, "negative-binomial")])
def test_errors_cover_68_percent(dispersion, likelihood):
    mean, draws, found = sersic_image(SHAPE, DISC), 150, []
    flux = sersic_image((400, 400), DISC | {"x": 200.2, "y": 199.7}).sum()
    for seed in range(draws):
        scatter = (
            np.random.default_rng([1, seed]).gamma(1 / dispersion, dispersion, SHAPE) if dispersion else 1
        )
        fit = skysift.fit(noisy(mean * scatter, seed), Sersic(), likelihood=likelihood)
        assert fit.converged
        found.append([*pulls(fit, DISC), (fit.total_flux - flux) / fit.total_flux_error])
        if dispersion:
            found[-1].append((fit.values["dispersion"] - dispersion) / fit.errors["dispersion"])

    covered, sampling = (np.abs(found) < 1).mean(axis=0), np.sqrt(0.683 * 0.317 / draws)
    assert abs(covered - 0.683).max() < 3 * sampling
    assert abs(covered.mean() - 0.683) < 1.5 * sampling


@pytest.mark.parametrize("i_eff", [0.05, 30.0])
def test_faint_and_bright_versions_of_astrophots_example(i_eff):
    truth = dict(zip(NAMES, (64, 64, 0.7, 0.5, 1, 32, i_eff), strict=True))
    cube = noisy(mean := sersic_image((128, 128), truth))

    fit = skysift.fit(cube, Sersic())

    assert fit.converged and fit.nll < plain_nll(cube.counts.values, mean)
    assert abs(pulls(fit, truth)).max() < 3.5


def test_psf_exposure_and_background_give_one_answer_for_any_blocks(small_blocks):
    psf, exposure = gaussian_psf(1.5, 5), np.linspace(500, 1500, SHAPE[1]) * np.ones((SHAPE[0], 1))
    truth = DISC | {"i_eff": 0.02}
    wide = sersic_image((58, 66), truth | {"x": 30.2, "y": 26.7})
    cube = noisy((fftconvolve(wide, psf, "valid") + 1e-3) * exposure, exposure=exposure)

    whole, cut = (skysift.fit(c, [Sersic(), Constant()], psf=psf) for c in (cube, cube.chunk(y=7, x=11)))

    assert whole.converged and abs(pulls(whole, truth)).max() < 3.5
    assert abs(pulls(whole, {"level": 1e-3}, "constant")) < 3.5
    assert cut.values == pytest.approx(whole.values, rel=1e-8)
    assert_allclose(cut.model, whole.model, rtol=1e-7)


def test_each_band_has_its_own_psf():
    psfs = np.array([gaussian_psf(1.2), gaussian_psf(2.5, 8)])
    mean = np.pad(4000 * psfs, [(0, 0), (3, 10), (12, 5)]) + np.array([0.2, 1.0])[:, None, None]
    cube = image_cube(mean[0]).assign(counts=(("energy", "y", "x"), np.random.default_rng(0).poisson(mean)))

    fit = skysift.fit(cube, [PointSource("star"), Constant(per_band=True)], psf=psfs)

    assert fit.converged and not fit.warnings
    assert abs(pulls(fit, {"x": 20, "y": 11, "flux": 8000}, "star")).max() < 3.5
    assert abs(pulls(fit, {"level[0]": 0.2, "level[1]": 1.0}, "constant")).max() < 3.5


def test_several_sources_are_found_and_given_places_are_kept():
    stars = {"a": {"x": 410.3, "y": 90.6, "flux": 300}, "b": {"x": 40.8, "y": 200.1, "flux": 900}}
    psf, shape = gaussian_psf(1.3), (300, 600)
    cube = noisy(sum(PointSource(**star).render(shape, psf) for star in stars.values()) + 0.05)

    fit = skysift.fit(cube, [PointSource("b"), PointSource("a", x=410, y=90), Constant()], psf=psf)

    assert fit.converged and all(abs(pulls(fit, star, name)).max() < 3.5 for name, star in stars.items())
    assert fit.total_flux == pytest.approx(fit.values["a.flux"] + fit.values["b.flux"])


def test_a_bulge_and_a_disc():
    bulge = DISC | {"q": 0.9, "n": 3, "r_eff": 2, "i_eff": 100}
    cube = noisy(
        mean := sersic_image(SHAPE, bulge) + sersic_image(SHAPE, DISC | {"n": 1, "r_eff": 14, "i_eff": 20})
    )

    fit = skysift.fit(cube, [Sersic("bulge"), Sersic("disc")])

    assert fit.converged and fit.nll < plain_nll(cube.counts.values, mean)
    assert fit.total_flux_error < 0.5 * min(fit.flux_errors.values())  # what one gains, the other loses


def test_positions_are_in_the_coordinates_of_a_cutout():
    cube = noisy(sersic_image(SHAPE, DISC)).assign_coords(y=np.arange(48) + 1000, x=np.arange(56) + 300)

    fit = skysift.fit(cube.isel(x=slice(None, 3, -1)).transpose(), Sersic())

    assert abs(pulls(fit, DISC | {"x": 325.2, "y": 1021.7})).max() < 3.5


def test_fixed_values_and_bounds_give_scipys_constrained_optimum():
    cube = noisy(sersic_image(SHAPE, DISC))
    held = {key: DISC[key] for key in ("x", "y", "pa", "n")}

    fit = skysift.fit(cube, Sersic(fixed=held, bounds={"r_eff": (1, 7)}))

    def objective(free):
        values = held | dict(zip(("q", "r_eff", "i_eff"), free, strict=True))
        return plain_nll(cube.counts.values, sersic_image(SHAPE, values))

    best = minimize(objective, [0.6, 6, 6], bounds=[(0.1, 1), (1, 7), (1, 20)], tol=1e-12)
    assert_allclose([fit.values[name] for name in fit.free], best.x, rtol=1e-4)
    assert fit.converged and fit.at_bound == ["sersic.r_eff"] and "At a bound: sersic.r_eff" in repr(fit)
    assert fit.values["sersic.n"] == 1.5 and fit.errors["sersic.n"] == 0 and fit.dof == 48 * 56 - 3


def test_a_round_gaussian_has_no_angle_to_fit():
    truth = {"x": 30.4, "y": 20.1, "sigma": 3.0, "flux": 2000}
    fit = skysift.fit(noisy(Gaussian(**truth, q=1, pa=0).render(SHAPE)), Gaussian(fixed={"q": 1}))
    assert fit.converged and len(fit.free) == 4 and abs(pulls(fit, truth, "gaussian")).max() < 3.5


def test_a_start_far_from_the_truth_finds_the_same_optimum():
    cube = noisy(sersic_image(SHAPE, DISC))
    lost = skysift.fit(cube, Sersic(x=45, y=8, q=1, pa=0, n=4, r_eff=2, i_eff=100))
    assert lost.converged and lost.nll == pytest.approx(skysift.fit(cube, Sersic()).nll, abs=1e-4)


def test_the_second_optimiser_takes_over_when_the_first_stalls(monkeypatch):
    cube = noisy(sersic_image(SHAPE, DISC))
    expected = skysift.fit(cube, Sersic())
    monkeypatch.setattr(optimiser, "marquardt", lambda problem, point, search: point)

    fit = skysift.fit(cube, Sersic())

    assert fit.converged and fit.history[-1]["method"] == "l-bfgs-b"
    assert fit.nll == pytest.approx(expected.nll, abs=1e-3)


def test_a_fit_that_is_cut_short_says_so():
    fit = skysift.fit(noisy(sersic_image(SHAPE, DISC)), Sersic(), max_iterations=2)
    assert not fit.converged and "max_iterations" in fit.warnings[0] and "NOT converged" in repr(fit)


@pytest.mark.parametrize("photons", [0, 1, 1000])
def test_an_empty_image_or_a_hot_pixel_is_no_galaxy(photons):
    counts = np.zeros(SHAPE)
    counts[20, 30] = photons
    fit = skysift.fit(image_cube(counts), Sersic())
    assert not fit.converged and "sersic.r_eff" in fit.degenerate


def test_the_cluster_a1835(data):
    stem = data / "xmm-a1835" / "P0098010101M2"
    files = {"counts": "U009IMAGE", "model": "X000BKGMAP", "exposure": "U009EXPMAP"}
    cube = skysift.read_fits(
        **{role: next(stem.parent.glob(f"{stem.name}{name}*")) for role, name in files.items()}
    ).compute()

    fit = skysift.fit(cube, [Template(), Sersic()], psf="gaussian:3arcsec")

    centre = fit.cube.skysift.wcs.pixel_to_world(fit.values["sersic.x"], fit.values["sersic.y"])
    assert fit.converged and 0.9 < fit.values["model.norm"] < 1.2
    assert abs(centre.ra.deg - 210.258) < 0.003 and abs(centre.dec.deg - 2.878) < 0.003
    assert skysift.scan(fit.cube).skysift.summary()["rejected"] < 818 / 10


def test_the_star_ar_lac(data):
    cube = skysift.read_fits(counts=data / "chandra-arlac" / "counts.fits").compute()

    fit = skysift.fit(cube, [Gaussian(), Constant()], psf=data / "chandra-arlac" / "psf.fits")

    assert fit.converged and fit.pearson_chi2 / fit.dof < 1.2
    assert fit.fluxes["gaussian"] + fit.fluxes["constant"] == pytest.approx(123_581, rel=1e-4)
