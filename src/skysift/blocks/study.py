"""The way from an analysis's arguments to its result."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from skysift import schema
from skysift.blocks import lazy, revising
from skysift.blocks.arrays import DaskArray
from skysift.blocks.cube import Cube, select
from skysift.blocks.drivers import Driver
from skysift.blocks.grid import Block
from skysift.blocks.jobs import Job
from skysift.blocks.passes import CubePass, Maps, Pass, Summary
from skysift.blocks.source import Source
from skysift.kernels.pixels import Pixels
from skysift.schema import Variable
from skysift.store.arrays import Array


@dataclass(frozen=True)
class Study:
    """What an analysis works with."""

    source: Source
    unsummed: Cube  # the same, but that Dask never takes its sums
    cube: Cube
    coords: xr.Dataset
    driver: Driver  # runs a pass now, for its merged summary; or with `stage`, for its maps


def analyse(
    name: str,
    version: int,
    arguments: Mapping[str, Any],
    plan: Callable[[Study], Sequence[Pass]],
    *,
    inputs: Sequence[Array] = (),
    joint: bool = False,
    template: bool = False,
) -> xr.Dataset:
    """Run an analysis that makes maps, given all the arguments of its public function.

    `plan` may run passes for their summaries, and returns those that make the maps. `inputs` are other
    arrays that they read, `joint` says that they combine the bands, and `template` is as in `select`.
    """
    source, cube, coords = _select(arguments, template)
    options = {key: value for key, value in arguments.items() if key not in ("cube", "output", "overwrite")}
    if cube.bands is not None:
        options["bands"] = list(cube.bands)
    kept = schema.summed_coords(coords, ["energy"]) if joint else coords
    job = Job(name, version, options, kept, [*cube.arrays.values(), *inputs], source.origins)
    return job.run(
        lambda driver: plan(Study(source, cube, summed_by_dask(cube), coords, driver)),
        arguments["output"],
        arguments["overwrite"],
    )


def study_of(name: str, arguments: Mapping[str, Any]) -> Study:
    """The study of an analysis that makes no maps."""
    source, cube, coords = _select(arguments, False)
    revision = revising.active()
    return Study(
        source,
        cube,
        summed_by_dask(cube),
        coords,
        revision.driver(name, coords) if revision else Driver(name),
    )


def _select(arguments: Mapping[str, Any], template: bool) -> tuple[Source, Cube, xr.Dataset]:
    sums = bool(arguments.get("sum_bands")), bool(arguments.get("sum_time"))
    return select(arguments["cube"], arguments.get("bands"), *sums, template=template)


@dataclass(frozen=True, eq=False)
class Clean(CubePass):
    """Checked and summed counts and model, with NaN in the model where masked."""

    @property
    def maps(self) -> Mapping[str, Variable]:
        return dict.fromkeys(("counts", "model"), Variable("float64"))

    def compute(self, block: Block, pixels: Pixels, out: Maps) -> Summary:
        out["counts"][...], model, used = pixels.cleaned()
        out["model"][...] = np.where(used, model, np.nan)
        return {}


def summed_by_dask(cube: Cube) -> Cube:
    """A task holds all its Dask chunks at once, so a sum of many must be Dask's own tree of sums."""
    dims = [dim for dim in cube.summed if dim not in cube.totalled]
    if not dims or not any(isinstance(leaf, DaskArray) for a in cube.arrays.values() for leaf in a.leaves()):
        return cube
    planes = dataclasses.replace(cube, summed=cube.totalled)
    maps, _ = lazy.maps_of(Clean(planes.grid(), planes), "sum")
    sums = {name: DaskArray(values.sum(dims, skipna=True, min_count=1)) for name, values in maps.items()}
    return Cube(cube.label, dict(sums))
