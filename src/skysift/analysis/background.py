"""A model from the data: the cube's own model, exposure or 1, scaled to the counts around each pixel."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from skysift.analysis.exclusions import Exclude, exclusion_map, recorded
from skysift.analysis.trials import Trials
from skysift.blocks.arrays import Usable
from skysift.blocks.cube import Cube
from skysift.blocks.grid import Block
from skysift.blocks.nearby.choosing import for_discs, widest_on_grid
from skysift.blocks.nearby.patch import NearbyPass, Patch
from skysift.blocks.passes import CubePass, Maps, Pass, Summary
from skysift.blocks.source import CubeArgument, Source
from skysift.blocks.study import Clean, Study, analyse, summed_by_dask
from skysift.errors import InputError, OptionError
from skysift.formats.copying import Copy, copy_passes, with_counts_type
from skysift.kernels.pixels import Pixels
from skysift.kernels.poisson import log_tail
from skysift.kernels.types import Floats
from skysift.options import (
    Bands,
    Option,
    Ordering,
    Output,
    Overwrite,
    SumBands,
    SumTime,
    checked,
    choice,
)
from skysift.schema import VARIABLES, Variable
from skysift.sky.lengths import Length, length
from skysift.sky.scales import in_degrees, map_geometry
from skysift.store.arrays import Array, Cache, place_in
from skysift.wording import at_place

VERSION = 2
ENOUGH_COUNTS = 1000  # for an error of 3%; a noisier model invents sources
FEWEST_COUNTS = 50
GROWTH = (2, 4)
STEP = math.sqrt(2)  # between the radii of the smaller windows
ROUNDS = 2  # of finding sources
# In units of the source radius: the window's centre, and the smallest window.
CENTRE, SMALLEST = 1.5, 3.5
# The ln p at which a smaller window overrules. A narrow one may be brighter from a source's own wings,
# so below TRUSTED source radii its evidence must grow in proportion.
BRIGHTER, FAINTER, TRUSTED = math.log(0.03), math.log(1e-5), 20
SOURCE_LEVEL = math.log(1e-5)


@checked
def background(
    cube: CubeArgument,
    *,
    radius: Annotated[
        Any, Option("The window: 2deg, 30arcmin or 40px. Over time, a few pixels.", length, "R")
    ],
    over: Annotated[
        str, Option("Average around each pixel, or over the other epochs.", choice("sky", "time"), "sky|time")
    ] = "sky",
    source_radius: Annotated[
        Any, Option("The aperture in which sources are found and left out. 2px by default.", length, "R")
    ] = None,
    exclude: Exclude = None,
    ordering: Ordering = None,
    bands: Bands = None,
    sum_bands: SumBands = False,
    sum_time: SumTime = False,
    output: Output = None,
    overwrite: Overwrite = False,
) -> xr.Dataset:
    """Estimate a model from the counts, for a cube with none or with an imperfect one.

    model = T·Σcounts/ΣT over a window, where T is the cube's model, else its exposure, else 1. The
    sums leave out the window's centre, detected sources and `exclude`. The window shrinks where a
    smaller one disagrees, and grows where it holds too few counts. With --over time it lies in the
    other epochs, so that steady sources enter the model and flares stand out.

    Returns
    -------
    xarray.Dataset
        A cube with the same counts, mask and exposure, and the new `model`.
    """
    arguments = dict(locals())
    arguments["cube"] = source = Source.of(cube)
    excluded = [exclusion_map(part, source, ordering) for part in exclude or () if "counts" in source.arrays]
    arguments["exclude"] = recorded(exclude)

    def run(counts_type: str) -> xr.Dataset:
        def plan(study: Study) -> list[Pass]:
            windows = _Windows.of(study, radius, source_radius or Length(2, True), over == "time")
            return [_estimate(study, windows, excluded), *_copies(study, counts_type if output else None)]

        return analyse("background", VERSION, arguments, plan, template=True, inputs=excluded)

    return with_counts_type(run)


@dataclass(frozen=True)
class _Windows:
    radius: Length
    source: Length
    centre: Length | None  # None where the window lies in the other epochs
    smaller: tuple[tuple[Length, float], ...]  # each with the ln p at which it counts as brighter

    @staticmethod
    def of(study: Study, radius: Length, source: Length, over_time: bool) -> "_Windows":
        cube = study.cube
        if over_time and cube.sizes.get("time", 1) < 2:
            raise InputError(
                f"--over time needs two or more epochs, but {cube.label} has one. Ingest with --stack time."
            )
        geometry = map_geometry(cube.label, study.coords, cube.sizes)
        pixel = Length(1.0 if radius.in_pixels else in_degrees(Length(1, True), geometry), radius.in_pixels)
        if source.in_pixels != radius.in_pixels:
            source = pixel * (
                source.value if source.in_pixels else source.value / in_degrees(pixel, geometry)
            )
        ladder = [radius * STEP**-k for k in range(1, 40)]
        if over_time:  # down to the pixel itself, which alone has the shape of a steady source
            smaller = [*(size for size in ladder if size.value >= pixel.value), pixel * 0.01]
            return _Windows(radius, source, None, tuple((size, BRIGHTER) for size in smaller))
        if radius.value < 2 * source.value * (1 - 1e-6):
            raise OptionError(
                f"radius is {radius}, but it must be at least twice the source radius, {source}. Raise it, "
                "or lower --source-radius."
            )
        levels = ((size, BRIGHTER * max(1, TRUSTED * source.value / size.value)) for size in ladder)
        kept = tuple(pair for pair in levels if pair[0].value >= SMALLEST * source.value)
        return _Windows(radius, source, source * CENTRE, kept)


def _estimate(study: Study, windows: _Windows, excluded: list[Array]) -> "_Estimate":
    """Estimate, find sources in the sum of the bands, and estimate again without them."""
    cube, driver = study.unsummed, study.driver
    geometry = map_geometry(cube.label, study.coords, cube.sizes)
    room = max(widest_on_grid(geometry) / windows.radius.value, 1) if windows.radius.in_pixels else math.inf
    wide, narrow = (
        for_discs(geometry, windows.radius * min(GROWTH[-1], room)),
        for_discs(geometry, windows.source),
    )

    def without(sources: list[Array]) -> _Estimate:
        sample, all_epochs = cube.without([*map(cube.on_bands, excluded), *sources]), None
        if windows.centre is None:
            summed = summed_by_dask(dataclasses.replace(sample, summed=("time", *sample.summed)))
            all_epochs = Cube(cube.label, driver.stage(Clean(summed.grid(), summed)))
        sample = summed_by_dask(sample)
        levels = _levels(driver(_Totals(sample.grid(), sample, len(geometry.sizes))), "time" in sample.sizes)
        return _Estimate(
            wide.grid(study.cube), sample, wide, study.cube, all_epochs, windows, levels, bool(cube.summed)
        )

    step = without([])
    for _ in range(ROUNDS):
        staged = {"counts": cube.arrays["counts"], **driver.stage(step)}
        trial = summed_by_dask(Cube(cube.label, staged, None, ("energy",) * ("energy" in cube.sizes)))
        step = without([driver.stage(_Sources(narrow.grid(trial), trial, narrow))["sources"]])
    return step


def _copies(study: Study, counts_type: str | None) -> list[Copy]:
    """The counts, mask and exposure, where no sum has changed their meaning."""
    cube = study.unsummed
    arrays = {
        name: Usable([array]) if name == "mask" else array
        for name, array in cube.arrays.items()
        if name != "model" and not set(cube.summed) & {*array.dims, *["time"] * (name == "exposure")}
    }
    units = study.source.units("exposure")
    return copy_passes(arrays, dict.fromkeys(arrays, cube.label), units, counts_type)


@dataclass(frozen=True, eq=False)
class _Totals(CubePass):
    """The counts and the template of each plane."""

    sky_dims: int

    def compute(self, block: Block, pixels: Pixels, out: Maps) -> Summary:
        counts, template, _ = pixels.cleaned()
        planes = np.ndindex(block.shape[: -self.sky_dims])
        return {
            _plane_key(block, plane): [float(counts[plane].sum()), float(template[plane].sum())]
            for plane in planes
        }


def _plane_key(block: Block, plane: tuple[int, ...]) -> str:
    return ",".join(map(str, place_in(block.region, plane).values()))


def _levels(totals: Summary, has_epochs: bool) -> dict[str, float | None]:
    """Each plane's counts over its template. One with nothing to learn from takes that of all epochs."""
    bands = {key: key.partition(",")[2] if has_epochs else key for key in totals}
    pooled: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(2))
    for key in sorted(totals):
        pooled[bands[key]] += totals[key]
    sums = {key: own if own[1] else pooled[bands[key]].tolist() for key, own in totals.items()}
    return {key: max(found, 0.5) / expected if expected else None for key, (found, expected) in sums.items()}


@dataclass(frozen=True, eq=False)
class _Estimate(NearbyPass):
    """`cube` holds the pixels that the sums may use, and `whole_cube` those that get a model."""

    whole_cube: Cube
    all_epochs: Cube | None  # `cube` summed over time
    windows: _Windows
    levels: Mapping[str, float | None]
    with_counts: bool  # summed counts cannot be copied

    nanoseconds = 300.0
    working_bytes = 128

    @property
    def maps(self) -> Mapping[str, Variable]:
        counts = {"counts": Variable("float64", VARIABLES["counts"].attrs)} if self.with_counts else {}
        return {**counts, "model": VARIABLES["model"]}

    @property
    def arrays(self) -> Iterable[Array]:
        return [
            array
            for cube in (self.cube, self.whole_cube, self.all_epochs)
            if cube
            for array in cube.arrays.values()
        ]

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "levels": None}

    def context(self, block: Block) -> Any:
        return [self.levels[_plane_key(block, plane)] for plane in self.planes(block)]

    def run(self, block: Block, cache: Cache, out: Maps) -> Summary:
        patch = self.nearby.patch(block)
        sample = self.cube.window(self.window(block), cache)
        if self.all_epochs is not None:
            every = self.all_epochs.window(patch.window(self.leading(block, self.all_epochs)), cache)
            sample = Pixels(every.counts - sample.counts, np.maximum(every.model - sample.model, 0))
        with self.whole_cube.refusing(block.region):
            counts, template, used = self.whole_cube.pixels(block.region, cache).cleaned()
        for plane in self.planes(block):
            level, wanted = self.levels[_plane_key(block, plane)], template[plane] > 0
            if level is None and wanted.any():
                where = at_place(place_in(block.region, plane))
                raise InputError(
                    f"{self.cube.label} has no pixel left to learn from{where}: all are excluded, or hold "
                    "sources. Exclude less, or lower --source-radius."
                )
            ratio = self._ratio(patch, sample.counts[plane], sample.model[plane], level or 1.0, wanted)
            out["model"][plane] = template[plane] * ratio
        if self.with_counts:
            out["counts"][...] = counts
        out["model"][~used] = np.nan
        return {
            "counts_total": int(counts.sum()),
            "model_total": float(np.nansum(out["model"], dtype=np.float64)),
        }

    def _ratio(
        self, patch: Patch, counts: Floats, template: Floats, overall: float, wanted: NDArray[np.bool_]
    ) -> Floats:
        windows = self.windows
        centre = patch.own_sums(counts, template, windows.centre, wanted) if windows.centre else np.zeros(2)
        least = centre[1] * (1 + 1e-9)

        def window(radius: Length, where: NDArray[np.bool_] = wanted) -> tuple[Floats, Floats]:
            """Elsewhere it has no template, and so no say."""
            n, t = patch.own_sums(counts, template, radius, where)
            return n - centre[0], np.where((t > least) & where, t - centre[1], 0.0)

        # Each pixel's window grows until it holds enough, whatever the rest of the block needs.
        rings, short = [window(windows.radius)], wanted
        n, t = rings[0]
        for factor in GROWTH:
            if not (short := short & ((n < ENOUGH_COUNTS) | (t == 0))).any():
                break
            rings.insert(0, window(min(windows.radius * factor, self.nearby.reach), short))
            n, t = np.where(short, rings[0][0], n), np.where(short, rings[0][1], t)
        # What even the widest window lacks is made up from the whole plane.
        lacking = np.where(t > 0, np.maximum(FEWEST_COUNTS - n, 0), FEWEST_COUNTS)
        ratio = (np.where(t > 0, n, 0) + lacking) / (t + lacking / overall)
        inner = ((window(size), level) for size, level in windows.smaller)
        for (n, t), level in itertools.chain(((ring, BRIGHTER) for ring in rings[1:]), inner):
            log_p, brighter = log_tail(Pixels(n, ratio * t, t > 0)), n > ratio * t
            disagrees = (log_p < np.where(brighter, level, FAINTER)) & ~(brighter & (n < 3))
            ratio = np.where(disagrees, (n + ~brighter) / np.where(disagrees, t, 1), ratio)
        return ratio


@dataclass(frozen=True, eq=False)
class _Sources(Trials):
    """The pixels whose aperture holds an excess."""

    @property
    def maps(self) -> Mapping[str, Variable]:
        return {"sources": Variable("bool")}

    def compute(self, block: Block, pixels: Pixels, out: Maps) -> Summary:
        tested = self.tested(block, pixels)
        out["sources"][...] = (log_tail(tested) < SOURCE_LEVEL) & (tested.counts > tested.model)
        return {}
