import re

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS

import skysift
from skysift import InputError

XMM, ACIS = {"TELESCOP": "XMM", "INSTRUME": "EPN"}, {"TELESCOP": "CHANDRA", "INSTRUME": "ACIS"}
HRC, NUSTAR = {"TELESCOP": "CHANDRA", "INSTRUME": "HRC"}, {"TELESCOP": "NuSTAR", "INSTRUME": "FPMA"}


@pytest.fixture
def image(tmp_path):
    """Write an image around RA 10°, Dec 20° that records selections of PI."""

    def run(mission, *selections):
        wcs = WCS(naxis=2)
        wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.crpix = ["RA---TAN", "DEC--TAN"], [10, 20], [2, 2]
        header = wcs.to_header()
        header.update(mission)
        for n, selection in enumerate(selections, 1):
            header.update({f"DSTYP{n}": "PI", f"DSVAL{n}": selection, f"DSUNI{n}": "CHAN"})
        fits.writeto(tmp_path / "image.fits", np.zeros((3, 3), "i2"), header, overwrite=True)
        return tmp_path / "image.fits"

    return run


def binned(events, **options):
    return int(skysift.bin_events(events, **options).counts.sum())


def suggested_formula(events, spot):
    with pytest.raises(InputError, match="PI has no unit of energy") as refusal:
        spot(events, energy_edges="1,2keV")
    return re.search("--energy-column '(.*?)'", str(refusal.value))[1]


@pytest.mark.parametrize("mission", [XMM, HRC, NUSTAR])
@pytest.mark.parametrize(
    ("selections", "kept"),
    [
        (["(1000:2000"], [1001, 1500, 2000]),
        (["1000:2000"], [1000, 1001, 1500, 2000]),
        (["1000:2000)"], [1000, 1001, 1500]),
        (["(1500:"], [2000, 2001]),
        (["999:1000,2000:3000"], [999, 1000, 2000, 2001]),
        (["500:1500", "1001:"], [1001, 1500]),
    ],
)
def test_like_an_image_keeps_the_channels_that_it_records(mission, selections, kept, image, write):
    channels = [999, 1000, 1001, 1500, 2000, 2001]
    events = write(mission, PI=np.repeat(channels, 2 ** np.arange(6)))  # so that a total tells which
    assert binned(events, like=image(mission, *selections)) == sum(2 ** channels.index(n) for n in kept)


def test_the_band_of_an_image_serves_other_missions_and_stores(image, write, tmp_path):
    energies = write(ENERGY=([0.9, 1.1, 1.9, 2.1, 3.1, 19.9, 20.1], "keV"))
    skysift.read_fits(image(XMM, "(1000:2000"), output=tmp_path / "xmm.zarr")

    assert (
        binned(energies, like=image(XMM, "(1000:2000")) == binned(energies, like=tmp_path / "xmm.zarr") == 2
    )
    assert binned(energies, like=image(XMM, "(1000:2000"), energy_edges="3,30keV") == 3
    nustar = skysift.bin_events(energies, like=image(NUSTAR, "35:459"))
    assert (nustar.energy_min, nustar.energy_max, nustar.counts.sum()) == (3, 20, 2)
    assert "energy_min" not in skysift.read_fits(image(HRC, "0:255")).coords


def test_a_changed_selection_is_not_taken_for_done(image, write, tmp_path):
    events, output = write(XMM, PI=[100, 200, 300]), {"output": tmp_path / "cube.zarr", "overwrite": True}
    assert [binned(events, like=image(XMM, low), **output) for low in ("150:", "250:")] == [2, 1]


def test_like_a_band_image_of_the_xmm_pipeline(data, write):
    like = data / "xmm-a1835/P0098010101M2U009IMAGE_3000.FTZ"
    header, channels = fits.getheader(like), np.arange(200, 7200)
    ra, dec = (np.full(channels.size, header[f"CRVAL{axis}"]) for axis in (1, 2))

    cube = skysift.bin_events(write(XMM, RA=ra, DEC=dec, PI=(channels, "CHAN")), like=like)

    assert (cube.energy_min, cube.energy_max, cube.energy_min.units) == (1000, 2000, "eV")
    assert cube.counts.sum() == 1000


@pytest.mark.parametrize(
    ("mission", "edges", "first", "last"),
    [
        (ACIS, "1.46,7.3keV", 101, 500),
        ({"TELESCOP": "CHANDRA"}, "1.46,7.3keV", 101, 500),
        (NUSTAR, "3,79keV", 35, 1934),
        ({"TELESCOP": "SWIFT", "INSTRUME": "XRT"}, "0.3,10keV", 30, 999),
        ({"TELESCOP": "NICER", "INSTRUME": "XTI"}, "0.3,3keV", 30, 299),
        ({"TELESCOP": "IXPE", "INSTRUME": "GPD"}, "2,8keV", 50, 199),
        ({"TELESCOP": "SUZAKU", "INSTRUME": "XIS1"}, "0.73,7.3keV", 200, 1999),
        ({"TELESCOP": "XRISM", "INSTRUME": "XTEND"}, "0.6,6keV", 100, 999),
        ({"TELESCOP": "XRISM", "INSTRUME": "RESOLVE"}, "0.5,1keV", 1000, 1999),
    ],
)
def test_the_suggested_formula_is_that_of_the_mission(mission, edges, first, last, write, spot):
    events = write(mission, PI=np.repeat([first - 1, first, last, last + 1], [1, 2, 4, 8]))
    assert spot(events, energy_edges=edges, energy_column=suggested_formula(events, spot)) == [6]


def test_the_suggested_formula_gives_chandras_own_energies(data, write, spot):
    rows = fits.getdata(data / "events/chandra_test.fits")
    events = write(ACIS, PI=rows["pi"])
    found = spot(events, energy_edges="0.511,2.044,7.3keV", energy_column=suggested_formula(events, spot))
    assert found == np.histogram(rows["energy"], [511, 2044, 7300])[0].tolist()


@pytest.mark.parametrize("mission", [{}, HRC, {"TELESCOP": "SWIFT", "INSTRUME": "BAT"}, {"TELESCOP": "XTE"}])
def test_no_numbers_are_suggested_for_unknown_channels(mission, write, spot):
    assert suggested_formula(write(mission, PI=[1]), spot) == "WIDTH*PI+START keV"


def test_each_channel_starts_its_band_however_the_formula_rounds(write, spot):
    edges = ",".join(f"{(160 + 4 * channel) / 100}" for channel in range(501)) + "keV"
    assert spot(write(PI=np.arange(500)), energy_edges=edges, energy_column="0.04*PI+1.6 keV") == [1] * 500
