import numpy as np
import pytest
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.io import fits
from numpy.testing import assert_allclose
from samples import make_cube, save, unmasked
from scipy.optimize import brentq
from skies import all_sky, distances, galactic_centre, header, on_image, pixel_centres, sky_cube, with_sources

import skysift

PSF = np.random.default_rng(0).random((5, 7)) * np.hanning(7) + 0.01  # lopsided, so a turned one would show
EDGES = {"energy_min": ("energy", [1.0, 2, 5]), "energy_max": ("energy", [2.0, 5, 20])}


def optimum(counts, model, light):
    """ts, amplitude and its error, by SciPy's root finder."""
    use = model > 0
    n, c, total = counts[use], light[use] / model[use], light[use].sum()

    def slope(f):
        return (n * c / (1 + f * c)).sum() - total

    f = brentq(slope, 0, 1e12, xtol=1e-14) if slope(0) > 0 else 0
    with np.errstate(divide="ignore"):
        return 2 * ((n * np.log1p(f * c)).sum() - f * total), f, (n * (c / (1 + f * c)) ** 2).sum() ** -0.5


def placed(psf, shape, y, x):
    wide = np.pad(np.zeros(shape), [(n // 2,) * 2 for n in psf.shape])
    wide[y : y + psf.shape[0], x : x + psf.shape[1]] = psf / psf.sum()
    return wide[psf.shape[0] // 2 :, psf.shape[1] // 2 :][: shape[0], : shape[1]]


def check(result, expected, used):
    expected = np.where(used.ravel(), np.transpose(expected), np.nan).reshape(3, *used.shape)
    assert_allclose(result.ts, expected[0], rtol=1e-4, atol=1e-4)
    assert_allclose(result.amplitude, expected[1], rtol=1e-4, atol=1e-3)
    assert_allclose(result.amplitude_err, expected[2], rtol=1e-3)


@pytest.mark.parametrize("level", [0.01, 2, 1e4])
def test_ts_equals_scipys_beside_masks_and_edges(level, tiny_blocks):
    cube = make_cube((14, 19), level=level, masked=True)
    cube.model[3:5, 4:9], cube.counts[10, 12] = 0, 1e6
    cube.model[7, 7], cube.counts[7, 7] = 1e-30, 1
    counts, model = (a.values for a in unmasked(cube))
    expected = [
        optimum(counts, model, placed(PSF, counts.shape, *pixel)) for pixel in np.ndindex(counts.shape)
    ]

    for form in (cube, cube.chunk(y=2, x=8)):
        check(form.skysift.ts_map(PSF * 3), expected, np.isfinite(counts))


def test_bands_share_one_amplitude_split_by_spectrum_and_exposure(tmp_path):
    cube = make_cube((3, 9, 12), masked=True).assign_coords(EDGES)
    cube["exposure"] = cube.exposure * np.random.default_rng(1).uniform(0.5, 2, cube.exposure.shape)
    psfs = np.array([PSF, PSF**2, PSF[::-1]])
    counts, model = (a.values for a in unmasked(cube))
    photons = (cube.energy_min**-1.5 - cube.energy_max**-1.5).values
    exposed = photons[:, None, None] / photons.sum() * cube.exposure.values

    def light(y, x):
        return np.array(
            [
                w * placed(psf, (9, 12), y, x)
                for w, psf in zip(exposed[:, y, x] / exposed[:, y, x].sum(), psfs, strict=True)
            ]
        )

    expected = [optimum(counts, model, light(*pixel)) for pixel in np.ndindex(9, 12)]
    stored = save(cube, tmp_path / "cube.zarr", {"energy": 1})

    for result in (
        skysift.ts_map(cube, psfs, index=2.5),
        skysift.ts_map(stored, psfs, index=2.5, output=tmp_path / "ts.zarr"),
    ):
        check(result, expected, np.isfinite(counts).any(axis=0))
        assert_allclose(result.flux, result.amplitude / exposed.sum(axis=0), rtol=1e-6)


def test_bands_without_energies_must_be_summed_and_epochs_stay_apart():
    cube = make_cube((2, 3, 9, 12))
    with pytest.raises(skysift.InputError, match="--sum-bands"):
        skysift.ts_map(cube, PSF)
    for form in (cube, cube.chunk(energy=1)):
        result = skysift.ts_map(form, PSF, sum_bands=True)
        assert_allclose(
            result.ts[1],
            skysift.ts_map(cube.astype(float).sum("energy").isel(time=1), PSF).ts,
            rtol=1e-6,
            atol=1e-6,
        )


@pytest.mark.parametrize("name", ["all sky", "healpix", "healpix patch", "aitoff"])
def test_on_the_sphere_the_psf_is_radial_times_solid_angle(name, tiny_blocks):
    cube, scale = sky_cube(name)
    whole = sky_cube("healpix")[0] if "patch" in name else cube
    picked = cube.cell.values if "patch" in name else slice(None)
    sigma = 1.1 * scale
    apart = np.nan_to_num(distances(whole), nan=180)
    area = np.cos(whole.skysift.sky_coords().b.rad).ravel() if name == "all sky" else 1
    light = np.exp(-((apart / sigma) ** 2) / 2) * (apart <= 4.5 * sigma) * area
    light = (light / np.maximum(light.sum(axis=1, keepdims=True), 1e-300))[picked][:, picked]
    counts, model = (a.values.ravel() for a in unmasked(cube))
    expected = np.array([optimum(counts, model, row) for row in light])

    result = skysift.ts_map(
        cube.chunk({dim: 2 + size // 2 for dim, size in cube.sizes.items()}), f"gaussian:{sigma}deg"
    )

    assert_allclose(
        result.ts.values.ravel(), np.where(np.isfinite(counts), expected[:, 0], np.nan), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("shape", [(18, 36), (19, 36), (17, 33)])
@pytest.mark.parametrize("part", [{}, {"y": slice(11, None)}, {"y": slice(3, 15), "x": slice(4, 15)}])
def test_plate_carree_equals_scipy_at_the_poles_and_in_any_part(shape, part, tiny_blocks):
    whole = on_image(make_cube(shape, masked=True).drop_vars("exposure"), all_sky(shape))
    sigma, apart = 11.3, distances(whole)
    area = np.maximum(np.cos(whole.skysift.sky_coords().b.rad), 1e-6).ravel()
    light = np.exp(-((apart / sigma) ** 2) / 2) * (apart <= 4.5 * sigma) * area
    picked = xr.DataArray(np.arange(area.size).reshape(shape), dims=("y", "x")).isel(part).values.ravel()
    light = (light / light.sum(axis=1, keepdims=True))[picked][:, picked]
    cube = whole.isel(part)
    counts, model = (a.values for a in unmasked(cube))
    expected = [optimum(counts.ravel(), model.ravel(), row) for row in light]

    check(skysift.ts_map(cube.chunk(y=5, x=7), f"gaussian:{sigma}deg"), expected, np.isfinite(counts))


@pytest.mark.parametrize("projection", ["CAR", "AIT", "MOL", "turned"])
@pytest.mark.parametrize("part", [np.s_[160:, :250], np.s_[160:, 150:190], np.s_[80:100, :30]], ids=str)
def test_a_cutouts_psf_is_normalised_over_the_pole_and_the_seam(projection, part):
    shape, cards = (180, 360), all_sky((180, 360), projection.replace("turned", "CAR"))
    if projection == "turned":
        shape, part, cards = (
            shape[::-1],
            part[::-1],
            header((360, 180), 1, PC1_1=0, PC1_2=1, PC2_1=1, PC2_2=0),
        )
    whole = on_image(xr.Dataset({"counts": (("y", "x"), np.full(shape, 12)), "model": 10.0}), cards)
    sky, cube = pixel_centres(cards, shape), whole.isel(y=part[0], x=part[1])
    area = np.cos(sky.b.rad) if "CAR" in cards["CTYPE1"] else 1
    counts, model = (a.values for a in xr.broadcast(*unmasked(cube)))
    pixels = np.argwhere(np.isfinite(counts))
    pixels = pixels[np.linspace(0, len(pixels) - 1, 12).astype(int)]

    found = skysift.ts_map(cube, "gaussian:3deg").amplitude.values

    for y, x in pixels:
        apart = sky.separation(sky[part][y, x]).deg
        light = np.nan_to_num(np.exp(-((apart / 3) ** 2) / 2) * (apart <= 13.5) * area)
        assert found[y, x] == pytest.approx(optimum(counts, model, light[part] / light.sum())[1], rel=1e-3)


@pytest.mark.parametrize("latitude", [0.5, 75.5])
def test_amplitudes_are_unbiased_and_their_errors_cover(latitude):
    grid = on_image(make_cube((180, 360)), all_sky((180, 360))).sel(y=slice(latitude + 79.5, latitude + 99.5))
    longitudes = np.arange(0.5, 360, 60)
    positions = SkyCoord(longitudes, latitude, unit="deg", frame="galactic")
    cube = with_sources(grid, positions, 150, 1.2, 0.5, draws=50)

    result = skysift.ts_map(cube, "gaussian:1.2deg").sel(
        y=int(latitude + 89.5), x=((179.5 - longitudes) % 360).astype(int)
    )

    pulls = ((result.amplitude - 150) / result.amplitude_err).values
    assert abs(result.amplitude.mean() - 150) < 3 * result.amplitude.std() / np.sqrt(pulls.size)
    assert np.mean(abs(pulls) < 1) == pytest.approx(0.683, abs=3 * np.sqrt(0.22 / pulls.size))


def test_the_galactic_centre(data):
    cube, stem = galactic_centre(data), data / "fermi-3fhl-gc" / "fermi-3fhl-gc"
    peak = skysift.ts_map(cube, f"{stem}-psf.fits.gz", sum_bands=True).skysift.summary()["peak"]
    assert peak == pytest.approx({"ts": 1087.17, "amplitude": 502.45, "y": 99, "x": 200}, abs=0.006)

    by_table = skysift.ts_map(cube.isel(y=slice(90, 110), x=slice(180, 220)), f"{stem}-psf-cube.fits.gz")
    assert by_table.ts.sel(y=99, x=200) == by_table.ts.max() > 800


def test_gammapys_simulated_source(data):
    file = data / "sim-poisson-stats" / "input_all.fits.gz"
    cube = skysift.read_fits(counts=f"{file}[counts]", model=f"{file}[background]")
    line = np.exp(-(np.arange(-20, 21) ** 2) / 50)
    peak = skysift.ts_map(cube, np.outer(line, line)).skysift.summary()["peak"]
    assert peak == pytest.approx({"ts": 1714.23, "amplitude": 1025.88, "y": 99, "x": 99}, abs=0.006)
    assert skysift.ts_map(cube, "gaussian:0.1deg").skysift.summary()["peak"] == pytest.approx(peak, rel=1e-4)


@pytest.mark.parametrize("centre", [9, 9.5, 10])
def test_an_even_psf_is_centred_on_its_light(centre):
    line = np.exp(-((np.arange(20) - centre) ** 2) / 8)
    odd = np.exp(-(np.arange(-10, 11) ** 2) / 8)
    cube = xr.Dataset({"counts": (("y", "x"), np.round(1e4 * np.outer(odd, odd)) + 5), "model": 5.0})
    ts = skysift.ts_map(cube, np.outer(line, line)).ts.values
    assert ts.argmax() == ts.size // 2
    assert_allclose(ts, skysift.ts_map(cube, np.outer(odd, odd)).ts, rtol=0.03, atol=0.003 * ts.max())


def test_a_round_image_serves_on_the_sphere():
    cube, scale = sky_cube("all sky")
    line = np.exp(-(np.arange(-6, 7) ** 2) / 2 / 1.3**2)
    assert_allclose(
        skysift.ts_map(cube, np.outer(line, line)).ts,
        skysift.ts_map(cube, f"gaussian:{1.3 * scale}deg").ts,
        rtol=0.01,
        atol=0.01,
    )


def test_doubtful_psfs_are_refused(tmp_path):
    cube, _ = sky_cube("field")
    fits.writeto(tmp_path / "psf.fits", PSF, header(PSF.shape, 0.05))
    cases = [
        (tmp_path / "psf.fits", "pixels of 0.05°"),
        (-PSF, "negative"),
        (PSF * np.nan, "blank"),
        (np.array([PSF] * 2), "2 bands"),
        ("gaussian:2", "unit"),
        (np.ones(3), "shape"),
    ]
    for psf, said in cases:
        with pytest.raises(skysift.InputError, match=said):
            skysift.ts_map(cube, psf)
    with pytest.raises(skysift.InputError, match="not round"):
        skysift.ts_map(sky_cube("healpix")[0], PSF)


def test_the_command_notices_a_changed_psf(cli, tmp_path):
    save(sky_cube("field")[0], tmp_path / "cube.zarr")
    fits.writeto(tmp_path / "psf.fits", PSF)
    summary = cli("ts-map", "cube.zarr", "--psf", "psf.fits", "-o", "ts.zarr", "--json")
    assert summary["peak"]["ts"] == xr.open_zarr(tmp_path / "ts.zarr").ts.max()
    fits.writeto(tmp_path / "psf.fits", PSF**2, overwrite=True)
    assert "--overwrite" in cli("ts-map", "cube.zarr", "--psf", "psf.fits", "-o", "ts.zarr", status=1).stderr


def two_bands(exposures):
    """5,000 counts without noise, through a wide and a narrow PSF."""
    lines = np.exp(-(np.arange(-20, 21) ** 2) / (2 * np.array([[4.0], [1.0]]) ** 2))
    psfs = np.array([np.outer(line, line) / line.sum() ** 2 for line in lines])
    shares = np.array([0.5, 0.3]) * exposures
    counts = np.round(5000 * psfs * (shares / shares.sum())[:, None, None] + 100)
    dims, edges = ("energy", "y", "x"), {name: ("energy", values[:2]) for name, (_, values) in EDGES.items()}
    return xr.Dataset(
        {"counts": (dims, counts), "model": (dims, 0 * counts + 100), "exposure": ("energy", exposures)},
        edges,
    ), psfs


def test_the_psf_of_a_sum_follows_the_exposure_and_the_mask():
    cube, psfs = two_bands(np.array([1.0, 30]))
    assert skysift.ts_map(cube, psfs, sum_bands=True).amplitude[20, 20] == pytest.approx(5000, rel=0.01)

    cube.model[0] = np.nan
    summed, alone = skysift.ts_map(cube, psfs, sum_bands=True), skysift.ts_map(cube, psfs, bands=1)
    assert_allclose(summed.amplitude, alone.amplitude, rtol=1e-5)
    assert_allclose(summed.flux * 0.3 / 0.8, alone.flux, rtol=1e-5)


def test_one_psf_serves_every_band():
    cube, psfs = two_bands(np.ones(2))
    xr.testing.assert_equal(skysift.ts_map(cube, psfs[1]), skysift.ts_map(cube, psfs[[1, 1]]))


@pytest.mark.parametrize("options", [{"bands": 1}, {"sum_bands": True}])
def test_a_fit_takes_the_same_psfs(options):
    from skysift.models import PointSource, Template

    cube, psfs = two_bands(np.array([1.0, 30]))
    cube = cube.drop_vars("exposure").assign(mask=cube.energy_min > 1)
    fit = skysift.fit(cube, [Template(), PointSource()], psf=psfs, **options)
    assert_allclose(fit.model.squeeze(), cube.counts[1], atol=2)


def test_the_peak_is_in_the_cubes_own_coordinates():
    cube, psfs = two_bands(np.ones(2))
    part = cube.assign_coords(x=np.arange(41), y=np.arange(41)).isel(x=slice(12, None), y=slice(5, None))
    peak, (row,) = skysift.ts_map(part, psfs).skysift.summary()["peak"], skysift.detect(part, psf=psfs)
    assert (peak["x"], peak["y"], round(row["x"]), round(row["y"])) == (20,) * 4


def test_a_psf_file_means_the_same_on_a_flipped_or_polar_cutout(tmp_path):
    cube, _ = sky_cube("field")
    fits.writeto(tmp_path / "lopsided.fits", PSF, header(PSF.shape))
    upright, flipped = (
        skysift.ts_map(c, tmp_path / "lopsided.fits").ts for c in (cube, cube.isel(x=slice(None, None, -1)))
    )
    assert_allclose(flipped.sortby("x"), upright, rtol=1e-5, atol=1e-6)

    line = np.exp(-(np.arange(-6, 7) ** 2) / 2 / 1.25**2)
    fits.writeto(tmp_path / "round.fits", np.outer(line, line), header((13, 13), 2))
    sky = with_sources(
        on_image(make_cube((90, 180)), all_sky((90, 180))),
        [SkyCoord(1, 75, unit="deg", frame="galactic")],
        3e4,
        2.5,
        0.2,
    )
    peak = skysift.ts_map(
        sky.isel(y=slice(60, None), x=slice(10, 170)), tmp_path / "round.fits"
    ).skysift.summary()["peak"]
    assert peak["amplitude"] == pytest.approx(3e4, rel=0.02)


def test_far_wings_on_the_edge_of_a_field_make_no_source():
    """Outside the field the model is 0, so there a source's usable light is far below rounding."""
    y, x = np.indices((44, 44))
    model = np.where(np.hypot(x - 21.5, y - 21.5) < 9, 2.0, 0.0)
    counts, psf = (
        np.random.default_rng(0).poisson(model),
        np.exp(-(np.hypot(x - 15, y - 15)[:31, :31] ** 2) / 2.88),
    )
    cube = xr.Dataset({"counts": (("y", "x"), counts), "model": (("y", "x"), model)})
    lights = (placed(psf, model.shape, *place) * (model > 0) for place in np.ndindex(model.shape))
    expected = [optimum(counts, model, light / light.sum())[0] if light.any() else 0 for light in lights]

    assert_allclose(skysift.ts_map(cube, psf).ts.values.ravel(), expected, rtol=1e-4, atol=1e-4)
