"""Put a map on the grid and bands of the counts, or say how it differs."""

import dataclasses
import warnings

import numpy as np

from skysift.errors import InputError
from skysift.formats.fits.axes import Axis
from skysift.formats.maps.derived import Squeezed
from skysift.formats.maps.healpix_tables import CellArray
from skysift.formats.maps.reader import MapGrid, SkyMap
from skysift.formats.maps.resampling import Resampled
from skysift.schema import PLURAL
from skysift.sky.comparison import grid_difference
from skysift.sky.frames import CelestialFrame
from skysift.sky.healpix import HealpixGeometry
from skysift.sky.projection import HealpixProjection, projection_of, share_covered

EDGE_TOLERANCE = 1e-4
# How each kind of map is resampled, and its value where it does not reach.
_METHODS = {
    "model": ("density", np.nan),
    "uncertainty": ("density", np.nan),
    "exposure": ("bilinear", 0.0),
    "psf_scale": ("bilinear", 1.0),
    "mask": ("nearest", 0.0),
    "exclude": ("nearest", 0.0),
}


def on_grid(found: SkyMap, owner: MapGrid, way: str) -> SkyMap:
    """A HEALPix map may cover more sky than the grid, and is then read only there. `way` ends a refusal."""
    if difference := grids_differ(found, owner):
        raise InputError(f"{found.label} and {owner.label} are on different grids: {difference}. {way}")
    own, grid = found.geometry, owner.geometry
    if not isinstance(own, HealpixGeometry) or not isinstance(grid, HealpixGeometry):
        return found
    if isinstance(found.array, CellArray):
        return dataclasses.replace(found, array=found.array.on(grid.cells), geometry=grid)
    if own.in_order_all_sky and grid.in_order_all_sky:
        return found
    if np.array_equal(own.numbers(), grid.numbers()):
        return found
    source, target = (HealpixProjection(geometry, CelestialFrame("icrs")) for geometry in (own, grid))
    return dataclasses.replace(
        found, array=Resampled(found.array, source, target, "nearest", np.nan), geometry=grid
    )


def grids_differ(found: MapGrid, owner: MapGrid) -> str | None:
    return grid_difference(found.undistorted or found.geometry, owner.undistorted or owner.geometry)


def resampled(found: SkyMap, owner: MapGrid, role: str) -> SkyMap:
    """A map from another grid, in the way that suits its role."""
    for grid in (found, owner):
        if not grid.geometry.on_sky:
            is_healpix = isinstance(grid.geometry, HealpixGeometry)
            way = "Add --frame galactic or icrs" if is_healpix else "Give it a celestial WCS"
            raise InputError(f"{grid.label} has no sky coordinates, which --resample needs. {way}.")
    source, target = (projection_of(grid.geometry, grid.label) for grid in (found, owner))
    if role != "exclude" and (share := share_covered(source, target)) < 1:
        if not share:
            raise InputError(
                f"{found.label} covers none of the sky of {owner.label}. Check the file and its frame."
            )
        warnings.warn(
            f"{found.label} covers about {min(max(share, 0.01), 0.99):.0%} of {owner.label}. The rest "
            f"{'has a psf_scale of 1' if role == 'psf_scale' else 'is masked'}.",
            stacklevel=2,
        )
    return dataclasses.replace(
        found, array=Resampled(found.array, source, target, *_METHODS[role]), geometry=owner.geometry
    )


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
