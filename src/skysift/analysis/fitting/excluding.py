"""Keep pixels out of a fit."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from skysift.analysis.exclusions import exclusion_map
from skysift.blocks.source import Source
from skysift.errors import InputError
from skysift.models.observation import Observation


def without(
    observation: Observation, exclusions: Sequence[Any], source: Source, ordering: str | None
) -> Observation:
    """The observation with these pixels masked too."""

    cube, maps = observation.cube, []
    for exclusion in exclusions:
        array = exclusion_map(exclusion, source, ordering)
        if summed := set(array.dims) - set(cube.sizes):
            raise InputError(
                f"An exclusion differs along {summed.pop()}, which is summed. Give a single map."
            )
        maps.append(cube.on_bands(array))
    return dataclasses.replace(observation, cube=cube.without(maps))
