"""A job turns passes into a result: lazily, or stored with its provenance, resumed and published whole."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from skysift.blocks import lazy, revising, summaries
from skysift.blocks.drivers import STAGES, Driver, Forecast, Foreseen, StoredDriver
from skysift.blocks.memory import TooLargeError
from skysift.blocks.passes import Pass, Summary
from skysift.blocks.source import Source
from skysift.blocks.stored import BEGUN
from skysift.errors import InputError, SkysiftError
from skysift.options import PathLike
from skysift.sky.marker import marked_attrs, marked_coords, marked_dataset
from skysift.store import writing
from skysift.store.arrays import Array
from skysift.store.checksum import digest
from skysift.store.coords import check_names, coords_digest, json_attrs
from skysift.store.folder import Folder, without_credentials
from skysift.store.locations import folder_at
from skysift.store.manifest import FORMAT, RECORDS
from skysift.store.publishing import Destination
from skysift.store.reading import StoredArray
from skysift.store.versions import discard
from skysift.version import __version__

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
        check_names(self.coords)
        if (revision := revising.active()) is not None:
            return self._revise(plan, revision)
        destination = Destination(folder_at(output), [*self.origins, *self._locations()])
        with destination.claimed():
            identity = self._identity()
            recipe = digest(self.name, self.version, self._options(), identity, coords_digest(self.coords))
            if not destination.is_done(recipe, overwrite):
                work = destination.work(recipe)
                try:
                    self._fill(StoredDriver(self.name, work), work, plan, recipe, identity)
                except SkysiftError as error:
                    if _is_bad_input(error) or not (work / RECORDS).names():
                        destination.tidy(recipe)
                    raise
                destination.publish(recipe)
            destination.tidy()
            return Source.of(destination.folder.path).dataset()

    def _revise(self, plan: Plan, revision: revising.Revision) -> xr.Dataset:
        """Fill the draft of a product's next version, unless the last will do. The workflow publishes it."""
        Destination(revision.shelf.folder, [*self.origins, *self._locations()])  # which refuses an overlap
        identity = self._identity()
        inputs = named_inputs(self._leaves(), identity)
        rest = digest(identity, coords_digest(self.coords), self._attrs() | {"skysift_version": None})
        if not revision.is_needed(f"{self.name} {self.version}", json.loads(self._options()), inputs, rest):
            assert revision.previous is not None
            return Source.of(revision.previous.folder.path).dataset()
        driver = revision.driver(self.name, self.coords)
        if isinstance(driver, Forecast):
            for step in plan(driver):
                driver.write(step)
            raise Foreseen
        assert isinstance(driver, StoredDriver) and revision.draft is not None
        try:
            self._fill(driver, revision.draft, plan, revision.facts["recipe"], identity)
        except SkysiftError as error:
            if _is_bad_input(error):
                discard(revision.draft)
                revision.draft = None
            raise
        return Source.of(revision.draft.path).dataset()

    def _lazily(self, plan: Plan) -> xr.Dataset:
        results = [lazy.maps_of(step, self.name) for step in plan(Driver(self.name))]
        variables = {name: variable for maps, _ in results for name, variable in maps.items()}
        result = marked_dataset(variables, self.coords, self._attrs())
        summaries.attach(result, [summary for _, summary in results])
        return result

    def _fill(self, driver: StoredDriver, work: Folder, plan: Plan, recipe: str, identity: list[str]) -> None:
        steps = plan(driver)
        summary: Summary = {}
        sizes: dict[str, int] = {}
        variables = {}
        for step in steps:
            summary |= step.describe(driver.write(step))
            sizes |= step.grid.sizes
            for name, variable in step.maps.items():
                marked = marked_attrs(variable.attrs, step.grid.dims, self.coords)
                variables[name] = writing.describe_variable(
                    dataclasses.replace(variable, attrs=marked),
                    step.grid.sizes,
                    step.grid.block_shape,
                    self.coords.variables,
                )
        for leaf, before in zip(self._leaves(), identity, strict=True):
            if leaf.location is not None and leaf.identity() != before:
                raise InputError(f"{leaf.location} changed while it was being read. Run the command again.")
        provenance = {"paths": list(dict.fromkeys(map(str, self._locations()))), "identity": digest(identity)}
        attrs = self._attrs() | {"skysift_input": json.dumps(provenance)} | summaries.as_attrs(summary, sizes)
        if revising.active() is None:  # a workflow keeps staged maps for its next run
            (work / STAGES).clear()
        writing.finish(work, recipe, variables, marked_coords(self.coords), attrs)
        work.remove(BEGUN)

    def _leaves(self) -> list[Array]:
        return list(dict.fromkeys(leaf for array in self.inputs for leaf in array.leaves()))

    def _locations(self) -> list[Folder]:
        return [leaf.location for leaf in self._leaves() if leaf.location is not None]

    def _identity(self) -> list[str]:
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


def named_inputs(leaves: Sequence[Array], identity: Sequence[str]) -> dict[str, str]:
    """A hash for each input file and stored variable."""
    named: dict[str, list[str]] = {}
    for leaf, state in zip(leaves, identity, strict=True):
        if leaf.location is not None:
            named.setdefault(leaf.label if isinstance(leaf, StoredArray) else str(leaf.location), []).append(
                state
            )
    return {name: digest(states) for name, states in named.items()}


def _is_bad_input(error: SkysiftError) -> bool:
    """Mended input has another recipe, so work on bad input is of no use."""
    return isinstance(error, InputError) and not isinstance(error, TooLargeError)
