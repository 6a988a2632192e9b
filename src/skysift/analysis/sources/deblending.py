"""Decide what a few neighbouring sources are: which are real, which extended, and which are really two."""

import math
from dataclasses import dataclass

import numpy as np

from skysift.analysis.sources.field import SHAPE, Field
from skysift.analysis.sources.footprints import Footprints
from skysift.analysis.sources.group import Group, GroupFit
from skysift.kernels.group_fit import FLUX, INDEX, PER_SOURCE, VARIANCE

MIN_TS_EXTENT = 16.0
_WORTH_SPLITTING = 3.0  # the ts_extent from which two points are tried: a pair looks extended first
_SECOND_POINT = 4.0  # Akaike's penalty for the two parameters that a pair has more than an extent
_BLENDED = 0.1  # the correlation of a flux with a neighbour's parameter

MEASURED = (
    *("ts", "ts_extent", "flux_err", "index_err", "extent_err", "major", "minor"),
    "exposure",  # the mean under the PSF
    "background",  # the model in a pixel there
    "offset",  # from the centre of `pixel`, the nearest usable one
    "seen",  # the share of its light that falls on usable pixels, of what would with no gap or edge
)
SOURCE = np.dtype(
    [
        *SHAPE,
        *((name, "f8") for name in MEASURED),
        ("axis", "f8", (3,)),  # the direction of the ellipse's major axis
        *((name, "i8") for name in ("epoch", "pixel", "blended", "converged", "is_seed")),
    ]
)
_MEMBER = np.dtype([*SOURCE.descr, ("origin", "i8"), ("is_own", "?"), ("radius", "f8")])


@dataclass(frozen=True, eq=False)
class Deblender:
    footprints: Footprints
    min_ts: float
    free_index: bool

    def refit(
        self, field: Field, own: np.ndarray, beside: np.ndarray, others: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What becomes of the sources `own`, with those `beside` them free too, and the `others` fixed.

        Also gives the position in `own` from which each came, or -1.
        """
        members = np.zeros(len(own) + len(beside), _MEMBER)
        members[list(SOURCE.names or ())] = np.concatenate([own, beside])
        members["origin"], members["radius"] = np.arange(len(members)), self.footprints.fit_radii(members)
        members["is_own"] = members["origin"] < len(own)
        pixels = field.within(members["point"], members["radius"])
        if not pixels.size:
            return own[:0], np.zeros(0, np.int64)
        group = Group(field, pixels, field.expected(others, pixels))
        fit = self._fit(group, members)
        if len(members) > 1:  # before shapes are judged, drop what is hardly there
            fit = self._pruned(group, fit, self.min_ts / 4)
        for origin in np.argsort(-own["ts"], kind="stable"):
            if (found := np.flatnonzero(fit.sources["origin"] == origin)).size:
                fit = self._shaped(group, fit, int(found[0]))
        return self._measured(group, self._pruned(group, fit, self.min_ts, measure=True))

    def _fit(self, group: Group, members: np.ndarray, widened: int | None = None) -> GroupFit:
        is_extended = members["extent"] > 0
        if widened is not None:
            is_extended[widened] = True
        # An extent that outgrows the pixels gets more of them in the next round.
        widest = np.minimum(members["radius"] / 2, self.footprints.widest) * is_extended
        return group.fit(
            members, roam=self.footprints.cores(members), widest=widest, free_index=self.free_index
        )

    def _pruned(
        self, group: Group, fit: GroupFit, least: float, keep: int | None = None, measure: bool = False
    ) -> GroupFit:
        """Drop the sources whose TS is below `least`, weakest first, but for the one of origin `keep`.

        With `measure`, the own ones that remain get their TS.
        """
        while True:
            members = fit.sources
            wald = (members["flux"] / fit.errors(FLUX)) ** 2
            for i in np.argsort(wald, kind="stable"):
                if members["origin"][i] == keep or (
                    wald[i] > 2 * least and not (measure and members["is_own"][i])
                ):
                    continue
                without = self._fit(group, np.delete(members, i))
                members["ts"][i] = without.cash - fit.cash
                if not members["ts"][i] > least:
                    fit = without
                    break
            else:
                return fit

    def _shaped(self, group: Group, fit: GroupFit, i: int) -> GroupFit:
        """The best of a point, an extended source and two points, in the place of one source."""
        origin = int(fit.sources["origin"][i])
        if fit.sources["extent"][i] > 0:
            wide, point = fit, self._as_point(group, fit, i)
        else:
            wide, point = self._fit(group, fit.sources, i), fit
        if point.cash - wide.cash > _WORTH_SPLITTING and len(fit.sources) > 1:
            # Points that only tile an extended source must not count against it.
            alone = self._pruned(group, wide, self.min_ts, keep=origin)
            if len(alone.sources) < len(wide.sources):
                j = int(np.flatnonzero(alone.sources["origin"] == origin)[0])
                verdict = self._verdict(group, alone, self._as_point(group, alone, j), j)
                if verdict is alone:
                    return alone
        return self._verdict(group, wide, point, i)

    def _verdict(self, group: Group, wide: GroupFit, point: GroupFit, i: int) -> GroupFit:
        gain = wide.sources["ts_extent"][i] = point.sources["ts_extent"][i] = max(point.cash - wide.cash, 0.0)
        if gain <= _WORTH_SPLITTING or not wide.sources["extent"][i] > 0:
            return point
        pair = self._split(group, wide, i)
        if gain > MIN_TS_EXTENT and wide.cash < pair.cash + _SECOND_POINT:
            return wide
        return pair if point.cash - pair.cash > self.min_ts else point

    def _as_point(self, group: Group, fit: GroupFit, i: int) -> GroupFit:
        members = fit.sources.copy()
        members["extent"][i] = 0.0
        return self._fit(group, members)

    def _split(self, group: Group, wide: GroupFit, i: int) -> GroupFit:
        """Two points with the extended source's flux and variance, started in the best of four directions."""
        members = np.append(wide.sources, wide.sources[i])
        halves, half_apart = [i, -1], math.sqrt(2) * members["extent"][i]
        members["extent"][halves], members["origin"][-1] = 0.0, -1
        members["flux"][halves] /= 2
        places, starts = wide.places[[i, i]], []
        places[:, 0] = members["point"][i]
        for angle in np.arange(4) * math.pi / 4:
            steps = np.array([half_apart, -half_apart])
            members["point"][halves] = group.moved(places, steps * math.cos(angle), steps * math.sin(angle))
            starts.append(group.fit(members, free_flux=False))
        pair = self._fit(group, min(starts, key=lambda start: start.cash).sources)
        return self._fit(group, pair.sources)  # from where a bound on its moves may have stopped it

    def _measured(self, group: Group, fit: GroupFit) -> tuple[np.ndarray, np.ndarray]:
        members, field = fit.sources, group.field
        members["flux_err"], members["index_err"] = fit.errors(FLUX), fit.errors(INDEX)
        with np.errstate(divide="ignore"):
            widths = fit.errors(VARIANCE) / (2 * members["extent"])
        members["extent_err"] = np.where(members["extent"] > 0, widths, np.nan)
        members["converged"], members["is_seed"] = fit.converged, False
        exposure, model = field.exposure[:, group.pixels], group.data.model.sum(axis=0)
        errors = np.sqrt(np.abs(fit.covariance.diagonal()))
        for i in np.flatnonzero(members["is_own"]):
            source, at = members[i], PER_SOURCE * i
            variances, axes = np.linalg.eigh(fit.covariance[at : at + 2, at : at + 2])
            source["minor"], source["major"] = np.sqrt(variances.clip(0))
            source["axis"] = axes[:, 1] @ fit.places[i, 1:]
            ties = np.abs(fit.covariance[at + FLUX]) > _BLENDED * errors * errors[at + FLUX]
            source["blended"] = ties[:at].any() or ties[at + PER_SOURCE : -1].any()
            light, distances = (
                group.light(source) * (exposure > 0),
                field.distances(source["point"], group.pixels),
            )
            if (total := light.sum()) > 0:
                source["exposure"] = (light * exposure).sum() / total
                source["background"] = (light * model).sum() / total
            whole = self.footprints.enclosed(source["radius"] / source["scale"])
            source["seen"] = light[:, distances <= source["radius"]].sum() / whole
            source["offset"] = distances.min()
            nearest = group.pixels[distances.argmin()]
            source["pixel"], source["scale"] = field.numbers[nearest], field.scales[nearest]
        members["reach"] = self.footprints.reaches(members)
        kept = members[members["is_own"]]
        return kept[list(SOURCE.names or ())].astype(SOURCE), kept["origin"]
