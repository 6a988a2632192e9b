"""Totals of a whole cube, of each band and of each epoch, and what they say about the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.blocks.grid import Block
from skysift.blocks.passes import Summary
from skysift.blocks.study import Study
from skysift.schema import LEADING, PLURAL, SINGULAR
from skysift.wording import first_few

GROSS_RATIO = 1.5


@dataclass(frozen=True)
class Planes:
    """Sorts the tallies of a block's planes, one for each epoch and band, into a summary."""

    voxels: int
    labels: dict[str, list[dict[str, Any]]]  # for each leading dimension, what to say of each position

    @staticmethod
    def of(study: Study) -> "Planes":
        sizes = study.cube.sizes
        labels: dict[str, list[dict[str, Any]]] = {}
        for dim in (dim for dim in LEADING if dim in sizes):
            numbers = study.cube.bands if dim == "energy" and study.cube.bands else range(sizes[dim])
            labels[dim] = [{SINGULAR[dim]: number} for number in numbers]
            edges = [name for name in (f"{dim}_min", f"{dim}_max") if name in study.coords]
            for name in edges or [dim]:
                if (variable := study.coords.variables.get(name)) is not None and variable.dims == (dim,):
                    units = (
                        {f"{dim}_units": str(variable.attrs["units"])} if "units" in variable.attrs else {}
                    )
                    for label, value in zip(labels[dim], variable.values, strict=True):
                        label |= {name: _plain(value), **units}
        return Planes(math.prod(sizes.values()), labels)

    def shape(self, block: Block) -> tuple[int, ...]:
        return block.shape[: len(self.labels)]

    def tally(self, block: Block, rows: NDArray[Any]) -> Summary:
        """`rows` has one row of numbers for each plane of the block."""
        summary: Summary = {"all": rows.sum(axis=0).tolist()}
        by_plane = rows.reshape(*self.shape(block), -1)
        for axis, dim in enumerate(self.labels):
            sums = by_plane.sum(axis=tuple(other for other in range(len(self.labels)) if other != axis))
            summary[dim] = {str(i): row for i, row in enumerate(sums.tolist(), block.region[dim].start)}
        return summary

    def describe(self, total: Summary, row: Callable[[int, list[float]], dict[str, Any]]) -> dict[str, Any]:
        """`row` names the numbers of a row, given how many voxels it covers."""
        described = row(self.voxels, total["all"])
        for dim in reversed(LEADING):
            labels = self.labels.get(dim, [])
            rows = (
                label | row(self.voxels // len(labels), total[dim][str(i)]) for i, label in enumerate(labels)
            )
            described[PLURAL[dim]] = list(rows)
        return described


def totals_warnings(summary: dict[str, Any]) -> list[str]:
    """At low counts a model hundreds of times too high rejects no pixel, but its total gives it away."""
    if not summary["tested"]:
        return ["Every pixel is masked, so nothing was tested. Check the sense of the mask, and the grids."]
    advice = "Pixel tests can miss that. Check the model's units, exposure and normalisation."
    if _differ(summary):
        totals = f"{summary['counts_total']:,} counts against {summary['model_total']:,.6g} in the model"
        return [f"The totals differ grossly: {totals}. {advice}"]
    found = []
    for dim, name in SINGULAR.items():
        if numbers := [str(row[name]) for row in summary.get(PLURAL[dim], ()) if _differ(row)]:
            listed = first_few(numbers, 12)
            found.append(f"The totals of counts and model differ grossly in {name} {listed}. {advice}")
    return found


def _differ(row: dict[str, Any]) -> bool:
    low, high = sorted((row["counts_total"], row["model_total"]))
    return high > GROSS_RATIO * low and high - low > 6 * math.sqrt(high)


def _plain(value: Any) -> Any:
    if isinstance(value, np.number) and not isinstance(value, np.timedelta64):
        return value.item() if np.isfinite(value) else None
    return str(value)
