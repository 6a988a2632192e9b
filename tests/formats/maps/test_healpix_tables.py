import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy_healpix import HEALPix
from numpy.testing import assert_array_equal

import skysift

SOURCE = SkyCoord(123.4, -33.3, unit="deg", frame="galactic")


def table(path, columns, **cards):
    hdu = fits.BinTableHDU(Table(columns), name="SKYMAP")
    hdu.header.update({"PIXTYPE": "HEALPIX", "COORDSYS": "GAL", "NSIDE": 16} | cards)
    hdu.writeto(path, overwrite=True)
    return path


@pytest.mark.parametrize("order", ["RING", "NESTED"])
@pytest.mark.parametrize("form", ["implicit", "1024 a row", "explicit", "local", "sparse", "npy", "image"])
def test_a_source_is_found_where_it_was_put(tmp_path, order, form):
    sky = HEALPix(16, order.lower(), "galactic")
    counts = np.zeros(sky.npix, "i2")
    counts[sky.skycoord_to_healpix(SOURCE)] = 50
    near = np.flatnonzero(sky.healpix_to_skycoord(np.arange(sky.npix)).separation(SOURCE) < 20 * u.deg)
    path, options, region = tmp_path / "map.fits", {}, "DISK(123.4,-33.3,20)"
    if form == "npy":
        np.save(path := tmp_path / "map.npy", counts)
        options = {"ordering": order, "frame": "G"}
    elif form == "image":
        fits.writeto(path, counts, fits.Header({"PIXTYPE": "HEALPIX", "ORDERING": order, "COORDSYS": "G"}))
    else:
        columns, cards = {
            "implicit": ({"T": counts}, {}),
            "1024 a row": ({"T": counts.reshape(-1, 1024)}, {}),
            "explicit": ({"PIXEL": near[::-1], "SIGNAL": counts[near[::-1]]}, {"INDXSCHM": "EXPLICIT"}),
            "local": (
                {"PIX": np.arange(len(near)), "CHANNEL0": counts[near]},
                {"INDXSCHM": "LOCAL", "HPX_REG": region},
            ),
            "sparse": (
                {"PIX": [counts.argmax()], "CHANNEL": [0], "VALUE": [50]},
                {"INDXSCHM": "SPARSE", "HPX_REG": region},
            ),
        }[form]
        table(path, columns, ORDERING=order, **cards)

    cube = skysift.read_fits(path, output=tmp_path / "cube.zarr", **options)
    result = skysift.scan(cube.assign(model=1.0))

    (found,) = np.flatnonzero(result.residual)
    assert result.skysift.sky_coords()[found].separation(SOURCE) < sky.pixel_resolution
    assert result.cell[found] == HEALPix(16, "nested", "galactic").skycoord_to_healpix(SOURCE)
    assert cube.sizes["cell"] == (len(near) if form in ("explicit", "local", "sparse") else sky.npix)


def test_a_patch_of_a_huge_sky_costs_only_its_own_pixels(tmp_path):
    cells = 2**50 + np.array([0, 1, 2, 77])
    path = table(tmp_path / "a.fits", {"PIX": cells, "N": [1, 2, 3, 4]}, NSIDE=2**24, ORDERING="NESTED")
    skysift.read_fits(path, output=tmp_path / "cube.zarr").skysift.to_fits(tmp_path / "b.fits")
    assert_array_equal(fits.getdata(tmp_path / "b.fits", "COUNTS")["PIX"], cells)


def test_channels_follow_their_numbers_and_blanks_are_masked(tmp_path):
    columns = {f"CHANNEL{i}": np.full(3072, i, "f4") for i in (10, 2, 1)}
    columns["CHANNEL2"][5] = -1.6375e30
    cube = skysift.read_fits(
        table(tmp_path / "a.fits", columns, ORDERING="NESTED"), energy_edges=[1, 2, 3, 4]
    )
    assert_array_equal(cube.counts[:, 4:6], [[1, 1], [2, np.nan], [10, 10]])


def test_a_ring_model_of_the_whole_sky_serves_nested_counts_on_a_part(tmp_path):
    counts = table(tmp_path / "n.fits", {"PIX": [7, 900], "N": [1, 2]}, ORDERING="NESTED")
    model = table(tmp_path / "m.fits", {"M": np.arange(3072.0)}, ORDERING="RING")
    assert_array_equal(skysift.read_fits(counts, model=model).model, HEALPix(16).nested_to_ring([7, 900]))
    with pytest.raises(skysift.InputError, match="lacks 3,070"):
        skysift.read_fits(model, model=counts)


@pytest.mark.parametrize(
    ("columns", "cards", "options", "said"),
    [
        ({"N": np.zeros(3072)}, {}, {}, "--ordering"),
        (
            {"N": np.zeros(3072)},
            {"ORDERING": "RING"},
            {"ordering": "nested"},
            "says that its ordering is ring",
        ),
        ({"N": np.zeros(100)}, {"ORDERING": "RING"}, {}, "holds 100 pixels"),
        ({"N": np.zeros(108)}, {"ORDERING": "RING", "NSIDE": 3}, {}, "power of 2"),
        ({"PIX": [1, 1], "N": [1, 1]}, {"ORDERING": "RING"}, {}, "more than once"),
        ({"PIX": [3072], "N": [1]}, {"ORDERING": "RING"}, {}, "outside 0 to 3071"),
        ({"A": np.zeros(3072), "B": np.zeros(3072)}, {"ORDERING": "RING"}, {}, r"Name one.*\[SKYMAP\]\[B\]"),
    ],
)
def test_doubtful_tables_are_refused(tmp_path, columns, cards, options, said):
    with pytest.raises(skysift.InputError, match=said):
        skysift.read_fits(table(tmp_path / "a.fits", columns, **cards), **options)


@pytest.mark.parametrize(
    ("cards", "said"), [({"COORDSYS": "CEL"}, "frame is icrs"), ({"NSIDE": 8}, "NSIDE 8")]
)
def test_a_model_on_another_sky_is_refused(tmp_path, cards, said):
    counts = table(tmp_path / "n.fits", {"PIX": [7], "N": [1]}, ORDERING="NESTED")
    with pytest.raises(skysift.InputError, match=said):
        skysift.read_fits(
            counts, model=table(tmp_path / "m.fits", {"PIX": [7], "M": [1]}, ORDERING="NESTED", **cards)
        )


@pytest.mark.parametrize(
    "region", ["HPX_PIXEL(NESTED,2,21)", "HPX_PIXEL(NESTED,1,21)"], ids=["by NSIDE", "by order"]
)
def test_a_sparse_map_fills_its_parent_pixel(tmp_path, region):
    columns = {"PIX": [21 * 64 + 3], "CHANNEL": [0], "VALUE": [5]}
    path = table(tmp_path / "a.fits", columns, ORDERING="NESTED", INDXSCHM="SPARSE", HPX_REG=region)
    assert_array_equal(skysift.read_fits(path).cell, 21 * 64 + np.arange(64))


@pytest.mark.parametrize(
    ("nside", "region", "cells"),
    [
        (16, "DISK_INC(110.,75.,10.,4)", np.r_[213, 215, 220:224, 244:248, 253, 483:501, 502:512]),
        (2, "DISK_INC(200.9,-88.5,0.14,4)", [36, 40]),
    ],
)
def test_an_inclusive_disc_has_the_pixels_of_healpy(tmp_path, nside, region, cells):
    cards = {"NSIDE": nside, "ORDERING": "NESTED", "INDXSCHM": "SPARSE", "HPX_REG": region}
    cube = skysift.read_fits(table(tmp_path / "a.fits", {"PIX": cells[:1], "VALUE": [1]}, **cards))
    assert_array_equal(cube.cell, cells)


@pytest.mark.parametrize("ordering", [None, "nested"])
@pytest.mark.parametrize("cards", [{"PIXTYPE": "HEALPIX", "ORDERING": "NUNIQ"}, {"ORDERING": "NUNIQ"}, {}])
def test_a_multi_order_map_is_refused_as_such(tmp_path, cards, ordering):
    columns = Table({"UNIQ": np.r_[4:15, 60:64], "COUNTS": np.ones(15, "i2")})
    fits.BinTableHDU(columns, fits.Header(cards)).writeto(tmp_path / "map.fits")

    with pytest.raises(skysift.InputError, match=r"map.fits\[1\] is a multi-order \(NUNIQ\)") as refusal:
        skysift.read_fits(tmp_path / "map.fits", ordering=ordering)
    assert "--ordering" not in str(refusal.value)
