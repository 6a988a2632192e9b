"""The joint fit of a few neighbouring sources on some pixels of a field. Any parameter may be held fixed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from skysift.analysis.sources.field import Field, full_reach
from skysift.kernels.drawing import FADE, SourceShape, draw_shares
from skysift.kernels.group_fit import EAST, FLUX, INDEX, NORTH, PER_SOURCE, VARIANCE, GroupData, fit_group
from skysift.kernels.radial_psf import profile_table
from skysift.kernels.types import Floats, Indices

INDICES = (-3.0, 8.0)  # the range of a free index
_FAINTEST = 1e-140  # a smaller model counts as this, so that squares stay finite


@dataclass(frozen=True, eq=False)
class GroupFit:
    sources: np.ndarray
    cash: float  # -2·ln L, up to a constant of the pixels
    theta: float  # the scale of the model
    converged: bool
    places: Floats  # by source: where it started, and the two axes of its position's errors
    fisher: Floats  # of `PER_SOURCE` parameters for each source, and then θ

    @cached_property
    def covariance(self) -> Floats:
        """A parameter that is fixed, or that the data say nothing of, has zeros."""
        size = np.sqrt(self.fisher.diagonal())
        weights = np.divide(1.0, size, out=np.zeros_like(size), where=size > 0)
        scaled = self.fisher * weights * weights[:, None]
        np.fill_diagonal(scaled, 1 + 1e-10)
        return np.linalg.inv(scaled) * weights * weights[:, None]

    def errors(self, parameter: int) -> Floats:
        """For each source, with the covariance of its neighbours. Infinite where nothing is known."""
        variances = self.covariance.diagonal()[parameter:-1:PER_SOURCE]
        return np.sqrt(np.where(variances > 0, variances, np.inf))


class Group:
    """`rest` is the counts, on those pixels, of the sources that are not fitted."""

    def __init__(self, field: Field, pixels: Indices, rest: Floats) -> None:
        self.field, self.pixels = field, pixels
        counts, model = field.counts.take(pixels, axis=1), field.model.take(pixels, axis=1)
        usable, prior = model > 0, 0.0
        if field.uncertainty is not None and (error := field.uncertainty[:, pixels].sum()) > 0:
            prior = float(model.sum() / error) ** 2
        self.data = GroupData(
            pixels,
            np.where(usable, counts, 1.0),
            model,
            np.ascontiguousarray(np.where(usable, np.maximum(rest, _FAINTEST), 1.0)),
            field.exposure,
            np.ascontiguousarray(field.forward.spectrum.log_edges),
            prior,
        )
        self._table = profile_table(len(field.forward.psf))

    def fit(
        self,
        sources: np.ndarray,
        *,
        roam: ArrayLike = 0.0,
        widest: ArrayLike = 0.0,
        free_index: bool = False,
        free_flux: ArrayLike = True,
    ) -> GroupFit:
        """Fit sources that have the fields `SHAPE`, starting from their values.

        Each may move by `roam` along either axis. Its extent is free up to `widest`, or fixed if that is 0.
        """
        forward, places = self.field.forward, self._places(sources["point"])
        bounds = np.zeros((3, len(sources) * PER_SOURCE + 1))
        start, low, high = bounds[:, :-1].reshape(3, len(sources), PER_SOURCE)
        start[:, VARIANCE], start[:, FLUX] = sources["extent"] ** 2, sources["flux"]
        start[:, INDEX] = sources["index"]
        high[:, EAST] = high[:, NORTH] = roam
        low[:, :VARIANCE] = -high[:, :VARIANCE]
        low[:, VARIANCE] = np.where(widest, 0.0, start[:, VARIANCE])
        high[:, VARIANCE] = np.maximum(np.square(widest), start[:, VARIANCE])
        low[:, FLUX] = np.where(free_flux, 0.0, start[:, FLUX])
        high[:, FLUX] = np.where(free_flux, np.inf, start[:, FLUX])
        low[:, INDEX], high[:, INDEX] = INDICES if free_index else (start[:, INDEX], start[:, INDEX])
        bounds[:, -1] = (1.0, 1e-6, np.inf) if self.data.prior else 1.0
        sizes = np.column_stack([sources["scale"], sources["reach"]])
        values, cash, fisher, converged = fit_group(
            forward.arrays, self._table, self.field.mesh, self.data, places, sizes, *bounds
        )
        found, own = sources.copy(), values[:-1].reshape(-1, PER_SOURCE)
        found["point"] = self.moved(places, own[:, EAST], own[:, NORTH])
        found["extent"], found["flux"], found["index"] = (
            np.sqrt(own[:, VARIANCE]),
            own[:, FLUX],
            own[:, INDEX],
        )
        return GroupFit(found, cash, values[-1], converged, places, fisher)

    def moved(self, places: Floats, east: Floats, north: Floats) -> Floats:
        points = places[:, 0] + east[:, None] * places[:, 1] + north[:, None] * places[:, 2]
        if self.field.mesh.on_sphere:
            points /= np.sqrt((points * points).sum(axis=1, keepdims=True))
        return points

    def light(self, source: np.void) -> Floats:
        """w·P of a source, by band and pixel of the group."""
        forward, reach = self.field.forward, float(full_reach(source))  # type: ignore[arg-type]
        place, shares = np.tile(source["point"], (3, 1)), np.empty((1, len(forward.psf), len(self.pixels)))
        shape = SourceShape(place, float(source["scale"]), float(source["extent"]), reach, FADE * reach)
        draw_shares(forward.arrays, self._table, self.field.mesh, self.pixels, shape, shares)
        return shares[0] * forward.spectrum.with_slopes(source["index"])[0][:, None]

    def _places(self, points: Floats) -> Floats:
        places = np.zeros((len(points), 3, 3))
        places[:, 0] = points
        if not self.field.mesh.on_sphere:
            places[:, 1, 0] = places[:, 2, 1] = 1.0
            return places
        x, y, z = points.T
        lon = np.arctan2(y, x)
        sin, cos = np.sin(lon), np.cos(lon)
        places[:, 1, 0], places[:, 1, 1] = -sin, cos
        places[:, 2, 0], places[:, 2, 1], places[:, 2, 2] = -z * cos, -z * sin, np.hypot(x, y)
        return places
