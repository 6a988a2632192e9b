"""A cube as components see it: chosen bands and sums, the variables that they read, and the PSF."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from skysift import schema
from skysift.cube.arrays import Derived, MemoryArray, Sum, broadcast_sizes
from skysift.cube.contents import Contents, missing_variable
from skysift.cube.selection import Cube, select
from skysift.engine.grid import Block, Grid, fit_grid
from skysift.engine.runners import Runner
from skysift.errors import InputError, OptionError
from skysift.models.component import ComponentBase
from skysift.models.patch import CubeAxes, Patch
from skysift.schema import Region
from skysift.store.arrays import Array, Cache

_INDEX = 2.0  # of the power law that mixes the PSFs of summed bands
_PIECE = 1 << 15  # voxels: with their derivatives, they stay in the processor's cache
_NO_MODEL = MemoryArray(xr.Variable((), np.uint8(0)))


class PatchData(NamedTuple):
    at: Patch
    within: tuple[slice, ...]  # its place in the block
    counts: NDArray[Any]
    use: NDArray[np.bool_] | None


@dataclass(frozen=True)
class Observation:
    cube: Cube  # counts, and perhaps mask and exposure; its model is a placeholder
    variables: dict[str, Array]
    frame: CubeAxes
    components: tuple[ComponentBase, ...]

    @property
    def arrays(self) -> list[Array]:
        own = (array for name, array in self.cube.arrays.items() if name != "model")
        return [*own, *self.variables.values()]

    def without(self, exclusions: Sequence[Array]) -> "Observation":
        """The same, but masked also where any of these maps is not 0."""
        for array in exclusions:
            if summed := set(array.dims) - set(self.cube.sizes):
                raise InputError(
                    f"An exclusion differs along {summed.pop()}, which is summed. Give a single map."
                )
        return dataclasses.replace(self, cube=self.cube.without(list(map(self.cube.on_bands, exclusions))))

    def grid(self) -> Grid:
        psf = self.frame.psf
        least = {} if psf is None else dict(zip(self.frame.pixels, 2 * np.array(psf.shape[1:]), strict=False))
        linear = all(component.is_linear for component in self.components)
        least = {dim: int(side) for dim, side in least.items()}
        return fit_grid(self.frame.sizes, self.arrays, least, 1 << (21 if linear else 18))

    def pieces(self, block: Block, cache: Cache) -> Iterator[PatchData]:
        """A block in small parts, each of one band if anything differs between bands."""
        counts, _, use = self.cube.pixels(block.region, cache)
        dims, psf = tuple(block.region), self.frame.psf
        variables = {name: array.aligned(block.region, dims, cache) for name, array in self.variables.items()}
        banded = any(component.per_band for component in self.components)
        steps = dict(zip(dims, block.shape, strict=True))
        if banded or (psf is not None and len(psf) > 1):
            steps["energy"] = 1
        for dim in dims:
            if psf is None or dim not in self.frame.pixels:  # a convolution would repeat its margin
                steps[dim] = -(-steps[dim] // -(-math.prod(steps.values()) // _PIECE))
        spans = zip(block.shape, steps.values(), strict=True)
        cuts = ([slice(i, min(i + step, size)) for i in range(0, size, step)] for size, step in spans)
        for within in itertools.product(*cuts):
            places = zip(block.region.items(), within, strict=True)
            region = {
                dim: slice(own.start + part.start, own.start + part.stop) for (dim, own), part in places
            }
            at = Patch(
                self.frame, region, {name: _part(values, within) for name, values in variables.items()}
            )
            yield PatchData(at, within, counts[within], None if use is None else use[within])


def observe(
    source: Contents, components: Sequence[ComponentBase], psf: Any = None, **selection: Any
) -> tuple[Observation, xr.Dataset]:
    """Check that the components suit the cube. Also gives the coordinates that the selection leaves."""
    if "counts" not in source.arrays:
        raise missing_variable(source, "counts")
    reads = {name: _variable(source, name) for component in components for name in component.reads}
    templates = {c.reads[0]: reads[c.reads[0]] for c in components if c.is_template}
    schema.check_components(source.label, {name: array.dims for name, array in templates.items()})
    model = Sum(list(templates.values())) if templates else source.arrays["counts"]
    kept: dict[str, Array] = {
        name: source.arrays[name] for name in ("counts", "mask", "exposure") if name in source.arrays
    }
    cube = select(dataclasses.replace(source, arrays={**kept, "model": model}), **selection)
    coords = cube.coords
    if not cube.sizes:
        raise InputError(f"{source.label}: the counts are a single number. Keep a dimension to fit along.")

    if "exposure" in kept and any(component.exposure for component in components):
        reads["exposure"] = kept["exposure"]
    variables = {name: cube.on_bands(array) for name, array in reads.items()}
    arrays = {**cube.arrays, "model": _NO_MODEL}
    if cube.summed:
        for name, array in variables.items():
            if name in templates or set(array.dims) & set(cube.summed):
                alike = _Unless(array, cube.arrays["model"])  # every sum must be over the same planes
                variables[name] = _Summed(
                    dataclasses.replace(cube, arrays={**arrays, "model": alike}), "model"
                )
        arrays = {"counts": _Summed(cube, "counts"), "model": _NO_MODEL}

    frame = CubeAxes.of(cube.sizes, coords, cube.bands if "energy" in cube.sizes else None)
    if psf is not None:
        from skysift.models.spectra import band_psf, cube_psf  # astropy is slow to load

        if not any(component.convolved or component.on_image for component in components):
            raise OptionError(
                "No component uses the PSF: templates are expected counts already. Add a source, such as a "
                "Sérsic profile, or drop `psf`."
            )
        for component in components:
            ComponentBase.on(component, frame)
        spread = band_psf(cube, cube_psf(cube, psf, _INDEX), Runner("psf"))
        frame = frame.with_psf(spread.as_images(cube.geometry))
    applied = tuple(component.on(frame) for component in components)
    return Observation(Cube(cube.label, arrays, cube.bands), variables, frame, applied), coords


def _variable(source: Contents, name: str) -> Array:
    if name == "model" and name not in source.arrays and (model := source.model()):
        for part in source.components:
            _variable(source, part)  # which refuses one on another grid
        return model
    if name not in source.arrays:
        raise InputError(
            f"{source.label} has no variable '{name}' (it has {', '.join(source.arrays)}). Name a template "
            "that it has, or add one with `skysift ingest --model [NAME=]SRC`."
        )
    array = source.arrays[name]
    schema.check_variable(source.label, name, array.sizes, array.dtype, source.arrays["counts"].sizes)
    return array


def _part(values: NDArray[Any], within: tuple[slice, ...]) -> NDArray[Any]:
    return values[
        tuple(part if size > 1 else slice(None) for part, size in zip(within, values.shape, strict=True))
    ]


class _Unless(Derived):
    """An array, masked where another is."""

    def __init__(self, array: Array, other: Array) -> None:
        super().__init__([array, other], broadcast_sizes([array, other]), np.dtype(np.float64))

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        values, other = (array.aligned(region, self.dims, cache) for array in self.inputs)
        return np.where(other == other, values, np.nan)


class _Summed(Derived):
    """The counts or the model of a cube whose bands or epochs are summed; NaN where masked."""

    def __init__(self, cube: Cube, name: str) -> None:
        super().__init__(list(cube.arrays.values()), cube.sizes, np.dtype(np.float64))
        self._cube, self._name = cube, name

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        own = dict(zip(self.dims, self.slices(region), strict=True))
        with self._cube.refusing(own):
            counts, model, used = self._cube.pixels(own, cache).cleaned()
        return np.where(used, counts if self._name == "counts" else model, np.nan)
