"""A job turns passes into a result: lazily, or stored with its provenance, resumed and published whole."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from skysift.blocks import lazy, summaries
from skysift.blocks.drivers import STAGES, Driver, StoredDriver
from skysift.blocks.memory import TooLargeError
from skysift.blocks.passes import Pass, Summary
from skysift.blocks.source import Source
from skysift.blocks.stored import BEGUN
from skysift.errors import InputError, SkysiftError
from skysift.options import PathLike
from skysift.store import writing
from skysift.store.arrays import Array
from skysift.store.checksum import digest
from skysift.store.coords import coords_digest, json_attrs
from skysift.store.folder import Folder, without_credentials
from skysift.store.manifest import FORMAT, RECORDS
from skysift.store.publishing import Destination
from skysift.version import __version__

Summarise = Callable[[Pass], Summary]
Plan = Callable[[Driver], Sequence[Pass]]
"""Runs any passes that must come first, and returns those that make the maps."""


@dataclass(frozen=True)
class Job:
    name: str
    version: int  # of the algorithm: raise it when results change, so that no old block is reused
    options: Mapping[str, Any]
    coords: xr.Dataset
    inputs: Iterable[Array] = ()
    origins: Sequence[Folder] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def run(self, plan: Plan, output: PathLike | None, overwrite: bool) -> xr.Dataset:
        if output is None:
            return self._lazily(plan)
        destination = Destination(Folder.at(output), [*self.origins, *self._locations()])
        with destination.claimed():
            identity = self._identity()
            recipe = digest(self.name, self.version, self._options(), identity, coords_digest(self.coords))
            if not destination.is_done(recipe, overwrite):
                try:
                    self._fill(destination.work(recipe), plan, recipe, identity)
                except SkysiftError as error:
                    # Mended input has another recipe, so work on bad input is of no use.
                    is_bad = isinstance(error, InputError) and not isinstance(error, TooLargeError)
                    if is_bad or not (destination.work(recipe) / RECORDS).names():
                        destination.tidy(recipe)
                    raise
                destination.publish(recipe)
            destination.tidy()
            return Source.of(destination.folder.path).dataset()

    def _lazily(self, plan: Plan) -> xr.Dataset:
        results = [lazy.maps_of(step, self.name) for step in plan(Driver(self.name))]
        variables = {name: variable for maps, _ in results for name, variable in maps.items()}
        result = xr.Dataset(variables, self.coords.coords, self._attrs())
        summaries.attach(result, [summary for _, summary in results])
        return result

    def _fill(self, work: Folder, plan: Plan, recipe: str, identity: list[str | None]) -> None:
        driver = StoredDriver(self.name, work)
        steps = plan(driver)
        summary: Summary = {}
        sizes: dict[str, int] = {}
        variables = {}
        for step in steps:
            summary |= step.describe(driver.write(step))
            sizes |= step.grid.sizes
            for name, variable in step.maps.items():
                variables[name] = writing.describe_variable(
                    variable, step.grid.sizes, step.grid.block_shape, self.coords.variables
                )
        for leaf, before in zip(self._leaves(), identity, strict=True):
            if leaf.location is not None and leaf.identity() != before:
                raise InputError(f"{leaf.location} changed while it was being read. Run the command again.")
        provenance = {"paths": list(dict.fromkeys(map(str, self._locations()))), "identity": digest(identity)}
        attrs = self._attrs() | {"skysift_input": json.dumps(provenance)} | summaries.as_attrs(summary, sizes)
        (work / STAGES).clear()
        writing.finish(work, recipe, variables, self.coords, attrs)
        work.remove(BEGUN)

    def _leaves(self) -> list[Array]:
        return list(dict.fromkeys(leaf for array in self.inputs for leaf in array.leaves()))

    def _locations(self) -> list[Folder]:
        return [leaf.location for leaf in self._leaves() if leaf.location is not None]

    def _identity(self) -> list[str | None]:
        return [leaf.identity() for leaf in self._leaves()]

    def _options(self) -> str:
        def shown(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(shown, value))
            return without_credentials(value) if isinstance(value, str) else value

        return json.dumps({name: shown(value) for name, value in json_attrs(self.options).items()})

    def _attrs(self) -> dict[str, Any]:
        # Text and numbers only, so that a user can also save a result as netCDF.
        return {
            **self.attrs,
            "skysift_format": FORMAT,
            "skysift_version": __version__,
            "skysift_command": self.name,
            "skysift_options": self._options(),
        }
