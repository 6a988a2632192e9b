"""Stores that other tools wrote."""

import json
import warnings

import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from samples import make_cube, save

import skysift


def same_scan(form, cube, **options):
    xr.testing.assert_equal(skysift.scan(form, alpha=0.01, **options), skysift.scan(cube, alpha=0.01))


ENCODINGS = {
    "v2": (2, {}),
    "v2 fill 0": (2, {"_FillValue": 0}),
    "v2 filters": (2, {"compressors": [numcodecs.Zlib()], "filters": [numcodecs.Shuffle(4)]}),
    "v2 raw": (2, {"compressors": None}),
    "v3": (3, {}),
    "v3 fill 0": (3, {"_FillValue": 0, "fill_value": 0}),
    "v3 blosc": (3, {"compressors": [zarr.codecs.BloscCodec(), zarr.codecs.Crc32cCodec()]}),
    "v3 gzip, big-endian": (
        3,
        {"compressors": [zarr.codecs.GzipCodec()], "serializer": zarr.codecs.BytesCodec(endian="big")},
    ),
    "v3 transposed": (3, {"filters": [zarr.codecs.TransposeCodec(order=(2, 0, 1))]}),
    "v3 shards": (3, {"shards": (2, 16, 16)}),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_any_encoding_gives_the_same_result(name, tmp_path, small_blocks):
    version, encoding = ENCODINGS[name]
    cube = make_cube(level=0.3).assign_coords(x=np.arange(30), y=np.arange(20.0))
    cube["mask"] = cube.counts < 3
    cube.counts[:, :8] = 0  # chunks of fill values are not written at all
    cube.model[0, :8] = 0
    every = {variable: {"chunks": (1, 8, 8), **encoding} for variable in ("counts", "model")}
    every |= {other: {"_FillValue": 0} for other in ("x", "y", "mask") if "fill 0" in name}
    path = save(cube, tmp_path / "cube.zarr", zarr_format=version, encoding=every)

    for form in (
        path,
        skysift.open_cube(path),
        skysift.open_cube(path).compute(),
        xr.open_zarr(path),
        xr.open_zarr(path, chunks=None),
    ):
        same_scan(form, cube)
    same_scan(path, cube, output=tmp_path / "out.zarr")


@pytest.mark.parametrize("version", [2, 3])
def test_cf_encoding_applies(version, tmp_path):
    cube = make_cube(masked=True)
    cube["model"] = (cube.model.astype(float) * 8).round() / 8
    encoding = {
        "counts": {"dtype": "int16", "_FillValue": -99},
        "model": {"dtype": "int32", "_FillValue": -1, "scale_factor": 0.125, "add_offset": -2.0},
        "exposure": {"_FillValue": -5.0},
    }
    path = save(cube, tmp_path / "cube.zarr", zarr_format=version, encoding=encoding)

    for form in (path, xr.open_zarr(path), xr.open_zarr(path, mask_and_scale=False)):
        same_scan(form, cube)
    xr.testing.assert_equal(skysift.open_cube(path), cube)


@pytest.mark.parametrize(("version", "order"), [(2, "F"), (3, None)])
def test_a_store_from_plain_zarr_is_a_cube(tmp_path, version, order):
    cube, group = make_cube(), zarr.create_group(tmp_path / "plain.zarr", zarr_format=version)
    for name in cube:
        group.create_array(name, data=cube[name].values, order=order)
    same_scan(tmp_path / "plain.zarr", cube)


@pytest.mark.parametrize("version", [2, 3])
def test_coordinates_of_every_kind_reach_the_stored_result(version, tmp_path):
    coords = {
        "time": pd.date_range("2020-01-01", periods=2, freq="7D"),
        "band": ("energy", ["soft", "médium", "hard"]),
        "ra": (
            ("y", "x"),
            np.random.default_rng(0).random((4, 5)),
            {"units": "deg", "odd": np.float32("nan")},
        ),
        "tile": 7,
        "lasted": ("time", pd.to_timedelta([1, 2], "h")),
    }
    cube = make_cube((2, 3, 4, 5)).assign_coords(coords)
    path = save(cube, tmp_path / "cube.zarr", zarr_format=version)

    skysift.scan(path, output=tmp_path / "out.zarr")

    with warnings.catch_warnings(action="error"):
        xr.testing.assert_equal(
            xr.open_zarr(tmp_path / "out.zarr").coords.to_dataset(), cube.coords.to_dataset()
        )


def test_lazy_selections_read_the_right_values(tmp_path):
    cube = make_cube()
    opened = skysift.open_cube(save(cube, tmp_path / "cube.zarr", {"y": 6, "x": 7}))
    for picks in (
        {"y": slice(3, 17, 4), "x": 8},
        {"x": slice(None, None, -3), "energy": [2, 0]},
        {"y": slice(4, 4)},
    ):
        xr.testing.assert_equal(opened.isel(picks), cube.isel(picks))
    same_scan(opened.isel(y=slice(3, 9)), cube.isel(y=slice(3, 9)))
    same_scan(opened.assign(model=opened.model * 2), cube.assign(model=cube.model * 2))


def test_stale_consolidated_metadata_is_ignored(tmp_path):
    cube = make_cube()
    path = save(cube, tmp_path / "cube.zarr", zarr_format=2, consolidated=True)
    cube["mask"] = cube.counts > 0
    save(cube[["mask"]], path, mode="a", consolidated=False)
    same_scan(path, cube)


def test_a_long_range_of_cells_is_kept_without_its_values(tmp_path):
    size = 12 * 512**2
    cube = xr.Dataset({"counts": ("cell", np.zeros(size, "u1")), "model": 1.0}, {"cell": pd.RangeIndex(size)})
    result = skysift.scan(cube, output=tmp_path / "out.zarr")
    assert isinstance(result.indexes["cell"], pd.RangeIndex)
    assert_array_equal(xr.open_zarr(tmp_path / "out.zarr").cell, np.arange(size))


def test_a_lazy_reader_never_mixes_two_results(tmp_path):
    old = skysift.scan(make_cube(), output=tmp_path / "out.zarr")
    skysift.scan(make_cube(seed=1), output=tmp_path / "out.zarr", overwrite=True)
    with pytest.raises(skysift.InputError, match="replaced"):
        old.compute()


def test_paths_that_are_no_store_are_named(tmp_path):
    (tmp_path / "a.fits").write_text("x")
    for name, said in [
        ("nowhere.zarr", "does not exist"),
        ("a.fits", "skysift ingest"),
        (".", "not a Zarr store"),
    ]:
        with pytest.raises(skysift.InputError, match=said):
            skysift.open_cube(tmp_path / name)


def test_a_mask_whose_fill_value_is_true_keeps_its_pixels(tmp_path):
    cube, place = make_cube(masked=True)[["counts", "model", "mask"]], tmp_path / "cube.zarr"
    save(cube.drop_vars("mask"), place, zarr_format=2, consolidated=False)
    names = {"_ARRAY_DIMENSIONS": ["y", "x"]}
    zarr.open_group(place).create_array("mask", data=cube["mask"].values, fill_value=True, attributes=names)
    same_scan(place, cube)
    same_scan(xr.open_zarr(place, consolidated=False), cube)


@pytest.mark.parametrize("name", ["a#b", "a?b", "a::b"])
def test_shards_are_read_from_any_folder(name, tmp_path):
    cube = make_cube()
    encoding = {key: {"chunks": (1, 10, 10), "shards": (1, 20, 30)} for key in cube}
    same_scan(save(cube, tmp_path / "cube.zarr", encoding=encoding).rename(tmp_path / name), cube)


def test_a_checksum_at_the_start_of_a_chunk_is_checked_there(tmp_path):
    cube = make_cube()
    encoding = {"counts": {"compressors": [numcodecs.CRC32C(location="start")]}}
    same_scan(save(cube, tmp_path / "cube.zarr", zarr_format=2, encoding=encoding), cube)


def edit(metadata, change):
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | change))


def key_encoding(name, **settings):
    return {"chunk_key_encoding": {"name": name, "configuration": settings}}


@pytest.mark.parametrize(
    ("version", "change", "cause"),
    [
        (2, {"filters": [{"id": "pickle"}]}, "pickled chunks"),
        (2, {"compressor": {"id": "squeeze"}}, "the codec .*squeeze"),
        (2, {"dimension_separator": "_"}, "the separator '_'"),
        (3, {"chunk_grid": {"name": "rectilinear"}}, "a rectilinear grid"),
        (3, {"chunk_grid": {"name": "regular", "configuration": {"origin": [1]}}}, "a grid .* 'origin'"),
        (3, key_encoding("fanout"), "the chunk key encoding 'fanout'"),
        (3, key_encoding("default", suffix=".bin"), "a chunk key encoding .* 'suffix'"),
        (3, key_encoding("default", separator="_"), "the separator '_'"),
        (3, {"storage_transformers": [{"name": "manifest"}]}, "the storage transformer 'manifest'"),
        (3, {"offset": {"must_understand": True}}, "the extension field 'offset'"),
        (3, {"offset": 4}, "the extension field 'offset'"),
        (3, {"codecs": [{"name": "bytes"}, {"name": "squeeze"}]}, "an encoding .*squeeze"),
        (3, {"zarr_format": 4}, "Zarr format 4"),
    ],
)
def test_a_valid_store_that_is_not_read_is_neither_empty_nor_damaged(version, change, cause, tmp_path):
    place = save(make_cube(), tmp_path / "cube.zarr", zarr_format=version)
    edit(place / "counts" / {2: ".zarray", 3: "zarr.json"}[version], change)
    for read in (lambda place: skysift.scan(place).compute(), skysift.verify):
        with pytest.raises(skysift.InputError, match=f"counts has {cause}"):
            read(place)


@pytest.mark.parametrize(("node", "name"), [(".", "its group"), ("residual", "residual")])
def test_an_extension_that_was_added_to_a_store_of_ours_is_refused(node, name, tmp_path):
    skysift.scan(make_cube(), output=tmp_path / "out.zarr")
    edit(tmp_path / "out.zarr" / node / "zarr.json", {"links": {"must_understand": True}})
    for read in (skysift.open_cube, skysift.verify):
        with pytest.raises(skysift.InputError, match=f"{name} has the extension field 'links'"):
            read(tmp_path / "out.zarr")


def test_optional_extensions_and_names_that_stand_alone_are_read(tmp_path):
    place, optional = save(cube := make_cube(), tmp_path / "cube.zarr"), {"must_understand": False}
    edit(place / "zarr.json", {"note": optional})
    edit(place / "counts/zarr.json", {"note": optional, "chunk_key_encoding": "default"})
    same_scan(place, cube)


def test_chunks_in_folders_that_the_metadata_omits_are_refused(tmp_path):
    cube, group = make_cube(), zarr.create_group(place := tmp_path / "cube.zarr", zarr_format=2)
    for name, separator in (("counts", "/"), ("model", ".")):
        keys = {"name": "v2", "separator": separator}
        group.create_array(name, data=cube[name].values, chunk_key_encoding=keys)
    edit(place / "model/.zarray", {"dimension_separator": None})
    same_scan(place, cube)
    edit(place / "counts/.zarray", {"dimension_separator": None})
    with pytest.raises(skysift.InputError, match="counts keeps its chunks in folders"):
        skysift.open_cube(place)


def test_odd_coordinates_are_stored_or_refused_before_any_work(tmp_path):
    cube = make_cube().assign_coords(
        bins=("energy", pd.interval_range(0, 3)),
        met=("energy", [1.0, 2.0, 3.0], {"units": "s since mission start"}),
        x=("x", np.arange(30.0), {"_FillValue": -999.0}),
    )
    stored = skysift.scan(cube, output=tmp_path / "a.zarr")
    for result in (stored, xr.open_zarr(tmp_path / "a.zarr", decode_times=False)):
        assert list(result.bins.values) == ["(0, 1]", "(1, 2]", "(2, 3]"]
        assert (list(result.met.values), list(result.x.values)) == ([1, 2, 3], list(range(30)))
    for name in ("obs id", "S/N"):
        with pytest.raises(skysift.InputError, match=f"named '{name}'. Rename"):
            skysift.scan(cube.rename(met=name), output=tmp_path / "b.zarr")
