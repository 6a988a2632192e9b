"""The report and plots read a catalogue as `--match` does."""

import gzip
import json
import re

import numpy as np
import pytest
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from skies import on_healpix

import skysift


def catalogue(tmp_path, ra, dec):
    """Gzipped and sexagesimal, with a row that has no position before one that has."""
    position = SkyCoord(ra, dec, unit="deg").to_string("hmsdms", sep=":").replace(" ", ";")
    text = f"Known sources\nName;RAJ2000;DEJ2000\nnowhere;;\n007;{position}\n"
    (file := tmp_path / "known.csv.gz").write_bytes(gzip.compress(text.encode()))
    return file


def image():
    return skysift.simulate((1, 45, 90))


def healpix():
    cube = on_healpix(xr.Dataset({"counts": ("x", np.ones(3072, int))}))
    return cube.assign(model=xr.ones_like(cube.counts, float))


@pytest.mark.parametrize("make_cube", [image, healpix])
def test_a_blank_position_shifts_no_mark(make_cube, tmp_path):
    file, page = catalogue(tmp_path, 83.5, 22.25), tmp_path / "page.html"
    only = Table({"ra": [83.5], "dec": [22.25]})
    result, marks = skysift.scan(make_cube()).compute(), []
    for sources in (only, file):
        made = skysift.make_report([result, sources], output=page, overwrite=True)
        assert not [note for note in made["notes"] if "positions" in note]
        marks.append(json.loads(re.search(r'"marks": ?(\[\[\[.*?\]\]\])', page.read_text())[1])[0])
    assert marks[1] == [[None, None], *marks[0]]
    assert ">007<" in page.read_text()


def test_a_plot_marks_the_same_places(tmp_path, pyplot):
    cube, marks = image(), []
    for sources in (SkyCoord(83.5, 22.25, unit="deg"), catalogue(tmp_path, 83.5, 22.25)):
        (circles,) = cube.skysift.plot("counts", sources=sources).axes[0].collections
        marks.append(np.ma.filled(circles.get_offsets(), np.nan))
    np.testing.assert_allclose(marks[1][-1], marks[0][0], atol=1e-3)


def test_maps_in_fits_are_no_table(tmp_path):
    fits.writeto(tmp_path / "maps.fits", np.ones((3, 4)))
    with pytest.raises(skysift.InputError, match="skysift ingest"):
        skysift.make_report(tmp_path / "maps.fits", output=tmp_path / "page.html")
