"""A cube as a pass sees it: chosen bands, one mask, and sums already taken."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from skysift import schema
from skysift.blocks.arrays import Broadcast, Constant, Usable, is_set, on_bands
from skysift.blocks.grid import MOST_VOXELS, Grid, fit_grid
from skysift.blocks.source import CubeLike, Source, check_structure, missing_variable
from skysift.blocks.windows import Window
from skysift.kernels.pixels import BadPixel, Pixels
from skysift.store.arrays import Array, Cache, Region, extent, place_in

# Which voxels each variable leaves in use.
GATES: dict[str, Callable[[NDArray[Any]], Any]] = {
    "mask": is_set,
    "exposure": lambda values: values > 0,
}


@dataclass(frozen=True)
class Cube:
    """Light enough to send with every task: the coordinates are kept apart."""

    label: str
    arrays: dict[str, Array]  # counts, model, and perhaps mask and exposure
    bands: tuple[int, ...] | None = None  # their numbers in the input
    summed: tuple[str, ...] = ()

    @property
    def all_sizes(self) -> dict[str, int]:
        sizes = self.arrays["counts"].sizes
        return {dim: sizes[dim] for dim in schema.in_order(sizes)}

    @property
    def sizes(self) -> dict[str, int]:
        return {dim: size for dim, size in self.all_sizes.items() if dim not in self.summed}

    @property
    def totalled(self) -> tuple[str, ...]:
        """The summed dimensions over which the model is a total already."""
        return tuple(dim for dim in self.summed if dim not in self.arrays["model"].dims)

    def grid(self, least: Mapping[str, int] | None = None, most: int = MOST_VOXELS) -> Grid:
        # Blocks of a sum cannot share cached chunks, so cutting a chunk means decoding it again.
        chunked = self.summed and any(array.chunks for array in self.arrays.values())
        return fit_grid(self.sizes, self.arrays.values(), least, 3 * most if chunked else most)

    def on_bands(self, array: Array) -> Array:
        """An array of the input, on the bands that were chosen."""
        return on_bands(array, self.bands)

    def without(self, exclusions: Sequence[Array]) -> "Cube":
        """The same, but masked also where any of these is not 0."""
        masks = [self.arrays["mask"]] if "mask" in self.arrays else []
        mask = {"mask": Usable(masks, exclusions)} if exclusions else {}
        return dataclasses.replace(self, arrays={**self.arrays, **mask})

    def pixels(self, region: Region, cache: Cache) -> Pixels:
        """A region's pixels. A kernel checks them as it loads them, so use them under `refusing`."""
        dims = tuple(dim for dim in self.summed if dim not in self.totalled)
        if not dims:
            return self._unsummed(region, cache)
        shape = [region[dim].stop - region[dim].start for dim in self.sizes]
        counts, model, used = np.zeros(shape), np.zeros(shape), np.zeros(shape, np.bool_)
        for slab in self._slabs(region, dims):
            with self.refusing(slab):
                self._unsummed(slab, cache).add_to(counts, model, used)
        return Pixels(counts, model, used)

    def window(self, window: Window, cache: Cache) -> Pixels:
        """Checked float64 pixels, with counts and model 0 where masked or outside."""
        out = Pixels(np.zeros(window.shape), np.zeros(window.shape), np.zeros(window.shape, np.bool_))
        for piece in window.pieces:
            region = {dim: piece.source[dim] for dim in self.sizes}
            with self.refusing(region):
                self.pixels(region, cache).place(out, piece.target)
        return out

    @contextlib.contextmanager
    def refusing(self, region: Region) -> Iterator[None]:
        """Report a bad pixel of this region by its place in the input."""
        try:
            yield
        except BadPixel as bad:
            found = place_in(region, bad.index)
            if self.bands and "energy" in found:
                found["energy"] = self.bands[found["energy"]]
            place = {dim: found[dim] for dim in self.arrays[bad.variable].dims if dim in found}
            raise schema.bad_value(self.label, bad.variable, place, bad.value) from None

    def _unsummed(self, region: Region, cache: Cache) -> Pixels:
        model = self._read("model", region, cache)
        if not self.totalled:
            return Pixels(self._read("counts", region, cache), model, self._use(region, cache))
        # A total cannot be shared out, so a pixel that is masked in any plane is masked in the sum.
        total, complete = np.zeros(model.shape), np.ones(model.shape, np.bool_)
        for slab in self._slabs(region, self.totalled):
            counts = self._read("counts", slab, cache)
            with self.refusing(slab):
                use = self._use(slab, cache)
                use = np.broadcast_to(model == model, counts.shape) & (True if use is None else use)
                counts, _, used = Pixels(counts, np.zeros(counts.shape, np.uint8), use).cleaned()
            total += counts.reshape(-1, *model.shape).sum(axis=0)
            complete &= used.reshape(-1, *model.shape).all(axis=0)
        return Pixels(total, model, complete)

    def _slabs(self, region: Region, dims: tuple[str, ...]) -> Iterator[Region]:
        """A region extended over `dims`, which come first, in parts small enough to hold."""
        counts = self.arrays["counts"]
        room = max(MOST_VOXELS // math.prod(extent(region)), 1)
        parts = []
        for dim in reversed(dims):
            size = counts.sizes[dim]
            step = min(room, counts.chunks[counts.dims.index(dim)] if counts.chunks else size)
            parts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
            room = max(room // step, 1)
        return (
            {**dict(zip(dims, cut, strict=True)), **region} for cut in itertools.product(*reversed(parts))
        )

    def _read(self, name: str, region: Region, cache: Cache) -> NDArray[Any]:
        values = self.arrays[name].aligned(region, tuple(region), cache)
        shape = extent(region)
        return values if values.shape == shape else np.broadcast_to(values, shape)

    def _use(self, region: Region, cache: Cache) -> NDArray[np.bool_] | None:
        use = None
        for name, gate in GATES.items():
            if name in self.arrays:
                allowed = gate(self._read(name, region, cache))
                use = allowed if use is None else use & allowed
        return use


def select(
    cube: CubeLike | Source,
    bands: Any = None,
    sum_bands: bool = False,
    sum_time: bool = False,
    template: bool = False,
) -> tuple[Source, Cube, xr.Dataset]:
    """Check a cube, and choose its bands and sums. Also gives the input and the coordinates that are left.

    With `template` only the model's shape matters, so the exposure or 1 stands in for a missing one.
    """
    source = Source.of(cube)
    if "counts" not in source.arrays:
        raise missing_variable(source, "counts")
    check_structure(source)
    arrays: dict[str, Array] = {
        name: source.arrays[name] for name in ("counts", "model", "mask", "exposure") if name in source.arrays
    }
    if (model := source.model()) is None and not template:
        raise missing_variable(source, "model")
    arrays["model"] = model or arrays.get("exposure") or Constant(1.0)
    if template:
        arrays["model"] = Broadcast(arrays["model"], arrays["counts"].sizes)
    sizes = arrays["counts"].sizes
    coords = source.coords.drop_dims([dim for dim in source.coords.dims if dim not in sizes])
    wanted = {"time": sum_time, "energy": sum_bands}
    summed = tuple(dim for dim in schema.LEADING if wanted[dim] and dim in sizes)
    chosen = None if bands is None else source.band_numbers(bands)
    for dim in schema.LEADING:
        if sizes.get(dim, 1) > 1 and dim not in arrays["model"].dims:
            in_part = dim == "energy" and chosen is not None and len(chosen) < sizes[dim]
            if in_part or dim not in summed:
                raise schema.ambiguous_model(source.label, dim)
    if chosen is not None:
        arrays = {name: on_bands(array, chosen) for name, array in arrays.items()}
        coords = coords.isel(energy=list(chosen), missing_dims="ignore")
    for dim in summed:
        schema.check_disjoint(source.label, coords, dim)
    return source, Cube(source.label, arrays, chosen, summed), schema.summed_coords(coords, summed)
