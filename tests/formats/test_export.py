import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from astropy.wcs import WCS
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_cube
from skies import header, on_healpix, on_image, pixel_centres

import skysift

HEADERS = {
    "plate carrée": header((20, 30)),
    "rotated": header(
        (20, 30),
        1e-4,
        "TAN",
        (210.123456789012, 62.987654321),
        ("RA", "DEC"),
        CROTA2=31.0,
        RADESYS="FK4",
        EQUINOX=1950.0,
    ),
    "latitude first": header((20, 30), 0.01, "SIN", (40, 200), ("DEC", "RA")),
    "distorted": header(
        (20, 30), 0.01, "TAN-SIP", (10, 20), ("RA", "DEC"), A_ORDER=2, B_ORDER=2, A_2_0=1e-4, B_1_1=-2e-4
    ),
}
BANDS = {
    "energy": ("energy", np.sqrt([2, 8, 32])),
    "energy_min": ("energy", [1.0, 2, 4], {"units": "keV"}),
    "energy_max": ("energy", [2.0, 4, 8], {"units": "keV"}),
}


@pytest.mark.parametrize("name", HEADERS)
@pytest.mark.parametrize(
    "cut",
    [{}, {"y": slice(5, 12), "x": slice(17, None)}, {"y": slice(None, None, -1), "x": slice(1, None, 3)}],
)
def test_values_and_positions_survive_also_after_a_selection(tmp_path, name, cut):
    cube = on_image(make_cube(masked=True), HEADERS[name]).isel(cut)
    truth = pixel_centres(HEADERS[name], (20, 30))[cut.get("y", slice(None)), cut.get("x", slice(None))]

    cube.chunk(x=4).skysift.to_fits(tmp_path / "a.fits")

    with fits.open(tmp_path / "a.fits") as hdus:
        hdus.verify("exception")
        for variable in cube:
            assert_array_equal(hdus[variable].data, cube[variable])
        for wcs in (WCS(hdus["model"].header, naxis=2), cube.skysift.wcs):
            found = wcs.pixel_to_world(*np.indices(truth.shape)[::-1])
            assert found.separation(truth).deg.max() < 1e-6 * HEADERS[name]["CDELT2"]
    assert cube.skysift.sky_coords().separation(truth).deg.max() < 1e-9


@pytest.mark.parametrize("healpix", [False, True])
@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz"])
def test_a_whole_cube_comes_back(tmp_path, healpix, name):
    cube = make_cube((2, 3, 16, 12), masked=True).assign_coords(BANDS | {"time": [5.0, 7]})
    cube = (
        on_healpix(cube.stack(p=("y", "x"), create_index=False))
        if healpix
        else on_image(cube, header((16, 12)))
    )
    cube = cube.assign(model_a=cube.model.astype(float) / 4, model_b=cube.model.astype(float) * 0.75)
    cube.skysift.to_fits(tmp_path / name)
    skysift.read_fits(tmp_path / name, output=tmp_path / "cube.zarr")  # where masked counts are -1

    skysift.to_fits(tmp_path / "cube.zarr", tmp_path / "b.fits")

    xr.testing.assert_allclose(
        skysift.read_fits(tmp_path / "b.fits").drop_vars("sky"), cube.drop_vars("sky"), rtol=1e-12
    )


def test_results_carry_their_bands_and_healpix_keywords(tmp_path):
    cube = on_healpix(make_cube((3, 192)).rename(y="energy"), "icrs").assign_coords(BANDS)
    result = skysift.scan(cube)
    result.skysift.to_fits(tmp_path / "a.fits")

    with fits.open(tmp_path / "a.fits") as hdus:
        table = hdus["SIGNED_LOGP"]
        assert [table.header[key] for key in ("PIXTYPE", "ORDERING", "NSIDE", "COORDSYS")] == [
            "HEALPIX",
            "NESTED",
            4,
            "CEL",
        ]
        assert_array_equal(table.data["CHANNEL2"], result.signed_logp[2])
        assert_allclose(hdus[table.header["BANDSHDU"]].data["E_MAX"], [2, 4, 8])
        assert hdus["BANDS"].columns["E_MAX"].unit == "keV"


def test_only_our_own_files_are_replaced_and_only_when_asked(tmp_path):
    cube = make_cube()
    fits.writeto(tmp_path / "theirs.fits", np.ones((2, 2)))
    cube.skysift.to_fits(tmp_path / "ours.fits.gz")
    with pytest.raises(skysift.OutputError, match="did not write"):
        cube.skysift.to_fits(tmp_path / "theirs.fits", overwrite=True)
    with pytest.raises(skysift.OutputError, match="--overwrite"):
        cube.skysift.to_fits(tmp_path / "ours.fits.gz")

    (cube * 2).skysift.to_fits(tmp_path / "ours.fits.gz", overwrite=True)

    assert_array_equal(fits.getdata(tmp_path / "ours.fits.gz"), cube.counts * 2)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["ours.fits.gz", "theirs.fits"]


def test_users_text_stays_text_in_headers(tmp_path):
    cube = make_cube().rename(model="modèle'\nEND")
    cube.counts.attrs["units"] = "a'\nSIMPLE = F"
    cube.skysift.to_fits(tmp_path / "a.fits")
    with fits.open(tmp_path / "a.fits") as hdus:
        hdus.verify("exception")
        assert hdus[0].header["BUNIT"] == "a'?SIMPLE = F"


@pytest.mark.parametrize("models", [["model", "model_iso"], ["model_a", "model_b"]])
def test_a_cube_scans_the_same_after_the_round_trip(tmp_path, models):
    cube = on_image(make_cube((2, 1, 4, 5)).squeeze("energy"), header((4, 5)))
    cube = cube[["counts"]].assign(dict.fromkeys(models, cube.model)).assign(mask=("time", [True, False]))
    cube = cube.assign_coords(energy_min=((), 1.0, {"units": "keV"}), energy_max=((), 2.0, {"units": "keV"}))
    cube.skysift.to_fits(tmp_path / "a.fits")

    back = skysift.read_fits(tmp_path / "a.fits")

    assert_allclose(skysift.scan(back).signed_logp, skysift.scan(cube).signed_logp, rtol=1e-6)
    assert (float(back.energy_max), back.energy_max.units) == (2, "keV")


def test_epochs_are_days_since_a_reference_and_come_back(tmp_path):
    edges = np.array([54682.123456789, 54689.5, 54700.1])
    cube = on_image(make_cube((2, 1, 4, 5)).squeeze("energy"), header((4, 5))).assign_coords(
        time_min=("time", edges[:-1], {"units": "MJD"}), time_max=("time", edges[1:], {"units": "MJD"})
    )
    cube.skysift.to_fits(tmp_path / "all.fits")
    for epoch in (0, 1):
        cube.isel(time=epoch).skysift.to_fits(tmp_path / f"epoch{epoch}.fits")

    times, cards = fits.getdata(tmp_path / "all.fits", "BANDS", header=True)
    assert (times.columns["TIME_MIN"].unit, cards["TIMEUNIT"], cards["TIMESYS"]) == ("d", "d", "TT")
    assert cards["MJDREFI"]
    assert_array_equal(cards["MJDREFI"] + cards["MJDREFF"] + times["TIME_MIN"], edges[:-1])
    whole = skysift.read_fits(tmp_path / "all.fits")
    for back in (whole, skysift.read_fits(counts=tmp_path / "epoch*.fits", stack="time")):
        assert_array_equal([back.time_min, back.time_max], [edges[:-1], edges[1:]])
        assert back.time_min.units == "MJD"


@pytest.mark.parametrize("dims", [(), ("energy",), ("y", "x")])
def test_an_uncertainty_that_is_shared_by_bands_or_pixels_is_read_back(dims, tmp_path):
    every, shape = ("energy", "y", "x"), (3, 4, 5)
    cube = xr.Dataset({"counts": (every, np.ones(shape, int)), "model": (every, np.ones(shape))}, BANDS)
    cube["uncertainty"] = dims, np.random.default_rng(0).uniform(size=[cube.sizes[dim] for dim in dims])
    skysift.to_fits(cube, tmp_path / "cube.fits")
    back = skysift.read_fits(tmp_path / "cube.fits")
    assert_allclose(back.uncertainty, cube.uncertainty.broadcast_like(cube.model).transpose(*every))
