import functools
import http.server
import os
import threading

import numpy as np
import pytest
import xarray as xr
import zarr
from astropy.io import fits
from samples import make_cube, save

import skysift

pytest.importorskip("aiohttp", reason="fsspec reads HTTP with aiohttp")


@pytest.fixture(params=["listings and dates", "no listings", "no dates"])
def site(request, tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def list_directory(self, path):
            return self.send_error(404) if request.param == "no listings" else super().list_directory(path)

        def send_header(self, keyword, value):
            if (keyword, request.param) != ("Last-Modified", "no dates"):
                super().send_header(keyword, value)

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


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
