"""From significance to sources: one row for each peak, by aperture or by TS."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Table
from scipy.special import erfc

from skysift.analysis.corrections import Correction, Cut, with_cut
from skysift.analysis.sources.peak_search import PeakSearch, at_least, by_pixels
from skysift.analysis.sources.table import source_table
from skysift.analysis.sources.ts_map import SourceFit, scale_arrays, source_fits
from skysift.analysis.tails import to_sigma
from skysift.analysis.tallies import block_totals, check_totals
from skysift.analysis.trials import Radius, aperture_sums, apertures, law_of
from skysift.config.options import (
    A_PATH,
    Alpha,
    Bands,
    Option,
    Overwrite,
    SumBands,
    SumTime,
    Uncertainty,
    number,
)
from skysift.cube.contents import CubeArgument
from skysift.cube.selection import Cube, select
from skysift.engine.cube_passes import BlockData, CubePass
from skysift.engine.grid import Block
from skysift.engine.passes import BlockOutput, Pass, Summary
from skysift.engine.plans import Passes
from skysift.engine.targets import analysis
from skysift.errors import InputError, OptionError
from skysift.formats.maps.psf import Psf
from skysift.formats.tables import catalogues
from skysift.formats.tables.catalogues import TableLike
from skysift.formats.tables.plans import TableOutput, TablePlan
from skysift.kernels.negative_binomial import uncertain_log_tail
from skysift.kernels.pixels import Pixels
from skysift.models.forward import ForwardModel
from skysift.models.spectrum import SpectralIndex
from skysift.schema import SPATIAL, Variable
from skysift.sky.geometry import sky_of
from skysift.sky.lengths import Length, LengthLike, length
from skysift.sky.neighbours.choosing import for_discs
from skysift.sky.scales import across_rim

MOST_SOURCES = 2_000_000


def _check(options: Mapping[str, Any]) -> None:
    has_psf = options.get("psf") is not None
    if has_psf == (options.get("radius") is not None):
        raise OptionError(
            "detect needs either `radius` (--radius), for an aperture, or `psf` (--psf), for a fit."
        )
    unused = {"alpha": 1e-6, "correction": "none"} if has_psf else {"min_ts": 25}
    if any(options.get(name, default) != default for name, default in unused.items()):
        raise OptionError(
            "With --radius the threshold is --alpha and --correction; with --psf it is --min-ts."
        )


@analysis(version=2, check=_check)
def detect(
    cube: CubeArgument,
    *,
    radius: Radius = None,
    psf: Psf = None,
    alpha: Alpha = 1e-6,
    correction: Correction = "none",
    uncertainty: Uncertainty = 0.0,
    min_ts: Annotated[
        float, Option("The threshold with --psf.", number("above 0", lambda ts: 0 < ts < math.inf), "TS")
    ] = 25.0,
    separation: Annotated[
        LengthLike | None, Option("Keep only the highest peak within this distance.", length, "R")
    ] = None,
    index: SpectralIndex = 2.0,
    bands: Bands = None,
    sum_bands: SumBands = False,
    sum_time: SumTime = False,
    match: Annotated[
        TableLike | None,
        Option("Add the nearest source of this catalogue.", lambda table: table, "CATALOGUE", paths=A_PATH),
    ] = None,
    output: TableOutput = None,
    overwrite: Overwrite = False,
) -> TablePlan:
    """List the sources that the model lacks, with an aperture (--radius) or a PSF fit (--psf).

    A source is an excess above the threshold that is the highest within `separation`: by default
    the aperture's diameter, or the PSF's 68% radius. An aperture sums the bands, and is tested at
    `alpha`. Epochs are searched one by one.

    Returns
    -------
    astropy.table.Table
        The most significant first. `meta["summary"]` has the threshold and a bound on false rows.
    """
    selected = select(
        cube, bands, sum_bands or psf is None, sum_time, index=index, uncertainty=float(uncertainty)
    )
    known = None
    if match is not None:
        sky_of(selected.coords)  # which refuses a cube with no sky
        known = catalogues.read_known(match, selected.coords)
    least = None if separation is None else length(separation)
    if psf is None:
        return _Catalogue(selected, _by_apertures(selected, length(radius), least, alpha, correction), known)
    forward = ForwardModel.of(selected, psf, index)
    passes, options = _by_fits(selected, forward, least, min_ts), {"psf": forward.as_option()}
    return _Catalogue(selected, passes, known, also_reads=scale_arrays(selected), options=options)


def _by_apertures(
    cube: Cube, radius: Length, separation: Length | None, alpha: float, correction: str
) -> Passes:
    geometry = cube.geometry
    radius = across_rim(radius, geometry)
    search = PeakSearch.of(geometry, separation or radius * 2, radius * (1 / 1.5))
    nearby = for_discs(geometry, radius, search.halo)

    def at_cut(cut: Cut) -> Pass:
        return _Apertures(cube, search, cut, nearby=nearby)

    return with_cut(cube, apertures(cube, radius), alpha, correction, at_cut)


def _by_fits(cube: Cube, forward: ForwardModel, separation: Length | None, min_ts: float) -> Passes:
    radii = forward.containment(0.68)
    mean = float(np.dot(cube.shares, [radius.value for radius in radii]))
    core = Length(min(mean, forward.psf.reach), radii[0].in_pixels)  # heavy wings may hold most of the light
    search = PeakSearch.of(cube.geometry, separation or at_least(core, 1.5, cube.geometry), core * (1 / 1.5))
    kind = functools.partial(_Fits, search=search, min_ts=min_ts, core=core)
    return source_fits(cube, forward, search.halo, kind)


@dataclass(frozen=True)
class _Catalogue(TablePlan):
    known: tuple[SkyCoord, Any] | None  # the positions and names to match

    def finish(self, rows: Table, pass_: Pass) -> Table:
        assert isinstance(pass_, _Search)
        table = source_table(rows, self.reads.geometry, self.coords, by_pixels(pass_))
        if self.known is not None:
            catalogues.add_matches(table, self.known)
        return table


@dataclass(frozen=True, eq=False)
class _Search(CubePass):
    """Adds a row for each peak."""

    search: PeakSearch

    @property
    def columns(self) -> Mapping[str, Variable]:
        planes = [dim for dim in self.grid.dims if dim not in SPATIAL]
        measured = ("position", "error", "counts", "model", "significance")
        return dict.fromkeys(["pixel", *planes], Variable("int64")) | dict.fromkeys(
            measured, Variable("float64")
        )

    def summarise(self, block: Block, data: BlockData, out: BlockOutput, tested: int) -> Summary:
        sources = sum(len(rows["pixel"]) for rows in out.rows)
        return {"sources": sources, "tested": tested, "totals": block_totals(self, block, data)}

    def merge(self, total: Summary, part: Summary) -> Summary:
        total = super().merge(total, part)
        if total["sources"] > MOST_SOURCES:
            raise InputError(
                f"There are over {MOST_SOURCES:,} sources, so the model is wrong all over. Check with scan."
            )
        return total

    def described(self, total: Summary, chance: float, threshold: dict[str, Any]) -> dict[str, Any]:
        """`chance` is that of one test passing the threshold under a true model."""
        warnings = check_totals(self.cube, total.pop("totals"))
        told = {
            "expected_false": total["tested"] * chance,
            **threshold,
            "separation": str(self.search.separation),
        }
        return {**total, **told, "warnings": warnings}


@dataclass(frozen=True, eq=False)
class _Apertures(_Search):
    cut: Cut

    @property
    def columns(self) -> Mapping[str, Variable]:
        return {**super().columns, "signed_logp": Variable("float64")}

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        around, tested = self.surroundings(block), 0
        for plane, sums, sigma in aperture_sums(self, block, data):
            window = Pixels(*(np.asarray(values)[plane] for values in data.pixels))
            counts, model, used = map(np.asarray, sums)
            log_p = uncertain_log_tail(Pixels(counts, model, used & (counts > model)), sigma)
            heights = np.where(log_p < self.cut.log_p, log_p / -math.log(10), np.nan)
            columns = {"counts": counts, "model": model, "signed_logp": heights}
            if rows := self.search.rows(self, block, plane, window, heights, columns):
                out.add_rows(**rows, significance=to_sigma(rows["signed_logp"]))
            tested += int(np.count_nonzero(around.own(used)))
        return self.summarise(block, data, out, tested)

    def describe(self, total: Summary) -> dict[str, Any]:
        return self.described(total, self.cut.p, self.cut.describe() | law_of(self.cube))


@dataclass(frozen=True, eq=False)
class _Fits(SourceFit, _Search):
    min_ts: float
    core: Length  # the aperture of a row's counts and model

    @property
    def columns(self) -> Mapping[str, Variable]:
        return {**super().columns, **{name: Variable("float64", v.attrs) for name, v in self.fitted.items()}}

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        assert self.nearby is not None
        around, reach, tested = self.surroundings(block), self.nearby.reach, 0
        widest = getattr(self.nearby, "box", None) or [reach.value]
        core = Length(min(self.search.size(self.core, reach.in_pixels), *widest), reach.in_pixels)
        for plane, pixels, named in self.fits(block, data):
            window, ts = Pixels(pixels.counts.sum(axis=0), pixels.model.sum(axis=0)), named["ts"]
            counts, model = around.disc_sums(window.counts, window.model, core)
            columns = {"counts": counts, "model": model, "significance": np.sqrt(ts), **named}
            if rows := self.search.rows(
                self, block, plane, window, np.where(ts > self.min_ts, ts, np.nan), columns
            ):
                out.add_rows(**rows)
            tested += int(np.count_nonzero(around.own(ts == ts)))
        return self.summarise(block, data, out, tested)

    def describe(self, total: Summary) -> dict[str, Any]:
        chance = float(erfc(math.sqrt(self.min_ts / 2))) / 2
        return self.described(total, chance, {"min_ts": self.min_ts, **law_of(self.cube)})
