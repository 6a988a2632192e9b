import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from grids import cube_on, image, make_wcs
from samples import save

import skysift
from skysift.errors import InputError

GRID = "center: '1.5,0', width: '4,1deg', pixel_size: 0.01deg"


@pytest.fixture(autouse=True)
def many_blocks(monkeypatch):
    monkeypatch.setattr("skysift.analysis.mosaic.api._BLOCK_SIDE", 50)


def observe(folder, name, lon, seed=0):
    (folder / "data").mkdir(exist_ok=True)
    counts = np.random.default_rng(seed).poisson(2, (40, 40)).astype("i4")
    header = make_wcs((40, 40), 0.01, (lon, 0.2), angle=30).to_header()
    fits.writeto(folder / f"data/{name}.fits", counts, header, overwrite=True)
    skysift.read_fits(folder / f"data/{name}.fits", output=folder / f"data/{name}.zarr", overwrite=True)


def run(folder, text, **options):
    (folder / "workflow.yaml").write_text(f"output: products\n{text}")
    return skysift.run_workflow(folder / "workflow.yaml", **options)


@pytest.mark.parametrize(
    "text",
    [
        f"steps: [{{run: mosaic, cubes: data/*.zarr, {GRID}}}]",
        f"tiles: data/*.zarr\nsteps: [{{run: mosaic, {GRID}}}]",
        f"tiles: data/*.fits\ningest: {{counts: '{{tile}}'}}\nsteps: [{{run: mosaic, {GRID}}}]",
    ],
)
def test_a_new_pointing_recomputes_only_its_own_sky(text, tmp_path):
    for name, lon in {"b": 0.1, "c": 0.4, "d": 1.2}.items():
        observe(tmp_path, name, lon)
    assert run(tmp_path, text)["steps"]["mosaic"]["computed"] == 16
    assert not run(tmp_path, text)["steps"]["mosaic"]["changed"]

    for name, lon in [("a", 2.75), ("d", 1.25)]:  # one is new and sorts first, and one is reissued
        observe(tmp_path, name, lon, seed=1)
        foreseen = run(tmp_path, text, dry_run=True)["steps"]["mosaic"]
        done = run(tmp_path, text)["steps"]["mosaic"]

        assert foreseen["changed"] and foreseen["computed"] in (None, done["computed"])
        assert 0 < done["computed"] <= 8
        fresh = skysift.mosaic(tmp_path / "data/*.zarr", center="1.5,0", width="4,1deg", pixel_size="0.01deg")
        xr.testing.assert_equal(skysift.open_cube(done["path"]), fresh)
        assert done["summary"] == fresh.skysift.summary()


def test_steps_on_a_mosaic_run_once_and_a_failed_tile_is_left_out(tmp_path):
    for name, lon in {"a": 0.1, "b": 0.4, "c": 0.7}.items():
        observe(tmp_path, name, lon)
    (tmp_path / "data/c.fits").write_text("half-copied")
    steps = "- {name: model, run: background, radius: 9px}\n- {run: mosaic, input: model}"
    steps += "\n- {run: scan, input: mosaic}"
    text = f"tiles: data/*.fits\ningest: {{counts: '{{tile}}'}}\nsteps:\n{steps}"

    summary = run(tmp_path, text)

    assert list(summary["steps"]) == ["mosaic", "scan"] and list(summary["tiles"]["a.fits"]["steps"]) == [
        "cube",
        "model",
    ]
    assert summary["steps"]["mosaic"]["missing_tiles"] == ["c.fits"] and "1 of 3 tiles" in summary["error"]
    assert summary["steps"]["scan"]["summary"]["tested"] > 2000
    with pytest.raises(InputError, match="made once"):
        run(tmp_path, text + "\n- {run: report, input: [scan, model]}")


def test_a_mosaic_may_be_the_cube_or_join_steps(tmp_path):
    for name in "ab":
        observe(tmp_path, name, 0.1)
    ingests = "".join(f"- {{name: {name}, run: ingest, counts: data/{name}.fits}}\n" for name in "ab")
    total = 2 * fits.getdata(tmp_path / "data/a.fits").sum()

    for step, text in [
        ("cube", "mosaic: {cubes: data/*.zarr}"),
        ("mosaic", f"steps:\n{ingests}- {{run: mosaic, input: [a, b]}}"),
    ]:
        assert run(tmp_path, text)["steps"][step]["summary"]["counts_total"] == total


def test_ingest_notices_a_changed_store_or_region_file(tmp_path):
    observe(tmp_path, "a", 0.1)
    text = "ingest: {counts: data/a.zarr, exposure: 'maps.zarr[seconds]', exclude: a.reg, resample: true}"
    for seconds, radius in [(5.0, 3), (7.0, 3), (7.0, 1)]:
        if radius == 3:
            save(cube_on(image((9, 9), 0.5), seconds=seconds), tmp_path / "maps.zarr", mode="w")
        (tmp_path / "a.reg").write_text(f"image;circle(9,9,{radius})")
        cube = skysift.open_cube(run(tmp_path, text)["steps"]["cube"]["path"])
        assert (cube.exposure == seconds).all() and (~cube.mask).sum() == {3: 25, 1: 1}[radius]
