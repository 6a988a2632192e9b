"""Whatever a user types, our own parsers give a result or a clear error."""

import contextlib

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st
from skies import header

import skysift
from skysift.config.options import Bands
from skysift.formats.maps.edges import energy_edges
from skysift.formats.naming import expand
from skysift.sky.lengths import length

WORDS = [
    "0",
    "1",
    "2.5",
    "1e",
    "999",
    "e999",
    "-",
    "+",
    ".",
    ",",
    ":",
    ";",
    " ",
    "..",
    "[",
    "]",
    "(",
    "*",
    "?",
    "'",
    "~",
    "/",
]
WORDS += ["deg", "px", "keV", "nan", "inf", "°", "a.fits", "COUNTS", "\0", "\n", "٣", "²", "="]
typed = st.lists(st.sampled_from(WORDS), max_size=8).map("".join) | st.text(max_size=12)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parsers")
    fits.writeto(folder / "a.fits", np.ones((4, 5), "i2"), header((4, 5)))
    return folder


@settings(max_examples=400)
@given(typed)
def test_radii_edges_and_bands(text):
    for parse in (length, energy_edges, Bands.__metadata__[0].parse):
        try:
            parsed = parse(text)
        except ValueError as error:  # which `checked` words as "must be ..."
            assert "such as" in str(error) or "as in" in str(error)
        else:
            assert parsed is not None and (parse is not length or 0 < parsed.value < np.inf)


@settings(max_examples=400)
@given(typed)
def test_sources(folder, text):
    text = text.replace("/", "").replace("..", "")  # a glob stays in the test's own folder
    with contextlib.suppress(skysift.InputError):
        assert all(src.path.endswith("a.fits") for src in expand(f"{folder}/{text}"))
        assert skysift.read_fits(counts=f"{folder}/a.fits{text}").counts.shape == (4, 5)


KEYS = [
    f"{stem}{axis}" for stem in ("CTYPE", "CUNIT", "CRPIX", "CRVAL", "CDELT", "CROTA") for axis in (1, 2, 3)
]
KEYS += [
    "CD1_1",
    "PC2_1",
    "PV2_1",
    "LONPOLE",
    "RADESYS",
    "EQUINOX",
    "A_ORDER",
    "BANDSHDU",
    "BUNIT",
    "TSTART",
    "TSTOP",
    "MJDREFI",
]
KEYS += [
    "PIXTYPE",
    "ORDERING",
    "NSIDE",
    "COORDSYS",
    "INDXSCHM",
    "HPX_REG",
    "AXCOLS1",
    "TIMEUNIT",
    "TUNIT1",
    "ORDER",
]
VALUES = [
    None,
    True,
    0,
    -1,
    2,
    1e300,
    0.5,
    "",
    "x",
    "1e5",
    "RA---TAN",
    "DEC--ZPN",
    "GLAT-XYZ",
    "ENER-LOG",
    "TIME",
    "keV",
]
VALUES += [
    "HEALPIX",
    "RING",
    "SPARSE",
    "LOCAL",
    "EXPLICIT",
    "DISK(1,99,3)",
    "HPX_PIXEL(RING,0,3)",
    "FK4",
    "GAPPT",
    1 + 2j,
]


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), min_size=1, max_size=4), st.booleans())
@pytest.mark.filterwarnings("ignore")
def test_header_values(folder, changes, healpix):
    if healpix:
        hdu = fits.BinTableHDU.from_columns([fits.Column("N", "J", array=np.ones(48))])
        hdu.header.update(PIXTYPE="HEALPIX", ORDERING="RING", NSIDE=2)
    else:
        hdu = fits.PrimaryHDU(np.ones((2, 4, 6), "i2"), header((4, 6)))
    hdu.header.update(changes)
    hdu.writeto(file := folder.parent / "header.fits", overwrite=True, output_verify="ignore")
    try:
        assert skysift.read_fits(file).counts.sum() == 48
    except skysift.InputError as error:
        assert "header.fits" in str(error)
