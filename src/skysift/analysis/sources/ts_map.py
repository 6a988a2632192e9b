"""The TS map: the likelihood ratio of a point source at each pixel, on top of the model."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from skysift import schema
from skysift.analysis.sources.trial_source import TrialSource, trial_source
from skysift.analysis.tallies import block_totals, check_totals
from skysift.analysis.trials import law_of
from skysift.config.options import Bands, Overwrite, SumBands, SumTime, Uncertainty
from skysift.cube.contents import CubeArgument
from skysift.cube.selection import Cube, select
from skysift.engine.cube_passes import BlockData, CubePass
from skysift.engine.grid import MOST_VOXELS, Block, Grid, fit_grid
from skysift.engine.passes import BlockOutput, Pass, Summary
from skysift.engine.plans import MapPlan, Passes
from skysift.engine.targets import Output, analysis
from skysift.errors import InputError
from skysift.formats.maps.psf import Psf
from skysift.kernels.pixels import Pixels
from skysift.kernels.ts_fit import FitPlanes
from skysift.kernels.types import Floats
from skysift.models.conditions import checked_scales, scale_map, scale_range
from skysift.models.exposure import band_exposure
from skysift.models.forward import ForwardModel
from skysift.models.spectrum import SpectralIndex
from skysift.schema import Variable, place_in
from skysift.sky.lengths import Length
from skysift.store.arrays import Array
from skysift.store.layout import Index


@analysis(version=2)
def ts_map(
    cube: CubeArgument,
    psf: Psf,
    *,
    index: SpectralIndex = 2.0,
    uncertainty: Uncertainty = 0.0,
    bands: Bands = None,
    sum_bands: SumBands = False,
    sum_time: SumTime = False,
    output: Output = None,
    overwrite: Overwrite = False,
) -> MapPlan:
    """Fit a point source at every pixel.

    With the source's counts s per unit of flux, ts = 2·max Σ[n·ln(1 + f·s/λ) - f·s] over f ≥ 0, summed
    over unmasked pixels with λ > 0. If the model has an uncertainty, its scale under the source is fitted
    too, with and without the source.

    Returns
    -------
    xarray.Dataset
        `ts`, `flux` and `flux_err` over all the bands, and `amplitude` and `amplitude_err` in counts.
        They are NaN where masked.
    """
    selected = select(cube, bands, sum_bands, sum_time, index=index, uncertainty=float(uncertainty))
    forward = ForwardModel.of(selected, psf, index)
    return MapPlan(
        selected,
        source_fits(selected, forward, None, _TsMap),
        also_reads=scale_arrays(selected),
        options={"psf": forward.as_option()},
        result_coords=schema.summed_coords(selected.coords, ["energy"]),
    )


def scale_arrays(cube: Cube) -> list[Array]:
    scales = scale_map(cube)
    return [] if scales is None else [scales]


def source_fits(cube: Cube, forward: ForwardModel, halo: Length | None, kind: Callable[..., Pass]) -> Passes:
    """A `SourceFit` of this kind, after the pass that finds how wide the PSF gets, if that varies."""
    scales, units = scale_map(cube), cube.contents.units("exposure")

    def fitting(widths: tuple[float, float] | None) -> list[Pass]:
        source = trial_source(forward, widths, halo)
        return [
            kind(
                cube,
                nearby=source.nearby,
                source=source,
                shares=cube.shares,
                exposure=band_exposure(cube),
                scales=scales,
                flux_units=(units and f"1 / ({units})") if "exposure" in cube.arrays else "count",
            )
        ]

    if scales is None:
        return fitting(None)
    return lambda runner: fitting(scale_range(cube.label, scales, forward.chart, runner))


@dataclass(frozen=True, eq=False)
class SourceFit(CubePass):
    source: TrialSource
    shares: tuple[float, ...]  # w
    exposure: Array | None  # by band
    scales: Array | None
    flux_units: str | None

    whole = ("energy",)
    nanoseconds = 600.0

    @property
    def working_bytes(self) -> int:
        return 96 + 48 * len(self.shares) * ("energy" not in self.cube.sizes)

    @cached_property
    def grid(self) -> Grid:  # type: ignore[override]
        """A block holds the exposure of each band, also where the bands are summed."""
        if "energy" in self.cube.sizes or len(self.shares) == 1:
            return super().grid
        most = MOST_VOXELS // len(self.shares)
        return fit_grid(self.cube.sizes, self.cube.arrays.values(), self.least_block(), most)

    @property
    def arrays(self) -> Iterable[Array]:
        return [*super().arrays, *(array for array in (self.exposure, self.scales) if array is not None)]

    @property
    def fitted(self) -> dict[str, Variable]:
        """What the fit gives at each pixel."""
        meanings: dict[str, tuple[str, str | None]] = {
            "ts": ("test statistic", None),
            "amplitude": ("source counts", "count"),
            "amplitude_err": ("its error", "count"),
            "flux": ("photon flux", self.flux_units),
            "flux_err": ("its error", self.flux_units),
        }
        return {
            name: Variable("float32", {"long_name": text} | ({"units": units} if units else {}))
            for name, (text, units) in meanings.items()
        }

    def fits(self, block: Block, data: BlockData) -> Iterator[tuple[Index, Pixels, dict[str, Floats]]]:
        """For each epoch: its index in the block, its pixels by band, and the fit at the targets."""
        around = self.surroundings(block)
        by_band = (-1, *around.sky.shape)
        errors = data["uncertainty"] if "uncertainty" in self.cube.arrays else None
        scales = None
        if self.scales is not None:
            scales = checked_scales(self.cube.label, self._around(self.scales, block, {}, data))
        for plane in self.planes(block):
            pixels = Pixels(*(np.asarray(values)[plane].reshape(by_band) for values in data.pixels))
            exposure = None
            if self.exposure is not None:
                leading = {dim: slice(i, i + 1) for dim, i in place_in(block.region, plane).items()}
                leading["energy"] = slice(0, len(self.shares))
                exposure = self._around(self.exposure, block, leading, data).reshape(by_band)
            planes, unit = self._planes(
                pixels, exposure, None if errors is None else errors[plane].reshape(by_band)
            )
            ts, flux, error, mean = self.source.fit(planes, scales, around, block.region)
            # Where the PSF meets no usable pixel, the flux is 0 with an infinite error.
            mean = np.where(np.isfinite(mean), mean, 1.0) if len(planes.lit) > 1 else 1.0
            fit = [ts, flux * mean, error * mean, flux / unit, error / unit]
            unmasked = around.at_targets(np.any(pixels.use, axis=0))
            yield (
                plane,
                pixels,
                {name: np.where(unmasked, v, np.nan) for name, v in zip(self.fitted, fit, strict=True)},
            )

    def _around(self, array: Array, block: Block, leading: dict[str, slice], data: BlockData) -> Floats:
        """An array in a block's window, with 0 where it is blank."""
        window = self.surroundings(block).window(leading)
        values, dims = np.zeros(window.shape), (*leading, *self.source.forward.chart.geometry.sizes)
        for piece in window.pieces:
            values[piece.target] = array.aligned(piece.source, dims, data.cache)
        return np.where(values == values, values, 0.0)

    def _planes(
        self, pixels: Pixels, exposure: Floats | None, errors: Floats | None
    ) -> tuple[FitPlanes, float]:
        """Also gives their unit of exposure: a power of 2, which keeps squares finite and rounds nothing."""
        usable, unit = pixels.model > 0, 1.0
        shares = np.reshape(self.shares, (-1, *[1] * (usable.ndim - 1)))
        lit = (usable * shares)[None]
        if exposure is not None and "exposure" in self.cube.arrays:
            exposure = np.where(usable, exposure, 0.0)
            if math.isinf(most := exposure.max()):
                raise InputError(
                    f"{self.cube.label}: the exposure is infinite somewhere. Mend it, or mask there."
                )
            unit = 2.0 ** math.frexp(most)[1]
            lit = np.array([exposure * (shares / unit), usable.any(axis=0) * shares])
        elif exposure is not None:
            lit = lit * exposure
        if len(usable) == 1 and len(self.source.forward.psf) == 1:  # then the bands need not be kept apart
            lit = lit.sum(axis=1, keepdims=True)
        counts, uncertain = pixels.counts * usable, np.zeros((0, *usable.shape[1:]))
        if errors is not None:
            uncertain = np.array(
                [values.sum(axis=0) for values in (counts, pixels.model, np.abs(errors) * usable)]
            )
        return FitPlanes(counts, np.ascontiguousarray(pixels.model), lit, uncertain), unit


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
        place |= {dim: np.asarray(numbers[place[dim]]).item() for dim, numbers in geometry.pixels.items()}
        found = {"ts": peak["ts"], "amplitude": peak["amplitude"], **place}
        return {**total, "peak": found, **law_of(self.cube), "warnings": warnings}
