"""A toy analysis of two passes that reads across the seam, written against the machinery alone."""

import json
import os
from dataclasses import dataclass

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from samples import make_cube, save

import skysift
from skysift.cube.selection import select
from skysift.engine import progress
from skysift.engine.cube_passes import CubePass
from skysift.engine.plans import MapPlan
from skysift.engine.targets import analysis
from skysift.schema import Variable
from skysift.sky.windows import Edges, with_margin
from skysift.store.reading import StoredArray

REACH = 6
BREAK_AT = []


@dataclass(frozen=True, eq=False)
class Totals(CubePass):
    def compute(self, block, data, out):
        return {"totals": list(data.pixels.totals())}


@dataclass(frozen=True, eq=False)
class Slope(CubePass):
    norm: float

    @property
    def maps(self):
        return {"slope": Variable("float64")}

    def window(self, block):
        return with_margin(block.region, self.grid.sizes, (0, REACH), Edges(wraps=True))

    def compute(self, block, data, out):
        if block.index in BREAK_AT:
            raise RuntimeError("the node went down")
        excess = data.pixels.counts - self.norm * data.pixels.model
        out["slope"][...] = excess[..., 2 * REACH :] - excess[..., : -2 * REACH]
        return {"rising": int((out["slope"] > 0).sum())}


@analysis(version=1)
def slope(cube, output=None, overwrite=False):
    """The excess over the renormalised model some pixels to the right, less that to the left."""
    selected = select(cube)

    def passes(runner):
        counts, model = runner.summary(Totals(selected))["totals"]
        return [Slope(selected, counts / model)]

    return MapPlan(selected, passes)


def expected(cube):
    excess = cube.counts - cube.model.astype(float) * float(
        cube.counts.sum() / cube.model.astype(float).sum()
    )
    return excess.roll(x=-REACH) - excess.roll(x=REACH)


@pytest.fixture
def stored(tmp_path, small_blocks):
    """A cube in chunks narrower than the reach."""
    cube = make_cube((2, 8, 20))
    return cube, save(cube, tmp_path / "cube.zarr", {"energy": 1, "y": 4, "x": 4})


def test_every_target_runs_two_passes_across_the_seam(stored, tmp_path):
    cube, path = stored
    for result in (slope(cube), slope(cube.chunk(x=3)), slope(path), slope(path, tmp_path / "out.zarr")):
        assert_allclose(result.slope, expected(cube), atol=1e-9)
        assert result.skysift.summary() == {"rising": int((expected(cube) > 0).sum())}


def test_a_record_lists_what_its_block_read_on_both_sides_of_the_seam(stored, tmp_path):
    slope(stored[1], tmp_path / "out.zarr")
    (record,) = (tmp_path / "out.zarr" / ".skysift" / "records").glob("Slope*/1.0.0")

    read = json.loads(record.read_bytes()[:-4])["read"]

    assert {key for key in read if key.startswith("counts")} == {f"counts/c/1/0/{x}" for x in (3, 4, 0, 1, 2)}
    assert str(os.stat(stored[1] / "counts/c/1/0/4").st_mtime_ns) in read["counts/c/1/0/4"]


def test_a_broken_run_publishes_nothing_and_resumes(stored, tmp_path):
    cube, path = stored
    BREAK_AT.append((1, 1, 4))
    with pytest.raises(RuntimeError):
        slope(path, tmp_path / "out.zarr")
    BREAK_AT.clear()
    assert not (tmp_path / "out.zarr").exists()

    passes = []
    with progress.watching(lambda state: any(state is seen for seen in passes) or passes.append(state)):
        result = slope(path, tmp_path / "out.zarr")

    assert_allclose(result.slope, expected(cube), atol=1e-9)
    assert passes[0].reused == 20 and passes[1].reused > 0 and passes[1].computed > 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["cube.zarr", "out.zarr"]


def test_results_open_in_xarray_with_their_provenance(stored, tmp_path):
    skysift.scan(stored[1], alpha=0.01, output=tmp_path / "out.zarr")
    attrs = xr.open_zarr(tmp_path / "out.zarr").attrs
    assert (attrs["skysift_format"], attrs["skysift_version"]) == (1, skysift.__version__)
    assert json.loads(attrs["skysift_options"])["alpha"] == 0.01
    assert json.loads(attrs["skysift_input"])["paths"] == [str(stored[1].resolve())]
    assert json.loads(attrs["skysift_summary"])["counts_total"] == np.sum(stored[0].counts)


def test_a_window_decodes_each_of_its_chunks_once(tmp_path, monkeypatch):
    """Pieces from beyond the seam and the poles come back to the same chunks, band after band."""
    cube = save(
        skysift.simulate((3, 90, 180)).compute(), tmp_path / "cube.zarr", {"energy": 1, "y": 45, "x": 45}
    )
    loads, load = [], StoredArray.load
    monkeypatch.setattr(
        StoredArray,
        "load",
        lambda array, index, cache: loads.append((array.name, index)) or load(array, index, cache),
    )

    skysift.detect(cube, radius="2px")

    maps = [chunk for chunk in loads if chunk[0] in ("counts", "model")]
    assert len(maps) == len(set(maps)) == 2 * 3 * 2 * 4
