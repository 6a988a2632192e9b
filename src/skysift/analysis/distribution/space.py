"""The dimensions of a distribution: their names, coordinates and bins."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from skysift import schema
from skysift.analysis.distribution.bins import Bins, bins_of, is_labelled
from skysift.config.options import items
from skysift.errors import InputError, OptionError
from skysift.kernels.types import Floats
from skysift.sky.consistency import check_one_sky
from skysift.wording import show_sizes

Dims = str | Sequence[str] | None


@dataclass(frozen=True)
class Space:
    label: str
    sizes: dict[str, int]
    coords: xr.Dataset
    edged: dict[str, Bins]  # the others are worked out when needed, since a dimension can be very long

    @staticmethod
    def of(
        label: str, sizes: dict[str, int], coords: xr.Dataset, edges: Mapping[str, ArrayLike] | None
    ) -> "Space":
        if 0 in sizes.values():
            raise InputError(f"{label} {show_sizes(sizes)} has no cells. Select a range that holds some.")
        if not isinstance(edges := {} if edges is None else edges, Mapping):
            raise OptionError("edges must be a dict from dimensions to their edges, such as {'v': v_edges}.")
        coords = coords.drop_dims([dim for dim in coords.dims if dim not in sizes])
        Space(label, sizes, coords, {}).check(edges)
        edged = {dim: bins_of(coords, dim, sizes[dim], values) for dim, values in edges.items()}
        centres = {
            dim: (dim, bins.centres, {"units": bins.units} if bins.units else {})
            for dim, bins in edged.items()
            if dim not in coords.variables
        }
        return Space(label, sizes, coords.assign_coords(centres), edged)

    def check(self, dims: Iterable[Any]) -> None:
        for dim in dims:
            if not isinstance(dim, str) or dim not in self.sizes:
                raise InputError(f"{self.label} has no dimension {dim!r}. It has {', '.join(self.sizes)}.")

    def named(self, dims: Dims) -> list[str]:
        """Known dimensions, from a name, a list, or text such as 'y,x'."""
        names = (
            [] if dims is None else [dims] if isinstance(dims, str) and dims in self.sizes else items(dims)
        )
        self.check(names)
        return names

    def check_roles(self, variables: Sequence[str], given: Sequence[str]) -> None:
        for dims in (variables, given):
            if twice := [dim for dim in dims if dims.count(dim) > 1]:
                raise OptionError(f"The dimension {twice[0]} is named twice. Name it once.")
        if both := [dim for dim in variables if dim in given]:
            raise OptionError(f"{both[0]} cannot be among its own conditions. Take it out of `given`.")
        for dim in schema.LEADING:
            if dim in self.sizes and dim not in given and dim not in self.edged:
                schema.check_disjoint(self.label, self.coords, dim)

    def bins(self, dim: str) -> Bins:
        return self.edged.get(dim) or bins_of(self.coords, dim, self.sizes[dim])

    def widths(self, dim: str) -> Floats | None:
        """None where bins are only counted: labels, and HEALPix cells, whose numbers are no distances."""
        if is_labelled(self.coords, dim) or (dim == "cell" and dim not in self.edged):
            return None
        return self.bins(dim).widths

    def coords_of(self, kept: Sequence[str]) -> xr.Dataset:
        return schema.summed_coords(self.coords, [dim for dim in self.sizes if dim not in kept])

    def check_holds(self, name: str, sizes: Mapping[Any, int], coords: xr.Dataset) -> None:
        """Refuse an array that does not broadcast by name. Nothing is ever aligned by dropping cells."""
        if any(self.sizes.get(dim) != size for dim, size in sizes.items()):
            raise InputError(
                f"The grid of {name} {show_sizes(sizes)} is not part of that of {self.label} "
                f"{show_sizes(self.sizes)}. Give them the same dimension names and lengths."
            )
        check_one_sky(self.label, self.coords, coords)
        for dim in sizes:
            if (
                dim in coords.variables
                and dim in self.coords.variables
                and not _same(coords, self.coords, dim)
            ):
                raise InputError(
                    f"The coordinate {dim} differs between {name} and {self.label}. "
                    "Put them on one grid, or drop one of the two coordinates."
                )


def _same(first: xr.Dataset, second: xr.Dataset, dim: str) -> bool:
    if first.variables[dim].equals(second.variables[dim]):
        return True
    a, b = first[dim].values, second[dim].values
    if a.dtype.kind != "f" or b.dtype.kind != "f":
        return False
    spacing = np.abs(np.diff(a)).min() if a.size > 1 else np.abs(a[0])
    return bool((np.abs(a - b) <= 1e-4 * spacing).all())  # one may have been through float32
