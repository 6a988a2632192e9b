"""The TS map: the likelihood ratio of a point source at each pixel, on top of the model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from skysift import schema
from skysift.analysis.tallies import block_totals, check_totals
from skysift.config.options import Bands, Option, Overwrite, SumBands, SumTime, number
from skysift.cube.contents import CubeArgument
from skysift.cube.selection import Cube, select
from skysift.engine.cube_passes import BlockData, CubePass
from skysift.engine.grid import Block
from skysift.engine.passes import BlockOutput, Pass, Summary
from skysift.engine.plans import MapPlan
from skysift.engine.targets import Output, analysis
from skysift.formats.maps.psf import Psf
from skysift.kernels.pixels import Pixels
from skysift.kernels.types import Floats
from skysift.models.spectra import cube_psf, spectrum, with_psf
from skysift.schema import Variable, place_in
from skysift.sky.image import ImageGeometry
from skysift.sky.lengths import Length
from skysift.sky.neighbours.base import Neighbourhood
from skysift.sky.neighbours.choosing import for_profiles, on_grid
from skysift.sky.point_spread import PointSpread
from skysift.sky.scales import even_metric
from skysift.store.layout import Index

SpectralIndex = Annotated[
    float,
    Option(
        "The source's spectrum is E^-index.", number("from -10 to 10", lambda index: abs(index) <= 10), "G"
    ),
]


@analysis(version=1)
def ts_map(
    cube: CubeArgument,
    psf: Psf,
    *,
    index: SpectralIndex = 2.0,
    bands: Bands = None,
    sum_bands: SumBands = False,
    sum_time: SumTime = False,
    output: Output = None,
    overwrite: Overwrite = False,
) -> MapPlan:
    """Fit a point source at every pixel.

    With the unit-sum PSF K, ts = 2·max Σ[n·ln(1 + f·K/λ) - f·K] over f ≥ 0, summed over unmasked
    pixels with λ > 0. Bands share one amplitude, split by a power law times the exposure.

    Returns
    -------
    xarray.Dataset
        `ts`, `amplitude` (counts) and `amplitude_err`, and where there is exposure `flux` and
        `flux_err`, over all the bands. They are NaN where masked.
    """
    selected = select(cube, bands, sum_bands, sum_time, index=index)
    spread = cube_psf(selected, psf, index)

    def fitting(used: PointSpread) -> Pass:
        source, nearby = point_source(selected, used)
        return _TsMap(selected, source, nearby=nearby)

    return MapPlan(
        selected,
        with_psf(selected, spread, fitting),
        options={"psf": spread.as_option()},
        result_coords=schema.summed_coords(selected.coords, ["energy"]),
    )


@dataclass(frozen=True)
class TrialSource:
    """The point source that is fitted at every pixel."""

    psf: Any  # images, or radial profiles with their reach
    spectrum: Floats
    flux_units: str | None


def point_source(
    cube: Cube, spread: PointSpread, halo: Length | None = None
) -> tuple[TrialSource, Neighbourhood]:
    """A source with this PSF, and how far the blocks must look to fit it."""
    schema.check_disjoint(cube.label, cube.coords, "energy")
    geometry = cube.geometry
    psf: Any
    nearby: Neighbourhood
    if isinstance(geometry, ImageGeometry) and _is_flat(geometry, spread):
        psf = spread.as_images(geometry)
        half = psf.shape[1] // 2, psf.shape[2] // 2
        nearby = on_grid(geometry, Length(max(half), True), halo, half)
    else:
        psf = spread.as_profiles(geometry)
        nearby = for_profiles(geometry, Length(psf[1], False), halo)
    units = cube.contents.units("exposure")
    return TrialSource(psf, spectrum(cube), units and f"1 / ({units})"), nearby


@dataclass(frozen=True, eq=False)
class SourceFit(CubePass):
    source: TrialSource

    whole = ("energy",)
    nanoseconds = 600.0
    working_bytes = 96

    @property
    def fitted(self) -> dict[str, Variable]:
        """What the fit gives at each pixel."""
        meanings: dict[str, tuple[str, str | None]] = {
            "ts": ("test statistic", None),
            "amplitude": ("source counts", "count"),
            "amplitude_err": ("its error", "count"),
        }
        if "exposure" in self.cube.arrays:
            units = self.source.flux_units
            meanings |= {"flux": ("photon flux", units), "flux_err": ("its error", units)}
        return {
            name: Variable("float32", {"long_name": text} | ({"units": units} if units else {}))
            for name, (text, units) in meanings.items()
        }

    def fits(self, block: Block, data: BlockData) -> Iterator[tuple[Index, Pixels, dict[str, Floats]]]:
        """For each epoch: its index in the block, its pixels by band, and the fit at the targets."""
        around = self.surroundings(block)
        exposures = data["exposure"].clip(0) if "exposure" in self.cube.arrays else None
        for plane in self.planes(block):
            counts, model, used = (np.asarray(v)[plane].reshape(-1, *around.sky.shape) for v in data.pixels)
            unmasked = around.at_targets(used.any(axis=0))
            weights = self.source.spectrum.reshape(-1, *[1] * unmasked.ndim)
            if exposures is not None:
                weights = weights * [
                    around.at_targets(band) for band in exposures[plane].reshape(counts.shape)
                ]
                exposure = weights.sum(axis=0)
                weights = weights / np.where(exposure > 0, exposure, 1)
            weights = np.broadcast_to(weights, (len(counts), *unmasked.shape))
            fit = list(
                np.where(unmasked, around.fit_sources(counts, model, self.source.psf, weights), np.nan)
            )
            if exposures is not None:
                with np.errstate(invalid="ignore"):
                    fit += [fit[1] / exposure, fit[2] / exposure]
            yield plane, Pixels(counts, model, used), dict(zip(self.fitted, fit, strict=True))


def _is_flat(geometry: ImageGeometry, spread: PointSpread) -> bool:
    """Whether one image of the PSF serves every pixel."""
    if not geometry.on_sky:
        return True
    metric = even_metric(geometry)
    if spread.images is None and not spread.in_pixels:
        return metric is not None
    if geometry.edges().wraps or geometry.has_rim():
        return False
    # An array is in pixels. A file with a WCS is in square pixels on the sky, which these may not be.
    square = metric is not None and np.allclose(metric / metric[0, 0], np.eye(2), atol=0.02)
    return square or spread.image_scale is None or not spread.is_round()


@dataclass(frozen=True, eq=False)
class _TsMap(SourceFit):
    @property
    def maps(self) -> Mapping[str, Variable]:
        return self.fitted

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        for plane, _, named in self.fits(block, data):
            for name, values in named.items():
                with np.errstate(over="ignore"):
                    out[name][plane] = self.surroundings(block).own(values)
        ts = np.nan_to_num(out["ts"], nan=-1.0)
        peak = np.unravel_index(ts.argmax(), ts.shape)
        place = list(place_in(block.region, peak).values())
        best = {"ts": float(ts[peak]), "amplitude": float(out["amplitude"][peak]), "place": place}
        return {
            "tested": int((ts >= 0).sum()),
            "masked": int((ts < 0).sum()),
            "above_25": int((ts > 25).sum()),
            "peak": best,
            "totals": block_totals(self, block, data),
        }

    def merge(self, total: Summary, part: Summary) -> Summary:
        peaks = [summary["peak"] for summary in (total, part) if summary]
        sums = super().merge(total, {key: value for key, value in part.items() if key != "peak"})
        return {**sums, "peak": min(peaks, key=lambda peak: (-peak["ts"], peak["place"]))}

    def describe(self, total: Summary) -> dict[str, Any]:
        warnings, peak = check_totals(self.cube, total.pop("totals")), total["peak"]
        place, geometry = dict(zip(self.grid.dims, peak["place"], strict=True)), self.cube.geometry
        place |= {dim: int(numbers[place[dim]]) for dim, numbers in geometry.pixels.items()}
        found = {"ts": peak["ts"], "amplitude": peak["amplitude"], **place}
        return {**total, "peak": found, "warnings": warnings}
