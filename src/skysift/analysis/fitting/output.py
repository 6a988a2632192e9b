"""The passes that write a cube with the fitted model."""

from dataclasses import dataclass
from typing import Any

from skysift.analysis.fitting.problem import State
from skysift.blocks.arrays import Usable
from skysift.blocks.passes import Pass, Summary
from skysift.blocks.source import Source
from skysift.formats.copying import copy_passes
from skysift.models.observation import Observation
from skysift.models.rendering import Draw
from skysift.store.arrays import Array


@dataclass(frozen=True, eq=False)
class _Fitted(Draw):
    """Carries the fit's summary into the store."""

    summary: dict[str, Any]

    def describe(self, total: Summary) -> dict[str, Any]:
        return self.summary


def cube_passes(
    observation: Observation, source: Source, state: State, summary: dict[str, Any], counts_type: str | None
) -> list[Pass]:
    """Counts, mask and exposure as they were, the model, and its components for a later fit."""
    arrays = {**observation.variables, **observation.cube.arrays}
    kept: dict[str, Array] = {name: arrays[name] for name in ("counts", "mask", "exposure") if name in arrays}
    kept |= {"mask": Usable([kept["mask"]])} if "mask" in kept else {}
    units = source.units("exposure")
    steps = copy_passes(kept, dict.fromkeys(kept, source.label), units, counts_type)
    parts = [component.name for component in observation.components] != ["model"]
    return [*steps, _Fitted(observation.grid(), observation, state, "float32", parts, summary)]
