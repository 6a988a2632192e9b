import numpy as np
import pytest
from astropy.io import fits
from numpy.testing import assert_allclose
from skies import header

import skysift


@pytest.fixture
def maps(tmp_path):
    """Write a map of ones for each unit."""

    def write(name, *units):
        paths = [str(tmp_path / f"{name}{i}.fits") for i in range(len(units))]
        for path, unit in zip(paths, units, strict=True):
            fits.writeto(path, np.ones((4, 5), "i2"), header((4, 5), **({"BUNIT": unit} if unit else {})))
        return paths

    return write


@pytest.mark.parametrize("stacking", [{"stack": "time"}, {"energy_edges": "1,2,3keV"}])
@pytest.mark.parametrize(
    ("units", "name", "second"),
    [
        (("cm2 s", "m2 s"), "cm2 s", 1e4),
        (("m2 s", "CM**2 S"), "m2 s", 1e-4),
        (("cm**2 s", "cm^2 ks count/photon"), "cm**2 s", 1e3),
        (("Seconds", "h"), "s", 3600),
        (("Primary Array", "Primary Array"), None, 1),
        ((None, "Primary Array"), None, 1),
        (("N/A", "N/A"), None, 1),
    ],
)
def test_exposures_are_converted_to_the_unit_of_the_first(maps, stacking, units, name, second):
    cube = skysift.read_fits(counts=maps("n", None, "Count"), exposure=maps("x", *units), **stacking)

    assert cube.exposure.attrs.get("units") == name
    assert_allclose(cube.exposure[:, 0, 0], [1, second], rtol=1e-6)


@pytest.mark.parametrize(
    "units", [("cm2 s", "s"), ("s", None), (None, "s"), ("Primary Array", "s"), ("cm2xs", "m2xs")]
)
def test_exposures_that_cannot_be_converted_are_refused(maps, units):
    with pytest.raises(skysift.InputError, match=r"x1.fits.* and .*x0.fits.* cannot be converted"):
        skysift.read_fits(counts=maps("n", None, None), exposure=maps("x", *units), stack="time")


def test_models_are_stacked_and_added_as_counts(maps):
    counts, models = maps("n", None, None, None), maps("m", "1000 count", "counts/pixel", "Primary Array")

    stacked = skysift.read_fits(counts=counts, model=models, stack="time")
    added = skysift.read_fits(counts[0], model=dict(zip("abc", models, strict=True)))

    assert_allclose(stacked.model[:, 0, 0], [1000, 1, 1])
    assert_allclose(added.model, 1002)


def test_a_rate_is_neither_stacked_with_counts_nor_added_to_them(maps):
    counts, models = maps("n", None, None), maps("m", "count", "counts/s")
    with pytest.raises(skysift.InputError, match=r"m1.fits.* is in 'counts/s'"):
        skysift.read_fits(counts=counts, model=models, stack="time")
    with pytest.raises(skysift.InputError, match=r"m1.fits.* is in 'counts/s'"):
        skysift.read_fits(counts[0], model=dict(zip("ab", models, strict=True)))


def test_one_exposure_in_two_units_gives_one_flux(shared):
    files = {"counts": "c?.fits.gz", "model": "m?.fits.gz", "exposure": "x?.fits.gz"}
    cube = skysift.read_fits(**{role: shared / "cases" / name for role, name in files.items()}, stack="time")

    flux = skysift.ts_map(cube, psf="gaussian:1.5px").flux

    assert_allclose(flux[:, 15, 15], 1, rtol=0.01)
    assert flux.units == "1 / (cm2 s)"


def test_the_exposure_of_xmm_has_no_unit(data):
    cube = skysift.read_fits(counts=data / "xmm-a1835/*IMAGE*", exposure=data / "xmm-a1835/*EXPMAP*")
    assert "units" not in cube.exposure.attrs


@pytest.mark.parametrize(("unit", "per_square_degree"), [("ct/arcmin2", 3600), ("counts deg-2", 1)])
def test_a_surface_brightness_becomes_counts_in_each_pixel(maps, unit, per_square_degree):
    cube = skysift.read_fits(counts=maps("counts", None), model=maps("model", unit))
    area = cube.skysift.wcs.proj_plane_pixel_area().to_value("deg2")
    assert_allclose(cube.model, area * per_square_degree, rtol=1e-3)
