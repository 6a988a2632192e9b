"""The passes that write a cube with the fitted model."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from skysift.analysis.fitting.problem import State
from skysift.blocks.passes import Pass, Summary
from skysift.blocks.source import Source
from skysift.formats.copying import Copy, copy_grid
from skysift.formats.derived import Usable
from skysift.models.observation import Observation
from skysift.models.rendering import Draw
from skysift.schema import VARIABLES


@dataclass(frozen=True, eq=False)
class _Fitted(Draw):
    """Carries the fit's summary into the store."""

    summary: dict[str, Any]

    def describe(self, total: Summary) -> dict[str, Any]:
        return self.summary


def cube_passes(
    observation: Observation, source: Source, state: State, summary: dict[str, Any], counts_type: str
) -> list[Pass]:
    """Counts, mask and exposure as they were, the model, and its components for a later fit."""
    arrays = {**observation.variables, **observation.cube.arrays}
    limits = [arrays[name] for name in ("mask", "exposure") if name in arrays]
    steps: list[Pass] = []
    for name in (name for name in ("counts", "mask", "exposure") if name in arrays):
        array = Usable([arrays[name]]) if name == "mask" else arrays[name]
        dtype = {"counts": counts_type, "mask": "bool"}.get(name) or np.result_type(
            array.dtype, np.float32
        ).name
        attrs = {**VARIABLES[name].attrs, **source.variable_attrs.get(name, {})}
        variable = dataclasses.replace(VARIABLES[name], dtype=dtype, attrs=attrs)
        use = Usable(limits) if limits and name == "counts" else None
        steps.append(Copy(copy_grid(array, together=False), name, source.label, variable, array, use))
    parts = [component.name for component in observation.components] != ["model"]
    return [*steps, _Fitted(observation.grid(), observation, state, "float32", parts, summary)]
