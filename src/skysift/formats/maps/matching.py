"""Put a map on the grid and bands of the counts, or say how it differs. The sky is never resampled."""

import dataclasses

import numpy as np

from skysift.errors import InputError
from skysift.formats.fits.axes import Axis
from skysift.formats.maps.derived import Squeezed
from skysift.formats.maps.healpix_tables import CellArray
from skysift.formats.maps.reader import MapGrid, SkyMap
from skysift.schema import PLURAL
from skysift.sky.comparison import grid_difference
from skysift.sky.healpix import HealpixGeometry

EDGE_TOLERANCE = 1e-4


def on_grid(found: SkyMap, owner: MapGrid) -> SkyMap:
    """A HEALPix map may cover more sky than the grid, and is then read only there."""
    grid = owner.undistorted or owner.geometry
    if difference := grid_difference(found.undistorted or found.geometry, grid):
        raise InputError(
            f"{found.label} and {owner.label} are on different grids: {difference}. "
            "Make both on the same grid; skysift does not resample."
        )
    if isinstance(found.array, CellArray) and isinstance(grid, HealpixGeometry):
        return dataclasses.replace(found, array=found.array.on(grid.cells), geometry=grid)
    return found


def on_axes(found: SkyMap, counts: MapGrid) -> SkyMap:
    """Each axis of a map must be one of the counts', with the same bins."""
    array = found.array
    for axis in found.axes:
        theirs = counts.axis(axis.name)
        if axis.size == 1 and (theirs is None or theirs.size > 1):
            array = Squeezed(array, axis.name)
            found = dataclasses.replace(found, band=axis) if axis.name == "energy" else found
        elif theirs is None or not same_bins(axis, theirs):
            raise _other_bins(found, axis, counts, theirs)
    whole = counts.axis("energy") or counts.band
    if found.band is not None and whole is not None and whole.low is not None and whole.high is not None:
        own, span = found.band.in_units(whole.units), whole.span()
        # A selection of events only bounds the band of a map that was made from them.
        pairs = [(own, span)] * (own.is_selection and not whole.is_selection) + [(span, own)] * (
            whole.is_selection and not own.is_selection
        )
        if not same_bins(own, span) and not any(_holds(outer, inner) for outer, inner in pairs):
            raise _other_bins(found, found.band, counts, whole)
    return dataclasses.replace(found, array=array, axes=tuple(a for a in found.axes if a.name in array.dims))


def same_bins(axis: Axis, other: Axis) -> bool:
    """True also where either does not say what its bins are."""
    axis = axis.in_units(other.units)
    if axis.size != other.size or axis.centres is None or other.centres is None:
        return axis.size == other.size
    if axis.name == "time" and axis.units != other.units:
        return True
    binned = [a for a in (axis, other) if a.low is not None and a.high is not None]
    if len(binned) == 1:  # points must lie inside the bins
        points = (axis if binned[0] is other else other).centres
        return bool(((points > binned[0].low) & (points < binned[0].high)).all())  # type: ignore[operator]
    ours, theirs = (np.array([a.low, a.high] if binned else a.points) for a in (axis, other))
    scale = np.abs(theirs) if axis.name == "energy" else np.ptp(theirs) or np.abs(theirs)
    return bool((np.abs(ours - theirs) <= EDGE_TOLERANCE * scale).all())


def _holds(outer: Axis, inner: Axis) -> bool:
    low, high = np.asarray(outer.low) * (1 - EDGE_TOLERANCE), np.asarray(outer.high) * (1 + EDGE_TOLERANCE)
    ends = np.array([inner.points] if inner.low is None else [inner.low, inner.high])
    return bool(((low <= ends) & (ends <= high)).all())


def _other_bins(found: SkyMap, axis: Axis, counts: MapGrid, theirs: Axis | None) -> InputError:
    what = PLURAL.get(axis.name, f"{axis.name} bins")
    return InputError(
        f"{found.label} and {counts.label} have different {what}: "
        f"{axis.in_units(theirs.units if theirs else None)} against {theirs or 'none'}. Make both with the "
        f"same {what}."
    )
