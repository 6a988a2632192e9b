"""Which files may be replaced. Two runs, kills and S3 are in cluster/test_single_files.py."""

import csv
import gzip
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits, votable
from astropy.table import Table
from numpy.testing import assert_allclose
from samples import make_cube

import skysift
from skysift import OutputError
from skysift.store.single_file import claimed_file

TABLES = ["a.ecsv", "a.csv", "a.vot", "a.reg", "a.fits", "a.fits.gz"]
FILES = [
    *(("detect", name) for name in TABLES),
    ("export", "a.fits"),
    ("export", "a.FTZ"),
    ("report", "a.html"),
]


@pytest.fixture(scope="module")
def write():
    cube = skysift.simulate((2, 45, 90)).compute()
    table = skysift.detect(cube, radius="1px")
    assert len(table) > 1
    commands = {
        "detect": lambda **options: skysift.detect(cube, radius="1px", **options),
        "export": lambda **options: skysift.to_fits(cube, **options),
        "report": lambda **options: skysift.make_report(table, **options),
    }
    return lambda command, path, **options: commands[command](output=path, **{"overwrite": True, **options})


def assert_kept(path, reason, attempt):
    before = path.read_bytes()
    with pytest.raises(OutputError, match=f"{path.name} exists and {reason}"):
        attempt()
    assert path.read_bytes() == before


@pytest.mark.parametrize(("command", "name"), FILES)
def test_a_file_is_replaced_only_while_its_last_bytes_are_unchanged(write, tmp_path, command, name):
    write(command, path := tmp_path / name)
    other = {"alpha": 1e-5} if command == "detect" else {}  # the same search again has nothing to do
    with pytest.raises(OutputError, match="Add --overwrite"):
        write(command, path, overwrite=False, **other)
    path.touch()
    write(command, path, **other)

    opener = gzip.open if name.lower().endswith(("gz", "ftz")) else open
    with opener(path, "rb") as file:
        content = file.read()
    for edited in (content[:-2] + b"#" + content[-1:], content + b"# checked by eye\n", content[:-1]):
        with opener(path, "wb") as file:
            file.write(edited)
        assert_kept(path, "has been changed", lambda: write(command, path))


def test_one_pixel_deep_in_a_large_export_counts_as_a_change(tmp_path):
    cube, path = skysift.simulate((2, 400, 800)), tmp_path / "maps.fits"
    skysift.to_fits(cube, path)
    skysift.to_fits(cube, path, overwrite=True)
    with fits.open(path, "update") as hdus:
        hdus["MODEL"].data[1, 390, 5] = 7
    assert_kept(path, "has been changed", lambda: skysift.to_fits(cube, path, overwrite=True))


@pytest.mark.parametrize("name", ["a.ecsv", "a.csv", "a.fits"])
def test_a_table_that_the_user_annotated_is_kept(write, tmp_path, name):
    write("detect", path := tmp_path / name)
    table = Table.read(path)
    table["vetted"] = 1
    table.write(path, overwrite=True)
    for command in ("detect", "report", "export"):
        assert_kept(path, "has been changed", lambda: write(command, path))  # noqa: B023


@pytest.mark.parametrize(
    ("first", "second", "name", "said"),
    [
        ("detect", "report", "a.ecsv", "holds a source table, not a report"),
        ("detect", "report", "a.csv", "holds a source table, not a report"),
        ("detect", "export", "a.fits", "holds a source table, not exported maps"),
        ("export", "detect", "a.fits", "holds exported maps, not a source table"),
    ],
)
def test_a_file_of_another_kind_is_kept(write, tmp_path, first, second, name, said):
    write(first, path := tmp_path / name)
    assert_kept(path, said, lambda: write(second, path))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "x,y,counts,model,excess,significance\n1,2,9,1,8,5\n"),
        ("a.reg", "# creator: skysift 0.1.0\n"),
    ],
)
def test_a_file_without_a_seal_is_kept_whatever_its_first_lines_say(write, tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    assert_kept(path, "has no seal", lambda: write("detect", path))


def test_a_compressed_file_that_is_cut_short_is_kept(write, tmp_path):
    write("export", path := tmp_path / "a.fits.gz")
    path.write_bytes(path.read_bytes()[:-9])
    assert_kept(path, "has", lambda: write("export", path))


def test_the_seal_travels_with_a_copy(write, tmp_path):
    write("detect", tmp_path / "a.ecsv")
    shutil.copy(tmp_path / "a.ecsv", tmp_path / "b.ecsv")
    write("detect", tmp_path / "b.ecsv")
    assert sorted(os.listdir(tmp_path)) == ["a.ecsv", "b.ecsv"]


def test_sealed_tables_are_plain_files_to_other_tools(write, tmp_path):
    for name in TABLES:
        table = write("detect", tmp_path / name)

    assert_allclose(pd.read_csv(tmp_path / "a.csv")["ra"], table["ra"])
    assert_allclose(pd.read_csv(tmp_path / "a.ecsv", comment="#", sep=" ")["ra"], table["ra"])
    with open(tmp_path / "a.csv", newline="") as file:
        assert [len(row) for row in csv.reader(file)] == [len(table.colnames)] * (len(table) + 1)
    assert_allclose(votable.parse_single_table(tmp_path / "a.vot").array["ra"], table["ra"])
    with fits.open(tmp_path / "a.fits.gz") as hdus:
        hdus.verify("exception")
        assert_allclose(hdus["SOURCES"].data["ra"], table["ra"])
    assert all(re.match(r"#|icrs$|circle\(", line) for line in (tmp_path / "a.reg").read_text().splitlines())


def test_a_folder_or_a_pipe_is_no_output(tmp_path):
    (tmp_path / "folder.fits").mkdir()
    os.mkfifo(tmp_path / "pipe.fits")
    for name in ("folder.fits", "pipe.fits"):
        with pytest.raises(OutputError, match="Name the file"):
            skysift.to_fits(make_cube(), tmp_path / name, overwrite=True)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_file_is_done_only_if_unchanged_and_of_the_same_identity(tmp_path, has_room):
    path = tmp_path / "a.txt"

    def is_done(identity, overwrite=True):
        with claimed_file(path, "sources", overwrite, identity=identity) as out:
            if not (was_done := out.is_done):
                with out.writing() as draft, open(draft, "w") as file:
                    file.write(f"{out.seal * has_room} {np.arange(5)}")
        return was_done

    assert [is_done("one"), is_done("one", overwrite=False)] == [False, True]
    with pytest.raises(OutputError, match="Add --overwrite"):
        is_done("two", overwrite=False)
    assert [is_done(identity) for identity in ("two", "two", "one", None, None)] == [
        False,
        True,
        False,
        False,
        False,
    ]
    is_done("one")
    path.write_text(path.read_text() + "mine")
    assert_kept(path, "has been changed", lambda: is_done("one"))
