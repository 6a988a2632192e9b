from astropy.table import Table
from samples import make_cube, save

import skysift

TOTALS = """
from dataclasses import dataclass

from skysift.extend import CubeArgument, CubePass, Overwrite, TableOutput, TablePlan, Variable
from skysift.extend import analysis, select


@dataclass(frozen=True, eq=False)
class Totals(CubePass):
    columns = {"total": Variable("float64")}

    def compute(self, block, data, out):
        out.add_rows(total=[data.pixels.totals()[0]])
        return {}


@analysis(version=1)
def totals(cube: CubeArgument, *, output: TableOutput = None, overwrite: Overwrite = False) -> TablePlan:
    selected = select(cube)
    return TablePlan(selected, [Totals(selected)])
"""


def test_tables_without_positions_are_stacked_and_stay_out_of_the_report(tmp_path):
    cubes = {f"{name}.zarr": make_cube((20, 30), seed) for seed, name in enumerate("ab")}
    for name, cube in cubes.items():
        save(cube, tmp_path / name)
    (tmp_path / "own.py").write_text(TOTALS)
    (workflow := tmp_path / "workflow.yaml").write_text(
        "tiles: '*.zarr'\noutput: products\nsteps: [{run: 'own.py:totals'}, {run: report}]"
    )

    foreseen, summary = (skysift.run_workflow(workflow, dry_run=dry_run) for dry_run in (True, False))

    assert "error" not in summary and list(foreseen["steps"]) == list(summary["steps"]) == ["totals"]
    rows = Table.read(summary["steps"]["totals"]["path"])
    assert dict(rows["tile", "total"].iterrows()) == {name: cube.counts.sum() for name, cube in cubes.items()}
