import functools
import http.server
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from astropy.io import fits
from samples import make_cube, save

import skysift
from skysift.formats.tables.catalogues import read_known

pytest.importorskip("aiohttp", reason="fsspec reads HTTP with aiohttp")


class Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if status := self.server.refusal(self):
            return self.send_error(status)
        return super().send_head()

    def send_header(self, keyword, value):
        if keyword != "Last-Modified" or self.server.states_dates:
            super().send_header(keyword, value)

    def log_message(self, *_):
        pass

    @property
    def place(self):
        return Path(self.translate_path(self.path))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the test's folder. Its `refusal` may give an error status for a request."""
    monkeypatch.setattr("skysift.store.remote_folder.PATIENCE", 0.3)
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.refusal, server.states_dates = lambda request: None, True
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["listings and dates", "folders are 404", "folders are 403", "no dates"])
def site(request, server):
    status = {"folders are 404": 404, "folders are 403": 403}.get(request.param)
    server.refusal = lambda request: status if request.place.is_dir() else None
    server.states_dates = request.param != "no dates"
    return server.url


def test_a_changed_file_of_the_same_size_is_read_again(site, tmp_path):
    for value in (1, 7):
        fits.writeto(file := tmp_path / "counts.fits", np.full((8, 10), value, "i4"), overwrite=True)
        os.utime(file, (value * 1e6, value * 1e6))
        cube = skysift.read_fits(counts=f"{site}/counts.fits", output=tmp_path / "out.zarr", overwrite=True)
        assert (cube.counts == value).all()


@pytest.mark.parametrize("version", [2, 3])
def test_a_changed_store_is_scanned_again(version, site, tmp_path):
    cube, encoding = make_cube(), {"counts": {"compressors": None}}
    place = save(cube, tmp_path / "cube.zarr", zarr_format=version, encoding=encoding)
    for value in (1, 50):
        cube["counts"][:] = zarr.open_array(place / "counts")[:] = value
        for file in (place / "counts").rglob("*"):
            os.utime(file, (value * 1e6, value * 1e6))
        result = skysift.scan(f"{site}/cube.zarr", output=tmp_path / "out.zarr", overwrite=True)
        xr.testing.assert_equal(result, skysift.scan(cube))


def test_a_store_of_ours_is_verified_and_reported(site, tmp_path):
    result = skysift.scan(make_cube(), output=tmp_path / "maps.zarr")
    xr.testing.assert_equal(skysift.open_cube(f"{site}/maps.zarr"), result)
    assert skysift.verify(f"{site}/maps.zarr")["ok"]
    assert skysift.make_report(f"{site}/maps.zarr", output=tmp_path / "page.html")["findings"]


def test_a_server_that_forbids_all_but_its_files(server, tmp_path):
    server.refusal = lambda request: None if request.place.is_file() else 403
    save(cube := make_cube(), tmp_path / "cube.zarr", {"y": 10})
    xr.testing.assert_equal(skysift.scan(f"{server.url}/cube.zarr"), skysift.scan(cube))
    (tmp_path / "cube.zarr/counts/c/0/1/0").unlink()  # missing, or only forbidden?
    with pytest.raises(OSError, match="counts/c/0/1/0: the server answers 403"):
        skysift.scan(f"{server.url}/cube.zarr").compute()


def test_a_store_whose_variables_cannot_be_found_is_refused(server, tmp_path):
    server.refusal = lambda request: 403 if request.place.is_dir() else None
    save(make_cube(), tmp_path / "cube.zarr", consolidated=False)
    with pytest.raises(skysift.InputError, match="no consolidated metadata"):
        skysift.open_cube(f"{server.url}/cube.zarr")


READERS = {
    "cube.zarr": skysift.open_cube,
    "counts.fits": lambda url: skysift.read_fits(counts=url),
    "known.csv": read_known,
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("status", [401, 403, 503])
@pytest.mark.parametrize("methods", [("HEAD", "GET"), ("GET",)])
def test_a_refusal_is_not_called_a_missing_file(name, status, methods, server, tmp_path):
    (tmp_path / name).write_text("refused before it is read")
    server.refusal = lambda request: status if request.command in methods else None
    with pytest.raises(OSError, match=f"{name}.*: the server answers {status}") as raised:
        READERS[name](f"{server.url}/{name}".replace("//", "//me:secret@"))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("name", READERS)
def test_a_missing_file_is_called_so(name, server):
    with pytest.raises(FileNotFoundError, match=f"{name} does not exist"):
        READERS[name](f"{server.url}/{name}")


def test_a_short_outage_is_outlasted(server, tmp_path):
    save(cube := make_cube(), tmp_path / "cube.zarr")
    opened, statuses = skysift.open_cube(f"{server.url}/cube.zarr"), [503]
    server.refusal = lambda request: statuses.pop() if statuses else None
    xr.testing.assert_equal(opened.compute(), cube)
    assert not statuses
