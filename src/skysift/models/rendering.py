"""Draw components as maps of expected counts."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from skysift.config.options import items, whole
from skysift.cube.arrays import MemoryArray
from skysift.cube.contents import Contents
from skysift.engine import lazy
from skysift.engine.grid import Block, Grid
from skysift.engine.passes import BlockOutput, Pass, Summary
from skysift.errors import OptionError
from skysift.models.component import ComponentBase, Values
from skysift.models.observation import Observation, observe
from skysift.models.terms import terms
from skysift.schema import COMPONENT, VARIABLES, Variable
from skysift.sky.marker import marked_dataset
from skysift.store.arrays import Array, Cache


@dataclass(frozen=True, eq=False)
class ModelPass(Pass):
    """A pass over the components of an observation, at some values."""

    grid: Grid
    observation: Observation
    values: Mapping[str, Values]

    nanoseconds = 30.0

    @property
    def working_bytes(self) -> int:
        """A convolution holds a whole block's derivatives, and their transforms."""
        return 16 + 8 * len(self.observation.variables) + 600 * (self.observation.frame.psf is not None)

    @property
    def arrays(self) -> Iterable[Array]:
        return self.observation.arrays

    def parameters(self) -> dict[str, Any]:
        """The observation is the same throughout a call, and part of its recipe."""
        return {name: value for name, value in super().parameters().items() if name != "observation"}


@dataclass(frozen=True, eq=False)
class Draw(ModelPass):
    dtype: str
    parts: bool  # a map for each component too

    @property
    def maps(self) -> Mapping[str, Variable]:
        names = [COMPONENT + component.name for component in self.observation.components] * self.parts
        return dict.fromkeys(["model", *names], dataclasses.replace(VARIABLES["model"], dtype=self.dtype))

    def run(self, block: Block, cache: Cache, out: BlockOutput) -> Summary:
        for piece in self.observation.pieces(block, cache):
            for term in terms(self.observation.components, piece.at, self.values, {}, piece.counts):
                if self.parts:
                    out[COMPONENT + term.component.name][piece.within] = term.value
            out["model"][piece.within] = term.total
        return {}


def drawn(observation: Observation, coords: xr.Dataset, values: Mapping[str, Values]) -> xr.DataArray:
    """The sum of the components, lazy unless the cube is in memory."""
    maps, _ = lazy.maps_of(Draw(observation.grid(), observation, values, "float64", False), "model")
    return marked_dataset(maps, coords)["model"]


class Component(ComponentBase):
    """One term of the expected counts. To write your own, set `parameters` and define `evaluate`.

    Parameters
    ----------
    name
        Stands before its parameters in a result, as in "sersic.r_eff". By default, the kind in lower case.
    fixed
        The names of parameters that keep their values, or a dict of names and values.
    bounds
        (low, high) by name, with None for the default.
    exposure
        Whether it is multiplied by the cube's exposure, if there is one.
    **values
        Starting values. Built-in components find the others from the data.
    """

    def render(self, like: Any, psf: Any = None) -> Any:
        """The expected counts at the given values, for mocks.

        `like` is a shape (ny, nx), which gives a NumPy array, or a cube, which gives a DataArray.
        """
        return _rendered(self, like, psf)


def _rendered(component: ComponentBase, like: Any, psf: Any) -> Any:
    labelled = isinstance(like, xr.Dataset | xr.DataArray | str | os.PathLike)
    if not labelled:
        try:
            shape = tuple(map(whole(1), items(like)))
            dims = {1: ("x",), 2: ("y", "x"), 3: ("energy", "y", "x")}[len(shape)]
        except (ValueError, KeyError):
            raise OptionError(
                f"Render on a cube, or on a shape such as (128, 128), not {like!r:.80}."
            ) from None
        like = xr.DataArray(np.broadcast_to(np.uint8(0), shape), dims=dims)
    source = Contents.of(like.to_dataset(name="counts") if isinstance(like, xr.DataArray) else like)
    if "counts" not in source.arrays:  # a mock has none yet
        sizes: dict[Any, int] = {
            **source.coords.sizes,
            **source.sizes,
        }
        blank = xr.Variable(tuple(sizes), np.broadcast_to(np.uint8(0), tuple(sizes.values())))
        source = dataclasses.replace(source, arrays={**source.arrays, "counts": MemoryArray(blank)})
    observation, coords = observe(source, [component], psf)
    (applied,) = observation.components
    if missing := [key for key in component.settings if key not in component.given]:
        raise OptionError(f"{component.name} cannot be rendered without values. Give {', '.join(missing)}.")
    model = drawn(observation, coords, {applied.name: applied.given})
    return model if labelled else model.values
