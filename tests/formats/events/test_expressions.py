import numpy as np
import pytest
from astropy.io import fits

import skysift
from skysift import InputError, OptionError

RANDOM = np.random.default_rng(0)
SIZE = 300
Z = RANDOM.uniform(0, 120, SIZE).astype("f4")
PI = RANDOM.integers(0, 12, SIZE).astype("u1")
CLASS = RANDOM.integers(0, 1 << 32, SIZE)
GOOD = RANDOM.random(SIZE) < 0.5
PHA = RANDOM.integers(-1, 4, SIZE).astype("i2")  # -1 is blank
BITS = (CLASS[:, None] >> np.arange(31, -1, -1) & 1).astype(bool)


@pytest.fixture
def events(write):
    return write(
        Z=Z,
        pi=PI,
        GOOD=GOOD,
        ENERGY=np.arange(SIZE) + 0.5,
        SIGNED=CLASS.astype("u4").view("i4"),
        UNSIGNED=CLASS.astype("u4"),
        PHA=fits.Column("PHA", "I", null=-1, array=PHA),
        PACKED=fits.Column("PACKED", "32X", array=BITS),
        SHORT=fits.Column("SHORT", "11X", array=BITS[:, -11:]),
        BYTES=fits.Column("BYTES", "2B", array=np.packbits(BITS[:, -16:] & GOOD[:, None], axis=1)),
        LOGICAL=fits.Column("LOGICAL", "32L", array=BITS),
        PHAS=fits.Column("PHAS", "3I", array=np.zeros((SIZE, 3))),
    )


CASES = {
    "Z<90": Z < 90,
    "z .LT. 90 .and. PI.ge.3": (Z < 90) & (PI >= 3),
    "10 < Z <= 1e2 || !(PI = 3)": ((Z > 10) & (Z <= 100)) | (PI != 3),
    "(Z<90) & ~(PI>4)": (Z < 90) & (PI <= 4),
    "Z>30 AND NOT GOOD": (Z > 30) & ~GOOD,
    "GOOD==T": GOOD,
    "PI-5 < 0": PI < 5,
    "-PI*100 < -500": PI > 5,
    "PI in (2:7]": (PI > 2) & (PI <= 7),
    "PI in [5:]": PI >= 5,
    "PI in (5: ]": PI > 5,
    "PI in [:5)": PI < 5,
    "PI not in (1, 2, 11)": ~np.isin(PI, [1, 2, 11]),
    "abs(Z-60)**2 > 400 && PI%2==1": (abs(Z - 60) > 20) & (PI % 2 == 1),
    "PHA != 2": (PHA != 2) & (PHA >= 0),
    "!(PHA&1)": (PHA == 0) | (PHA == 2),
    "PHA>1 || GOOD": (PHA > 1) | GOOD,
    "PACKED&128": CLASS & 128 != 0,
    "LOGICAL&128 != 0": CLASS & 128 != 0,
    "(SIGNED & 0x80000001) == 0x80000000": CLASS & 0x80000001 == 0x80000000,
    "UNSIGNED>>31": CLASS >= 1 << 31,
    "PACKED==UNSIGNED && LOGICAL==UNSIGNED && SHORT&(1<<10)": CLASS & 1024 != 0,
    "SHORT == bxxxxxxx1x0": CLASS & 0b10000000101 == 4,
    "BYTES==0": ~GOOD | (CLASS & 0xFFFF == 0),
    "BYTES&256": GOOD & (CLASS & 256 != 0),
    "BYTES==bxxxxxx1xxxxxxxx0": GOOD & (CLASS & 513 == 512),
}


@pytest.mark.parametrize("cut", CASES)
def test_a_cut_keeps_the_rows_that_numpy_does(cut, events, spot):
    assert spot(events, where=cut, energy_edges=np.arange(SIZE + 1)) == CASES[cut].tolist()


def test_each_cut_reports_those_that_it_drops_first(events):
    summary = skysift.bin_events(events, nside=1, where=["Z<90", "GOOD"]).skysift.summary()
    assert summary["dropped"] == {"Z<90": (Z >= 90).sum(), "GOOD": ((Z < 90) & ~GOOD).sum()}
    assert summary["counts_total"] == summary["binned"] == ((Z < 90) & GOOD).sum()


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ("print(Z)", "cannot be read"),
        ("Z.real > 1", "cannot be read"),
        ("Z<", "cannot be read"),
        ("", "cannot be read"),
        ("Z^2>1", "cannot be read"),
        ("PI>2 & PI<7", "Use && or"),
        ("PI>2 & (Z<7)", "comparison as a number"),
        ("Z<9 && #XMMEA_EM", "named flags"),
        ("1<2", "names no column"),
        ("Z&1", "not a whole number"),
        ("-" * 100 + "Z", "nested more than"),
        ("(" * 900 + "Z" + ")" * 900, "cannot be read"),
        ("Z<1 &&" * 1000 + "Z", "longer than"),
    ],
    ids=lambda value: value[:16],
)
def test_what_is_not_a_cut_is_refused(cut, message, events, spot):
    with pytest.raises(OptionError, match=message):
        spot(events, where=cut)


@pytest.mark.parametrize(
    ("cut", "message"), [("ZENITH<9", "no column ZENITH.*are Z, pi"), ("PHAS>1", "3 values")]
)
def test_a_column_that_cannot_serve_is_named(cut, message, events, spot):
    with pytest.raises(InputError, match=f"{events.name}.*{message}"):
        spot(events, where=cut)


def test_columns_that_differ_in_case_are_told_apart_by_spelling(write, spot):
    events = write(ab=[1, 1, 1], AB=[1, 2, 2])
    assert (spot(events, where="ab==1"), spot(events, where="AB==1")) == (3, 1)
    with pytest.raises(InputError, match="ambiguous"):
        spot(events, where="Ab==1")
