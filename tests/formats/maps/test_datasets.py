import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from astropy.time import Time, TimeDelta
from numpy.testing import assert_allclose, assert_array_equal
from skies import header

import skysift

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(3, (3, 2, 8, 10)).astype("f4")  # three runs of two bands
MASKS = RNG.random(COUNTS.shape) < 0.6
ONES = np.ones(COUNTS.shape[1:], "f4")


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Write a run as gammapy does: each map in an HDU of its name, with a table of its bands."""
    monkeypatch.chdir(tmp_path)

    def write(run, edges=(1.0, 2, 4), unit="cm2 s", gti=None, **maps):
        hdus = fits.HDUList([fits.PrimaryHDU()])
        for name, values in ({"counts": COUNTS[run], "background": 3 * ONES} | maps).items():
            if values is None:
                continue
            image = fits.ImageHDU(values.astype("f4"), header(values.shape), name=name)
            hdus.append(image)
            if name == "exposure":
                image.header["BUNIT"] = unit
            if values.ndim == 3:
                own = edges if len(values) == 2 else np.geomspace(0.25, 256, len(values) + 1)
                table = Table({"E_MIN": own[:-1], "E_MAX": own[1:]}, units=["TeV", "TeV"])
                hdus.append(fits.BinTableHDU(table, name=f"{name}_BANDS"))
                image.header["BANDSHDU"] = hdus[-1].name
        if gti is not None:
            clock = fits.Header({"MJDREFI": 51910 + run, "MJDREFF": 0.25, "TIMESYS": "tai"})
            table = Table(np.reshape(gti, (-1, 2)).astype(float), names=["START", "STOP"], units=["s", "s"])
            hdus.append(fits.BinTableHDU(table, clock, name="GTI"))
        hdus.writeto(f"run{run}.fits")

    return write


@pytest.mark.parametrize("stack", ["time", "energy"])
@pytest.mark.parametrize("forms", ["333", "033", "300", "230", "222"])  # each mask's axes; 0 for no mask
def test_each_dataset_keeps_its_own_mask(dataset, stack, forms):
    expected = np.ones_like(MASKS)
    for run, form in enumerate(forms):
        mask = {"3": MASKS[run], "2": MASKS[run, 0], "0": None}[form]
        expected[run] = True if mask is None else mask
        dataset(run, np.array([1.0, 2, 4]) * (4**run if stack == "energy" else 1), mask_safe=mask)

    cube = skysift.read_fits("run*.fits", stack=stack, output="cube.zarr")

    assert_array_equal(cube.mask.broadcast_like(cube.counts).values.ravel(), expected.ravel())
    summary = cube.skysift.summary()
    assert summary["counts_total"] == COUNTS[expected].sum()
    assert summary["model_total"] == 3 * expected.sum()
    assert summary["share_unmasked"] == expected.mean()


def test_masks_follow_the_order_of_the_counts_and_all_of_them_apply(dataset):
    dataset(0, mask_safe=MASKS[0], mask=MASKS[2])
    dataset(1, mask_safe=MASKS[1], background=5 * ONES)
    fits.writeto("drop.fits", np.eye(8, 10))

    cube = skysift.read_fits(
        "run*.fits", counts=["run1.fits", "run0.fits"], exclude="drop.fits", stack="time"
    )

    assert_array_equal(cube.mask, np.array([MASKS[1], MASKS[0] & MASKS[2]]) & (np.eye(8, 10) == 0))
    assert_array_equal(cube.model[:, 0, 0, 0], [5, 3])


def test_epochs_span_their_good_times(dataset):
    for run in range(2):
        dataset(run, gti=[[500, 900], [100, 200]])

    cube = skysift.read_fits("run*.fits", stack="time")

    references = Time([51910.25, 51911.25], format="mjd", scale="tai")
    for times, seconds in [(cube.time_min, 100), (cube.time_max, 900)]:
        assert_allclose(times, (references + TimeDelta(seconds, format="sec")).tt.mjd, rtol=0, atol=1e-9)
        assert times.units == "MJD"


def test_an_epoch_without_times_is_named(dataset):
    dataset(0, gti=[100, 200])
    dataset(1, gti=[])
    with pytest.warns(UserWarning, match=r"run1.fits\[COUNTS\] states no times"):
        assert "time_min" not in skysift.read_fits("run*.fits", stack="time").coords


@pytest.mark.parametrize("stack", ["time", "energy"])
def test_each_exposure_is_put_on_its_own_bands_and_in_one_unit(dataset, stack):
    true_centres = np.geomspace(0.5, 128, 5)
    in_cm2 = np.log(true_centres * 10)[:, None, None] * np.ones((8, 10))
    dataset(0, exposure=in_cm2)
    dataset(1, (4.0, 8, 16) if stack == "energy" else (1.0, 2, 4), "m2 s", exposure=in_cm2 / 1e4)

    cube = skysift.read_fits("run*.fits", stack=stack)

    assert cube.exposure.units == "cm2 s"
    assert_allclose(cube.exposure, np.log(cube.energy * 10).broadcast_like(cube.exposure), rtol=1e-6)


def test_exposures_of_different_quantities_are_refused(dataset):
    dataset(0, exposure=ONES)
    dataset(1, unit="s", exposure=ONES)
    with pytest.raises(skysift.InputError, match=r"run1.fits\[EXPOSURE\] is in 's' and run0"):
        skysift.read_fits("run*.fits", stack="time")


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_map_that_only_some_datasets_hold_is_never_dropped_in_silence(dataset, lacking):
    dataset(lacking, background=None, psf=ONES)
    dataset(1 - lacking, exposure=ONES)
    fits.writeto("model.fits", ONES)

    with pytest.raises(skysift.InputError, match=f"run{lacking}.fits holds no model"):
        skysift.read_fits("run*.fits", stack="time")
    with pytest.warns(UserWarning, match=f"exposure is left out. run{lacking}.fits has no HDU EXPOSURE"):
        skysift.read_fits("run*.fits", model=["model.fits"] * 2, stack="time")


def test_a_dataset_with_two_models_needs_one_named(dataset):
    dataset(0, npred=4 * ONES)
    with pytest.raises(skysift.InputError, match="holds BACKGROUND and NPRED"):
        skysift.read_fits("run0.fits")
    assert_array_equal(skysift.read_fits("run0.fits", model="run0.fits[npred]").model, 4 * ONES)


def test_a_real_dataset_is_dated_by_its_good_times(data):
    file = data / "hawc-crab/nHit-6.fits.gz"
    good = fits.getdata(file, "GTI")
    ends = TimeDelta([good["START"].min(), good["STOP"].max()], format="sec")

    cube = skysift.read_fits(file, stack="time")

    expected = (Time(44244, format="mjd", scale="tai") + ends).tt.mjd
    assert_allclose([cube.time_min[0], cube.time_max[0]], expected, rtol=0, atol=1e-9)
