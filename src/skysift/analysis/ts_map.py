"""The TS map: the likelihood ratio of a point source at each pixel, on top of the model."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import xarray as xr

from skysift import schema
from skysift.blocks.cube import Cube
from skysift.blocks.grid import Block, Grid
from skysift.blocks.nearby.choosing import for_profiles, on_grid
from skysift.blocks.nearby.patch import NearbyPass, Neighbourhood
from skysift.blocks.passes import Maps, Summary
from skysift.blocks.source import CubeArgument, Source
from skysift.blocks.study import Study, analyse
from skysift.formats.psf import Psf
from skysift.kernels.pixels import Pixels
from skysift.kernels.types import Floats
from skysift.models.spectra import band_psf, cube_psf, exposure_cube, spectrum
from skysift.options import Bands, Option, Output, Overwrite, SumBands, SumTime, checked, number
from skysift.schema import Variable
from skysift.sky.image import ImageGeometry
from skysift.sky.lengths import Length
from skysift.sky.scales import even_metric, map_geometry
from skysift.sky.spread import Spread
from skysift.store.arrays import Cache, place_in
from skysift.store.checksum import digest

VERSION = 1
SpectralIndex = Annotated[
    float,
    Option(
        "The source's spectrum is E^-index.", number("from -10 to 10", lambda index: abs(index) <= 10), "G"
    ),
]


@checked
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
) -> xr.Dataset:
    """Fit a point source at every pixel.

    With the unit-sum PSF K, ts = 2·max Σ[n·ln(1 + f·K/λ) - f·K] over f ≥ 0, summed over unmasked
    pixels with λ > 0. Bands share one amplitude, split by a power law times the exposure.

    Returns
    -------
    xarray.Dataset
        `ts`, `amplitude` (counts) and `amplitude_err`, and where there is exposure `flux` and
        `flux_err`, over all the bands. They are NaN where masked.
    """
    arguments = dict(locals())
    arguments["cube"] = source = Source.of(cube)
    spread = cube_psf(source, psf, index)
    arguments["psf"] = f"{spread.label} {digest(spread)}"  # a changed file is another option

    def plan(study: Study) -> list[_TsMap]:
        used = band_psf(source, study.unsummed, spread, index, study.driver)
        return [_TsMap(*SourceFit.fields(study, used, index))]

    return analyse("ts-map", VERSION, arguments, plan, joint=True)


@dataclass(frozen=True, eq=False)
class SourceFit(NearbyPass):
    psf: Any  # images, or radial profiles with their reach
    spectrum: Floats
    exposed: Cube | None  # with the exposure of each band in the model's place
    exposure_units: str | None

    nanoseconds = 600.0
    working_bytes = 96

    @staticmethod
    def fields(
        study: Study, spread: Spread, index: float, halo: Length | None = None
    ) -> tuple[Grid, Cube, Neighbourhood, Any, Floats, Cube | None, str | None]:
        cube, planes = study.cube, study.unsummed
        schema.check_disjoint(cube.label, study.coords, "energy")
        geometry = map_geometry(cube.label, study.coords, cube.sizes)
        psf: Any
        if isinstance(geometry, ImageGeometry) and _is_flat(geometry, spread):
            psf = spread.as_images(geometry)
            half = psf.shape[1] // 2, psf.shape[2] // 2
            nearby: Any = on_grid(geometry, Length(max(half), True), halo, half)
        else:
            psf = spread.as_profiles(geometry)
            nearby = for_profiles(geometry, Length(psf[1], False), halo)
        exposed = exposure_cube(planes) if "exposure" in planes.arrays else None
        units = study.source.units("exposure")
        return (
            nearby.grid(cube, joint=True),
            cube,
            nearby,
            psf,
            spectrum(study.source, planes, index),
            exposed,
            units,
        )

    @property
    def arrays(self) -> Iterable[Any]:
        return [*self.cube.arrays.values(), *(self.exposed.arrays.values() if self.exposed else ())]

    @property
    def columns(self) -> tuple[str, ...]:
        return "ts", "amplitude", "amplitude_err", *(("flux", "flux_err") if self.exposed else ())

    @property
    def flux_units(self) -> str | None:
        return self.exposure_units and f"1 / ({self.exposure_units})"

    def run(self, block: Block, cache: Cache, out: Maps) -> Summary:
        return self.finish(block, self._fits(block, cache), out)

    @abstractmethod
    def finish(
        self, block: Block, fits: Iterator[tuple[Any, Pixels, dict[str, Floats]]], out: Maps
    ) -> Summary:
        """Takes, for each plane, its index, its pixels by band, and the fit at the targets."""

    def _fits(self, block: Block, cache: Cache) -> Iterator[tuple[Any, Pixels, dict[str, Floats]]]:
        patch = self.nearby.patch(block)
        for plane in self.planes(block):
            counts, model, used = pixels = self._planes(self.cube, block, plane, cache)
            weights = self.spectrum.reshape(
                -1, *[1] * (unmasked := patch.at_targets(np.any(used, axis=0))).ndim
            )
            exposure = None
            if self.exposed is not None:
                weights = weights * np.array(
                    [patch.at_targets(e) for e in self._planes(self.exposed, block, plane, cache).model]
                )
                exposure = weights.sum(axis=0)
                weights = weights / np.where(exposure > 0, exposure, 1)
            weights = weights if len(weights) == len(counts) else weights.sum(axis=0, keepdims=True)
            fit = patch.fit_sources(
                counts, model, self.psf, np.broadcast_to(weights, (len(counts), *unmasked.shape))
            )
            named = dict(
                zip(("ts", "amplitude", "amplitude_err"), np.where(unmasked, fit, np.nan), strict=True)
            )
            if exposure is not None:
                with np.errstate(invalid="ignore"):
                    named |= {
                        "flux": named["amplitude"] / exposure,
                        "flux_err": named["amplitude_err"] / exposure,
                    }
            yield plane, pixels, named

    def _planes(self, cube: Cube, block: Block, plane: tuple[int, ...], cache: Cache) -> Pixels:
        """One epoch's window, by band."""
        one = {dim: slice(i, i + 1) for dim, i in place_in(block.region, plane).items()}
        patch = self.nearby.patch(block)
        window = cube.window(patch.window(self.leading(block, cube) | one), cache)
        return Pixels(*(np.reshape(values, (-1, *patch.sky.shape)) for values in window))  # type: ignore[arg-type]


def _is_flat(geometry: ImageGeometry, spread: Spread) -> bool:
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
        meanings = {
            "ts": ("test statistic", None),
            "amplitude": ("source counts", "count"),
            "amplitude_err": ("its error", "count"),
        }
        if self.exposed is not None:
            meanings |= {"flux": ("photon flux", self.flux_units), "flux_err": ("its error", self.flux_units)}
        return {
            name: Variable("float32", {"long_name": text} | ({"units": units} if units else {}))
            for name, (text, units) in meanings.items()
        }

    def finish(
        self, block: Block, fits: Iterator[tuple[Any, Pixels, dict[str, Floats]]], out: Maps
    ) -> Summary:
        for plane, _, named in fits:
            for name, values in named.items():
                with np.errstate(over="ignore"):
                    out[name][plane] = self.nearby.patch(block).own(values)
        ts = np.nan_to_num(out["ts"], nan=-1.0)
        peak = np.unravel_index(ts.argmax(), ts.shape)
        place = list(place_in(block.region, peak).values())
        best = {"ts": float(ts[peak]), "amplitude": float(out["amplitude"][peak]), "place": place}
        return {
            "tested": int((ts >= 0).sum()),
            "masked": int((ts < 0).sum()),
            "above_25": int((ts > 25).sum()),
            "peak": best,
        }

    def merge(self, total: Summary, part: Summary) -> Summary:
        peaks = [summary["peak"] for summary in (total, part) if summary]
        counts = {key: total.get(key, 0) + part[key] for key in ("tested", "masked", "above_25")}
        return {**counts, "peak": min(peaks, key=lambda peak: (-peak["ts"], peak["place"]))}

    def describe(self, total: Summary) -> dict[str, Any]:
        peak = total["peak"]
        place, geometry = dict(zip(self.grid.dims, peak["place"], strict=True)), self.nearby.geometry

        place |= {dim: int(numbers[place[dim]]) for dim, numbers in geometry.pixels.items()}
        found = {"ts": peak["ts"], "amplitude": peak["amplitude"], **place}
        return {**total, "peak": found if total["tested"] else None}
