import astropy.units as u
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from plain_ps import allowed
from samples import make_cube, save, unmasked
from scipy.integrate import cumulative_trapezoid
from scipy.ndimage import maximum_filter
from skies import distances, galactic_centre, sky_cube

import skysift


@pytest.mark.parametrize("name", ["field", "all sky", "rows on the poles", "aitoff", "healpix patch"])
def test_each_band_has_its_own_aperture_on_the_sphere(name, tiny_blocks):
    cube, scale = sky_cube(name, leading=(2,))
    radii, apart = np.array([3.3, 1.2]) * scale, distances(cube)
    counts, model = (values.values.reshape(2, -1) for values in unmasked(cube))
    n, m = (
        np.array([(apart <= r) @ np.nan_to_num(a) for r, a in zip(radii, x, strict=True)]).T
        for x in (counts, model)
    )
    radius = ",".join(f"{r}deg" for r in radii)

    result = skysift.ps_map(cube, radius=radius)
    chunked = skysift.ps_map(
        cube.chunk({dim: 1 + size // 3 for dim, size in cube.sizes.items()}), radius=radius
    )

    found = result.signed_logp.values.ravel()
    assert_array_equal(chunked.signed_logp, result.signed_logp)
    assert_array_equal(np.isnan(found), np.isnan(counts).all(axis=0))
    for i in np.flatnonzero(np.isfinite(found))[::13]:
        own_n, own_m = n[i][m[i] > 0], m[i][m[i] > 0]
        greatest, least = allowed(own_n, own_m)
        assert least - 1e-5 <= -abs(found[i]) * np.log(10) <= greatest + 1e-5
        assert found[i] * np.sum((own_n - own_m) / np.sqrt(np.maximum(own_m, 1))) >= 0


def test_a_true_model_is_rejected_at_the_rate_alpha():
    random, dims = np.random.default_rng(0), ("energy", "y", "x")
    model = 30 * 0.4 ** np.arange(10)[:, None, None] * random.uniform(0.5, 1.5, (10, 300, 300))
    cube = xr.Dataset({"counts": (dims, random.poisson(model)), "model": (dims, model)})

    summary = skysift.ps_map(cube, radius="0.5px", alpha=0.01).skysift.summary()

    assert summary["rejected"] == pytest.approx(900, rel=0.12)


def test_it_sees_a_wrong_spectrum_whose_total_is_right():
    model = np.full((2, 15, 15), 20.0)
    counts = model.astype(int)
    counts[:, 6:9, 6:9] += np.array([12, -12])[:, None, None]
    cube = xr.Dataset({"counts": (("energy", "y", "x"), counts), "model": (("energy", "y", "x"), model)})

    assert abs(cube.skysift.ps_map(radius="1.5px").signed_logp[7, 7]) > 12
    assert abs(cube.skysift.scan(radius="1.5px", sum_bands=True).signed_logp[7, 7]) < 1


def test_epochs_bands_and_the_summary(tmp_path, small_blocks):
    cube = make_cube((2, 3, 20, 30), masked=True).assign(uncertainty=1.0)
    stored = save(cube, tmp_path / "c.zarr", {"time": 1, "energy": 1, "y": 7})

    result = skysift.ps_map(
        stored, radius=["2px", "1px"], bands=[0, 2], alpha=1e-3, output=tmp_path / "ps.zarr"
    )

    summary, values = result.skysift.summary(), result.signed_logp
    assert values.dims == ("time", "y", "x")
    assert_array_equal(
        values[1], skysift.ps_map(cube.isel(time=1, energy=[0, 2]), radius="2px,1px").signed_logp
    )
    assert [summary[key] for key in ("excess", "deficit", "masked")] == [
        (values > 3).sum(),
        (values < -3).sum(),
        values.isnull().sum(),
    ]
    assert [row["rejected"] for row in summary["epochs"]] == (abs(values) > 3).sum(("y", "x")).values.tolist()
    assert [(row["band"], row["radius"]) for row in summary["bands"]] == [(0, "2px"), (2, "1px")]
    assert summary["counts_total"] == unmasked(cube)[0][:, [0, 2]].sum()
    assert summary["model_taken_as"] == "exact"
    summed = skysift.ps_map(cube, radius="1px", sum_time=True, sum_bands=True).signed_logp
    counts, model = unmasked(cube, ("time", "energy"))
    assert_allclose(
        summed,
        skysift.ps_map(xr.Dataset({"counts": counts, "model": model}), radius="1px").signed_logp,
        rtol=1e-5,
    )


@pytest.mark.parametrize("sum_bands", [False, True])
def test_a_psf_gives_its_68_per_cent_radius(sum_bands):
    cube, _ = sky_cube("field", leading=(2,))

    rows = skysift.ps_map(cube, psf="gaussian:0.2deg", sum_bands=sum_bands).skysift.summary()["bands"]

    radii = [float(row["radius"].removesuffix("deg")) for row in rows]
    assert_allclose(radii, 0.2 * np.sqrt(-2 * np.log(0.32)), rtol=0.01)


def test_counts_without_a_model_are_left_out_with_a_warning():
    cube = make_cube((2, 10, 10))
    cube.model[1] = 0

    result = skysift.ps_map(cube, radius="1px")

    assert_array_equal(result.signed_logp, skysift.ps_map(cube, radius="1px", bands=0).signed_logp)
    assert "counts but no model" in result.skysift.summary()["warnings"][-1]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "needs either"),
        ({"radius": "1px", "psf": "gaussian:1px"}, "needs either"),
        ({"radius": "1px,2px"}, "2 values, but 3 band"),
        ({"radius": "1,2,3"}, "a size with its unit"),
        ({"radius": []}, "a size with its unit"),
    ],
)
def test_unclear_apertures_are_refused(options, said):
    with pytest.raises(skysift.OptionError, match=said):
        skysift.ps_map(make_cube(), **options)


def test_bands_that_share_photons_are_refused():
    cube = make_cube().assign_coords(energy_min=("energy", [1.0, 1, 2]), energy_max=("energy", [2.0, 3, 3]))
    with pytest.raises(skysift.InputError, match="overlap"):
        skysift.ps_map(cube, radius="1px")


def test_the_command_and_its_report(cli, tmp_path):
    save(sky_cube("field", leading=(3,))[0], tmp_path / "cube.zarr")

    done = cli("ps-map", "cube.zarr", "--radius", "0.3deg,12arcmin,1px", "-o", "ps.zarr")
    report = skysift.make_report(tmp_path / "ps.zarr", output=tmp_path / "report.html")

    assert "taken as exact" in done.stdout
    assert report["findings"][0].startswith("The PS map rejects the model in")
    page = (tmp_path / "report.html").read_text()
    assert not report["notes"] and "0.2deg" in page and "written again" not in page


def test_the_galactic_centre_shows_the_sources_of_gtpsmap(data):
    """fermipy 1.4.3 gave these peaks above 5σ, as y, x and PS, in two square halves of the map."""
    saturated = [(58, 50), (98, 198)]  # somewhere on a plateau below 70
    theirs = [
        (19, 194, 9.78),
        (83, 215, 6.76),
        (85, 228, 7.18),
        (92, 80, 25.36),
        (93, 69, 23.03),
        (95, 181, 6.56),
    ]
    theirs += [
        (99, 33, 25.18),
        (103, 79, 6.96),
        (103, 124, 14.08),
        (120, 273, 18.59),
        (133, 124, 7.71),
        (149, 152, 8.67),
    ]
    cube = galactic_centre(data)
    degrees = np.hypot(4 * (1e5 / cube.energy_min.values) ** 0.9, 0.1)  # its default apertures, in keV

    values = skysift.ps_map(cube, radius=degrees * u.deg).signed_logp.values

    peaks = (values == maximum_filter(values, 11)) & (values > 6.24)
    assert peaks.sum() == len(theirs) + len(saturated)
    assert all(peaks[y, x] and values[y, x] == pytest.approx(ps, rel=0.07) for y, x, ps in theirs)
    assert all(values[y - 3 : y + 4, x - 3 : x + 4].max() > 100 for y, x in saturated)


def test_a_psf_table_gives_each_band_its_radius(data):
    psf = data / "fermi-3fhl-gc/fermi-3fhl-gc-psf-cube.fits.gz"
    with fits.open(psf) as hdus:
        theta, first = hdus["THETA"].data.field(0), hdus["PSF"].data["Psf"][0]
    light = cumulative_trapezoid(first * np.sin(np.radians(theta)), theta, initial=0)

    rows = skysift.ps_map(galactic_centre(data), psf=psf, bands=[0, 8]).skysift.summary()["bands"]

    low, high = (float(row["radius"].removesuffix("deg")) for row in rows)
    assert 0.08 < high < 0.8 * low
    assert low == pytest.approx(np.interp(0.68, light / light[-1], theta), rel=0.15)
