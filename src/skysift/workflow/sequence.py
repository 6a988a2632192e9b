"""Run a workflow's steps in order, for its cube or for one tile."""

import contextlib
import functools
import os
from dataclasses import dataclass, field

from skysift.errors import explained
from skysift.store.folder import Folder
from skysift.store.locations import folder_at
from skysift.store.versions import Version, current
from skysift.workflow.calling import Input, call_step
from skysift.workflow.definition import Workflow
from skysift.workflow.places import Tile
from skysift.workflow.steps import CUBE
from skysift.workflow.updating import Make, Outcome, RunSettings, pending, update


@dataclass
class Results:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    versions: dict[str, Version] = field(default_factory=dict)  # of the steps that are up to date
    inputs: dict[str, Input] = field(default_factory=dict)

    @property
    def errors(self) -> dict[str, str]:
        return {name: outcome["error"] for name, outcome in self.outcomes.items() if "error" in outcome}

    def attempt(
        self, name: str, folder: Folder, file: str | None, maker: Make, run_settings: RunSettings
    ) -> None:
        """Update a product. If that fails, its last version stays current, and other steps go on."""
        try:
            self.outcomes[name], version = update(folder, file, maker, run_settings)
        except Exception as error:
            if os.environ.get("SKYSIFT_DEBUG"):
                raise
            self.outcomes[name] = {"error": explained(error)}
            return
        if version is not None:
            self.versions[name] = version
            product = version.folder / file if file else version.folder
            self.inputs[name] = Input(
                product.path, version.facts.get("content"), None if file else folder.path
            )


def run_steps(workflow: Workflow, tile: Tile | None, run_settings: RunSettings) -> Results:
    place, products, results = workflow.place(tile), workflow.products(tile), Results()
    if workflow.cube is not None:
        cube = folder_at(place.path(workflow.cube))
        with contextlib.suppress(OSError):  # which the first step that reads it will report
            cube = current(cube)  # if another workflow makes it, all steps read the same version
        results.inputs[CUBE] = Input(cube.path)
    for step in workflow.steps:
        lacking = [name for name in step.inputs if name not in results.inputs]
        if failed := [name for name in lacking if "changed" not in results.outcomes[name]]:
            results.outcomes[step.name] = {"skipped": f"it needs {', '.join(failed)}"}
        elif lacking:
            results.outcomes[step.name] = pending(lacking)
        else:
            maker = functools.partial(
                call_step, step, place, {name: results.inputs[name] for name in step.inputs}
            )
            results.attempt(step.name, products / step.name, step.file, maker, run_settings)
    return results
