"""The way from an analysis's arguments to its result."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from skysift.blocks import lazy
from skysift.blocks.arrays import DaskArray
from skysift.blocks.cube import Cube, select
from skysift.blocks.grid import Block
from skysift.blocks.jobs import Job, Summarise
from skysift.blocks.passes import CubePass, Maps, Pass, Summary
from skysift.kernels.pixels import Pixels
from skysift.schema import Variable

_SELECTION = ("bands", "sum_bands", "sum_time")


@dataclass(frozen=True)
class Study:
    """What an analysis works with."""

    cube: Cube
    coords: xr.Dataset
    summarise: Summarise  # runs a pass now, on whichever driver is in use, for its merged summary


def analyse(
    name: str, version: int, arguments: Mapping[str, Any], plan: Callable[[Study], Sequence[Pass]]
) -> xr.Dataset:
    """Run an analysis, given all the arguments of its public function.

    `plan` may run passes for their summaries, and returns those that make the maps.
    """
    source, cube, coords = select(arguments["cube"], *(arguments.get(key) for key in _SELECTION))
    options = {key: value for key, value in arguments.items() if key not in ("cube", "output", "overwrite")}
    if cube.bands is not None:
        options["bands"] = list(cube.bands)
    job = Job(name, version, options, coords, list(cube.arrays.values()), source.origins)
    ready = _summed_by_dask(cube)
    return job.run(
        lambda summarise: plan(Study(ready, coords, summarise)), arguments["output"], arguments["overwrite"]
    )


@dataclass(frozen=True, eq=False)
class _Clean(CubePass):
    @property
    def maps(self) -> Mapping[str, Variable]:
        return dict.fromkeys(("counts", "model"), Variable("float64"))

    def compute(self, block: Block, pixels: Pixels, out: Maps) -> Summary:
        out["counts"][...], model, used = pixels.cleaned()
        out["model"][...] = np.where(used, model, np.nan)
        return {}


def _summed_by_dask(cube: Cube) -> Cube:
    """A task holds all its Dask chunks at once, so a sum of many must be Dask's own tree of sums."""
    dims = [dim for dim in cube.summed if dim not in cube.totalled]
    if not dims or not any(isinstance(leaf, DaskArray) for a in cube.arrays.values() for leaf in a.leaves()):
        return cube
    planes = dataclasses.replace(cube, summed=cube.totalled)
    maps, _ = lazy.maps_of(_Clean(planes.grid(), planes), "sum")
    sums = {name: DaskArray(values.sum(dims, skipna=True, min_count=1)) for name, values in maps.items()}
    return Cube(cube.label, dict(sums))
