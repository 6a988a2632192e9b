import json
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from workflow.surveys import DETECT, SCAN, SIDE, Survey, assert_same, wcs

import skysift
from skysift.sky.healpix import HealpixGeometry
from skysift.workflow.source_lists import annotated, merged

FROM_FITS = "tiles: data/*\ningest: {counts: '{tile}', model: 'models/{stem}.fits'}"
# Tile b lies 16 pixels west of tile a. Sources by row, at their column in a.
SOURCES = {5: 4, 12: 20, 19: 28, 26: 42}
LISTED = {5: "a", 12: "a", 19: "b", 26: "b"}


@pytest.fixture
def tiled(tmp_path):
    survey = Survey(tmp_path)
    for name, shift in (("a", 0), ("b", 16)):
        counts, grid = np.full((SIDE, SIDE), 2, "i2"), wcs(30 - shift * 0.01)
        for row, column in SOURCES.items():
            if 0 <= column - shift < SIDE:
                counts[row, column - shift] = 60 + row
        survey.image(f"data/{name}.fits", counts, grid)
        survey.image(f"models/{name}.fits", np.full(counts.shape, 2.0), grid)
    survey.describe(SCAN, DETECT, head=FROM_FITS)
    return survey


def listed(steps):
    return {round(row["y"]): row["tile"][0] for row in Table.read(steps["sources"]["path"])}


def test_a_source_in_two_tiles_is_listed_once_from_where_it_lies_deepest(tiled):
    steps = tiled.run()

    assert listed(steps) == LISTED
    assert (steps["sources"]["summary"]["sources"], steps["sources"]["summary"]["duplicates"]) == (4, 2)
    assert tiled.computed() == {"sources": 0}

    (tiled.folder / "data/b.fits").unlink()
    assert tiled.run(dry_run=True)["sources"]["reasons"] == ["input removed: b.fits"]
    steps = tiled.check_against_scratch()
    assert listed(steps) == {5: "a", 12: "a", 19: "a"}
    assert [round(row["y"]) for row in steps["sources"]["went"]] == [26]
    assert steps["sources"]["appeared"] == []


def test_a_bad_tile_sets_the_exit_status_and_stops_no_other(tiled, cli):
    (tiled.folder / "data/a2.fits").write_bytes(b"SIMPLE  =")
    (tiled.folder / "models/a2.fits").write_bytes(b"")

    summary = cli("run", tiled.file, "--json", status=1)

    assert [name for name, tile in summary["tiles"].items() if "error" in tile] == ["a2.fits"]
    assert listed(summary["steps"]) == LISTED
    assert summary["steps"]["sources"]["summary"]["missing_tiles"] == ["a2.fits"]
    assert "1 of 3 tiles failed (a2.fits)" in cli("run", tiled.file, status=1).stderr


def changes(tiled):
    step = skysift.run_workflow(tiled.file)["steps"]["sources"]
    return [sorted(round(row["y"]) for row in step[key]) for key in ("appeared", "went")]


def test_a_failed_tiles_sources_neither_go_nor_appear_again(tiled):
    a, b = (tiled.folder / f"data/{name}.fits" for name in "ab")
    sound = b.read_bytes()
    assert changes(tiled) == [[5, 12, 19, 26], []]

    b.write_bytes(sound[:3000])
    assert changes(tiled) == [[], []]
    with fits.open(a, "update") as hdus:
        hdus[0].data[5, 4] = 2
    assert changes(tiled) == [[], [5]]
    b.write_bytes(sound)
    assert changes(tiled) == [[], []]

    b.write_bytes(sound[:3000])
    assert changes(tiled) == [[], []]
    b.unlink()
    assert changes(tiled) == [[], [26]]


@pytest.mark.parametrize(
    ("output", "left"),
    [("products", "products/_tiles/b.fits"), ("out/{tile}", "out/data/b.fits"), ("'{stem}/made'", "b/made")],
)
def test_every_run_names_the_products_of_a_removed_tile(tiled, output, left):
    tiled.describe(head="simulate: {shape: '9,9'}", output="another/workflow")
    tiled.run()
    tiled.describe(DETECT, head=FROM_FITS, output=output)
    assert skysift.run_workflow(tiled.file)["removed_tiles"] == []
    (tiled.folder / "data/b.fits").rename(tiled.folder / "away.fits")

    for dry_run in (True, False, False):
        summary = skysift.run_workflow(tiled.file, dry_run=dry_run)
        assert summary["removed_tiles"] == [str(tiled.folder / left)]
        assert (
            f"1 removed tile are no longer updated, and are in no merged table: {tiled.folder / left}."
            in summary["warnings"][-1]
        )
    assert json.loads(Path(summary["log"]).read_text())["removed_tiles"] == summary["removed_tiles"]

    (tiled.folder / "away.fits").rename(tiled.folder / "data/b.fits")
    assert skysift.run_workflow(tiled.file)["removed_tiles"] == []


def test_a_tile_that_cannot_be_listed_stops_no_other(survey):
    (survey.folder / "loop.zarr").symlink_to("loop.zarr")
    survey.describe(SCAN, head="tiles: '*.zarr'")

    tiles = skysift.run_workflow(survey.file)["tiles"]

    assert {name: "error" in tile for name, tile in tiles.items()} == {"cube.zarr": False, "loop.zarr": True}


def test_zarr_tiles_on_one_cluster_give_what_threads_give(tiled, dask_cluster):
    dask_cluster.start_worker()
    for name in "ab":
        files = {"counts": tiled.folder / f"data/{name}.fits", "model": tiled.folder / f"models/{name}.fits"}
        skysift.read_fits(**files, output=tiled.folder / f"cubes/{name}.zarr")
    tiled.describe(SCAN, DETECT, head="tiles: cubes/*.zarr\ncube: {tile}", output="on-threads/{stem}")
    expected = skysift.run_workflow(tiled.file)
    tiled.describe(SCAN, DETECT, head="tiles: cubes/*.zarr")

    summary = skysift.run_workflow(tiled.file, cluster=dask_cluster.profile)

    assert listed(summary["steps"]) == LISTED
    assert expected["tiles"]["b.zarr"]["steps"]["pixels"]["path"].endswith("on-threads/b/pixels/v000001")
    for name, tile in summary["tiles"].items():
        assert_same(tile["steps"]["pixels"], expected["tiles"][name]["steps"]["pixels"])


def test_healpix_tiles_measure_the_distance_to_their_rim():
    def tile(cells, cell):
        geometry = HealpixGeometry(64, "icrs", cells)
        ra, dec = geometry.lonlat([cell])
        table = Table({"cell": [cell], "ra": ra, "dec": dec, "significance": [9.0]})
        table.meta["summary"] = {"separation": "2px", "tested": len(cells), "expected_false": 0.0}
        return annotated(table, geometry)

    # The last of the first 256 cells is their corner, and the middle of the first 1,024.
    table = merged({"small": tile(range(256), 255), "large": tile(range(1024), 255)})

    assert list(table["tile"]) == ["large"] and 10 < table["edge_distance"][0] < 20
