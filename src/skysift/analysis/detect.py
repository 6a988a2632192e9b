"""From significance to sources: one row for each peak, by aperture or by TS."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from astropy.table import Table
from scipy.special import erfc

from skysift.analysis.corrections import Correction, find_cut
from skysift.analysis.peak_search import PeakSearch, at_least, by_pixels
from skysift.analysis.source_table import source_table
from skysift.analysis.tails import to_sigma
from skysift.analysis.trials import Radius, Trials
from skysift.analysis.ts_map import SourceFit, SpectralIndex
from skysift.blocks.grid import Block
from skysift.blocks.nearby.choosing import for_discs
from skysift.blocks.nearby.patch import NearbyPass
from skysift.blocks.passes import Maps, Summary
from skysift.blocks.source import CubeArgument
from skysift.blocks.study import Study, study_of
from skysift.errors import InputError, OptionError
from skysift.formats import catalogues, source_files
from skysift.formats.psf import Psf
from skysift.formats.single_file import claimed_file
from skysift.kernels.pixels import Pixels
from skysift.kernels.poisson import log_tail
from skysift.kernels.types import Floats
from skysift.models.spectra import band_psf, cube_psf
from skysift.options import (
    A_PATH,
    Alpha,
    Bands,
    Option,
    Overwrite,
    PathLike,
    SumBands,
    SumTime,
    checked,
    number,
)
from skysift.sky.geometry import Geometry, sky_of
from skysift.sky.image import ImageGeometry
from skysift.sky.lengths import Length, length
from skysift.sky.scales import in_degrees, map_geometry
from skysift.store.arrays import Cache

MOST_SOURCES = 2_000_000


@checked
def detect(
    cube: CubeArgument,
    *,
    radius: Radius = None,
    psf: Psf = None,
    alpha: Alpha = 1e-6,
    correction: Correction = "none",
    min_ts: Annotated[
        float, Option("The threshold with --psf.", number("above 0", lambda ts: 0 < ts < math.inf), "TS")
    ] = 25.0,
    separation: Annotated[
        Any, Option("Keep only the highest peak within this distance.", length, "R")
    ] = None,
    index: SpectralIndex = 2.0,
    bands: Bands = None,
    sum_bands: SumBands = False,
    sum_time: SumTime = False,
    match: Annotated[
        Any,
        Option("Add the nearest source of this catalogue.", lambda table: table, "CATALOGUE", paths=A_PATH),
    ] = None,
    output: Annotated[
        PathLike | None,
        Option("The table: .ecsv, .fits, .csv, .vot or .reg.", source_files.table_path, "FILE"),
    ] = None,
    overwrite: Overwrite = False,
) -> Table:
    """List the sources that the model lacks, with an aperture (--radius) or a PSF fit (--psf).

    A source is an excess above the threshold that is the highest within `separation`: by default
    the aperture's diameter, or the PSF's 68% radius. An aperture sums the bands, and is tested at
    `alpha`. Epochs are searched one by one.

    Returns
    -------
    astropy.table.Table
        The most significant first. `meta["summary"]` has the threshold and a bound on false rows.
    """
    arguments = dict(locals())
    if (radius is None) == (psf is None):
        raise OptionError("Give either --radius, for an aperture, or --psf, for a fit of each source.")
    if (alpha, correction) != (1e-6, "none") if psf is not None else min_ts != 25:
        raise OptionError(
            "With --radius the threshold is --alpha and --correction; with --psf it is --min-ts."
        )
    study = study_of("detect", arguments | {"sum_bands": sum_bands or psf is None})
    geometry = map_geometry(study.cube.label, study.coords, study.cube.sizes)
    known = None
    if match is not None:
        sky_of(study.coords)  # which refuses a cube with no sky
        known = catalogues.read_known(match)
    settings = radius, psf, alpha, correction, min_ts, separation, index
    if output is None:
        return _search(study, geometry, known, *settings)[0]
    with claimed_file(
        output, "sources", overwrite, [*study.source.origins, *catalogues.origin(match)]
    ) as out:
        table, separation = _search(study, geometry, known, *settings)
        source_files.write(table, out, separation * 0.5, geometry)
    return table


def _search(
    study: Study,
    geometry: Geometry,
    known: Any,
    radius: Any,
    psf: Any,
    alpha: float,
    correction: str,
    min_ts: float,
    separation: Any,
    index: float,
) -> tuple[Table, Length]:
    """Return the sources, and the least distance between two of them."""
    step: _Apertures | _Fits
    if psf is None:
        if isinstance(geometry, ImageGeometry) and radius.in_pixels and geometry.has_rim():
            radius = Length(in_degrees(radius, geometry), False)  # the grid does not join the sky's rims
        level, cut = find_cut(study, Trials.fields(study, radius), alpha, correction)
        search = PeakSearch.of(geometry, separation or radius * 2, radius * (1 / 1.5))
        nearby = for_discs(geometry, radius, search.halo)
        step = _Apertures(nearby.grid(study.cube), study.cube, nearby, search, cut)
        threshold, chance = {"alpha": alpha, "correction": correction, "p_cut": level}, level
    else:
        spread = band_psf(
            study.source, study.unsummed, cube_psf(study.source, psf, index), index, study.driver
        )
        core = spread.containment(0.68)
        search = PeakSearch.of(geometry, separation or at_least(core, 1.5, geometry), core * (1 / 1.5))
        step = _Fits(*SourceFit.fields(study, spread, index, search.halo), search, min_ts, core)
        threshold, chance = {"min_ts": min_ts}, float(erfc(math.sqrt(min_ts / 2))) / 2
    found = study.driver(step)
    found["columns"] = ["counts", "model", "significance", *step.columns]

    table = source_table(
        found, geometry, study.coords, step.grid.dims, by_pixels(step), getattr(step, "flux_units", None)
    )
    if known is not None:
        catalogues.add_matches(table, known)
    counted = {"sources": len(table), "tested": found["tested"], "expected_false": found["tested"] * chance}
    table.meta["summary"] = {**counted, **threshold, "separation": str(search.separation)}
    return table, search.separation


def _merge(total: Summary, part: Summary) -> Summary:
    rows = total.get("rows", {})
    for name, values in part["rows"].items():
        rows.setdefault(name, []).extend(values)
    if len(rows.get("pixel", ())) > MOST_SOURCES:
        raise InputError(
            f"There are over {MOST_SOURCES:,} sources, so the model is wrong all over. Check it with scan."
        )
    return {"tested": total.get("tested", 0) + part["tested"], "rows": rows}


@dataclass(frozen=True, eq=False)
class _Apertures(NearbyPass):
    search: PeakSearch
    cut: float

    columns = ("signed_logp",)

    def run(self, block: Block, cache: Cache, out: Maps) -> Summary:
        pixels = self.cube.window(self.window(block), cache)
        patch = self.nearby.patch(block)
        total: Summary = {}
        for plane in self.planes(block):
            window = Pixels(*(np.asarray(values)[plane] for values in pixels))
            counts, model = patch.disc_sums(window.counts, window.model, self.nearby.reach)
            used = patch.at_targets(np.asarray(window.use))
            log_p = log_tail(Pixels(counts, model, used & (counts > model)))
            heights = np.where(log_p < self.cut, log_p / -math.log(10), np.nan)
            rows = self.search.rows(
                self,
                block,
                plane,
                window,
                heights,
                {"counts": counts, "model": model, "signed_logp": heights},
            )
            if rows:
                rows["significance"] = to_sigma(rows["signed_logp"]).tolist()
            total = _merge(total, {"tested": int(np.count_nonzero(patch.own(used))), "rows": rows})
        return total

    def merge(self, total: Summary, part: Summary) -> Summary:
        return _merge(total, part)


@dataclass(frozen=True, eq=False)
class _Fits(SourceFit):
    search: PeakSearch
    min_ts: float
    core: Length  # the aperture of a row's counts and model

    def finish(
        self, block: Block, fits: Iterator[tuple[Any, Pixels, dict[str, Floats]]], out: Maps
    ) -> Summary:
        patch = self.nearby.patch(block)
        total: Summary = {}
        unit = self.nearby.reach.in_pixels
        core = Length(
            min(
                self.search.size(self.core, unit),
                *getattr(self.nearby, "box", None) or [self.nearby.reach.value],
            ),
            unit,
        )
        for plane, pixels, named in fits:
            window, ts = Pixels(pixels.counts.sum(axis=0), pixels.model.sum(axis=0)), named["ts"]
            counts, model = patch.disc_sums(window.counts, window.model, core)
            columns = {"counts": counts, "model": model, "significance": np.sqrt(ts), **named}
            rows = self.search.rows(
                self, block, plane, window, np.where(ts > self.min_ts, ts, np.nan), columns
            )
            total = _merge(total, {"tested": int(np.count_nonzero(patch.own(ts == ts))), "rows": rows})
        return total

    def merge(self, total: Summary, part: Summary) -> Summary:
        return _merge(total, part)
