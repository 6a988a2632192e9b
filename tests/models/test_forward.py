"""One forward model behind ts_map, detect, fit and add_sources, against light that is drawn without it."""

import numpy as np
import pytest
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.units import deg
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oversampling import Sphere, gaussian, gaussian_pixels, king, on_plane
from skies import all_sky, galactic_centre, header, on_healpix, on_image

import skysift
from skysift.cube.selection import select
from skysift.kernels.drawing import SourceShape, band_shares, draw_counts
from skysift.kernels.mesh import find_pixels
from skysift.kernels.radial_psf import profile_table
from skysift.models import BetaModel, Component, Constant, Gaussian, Parameter, PointSource, Template
from skysift.models.forward import ForwardModel

EDGES = np.array([1.0, 2, 5, 20])
YX = ("y", "x")


def blank(shape):
    return xr.Dataset({"counts": (YX[-len(shape) :], np.zeros(shape, int))})


def healpix_patch(latitude):
    sky = on_healpix(blank((12 * 64**2,)))
    return sky.skysift.cutout(SkyCoord(45, latitude, unit="deg", frame="galactic"), "36deg")


GRIDS = {  # each with its pixel size in degrees
    "field": lambda: (on_image(blank((36, 40)), header((36, 40), 0.01, "TAN", (83, 22), CROTA2=20.0)), 0.01),
    "latitude 61": lambda: (
        on_image(blank((180, 360)), all_sky((180, 360))).isel(y=slice(133, 169), x=slice(60)),
        1,
    ),
    "aitoff": lambda: (
        on_image(blank((180, 360)), all_sky((180, 360), "AIT")).isel(y=slice(110, 146), x=slice(80, 124)),
        1,
    ),
    "healpix": lambda: (healpix_patch(50), 0.916),
}


def photon_shares(index, bands):
    photons = -np.diff(EDGES[: bands + 1] ** (1 - index))
    return photons / photons.sum()


def with_bands(cube, bands):
    return cube.assign_coords(
        energy_min=("energy", EDGES[:bands]), energy_max=("energy", EDGES[1 : bands + 1])
    )


def psf_file(folder, profiles, step, half):
    """Images of profiles in degrees, on pixels of `step` degrees."""
    images = [on_plane((2 * half + 1,) * 2, half, half, lambda r, p=p: p(r * step), 5) for p in profiles]
    cards = fits.Header({"CDELT1": -step, "CDELT2": step, "CUNIT1": "deg", "CUNIT2": "deg"})
    fits.writeto(folder / "psf.fits", np.squeeze(images), cards, overwrite=True)
    return folder / "psf.fits"


@settings(max_examples=16, phases=[Phase.generate])
@given(
    grid=st.sampled_from(list(GRIDS)),
    form=st.sampled_from(["gaussian", "king", "image", "finer image"]),
    seed=st.integers(0, 10**6),
)
def test_ts_map_and_fit_find_the_truth_summed_or_not(grid, form, seed, tmp_path):
    random = np.random.default_rng(seed)
    (cube, scale), bands, index = GRIDS[grid](), random.integers(1, 4), random.uniform(1.3, 3)
    width, widening = scale * 0.3 * (5 / 0.3) ** random.random(), random.choice([1, 1.3])
    widths = width * (np.linspace(1, 1.5, bands) if "image" in form else np.ones(bands))
    shape = (lambda w: king(1.5 * w, 2.2)) if form == "king" else gaussian
    step = scale / (3 if form == "finer image" else 1)
    psf = {"gaussian": f"gaussian:{width}deg", "king": f"king:{1.5 * width}deg,2.2"}.get(form) or psf_file(
        tmp_path, map(shape, widths), step, int(5 * widths[-1] / step) + 2
    )
    sphere, centres, dims = Sphere(cube, 8), cube.skysift.sky_coords(), ("energy", *cube.counts.dims)
    middle = SkyCoord(centres.cartesian.mean(), frame=centres.frame.name)
    pixel = np.unravel_index(centres.separation(middle).argmin(), centres.shape)
    beside = centres[pixel].directional_offset_by(
        random.uniform(0, 360) * deg, random.uniform(0.1, 0.5) * scale * deg
    )
    apart, north = centres.separation(centres[pixel]).deg, centres.spherical.lat - beside.spherical.lat
    gap = np.where((north > 0) & (north.deg < 2 * scale), 0.1, 1)
    exposure = 1e5 * random.uniform(0.5, 2, (bands, *[1] * gap.ndim)) * gap * (1 - apart / (90 * scale))
    mask = (random.random(exposure.shape) > 0.15) | (apart < 1.5 * scale)
    weights = photon_shares(index, bands).reshape(-1, *[1] * gap.ndim) * exposure
    cube = with_bands(cube, bands).assign(
        model=(dims, exposure * 1e-5), exposure=(dims, exposure), mask=(dims, mask)
    )
    if widening != 1:
        cube["psf_scale"] = (dims[1:], np.full(gap.shape, widening))
    flux = 5000 / weights.sum(axis=0).max()

    def observed(position):
        light = np.array([sphere.light(position, shape(w * widening)) for w in widths])
        return cube.assign(counts=(dims, random.poisson(cube.model.values + flux * weights * light)))

    centred, moved = observed(centres[pixel]), observed(beside)
    for sum_bands in (False, True):
        options = {"psf": psf, "sum_bands": sum_bands}
        maps = skysift.ts_map(centred, index=index, **options)
        found, error = maps.flux.values[pixel], maps.flux_err.values[pixel]
        held = PointSource("a", position=centres[pixel], index=index, fixed=["position", "index"])
        same = skysift.fit(centred, [Template(fixed={"norm": 1}), held], **options)
        start = PointSource("a", position=centres[pixel], index=index if sum_bands else 2)
        fit = skysift.fit(moved, [Template(), start], **options)

        assert abs(found - flux) < 4 * error and error < 0.06 * flux
        assert abs(same.values["a.flux"] - found) < 0.25 * error
        assert same.errors["a.flux"] == pytest.approx(error, rel=0.05)
        assert fit.converged and not fit.psf_widths
        assert abs(fit.values["a.flux"] - flux) < 4 * fit.errors["a.flux"]
        assert abs(fit.values.get("a.index", index) - index) <= 4 * fit.errors.get("a.index", 0)
        assert ("a.index" in fit.free) == (bands > 1 and not sum_bands)
        at = fit.positions["a"]
        assert beside.separation(SkyCoord(at["ra"], at["dec"], unit="deg")).deg < 5 * at["position_err"]


@pytest.mark.parametrize("grid", ["plate carrée", "rows on the poles", "healpix"])
@pytest.mark.parametrize("psf", ["gaussian:0.1deg", "gaussian:1deg", "gaussian:20deg", "king:1deg,1.1"])
def test_the_light_sums_to_one_over_the_sky(grid, psf):
    shape = {"plate carrée": (90, 180), "rows on the poles": (91, 180)}.get(grid)
    cube = on_image(blank(shape), all_sky(shape)) if shape else on_healpix(blank((12288,)))
    for lon, lat in [(180, 0), (12.3, 61), (200, 88.7), (0, -89.99)]:
        position = SkyCoord(lon, lat, unit="deg", frame="galactic")
        image = PointSource(position=position, flux=1).render(cube, psf).values
        assert image.min() >= 0 and image.sum() == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("sigma", [0.02, 0.3, 1.3, 6])
def test_a_gaussian_psf_is_a_product_of_error_functions(sigma):
    image = PointSource(x=20.49, y=19.2, flux=1).render((41, 41), f"gaussian:{sigma}px")
    expected = gaussian_pixels((41, 41), 20.49, 19.2, sigma)
    assert_allclose(image, expected, atol=5e-4 * expected.max())


@pytest.mark.parametrize(("core", "beta"), [(0.5, 1.5), (3, 1.8), (4, 30)])
def test_a_king_psf_is_integrated_into_its_far_wings(core, beta):
    image = PointSource(x=20.3, y=19.2, flux=1).render((41, 61), f"king:{core}px,{beta}")
    expected = on_plane((41, 61), 20.3, 19.2, king(core, beta), 41)
    assert_allclose(image, expected, rtol=5e-3, atol=1e-4 * expected.max() * (beta > 2))


@pytest.mark.parametrize(
    "psf", ["king:0.02deg,2", gaussian_pixels((15, 15), 7, 7, 1.4)], ids=["king", "image"]
)
def test_the_kernels_derivatives_agree_with_finite_differences(psf):
    cube = with_bands(GRIDS["field"]()[0].expand_dims(energy=3), 3)
    forward = ForwardModel.of(select(cube, needs_model=False), psf)
    mesh, found = forward.chart.mesh(np.arange(36 * 40)), np.empty(36 * 40 + 1, np.int64)
    exposure, pixel = np.random.default_rng(0).uniform(1, 2, (3, 36 * 40)), forward.chart.pixel_size
    pixels = found[: find_pixels(mesh, forward.chart.place(20, 17)[0], 9 * pixel, found)]

    def drawn(x, y, variance, flux, index):
        shape = SourceShape(forward.chart.place(x, y), 1.2, variance**0.5 * pixel, 20 * pixel, 20 * pixel)
        out, spectrum = np.empty((6, 3, len(pixels))), band_shares(forward.spectrum.log_edges, index)
        draw_counts(forward.arrays, profile_table(1), mesh, pixels, shape, flux, spectrum, exposure, out)
        return out

    values = np.array([20.3, 17.1, 0.5, 7.0, 2.4])
    for step, slope, unit in zip(np.eye(5) * 1e-4, drawn(*values)[1:], [1, 1, pixel**2, 1, 1], strict=True):
        expected = (drawn(*values + step)[0] - drawn(*values - step)[0]) / 2e-4
        assert_allclose(slope * unit, expected, atol=2e-3 * abs(expected).max())


def test_a_source_on_a_chip_gap_has_its_flux():
    exposure = np.where(np.arange(31) == 15, 1e3, 1e4) * np.ones((31, 1))
    mean = exposure * (1e-4 + 0.5 * gaussian_pixels((31, 31), 15, 15, 1.5))
    counts = np.random.default_rng(0).poisson(mean)
    cube = xr.Dataset({"counts": (YX, counts), "model": (YX, exposure * 1e-4), "exposure": (YX, exposure)})

    (row,) = skysift.detect(cube, psf="gaussian:1.5px", separation="5px")

    assert abs(row["flux"] - 0.5) < 3 * row["flux_err"] < 0.03
    assert row["amplitude"] == pytest.approx((counts - exposure * 1e-4).sum(), rel=0.03)


def test_a_psf_narrower_than_a_pixel_gives_the_true_position():
    counts = np.random.default_rng(0).poisson(1 + 1e4 * gaussian_pixels((31, 31), 15.3, 15, 0.4))
    for psf in ("gaussian:0.4px", gaussian_pixels((7, 7), 3, 3, 0.4)):
        fit = skysift.fit(xr.Dataset({"counts": (YX, counts)}), [PointSource("a"), Constant()], psf=psf)
        assert fit.converged and abs(fit.values["a.x"] - 15.3) < 3 * fit.errors["a.x"] < 0.02


@pytest.mark.parametrize(("lon", "lat"), [(33.3, 61), (179.8, -20), (250, 89.2)])
@pytest.mark.parametrize("extent", [0, 1.5])
def test_a_fit_on_the_whole_sky(lon, lat, extent):
    position = SkyCoord(lon, lat, unit="deg", frame="galactic")
    start = position.directional_offset_by(80 * deg, 1.2 * deg)
    for cube in (on_image(blank((90, 180)), all_sky((90, 180))), on_healpix(blank((12288,)))):
        sphere, size = Sphere(cube, 3), 2 if "x" in cube.dims else 1.832
        model = sphere.areas.sum(axis=1).reshape(sphere.shape) / 10
        mean = model + 5000 * sphere.light(position, gaussian(np.hypot(2.5, extent * size)))
        dims = cube.counts.dims
        cube = cube.assign(counts=(dims, np.random.default_rng(1).poisson(mean)), model=(dims, model))
        source = Gaussian("a", position=start, fixed={"q": 1}) if extent else PointSource("a", position=start)

        fit = skysift.fit(cube, [Template(), source], psf="gaussian:2.5deg")

        at = fit.positions["a"]
        assert fit.converged and not fit.warnings and abs(fit.fluxes["a"] - 5000) < 3 * fit.flux_errors["a"]
        assert abs(fit.values.get("a.sigma", 0) - extent) <= 3 * fit.errors.get("a.sigma", 0)
        assert (
            position.separation(SkyCoord(at["glon"], at["glat"], unit="deg", frame="galactic")).deg
            < 4 * at["position_err"]
        )
        assert at["position_err"] == pytest.approx(np.hypot(2.5, extent * size) / 5000**0.5, rel=0.15)


def test_without_an_exposure_a_flux_is_counts_however_they_are_summed():
    light = np.broadcast_to(gaussian_pixels((21, 21), 10, 10, 1.2), (4, 2, 21, 21))
    dims = ("time", "energy", *YX)
    cube = xr.Dataset({"counts": (dims, np.rint(1e5 * light) + 9), "model": (dims, 0 * light + 9)})
    for sums in ({}, {"sum_time": True}, {"sum_bands": True}, {"sum_time": True, "sum_bands": True}):
        fit = skysift.fit(cube, [Template(), PointSource()], psf="gaussian:1.2px", **sums)
        assert fit.total_flux == pytest.approx(8e5, rel=1e-3)
        assert skysift.ts_map(cube, "gaussian:1.2px", **sums).flux[..., 10, 10].sum() == pytest.approx(
            8e5, rel=1e-3
        )


class Spot(Component):
    """As a user would write it, with a spectrum of its own."""

    parameters = {"x": Parameter(14.0), "y": Parameter(16.0), "flux": Parameter(0.5), "index": Parameter(2.0)}  # noqa: RUF012
    convolved = True

    def evaluate(self, at, values):
        square = (at.x - values["x"]) ** 2 + (at.y - values["y"]) ** 2
        return values["flux"] * at.shares(values["index"]) * np.exp(-square / 8) / (8 * np.pi)


@pytest.mark.parametrize("sum_bands", [False, True])
def test_a_users_component_has_a_spectrum_a_psf_and_the_total_flux(sum_bands):
    psfs = np.array([gaussian_pixels((17, 17), 8, 8, sigma) for sigma in (2, 1.5, 1)])
    light = np.array([gaussian_pixels((33, 33), 15.2, 16.4, np.hypot(2, sigma)) for sigma in (2, 1.5, 1)])
    exposure = np.array([1e4, 2e4, 3e4])
    mean = (light * photon_shares(2.5, 3)[:, None, None] + 1e-3) * exposure[:, None, None]
    cube = xr.Dataset({"counts": (("energy", *YX), np.rint(mean)), "exposure": ("energy", exposure)})
    spot = Spot(fixed={"index": 2.5}) if sum_bands else Spot()

    fit = skysift.fit(with_bands(cube, 3), [spot, Constant()], psf=psfs, sum_bands=sum_bands)

    assert fit.converged and fit.values["spot.index"] == pytest.approx(2.5, abs=0.01)
    assert fit.total_flux == pytest.approx(1, abs=0.005)
    assert fit.total_flux_error == pytest.approx(fit.errors["spot.flux"], rel=0.01)


def test_a_beta_model_is_fitted_through_a_king_psf():
    from scipy.signal import fftconvolve

    cluster = 4e4 * on_plane((315, 315), 158.2, 156.1, king(12, 1.6), 1)  # on pixels a third as wide
    fine = fftconvolve(cluster, on_plane((121, 121), 60, 60, king(4.5, 2.5), 1), "valid")
    counts = np.random.default_rng(0).poisson(fine.reshape(65, 3, 65, 3).sum(axis=(1, 3)) + 0.5)

    fit = skysift.fit(
        xr.Dataset({"counts": (YX, counts)}), [BetaModel(fixed={"q": 1}), Constant()], psf="king:1.5px,2.5"
    )

    truth = {"x": (98.2 - 1) / 3, "y": (96.1 - 1) / 3, "r_core": 4, "beta": 0.7}
    assert fit.converged and not fit.warnings and abs(fit.total_flux - 4e4) < 3 * fit.total_flux_error
    assert all(abs(fit.values[f"cluster.{k}"] - v) < 3 * fit.errors[f"cluster.{k}"] for k, v in truth.items())


@pytest.mark.parametrize("factor", [0.5, 1, 1.15, 2])
def test_a_wrong_psf_is_named(factor):
    counts = np.random.default_rng(0).poisson(2 + 2e4 * gaussian_pixels((41, 41), 20.3, 19.6, 1.5 * factor))

    fit = skysift.fit(
        xr.Dataset({"counts": (YX, counts)}), [PointSource("a"), Constant()], psf="gaussian:1.5px"
    )

    assert fit.psf_widths == pytest.approx({} if factor == 1 else {"a": factor}, rel=0.03)
    assert ["The PSF does not fit" in warning for warning in fit.warnings] == [True] * (factor != 1)


def test_a_source_that_the_data_do_not_show_is_named():
    cube = xr.Dataset({"counts": (YX, np.random.default_rng(0).poisson(2, (41, 41)))})
    fit = skysift.fit(cube, [PointSource("a", x=300, y=20), Constant()], psf="gaussian:1.5px")
    assert not fit.converged and any("say nothing of a." in warning for warning in fit.warnings)


def test_many_sources_give_one_answer_for_any_blocks(small_blocks):
    random = np.random.default_rng(0)
    places = np.indices((6, 6)).reshape(2, -1).T * 45 + random.uniform(10, 40, (36, 2))
    mean = 0.2 + sum(500 * gaussian_pixels((270, 270), x, y, 1.5) for x, y in places)
    cube = xr.Dataset({"counts": (YX, random.poisson(mean))})
    sources = [PointSource(f"s{i}", x=round(x), y=round(y)) for i, (x, y) in enumerate(places)]

    whole, cut = (
        skysift.fit(c, [*sources, Constant()], psf="gaussian:1.5px") for c in (cube, cube.chunk(100))
    )

    pulls = np.array([(whole.values[f"s{i}.flux"] - 500) / whole.errors[f"s{i}.flux"] for i in range(36)])
    assert whole.converged and not whole.warnings and abs(pulls.mean()) < 0.5 and 0.7 < pulls.std() < 1.3
    assert cut.values == pytest.approx(whole.values, rel=1e-8)
    assert set(whole.cube.data_vars) == {"counts", "model", "model_constant", "model_sources"}


def test_a_finer_psf_image_without_a_projection(shared):
    cube = skysift.read_fits(shared / "cases" / "c0.fits.gz", model=shared / "cases" / "m0.fits.gz")
    (row,) = skysift.detect(cube, psf=shared / "cases" / "psf_bare.fits.gz")
    assert abs(row["amplitude"] - 1e4) < row["amplitude_err"]


def test_a_lopsided_psf_image_gives_the_true_position(shared):
    cube = skysift.read_fits(shared / "cases" / "lop.fits.gz", model=shared / "cases" / "m0.fits.gz")
    fit = skysift.fit(cube, [Template(), PointSource("a")], psf=shared / "cases" / "psf_lop.fits.gz")
    assert (fit.values["a.x"], fit.values["a.y"]) == pytest.approx((15, 15), abs=0.05)


def test_a_gammapy_datasets_psf_is_that_of_the_table_it_was_made_from(data):
    cube, stem = (
        galactic_centre(data).isel(y=slice(80, 120), x=slice(180, 220)),
        data / "fermi-3fhl-gc" / "fermi-3fhl-gc",
    )
    own, table = (
        PointSource(x=200, y=100, flux=1).render(cube, f"{stem}{end}.fits.gz") for end in ("", "-psf-cube")
    )
    assert_allclose(own, table, rtol=0.03, atol=1e-4 * float(table.max()))


def test_a_gammapy_psf_map_is_read_at_the_cubes_centre(data):
    file = data / "hawc-crab" / "nHit-6.fits.gz"
    cube = skysift.read_fits(file)[["counts"]]
    radii, profile = fits.getdata(file, "PSF_BANDS")["RAD"][:200], fits.getdata(file, "PSF")[3, :, 3, 3]
    expected = Sphere(cube, 3).light(
        cube.skysift.sky_coords()[60, 60], lambda r: np.interp(r, radii, profile, right=0)
    )

    found = PointSource(x=60, y=60, flux=1).render(cube.isel(energy=[3]), file)

    assert_allclose(found[0], expected, atol=0.01 * expected.max())


def galactic_centre_sources(data):
    stem = data / "fermi-3fhl-gc" / "fermi-3fhl-gc"
    cube = galactic_centre(data, exposure=f"{stem}-exposure-cube.fits.gz").compute()
    known = Table.read(data / "catalogs" / "gll_psch_v13.fit.gz", hdu=1, unit_parse_strict="silent")
    return cube, known, SkyCoord(known["GLON"], known["GLAT"], frame="galactic"), f"{stem}-psf-cube.fits.gz"


def test_sgr_a_has_its_published_flux_and_index(data):
    cube, known, sky, psf = galactic_centre_sources(data)
    apart = sky.separation(SkyCoord(0, 0, unit="deg", frame="galactic")).deg
    rows = np.argsort(apart)[: (apart < 1.5).sum()]
    sources = [
        PointSource(known["Source_Name"][i][5:].replace(".", "_").strip(), position=sky[i], fixed="position")
        for i in rows
    ]

    fit = skysift.fit(cube.skysift.cutout(sky[rows[0]], "4deg"), [Template(), *sources], psf=psf)

    assert fit.converged
    for key, published in {"flux": 1.38e-9, "index": 2.73}.items():
        assert abs(fit.values[f"J1745_6-2900.{key}"] - published) < 2 * fit.errors[f"J1745_6-2900.{key}"]


def test_the_3fhl_catalogue_removes_the_sources_of_its_field(data):
    cube, known, sky, psf = galactic_centre_sources(data)
    x, y = cube.skysift.wcs.world_to_pixel(sky)
    # The table gives no extent for its extended sources, whose light the points beside them still show.
    extended = np.char.endswith(np.char.strip(np.array(known["Source_Name"], str)), "e")
    points = (
        (abs(x - 199.5) < 200)
        & (abs(y - 99.5) < 100)
        & (sky.match_to_catalog_sky(sky[extended])[1].deg > 0.5)
    )
    pixels = np.rint(y[points]).astype(int), np.rint(x[points]).astype(int)

    added = skysift.add_sources(cube, known, psf, index_column="PowerLaw_Index")

    before, after = (skysift.ts_map(c, psf).ts.values[pixels] for c in (cube, added))
    deficits = skysift.scan(added, radius="2px", sum_bands=True).signed_logp.values[pixels]
    assert points.sum() == 16 and deficits.min() > -2
    assert before.max() > 900 and np.median(before) > 25 and after.max() < 9


def test_summed_bands_give_one_flux_in_fit_detect_and_the_stored_cube(data, tmp_path):
    cube, _, _, psf = galactic_centre_sources(data)
    cube = cube.isel(energy=slice(5), y=slice(40, 80), x=slice(32, 72))  # the pulsar J1809-2332

    fit = skysift.fit(
        cube, [Template(), PointSource("a")], psf=psf, sum_bands=True, output=tmp_path / "a.zarr"
    )

    stored = skysift.open_cube(tmp_path / "a.zarr")
    again = stored[["counts", "exposure"]].assign(model=stored.model_model)
    for table in (
        skysift.detect(cube, psf=psf),
        skysift.detect(cube, psf=psf, sum_bands=True),
        skysift.detect(again, psf=psf),
    ):
        assert abs(table["flux"][0] - fit.total_flux) < 0.6 * fit.total_flux_error < 0.05 * fit.total_flux


def test_a_coarsened_cube_keeps_the_numbers_of_its_pixels():
    cube = GRIDS["field"]()[0].assign(
        counts=(YX, np.rint(1e5 * gaussian_pixels((36, 40), 20.5, 17.2, 2)) + 4)
    )
    coarse = cube.assign(model=0 * cube.counts + 4).coarsen(x=2, y=2).sum()

    fit = skysift.fit(coarse, [Template(), PointSource("a")], psf="gaussian:0.02deg")

    assert [fit.values[f"a.{key}"] for key in ("x", "y", "flux")] == pytest.approx(
        [20.5, 17.2, 1e5], rel=1e-3
    )
    assert skysift.ts_map(coarse, "gaussian:0.02deg").skysift.summary()["peak"]["x"] == 20.5
