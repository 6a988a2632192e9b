"""What a cube is: its variables, dimensions and coordinates, and what is refused."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from skysift.errors import InputError
from skysift.kernels.pixels import MODEL_NOISE
from skysift.wording import at_place, show_sizes

LEADING = ("time", "energy")
SPATIAL = ("y", "x", "cell")
ANGLE_COLUMNS = ("ra", "dec", "glon", "glat")
POSITION_COLUMNS = ("x", "y", "cell", *ANGLE_COLUMNS)  # those that a source table may have

DECIMALS = {"x": 2, "y": 2} | dict.fromkeys(ANGLE_COLUMNS, 4)  # with which positions are shown
SINGULAR = {"time": "epoch", "energy": "band"}
PLURAL = {dim: f"{word}s" for dim, word in SINGULAR.items()}
SUM_OPTION = {"time": "--sum-time, or sum_time=True", "energy": "--sum-bands, or sum_bands=True"}
EDGES = tuple(f"{dim}_{end}" for dim in LEADING for end in ("min", "max"))
COMPONENT = "model_"
_ROLES = ("counts", "model", "mask", "exposure", "uncertainty", "psf_scale")

Region = Mapping[str, slice]  # a part of an array; a dimension that is not named is taken whole


@dataclass(frozen=True)
class Variable:
    """How a variable is stored. Its fill value cannot be mistaken for data."""

    dtype: str
    attrs: Mapping[str, Any] = field(default_factory=dict)
    shuffle: str = "shuffle"  # Blosc's: by bit suits small counts; noise gains too little to pay for any

    @property
    def fill(self) -> Any:
        return {"f": np.nan, "i": -1, "u": 0, "b": False, "U": ""}[np.dtype(self.dtype).kind]


VARIABLES = {
    "counts": Variable("int32", {"long_name": "photon counts"}, "bitshuffle"),
    "model": Variable("float32", {"long_name": "expected counts"}),
    "mask": Variable("bool", {"long_name": "true where the pixel is to be used"}),
    "exposure": Variable("float32", {"long_name": "exposure"}),
    "uncertainty": Variable("float32", {"long_name": "1 sigma error of the model, in counts"}),
    "psf_scale": Variable("float32", {"long_name": "factor by which a source's PSF is wider"}),
    "signed_logp": Variable("float32", {"long_name": "-log10 p, negative for a deficit"}, "noshuffle"),
    "residual": Variable("float32", {"long_name": "counts - model where significant"}, "noshuffle"),
}


def extent(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region.values())


def place_in(region: Region, index: Iterable[Any]) -> dict[str, int]:
    """An index within a region, as a position in the whole. A short one is of its first dimensions."""
    return {dim: part.start + int(i) for (dim, part), i in zip(region.items(), index, strict=False)}


def is_variable(name: Any) -> bool:
    """Whether a name has a role in a cube, even where xarray holds it as a coordinate."""
    return name in _ROLES or str(name).startswith(COMPONENT)


def in_order(dims: Iterable[str]) -> tuple[str, ...]:
    """Dimensions in a cube's order: time, energy, any others as given, then the sky."""
    rank = {dim: i - len(LEADING) for i, dim in enumerate(LEADING)} | {
        d: i + 1 for i, d in enumerate(SPATIAL)
    }
    return tuple(sorted(dims, key=lambda dim: rank.get(dim, 0)))


def check_variable(
    label: str, name: str, sizes: Mapping[str, int], dtype: Any, counts: Mapping[str, int]
) -> None:
    """Refuse a variable that is not numeric, or does not broadcast to the counts by name."""
    if np.dtype(dtype).kind not in "buif":
        raise InputError(f"{label}: {name} holds values of type {dtype}, not real numbers. Convert it.")
    if any(counts.get(dim) != size for dim, size in sizes.items()):
        raise InputError(
            f"{label}: {name} {show_sizes(sizes)} and counts {show_sizes(counts)} are on different grids. "
            f"Put {name} on the grid of the counts, with the same dimension names."
        )
    if 0 in sizes.values():
        raise InputError(
            f"{label}: {name} {show_sizes(sizes)} has no pixels. Select a range that holds some."
        )


def ambiguous_model(label: str, dim: str, name: str = "model") -> InputError:
    return InputError(
        f"{label}: {name} has no {dim} dimension, so it could be for each of the {PLURAL[dim]} or for their "
        f"total. If the whole model is a total, sum them all ({SUM_OPTION[dim]}). If it holds for each, "
        f"broadcast it: cube['{name}'] = cube['{name}'].broadcast_like(cube.counts)."
    )


def check_components(label: str, dims: Mapping[str, Sequence[str]]) -> None:
    """Refuse to add components of which only some have bands, or epochs."""
    for dim in LEADING:
        if 0 < len(lacking := [name for name in dims if dim not in dims[name]]) < len(dims):
            raise ambiguous_model(label, dim, lacking[0])


def check_not_joined(label: str, coords: xr.Dataset) -> None:
    """xarray joins grids that differ by rounding, leaving pixels with counts or a model but not both."""
    for dim, index in coords.indexes.items():
        if index.dtype.kind == "f" and len(index) > 2:
            steps = np.diff(np.sort(index.values))
            if (
                twins := (steps > 0)
                & (steps < 1e-4 * np.quantile(steps, 0.75))
                & (steps < 1e-6 * abs(index).max())
            ).any():
                value = np.sort(index.values)[twins.argmax()]
                raise InputError(
                    f"{label}: {dim} holds {value:g} twice, but for rounding, so its variables were on "
                    "different grids and xarray joined them. Give them the same coordinate before "
                    "combining them."
                )


def bad_value(label: str, variable: str, place: Mapping[str, int], value: float) -> InputError:

    shown = f"{value:.9g}" if float(f"{value:g}").is_integer() else f"{value:g}"
    if variable == "counts":
        rule = (
            "counts are whole numbers from 0 up. A rate, a smoothed map or a background-subtracted one is "
            "not a count: use the raw counts"
        )
    elif variable == "psf_scale":
        rule = "it is finite and not negative. Mend it"
    elif variable == "uncertainty":
        rule = "the model's 1σ error is finite and not negative. Mend it"
    else:
        rule = (
            f"expected counts are finite and not negative (down to {MODEL_NOISE:g} is read as 0). Mend the "
            "model"
        )
    return InputError(f"{label}: {variable} holds {shown}{at_place(place)}, but {rule}, or mask such pixels.")


def band_coords(low: ArrayLike, high: ArrayLike, units: str | None) -> dict[str, xr.Variable]:
    """The coordinates of bands with these edges; scalar edges describe a 2-D image."""
    low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
    dims, attrs = ("energy",) * low.ndim, {"units": units} if units else {}
    values = {"energy": np.sqrt(low * high), "energy_min": low, "energy_max": high}
    return {name: xr.Variable(dims, value, attrs) for name, value in values.items()}


def check_disjoint(label: str, coords: xr.Dataset, dim: str) -> None:
    """Refuse bands or epochs that are known to share photons: their sum is not Poisson."""
    if not has_edges(coords, dim):
        return
    low, high = coords[f"{dim}_min"].values, coords[f"{dim}_max"].values
    order = np.argsort(low, kind="stable")
    width = (high - low)[order]
    # Edges that meet may differ by the rounding of float32.
    shared = high[order][:-1] - low[order][1:] > 1e-4 * np.minimum(width[:-1], width[1:])
    if shared.any():
        a, b = order[np.argmax(shared) :][:2]
        raise InputError(
            f"{label}: the {PLURAL[dim]} {low[a]} to {high[a]} and {low[b]} to {high[b]} overlap, so they "
            f"share photons and cannot be combined. Select {PLURAL[dim]} that do not overlap."
        )


def summed_coords(coords: xr.Dataset, dims: Sequence[str]) -> xr.Dataset:
    """The coordinates left after a sum, with the range that it covers as scalars."""
    spans: dict[str, xr.Variable] = {}
    for dim in dims:
        if has_edges(coords, dim):
            low, high = coords[f"{dim}_min"].variable, coords[f"{dim}_max"].variable
            spans |= {f"{dim}_min": low.min(keep_attrs=True), f"{dim}_max": high.max(keep_attrs=True)}
    return coords.drop_dims(dims, errors="ignore").assign_coords(spans)


def has_edges(coords: xr.Dataset, dim: str) -> bool:
    return all(f"{dim}_{end}" in coords and coords[f"{dim}_{end}"].dims == (dim,) for end in ("min", "max"))
