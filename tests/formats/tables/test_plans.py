"""A table resumes, and is finished, like a store."""

import pytest
from cluster.results import counted, midway
from numpy.testing import assert_array_equal
from samples import save

import skysift

pytestmark = pytest.mark.usefixtures("tiny_blocks")


@pytest.fixture
def cube(tmp_path):
    return save(skysift.simulate((2, 90, 180)).compute(), tmp_path / "cube.zarr", {"y": 15, "x": 30})


def assert_same_table(table, expected):
    assert table.colnames == expected.colnames and table.meta == expected.meta and len(table) > 5
    for name in table.colnames:
        assert_array_equal(table[name], expected[name])
        assert (table[name].unit, table[name].description) == (
            expected[name].unit,
            expected[name].description,
        )


def test_a_broken_search_resumes(cube, tmp_path):
    with pytest.raises(ZeroDivisionError), midway(lambda: 1 / 0):
        skysift.detect(cube, radius="1px", output=tmp_path / "a.ecsv")
    assert not (tmp_path / "a.ecsv").exists()

    with counted() as passes:
        table = skysift.detect(cube, radius="1px", output=tmp_path / "a.ecsv")

    assert passes[-1].reused > 0 and passes[-1].computed > 0
    assert_same_table(table, skysift.detect(cube, radius="1px"))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.ecsv", "cube.zarr"]


@pytest.mark.parametrize("name", ["a.ecsv", "a.csv", "a.vot", "a.reg", "a.fits", "a.fits.gz"])
def test_a_finished_search_has_nothing_to_do(cube, tmp_path, name):
    first = skysift.detect(cube, radius="1px", output=(out := tmp_path / name))
    written = out.stat().st_mtime_ns

    with counted() as passes:
        again = skysift.detect(cube, radius="1px", output=out)

    assert not passes and out.stat().st_mtime_ns == written
    assert_same_table(again, first)


def test_a_changed_catalogue_or_cube_is_another_search(cube, tmp_path):
    (known := tmp_path / "known.csv").write_text("name,ra,dec\nold,10,10\n")
    options = {"radius": "1px", "match": known, "output": tmp_path / "a.ecsv"}
    skysift.detect(cube, **options)
    known.write_text("name,ra,dec\nnewer,10,10\n")
    with pytest.raises(skysift.OutputError, match="--overwrite"):
        skysift.detect(cube, **options)
    assert set(skysift.detect(cube, **options, overwrite=True)["match_name"]) == {"newer"}

    save(skysift.simulate((2, 90, 180), seed=1).compute(), cube, mode="w")
    with pytest.raises(skysift.OutputError, match="--overwrite"):
        skysift.detect(cube, **options)
