"""Options that name an earlier step in place of a file."""

import numpy as np
import pytest
from astropy.table import Table
from samples import make_cube, save

import skysift
from skysift.errors import InputError

DETECT = "{name: sources, run: detect, psf: 'gaussian:1px'}"
ADD = "{name: better, run: add-sources, table: sources, psf: 'gaussian:1px'}"


def added(step):
    return float(skysift.open_cube(step["path"]).model_sources.sum())


def test_add_sources_follows_the_table_of_an_earlier_step(survey):
    survey.set(np.s_[:, 9:12, 19:22], 40)
    survey.describe(DETECT, ADD, "{name: mock, run: simulate, like: better}")

    assert list(survey.run(dry_run=True)) == ["sources", "better", "mock"]
    for count in (1, 2):
        steps = survey.check_against_scratch()
        found = Table.read(steps["sources"]["path"])
        assert len(found) == count
        assert added(steps["better"]) == added(steps["mock"]) == pytest.approx(found["flux"].sum(), rel=1e-3)
        assert not any(survey.computed().values())
        survey.set(np.s_[:, 21:24, 7:10], 30)


def test_each_tile_reads_its_own_table(tmp_path):
    for name, height in (("a", 100), ("b", 300)):
        cube = make_cube((20, 30), 0)
        cube["counts"][9:12, 9:12] += height
        save(cube, tmp_path / f"{name}.zarr")
    (workflow := tmp_path / "workflow.yaml").write_text(
        f"tiles: '*.zarr'\noutput: products\nsteps: [{DETECT}, {ADD}]"
    )

    assert "error" not in skysift.run_workflow(workflow)
    for name in "ab":
        folder = tmp_path / "products" / "_tiles" / f"{name}.zarr"
        flux = skysift.detect(tmp_path / f"{name}.zarr", psf="gaussian:1px")["flux"].sum()
        assert added({"path": folder / "better"}) == pytest.approx(flux, rel=1e-3)


def test_a_failed_table_skips_the_step_that_names_it(survey):
    survey.describe("{name: sources, run: detect, psf: 'gaussian:1deg'}", ADD)  # the cube has no sky

    assert skysift.run_workflow(survey.file)["steps"]["better"] == {"skipped": "it needs sources"}


def test_a_step_that_makes_no_table_is_refused(survey):
    survey.describe("{name: sources, run: scan}", ADD)

    with pytest.raises(InputError, match="'sources' makes no table"):
        survey.run()
