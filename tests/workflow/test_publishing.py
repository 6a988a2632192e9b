import errno
import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from workflow.surveys import DETECT, SCAN

import skysift
from skysift.engine import progress
from skysift.store.locations import folder_at


def test_readers_see_one_whole_version_until_it_is_pruned(survey, place):
    survey.describe(SCAN, DETECT, head="cube: cube.zarr\nkeep: 2", output=f"{place}/out")
    survey.set((0, 0, 0), 20), survey.set((1, 31, 31), 20)
    first = survey.run()["pixels"]["path"]
    readers = [xr.open_zarr(first), skysift.open_cube(f"{place}/out/pixels")]

    def corners(maps):
        return [float(maps.residual[0, 0, 0]), float(maps.residual[1, 31, 31])]

    survey.set((0, 0, 0), 30), survey.set((1, 31, 31), 30)
    meanwhile = []

    def look(state):
        if state.title == "scan" and state.computed + state.reused in (2, state.total):
            meanwhile.append(corners(skysift.open_cube(f"{place}/out/pixels")))

    with progress.watching(look):
        step = survey.run()["pixels"]

    assert (step["computed"], step["reused"]) == (2, 30)
    assert meanwhile == [[18, 18]] * 2
    assert [corners(reader) for reader in readers] == [[18, 18]] * 2
    assert (
        corners(skysift.open_cube(f"{place}/out/pixels")) == corners(xr.open_zarr(step["path"])) == [28, 28]
    )
    assert survey.computed() == {"pixels": 0, "sources": 0}

    survey.set((0, 0, 0), 40)
    assert skysift.verify(survey.run()["pixels"]["path"])["ok"]
    assert [n for n in folder_at(f"{place}/out/pixels").names() if n[0] != "."] == ["v000002", "v000003"]
    with pytest.raises(skysift.InputError, match="replaced or removed"):
        corners(readers[1])


def test_versions_are_read_only_and_share_their_unchanged_chunks(survey):
    survey.describe(SCAN)
    old = Path(survey.run()["pixels"]["path"])
    survey.set((0, 0, 0), 30)
    new = Path(survey.run()["pixels"]["path"])

    chunks = [file.relative_to(new) for file in new.glob("[rs]*/c/*/*/*")]
    assert len(chunks) == 64
    own = {str(key) for key in chunks if not (old / key).samefile(new / key)}
    assert own == {"residual/c/0/0/0", "signed_logp/c/0/0/0"}
    assert not any(path.stat().st_mode & 0o222 for path in [new, *new.rglob("*")])


def test_a_file_system_without_hard_links_gets_copies(survey, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    survey.week(1), survey.week(2)
    survey.describe(SCAN, head="ingest: {counts: counts_*.fits, model: model_*.fits, stack: time}")
    survey.run()
    survey.week(2, seed=1)

    assert survey.check_against_scratch()["pixels"]["reused"] == 1


def test_a_second_run_is_refused_while_the_first_goes_on(survey, cli):
    survey.describe(SCAN)
    refusals = []

    def overlap(state):
        if not refusals:
            refusals.append(cli("run", survey.file, status=1).stderr)

    with progress.watching(overlap):
        assert survey.computed() == {"pixels": 32}

    assert f"Another run (process {os.getpid()}" in refusals[0]


def test_a_folder_that_no_workflow_made_is_left_alone(survey):
    survey.describe(SCAN, DETECT)
    (survey.products / "pixels/v000001").mkdir(parents=True)
    (mine := survey.products / "pixels/v000001/notes.txt").write_text("mine")

    summary = skysift.run_workflow(survey.file)

    assert "no workflow made it" in summary["error"] and mine.read_text() == "mine"
    assert summary["steps"]["sources"]["computed"] > 0
    with pytest.raises(skysift.InputError, match=r"holds the file sources\.ecsv"):
        skysift.open_cube(survey.products / "sources")


def test_bad_values_fail_the_command_and_the_last_version_stays(survey, cli):
    survey.describe(SCAN)
    before = skysift.open_cube(survey.run()["pixels"]["path"]).residual.values
    survey.set((1, 2, 3), -5)

    summary = cli("run", survey.file, "--json", status=1)

    assert "-5" in summary["steps"]["pixels"]["error"]
    np.testing.assert_array_equal(skysift.open_cube(survey.products / "pixels").residual, before)
