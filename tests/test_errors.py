"""A full disk is named, whatever was being written to it."""

import contextlib
import re
import subprocess
import sys

import numpy as np
import pytest
from astropy.io import fits
from samples import save

import skysift
from skysift.errors import explained
from skysift.store.locations import folder_at


@pytest.fixture
def disk(tmp_path):
    """A real file system of 32 kB."""
    (disk := tmp_path / "disk").mkdir()
    if subprocess.call(["sh", "-c", 'mount -t tmpfs -o size=32k tmpfs "$0"', disk]):
        pytest.skip("this needs the right to mount a small file system")
    yield disk
    subprocess.call(["umount", "--lazy", disk])


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    return save(skysift.simulate((2, 90, 180)), tmp_path_factory.mktemp("errors") / "cube.zarr")


@contextlib.contextmanager
def naming(disk):
    with pytest.raises(OSError) as raised:
        yield
    assert re.match(f"The disk that holds {re.escape(str(disk))}.* is full", explained(raised.value))


def detect_many(cube, output):
    skysift.detect(cube, radius="1px", separation="1px", alpha=0.9, output=output)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (skysift.scan, "maps.zarr"),
        (skysift.to_fits, "maps.fits"),
        (skysift.make_report, "page.html"),
        *((detect_many, f"sources.{ending}") for ending in ("ecsv", "fits", "csv", "vot", "reg")),
    ],
)
def test_an_output(write, name, cube, disk):
    with naming(disk):
        write(cube, output=disk / name)


def test_any_file_of_a_folder(disk):
    with naming(disk / "log"):
        folder_at(disk).write("log", bytes(1 << 16))


@pytest.mark.parametrize("run", ["scan", "export"])
def test_a_workflow(run, cube, disk, tmp_path, cli):
    (tmp_path / "a.yaml").write_text(f"cube: {cube}\noutput: {disk}/products\nsteps:\n  - run: {run}\n")
    assert f"The disk that holds {disk}/products" in cli("run", "a.yaml", status=1).stderr


def test_an_input_that_is_unpacked_in_tmpdir(disk, tmp_path, monkeypatch):
    fits.writeto(tmp_path / "counts.fits.gz", np.ones((200, 200), "i4"))
    monkeypatch.setattr("tempfile.tempdir", str(disk))
    with naming(disk):
        skysift.read_fits(counts=tmp_path / "counts.fits.gz", output="memory://errors/cube.zarr")


def test_compiled_code_does_not_blame_the_output(cube, disk, cli, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(disk))
    assert f"The disk that holds {disk}" in cli("scan", cube, "-o", "maps.zarr", status=1).stderr


def test_the_standard_output(cube, disk):
    (disk / "ballast").write_bytes(bytes(32 << 10))
    with open(disk / "info.txt", "w") as file:
        line = [sys.executable, "-m", "skysift", "info", cube]
        done = subprocess.run(line, stdout=file, stderr=subprocess.PIPE, text=True)
    assert done.returncode and "The disk that holds the standard output is full" in done.stderr
