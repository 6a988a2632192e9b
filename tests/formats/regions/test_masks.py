import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from grids import healpix, image
from numpy.testing import assert_array_equal
from regions import PixCoord, Regions

from skysift.errors import InputError
from skysift.formats.naming import Src
from skysift.formats.regions.masks import RegionMask
from skysift.formats.regions.reading import read_regions, text_regions
from skysift.sky.physical import PhysicalAxis
from skysift.store.arrays import Cache

FIELD = image((90, 110), 0.001, (266.4, -29.0), angle=25)
Y, X = np.indices((90, 110)) + 1.0


def mask_of(text, geometry=FIELD, physical=None):
    return RegionMask(text_regions(text, "a.reg"), geometry, physical or (PhysicalAxis(),) * 2).read(
        {}, Cache()
    )


def by_regions(text):
    inside = np.zeros(X.shape, bool)
    for shape in Regions.parse(text, format="ds9"):
        if hasattr(shape, "to_pixel"):
            if hasattr(shape, "angle"):  # its versions disagree on whose north an angle refers to
                north = shape.center.directional_offset_by(0 * u.deg, 1 * u.deg)
                shape.angle = shape.angle + shape.center.icrs.position_angle(north.icrs)
                shape.center = shape.center.icrs
            shape = shape.to_pixel(FIELD.wcs())
        inside |= shape.contains(PixCoord(X - 1, Y - 1))
    return inside


def disc(x, y, radius):
    return np.hypot(X - x, Y - y) < radius


@pytest.mark.parametrize(
    "text",
    [
        "image;circle(40,30,5)",
        "image;annulus(40.2,30,5,9,13)",
        "image;ellipse(40.2,30.7,25,9,33)",
        "image;ellipse(40.2,30.7,10,4,25,9,-133)",
        "image;box(40.2,30.7,45,19,110)",
        "image;box(40.2,30.7,10,4,45,19,110)",
        "image;polygon(10.2,10.1,80,20.3,40.4,35.1,70.2,80.5,-20,50.2)",
        'fk5;circle(17:45:36.5,-29:00:20,31.3")',
        "icrs;annulus(266.4d,-29.01d,0.2',0.9')",
        'icrs;ellipse(266.41,-29.01,95",31",20)',
        'galactic;box(359.936,-0.033,195",61",70)',
        'fk4;ellipse(265.606,-28.98,95",31",20)',
        "ecliptic;box(266.84,-5.6,0.05,0.01,10)",
        "icrs;polygon(266.37,-29.02,266.44,-29.03,266.41,-29.0,266.43,-28.97)",
    ],
)
def test_a_shape_holds_the_pixels_that_the_regions_package_says(text):
    expected = by_regions(text)
    assert expected.sum() > 50
    assert_array_equal(mask_of(text), expected)


ANGLE = np.degrees(np.arctan2(Y - 30.1, X - 40.2)) % 360
RING = disc(40.2, 30.1, 20) & ~disc(40.2, 30.1, 5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("circle(40,30,20)\n-circle(45,30,8)", disc(40, 30, 20) & ~disc(45, 30, 8)),
        ("-circle(45,30,8)\ncircle(40,30,20)", disc(40, 30, 20) & ~disc(45, 30, 8)),
        ("circle(40,30,20)\ncircle(45,30,8) # include=0", disc(40, 30, 20) & ~disc(45, 30, 8)),
        ("circle(40,30,20)\ncircle(45,30,8) # include=False", disc(40, 30, 20) & ~disc(45, 30, 8)),
        (
            "global include=0\ncircle(40,30,20) # include=1\ncircle(45,30,8)",
            disc(40, 30, 20) & ~disc(45, 30, 8),
        ),
        ("global color=#f00 include=False\ncircle(45,30,8)", ~disc(45, 30, 8)),
        ("-circle(45,30,8)\n!circle(5,5,9)", ~disc(45, 30, 8) & ~disc(5, 5, 9)),
        ("field()-Circle(45,30,8)-circle(5,5,9)", ~disc(45, 30, 8) & ~disc(5, 5, 9)),
        (
            "circle(40,30,20)*!circle(45,30,8)+circle(45,30,2)",
            disc(40, 30, 20) & ~disc(45, 30, 8) | disc(45, 30, 2),
        ),
        ("circle(40,30,20)&circle(60,30,20)", disc(40, 30, 20) & disc(60, 30, 20)),
        ("pie(40.2,30.1,5,20,300,45)", RING & ((ANGLE > 300) | (ANGLE < 45))),
        ("panda(40.2,30.1,10,200,4,5,20,2)", RING & (ANGLE > 10) & (ANGLE < 200)),
        ("panda(40.2,30.1,152.2,512.2,4,5,20,2)", RING),
        ("panda(40.2,30.1,32.091236,392.09124,4,5,20,2)", RING),
        ("pie(40.2,30.1,5,20,512.2,152.2)", RING),
        ("circle(40p,30p,20p)", disc(40, 30, 20)),
        ("sector(40.2,30.1,10,200)", (ANGLE > 10) & (ANGLE < 200)),
        ("annulus(40,30,0,20)", disc(40, 30, 20)),
        ("rectangle(10.5,20.5,30.5,25.5)", (abs(X - 20.5) < 10) & (abs(Y - 23) < 2.5)),
        ("RotBox(20.5,23,5,20,90)", (abs(X - 20.5) < 10) & (abs(Y - 23) < 2.5)),
        ("image; circle 40 30 20 # text={a; b # c}\n# text(1,2) text={d}", disc(40, 30, 20)),
        (
            "# composite(1,2,0) || composite=1\ncircle(5,5,9) ||\ncircle(45,30,8)",
            disc(45, 30, 8) | disc(5, 5, 9),
        ),
        ("ellipse(40,30,0,0,0)", X < 0),
        ("# Region file format: DS9\nfk5", X < 0),
    ],
)
def test_ciaos_shapes_and_exclusions(text, expected):
    assert_array_equal(mask_of(text), expected)


def test_ciao_names_no_frame_for_positions_on_the_sky():
    expected = by_regions("icrs;circle(17:45:36.5,-29:00:20,0.5')")
    assert_array_equal(mask_of("circle(17:45:36.5,-29:00:20,0.5')"), expected)


@pytest.mark.parametrize(
    "geometry",
    [healpix(64), image((180, 360), 1, code="CAR"), image((170, 340), 1, code="AIT", frame="galactic")],
)
def test_circles_are_true_across_the_seam_and_the_poles(geometry):
    random = np.random.default_rng(0)
    circles = [
        (180, 3, 12),
        (0.1, -20, 7),
        (77, 88, 9),
        (10, -90, 6),
        *random.uniform([0, -90, 0], [360, 90, 5], (30, 3)),
    ]
    centres = geometry.sky_coords().icrs
    expected = np.any(
        [centres.separation(SkyCoord(a, b, unit="deg")) < r * u.deg for a, b, r in circles], axis=0
    )

    text = "icrs\n" + "\n".join(f"circle({a},{b},{r})" for a, b, r in circles)
    assert_array_equal(mask_of(text, geometry), expected)


def test_a_polygon_may_surround_a_pole():
    geometry = healpix(64)
    x, y, z = geometry.sky_coords().cartesian.xyz.value
    expected = (abs(x) + abs(y)) < z * np.tan(np.radians(20))
    assert_array_equal(mask_of("galactic;polygon(0,70,90,70,180,70,270,70)", geometry), expected)


def test_rows_of_one_component_of_a_fits_table_intersect(tmp_path):
    rows = [
        ("Circle", [40, 0, 0, 0, 0], [30, 0, 0, 0, 0], [20, 0], 0.0, 1),
        ("!CIRCLE", [45, 0, 0, 0, 0], [30, 0, 0, 0, 0], [8, 0], 0.0, 1),
        ("Polygon", [70.5, 90.5, 90.5, 70.5, 70.5], [60.5, 60.5, 70.5, 70.5, 60.5], [0, 0], 0.0, 2),
        ("RotBox", [20.5, 0, 0, 0, 0], [73, 0, 0, 0, 0], [5, 20], 90.0, 3),
    ]
    table = Table(rows=rows, names=["SHAPE", "X", "Y", "R", "ROTANG", "COMPONENT"])
    fits.BinTableHDU(table, name="REGION").writeto(tmp_path / "a.fits")

    mask = RegionMask(read_regions(Src(str(tmp_path / "a.fits"))), FIELD, (PhysicalAxis(),) * 2)

    boxes = (abs(X - 80.5) < 10) & (abs(Y - 65.5) < 5) | (abs(X - 20.5) < 10) & (abs(Y - 73) < 2.5)
    assert_array_equal(mask.read({}, Cache()), disc(40, 30, 20) & ~disc(45, 30, 8) | boxes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("blob(1,2,3)", "'blob' is unknown"),
        ("epanda(1,2,0,360,4,1,2,3,4,1,0)", "'epanda' is unknown"),
        ("circle(1,2,3)-blob(1,2)", "'blob' is unknown"),
        ("point(1,2)", "a point has no area"),
        ("detector;circle(1,2,3)", "detector coordinates"),
        ("circle(1,2)", "it has 2 values"),
        ("circle(1,2,-3)", "cannot be read"),
        ("circle(nan,2,3)", "cannot be read"),
        ("annulus(1,2,9,3)", "inner edge"),
        ('image;circle(1,2,3")', "both in pixels"),
        ("fk5;circle(1,95,3)", "cannot be read"),
        ("circle(17:45:36.5,-29:00:20,5)", "pixels or degrees"),
        ("annulus(17:45:36.5,-29:00:20,0,5)", "size 5 may be"),
        ("ellipse(17:45:36.5,-29:00:20,5',3,0)", "size 3 may be"),
        ("physical;circle(1,2,3i)", "image pixels"),
        ("*sector(5,5,0,90)", "starts with an intersection"),
        ("fk5;polygon(0,0,120,0,240,0)", "half of the sky"),
        ("my sources", "no shape"),
    ],
)
def test_what_cannot_be_drawn_is_refused_with_its_line(line, message):
    with pytest.raises(InputError, match=f"a.reg, line 2.*{message}"):
        mask_of(f"circle(5,5,2)\n{line}")


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("circle(40i,30i,9i)", "image;circle(40,30,9)"),
        ("annulus({0}d,{1}d,0,20'')", 'icrs;circle({0},{1},20")'),
        ("pie({0}d,{1}d,10,80)", "icrs;sector({0},{1},10,80)"),
    ],
)
def test_a_shape_without_a_system_is_read_by_its_units(short, full):
    centre, binned = FIELD.sky_coords()[30, 40].icrs, (PhysicalAxis(100, 4),) * 2
    found, expected = (
        mask_of(text.format(centre.ra.deg, centre.dec.deg), physical=binned) for text in (short, full)
    )
    assert 0 < expected.sum() < expected.size
    assert_array_equal(found, expected)


def fits_row(path, shape, sizes, angles):
    columns = {"SHAPE": [shape], "X": [40.2], "Y": [30.1], "R": [sizes], "ROTANG": [angles]}
    Table(columns).write(path)
    return read_regions(Src(str(path)))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (("PIE", [np.nan, np.nan], [10.0, 200.0]), (ANGLE > 10) & (ANGLE < 200)),
        (("BOX", [20.0, 10.0], [np.nan, np.nan]), (abs(X - 40.2) < 10) & (abs(Y - 30.1) < 5)),
    ],
)
def test_values_that_a_fits_shape_does_not_use_may_be_blank(row, expected, tmp_path):
    mask = RegionMask(fits_row(tmp_path / "a.fits", *row), FIELD, (PhysicalAxis(),) * 2)
    assert_array_equal(mask.read({}, Cache()), expected)


def test_an_annulus_with_two_angles_is_not_drawn_with_one(tmp_path):
    with pytest.raises(InputError, match=r"row 1.*different angles"):
        fits_row(tmp_path / "a.fits", "ELLIPTANNULUS", [2.0, 4.0, 10.0, 20.0], [0.0, 30.0])
