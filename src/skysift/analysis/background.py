"""A model from the data: the cube's own model, exposure or 1, scaled to the counts around each pixel."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from skysift.analysis.exclusions import Exclude, exclusion_maps, recorded
from skysift.analysis.tallies import check_totals, plane_totals, tally
from skysift.analysis.trials import tested_pixels
from skysift.config.options import Bands, Option, Ordering, Overwrite, SumBands, SumTime, choice
from skysift.cube.arrays import Usable
from skysift.cube.contents import CubeArgument
from skysift.cube.selection import Cube, select
from skysift.engine.copying import Copy, copy_passes
from skysift.engine.cube_passes import BlockData, CleanCube, CubePass, summed_by_dask
from skysift.engine.grid import Block
from skysift.engine.passes import BlockOutput, Summary
from skysift.engine.plans import MapPlan
from skysift.engine.runners import Runner
from skysift.engine.targets import Output, analysis
from skysift.errors import InputError, OptionError
from skysift.kernels.pixels import Pixels
from skysift.kernels.poisson import log_tail
from skysift.kernels.types import Floats
from skysift.schema import VARIABLES, Variable, place_in
from skysift.sky.lengths import Length, LengthLike, length
from skysift.sky.neighbours.base import Surroundings
from skysift.sky.neighbours.choosing import for_discs, widest_on_grid
from skysift.sky.scales import in_degrees
from skysift.store.arrays import Array
from skysift.wording import at_place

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


@analysis(version=2)
def background(
    cube: CubeArgument,
    *,
    radius: Annotated[
        LengthLike, Option("The window: 2deg, 30arcmin or 40px. Over time, a few pixels.", length, "R")
    ],
    over: Annotated[
        str, Option("Average around each pixel, or over the other epochs.", choice("sky", "time"), "sky|time")
    ] = "sky",
    source_radius: Annotated[
        LengthLike | None,
        Option("The aperture in which sources are found and left out. 2px by default.", length, "R"),
    ] = None,
    exclude: Exclude = None,
    ordering: Ordering = None,
    bands: Bands = None,
    sum_bands: SumBands = False,
    sum_time: SumTime = False,
    output: Output = None,
    overwrite: Overwrite = False,
) -> MapPlan:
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
    selected = select(cube, bands, sum_bands, sum_time, needs_model=False)
    excluded = exclusion_maps(exclude, selected.contents, ordering)
    windows = _Windows.of(selected, length(radius), length(source_radius or "2px"), over == "time")
    return MapPlan(
        selected,
        lambda runner: [
            _estimate(runner, selected, windows, excluded),
            *_copies(selected, output is not None),
        ],
        also_reads=excluded,
        options={"exclude": recorded(exclude)},
    )


@dataclass(frozen=True)
class _Windows:
    radius: Length
    source: Length
    centre: Length | None  # None where the window lies in the other epochs
    smaller: tuple[tuple[Length, float], ...]  # each with the ln p at which it counts as brighter

    @staticmethod
    def of(cube: Cube, radius: Length, source: Length, over_time: bool) -> "_Windows":
        if over_time and cube.sizes.get("time", 1) < 2:
            raise InputError(
                f"--over time needs two or more epochs, but {cube.label} has one. Ingest with --stack time."
            )
        geometry = cube.geometry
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


def _estimate(runner: Runner, cube: Cube, windows: _Windows, excluded: list[Array]) -> "_Estimate":
    """Estimate, find sources in the sum of the bands, and estimate again without them."""
    geometry = cube.geometry
    room = max(widest_on_grid(geometry) / windows.radius.value, 1) if windows.radius.in_pixels else math.inf
    wide, narrow = (
        for_discs(geometry, windows.radius * min(GROWTH[-1], room)),
        for_discs(geometry, windows.source),
    )

    def without(sources: list[Array]) -> _Estimate:
        sample, all_epochs = cube.without([*map(cube.on_bands, excluded), *sources]), None
        if windows.centre is None:
            summed = dataclasses.replace(sample, summed=("time", *sample.summed))
            staged = runner.stage(CleanCube(summed))
            all_epochs = Cube(cube.label, {name: staged[name] for name in ("counts", "model")})
        levels = _levels(runner.summary(_Totals(sample)), "time" in sample.sizes)
        has_model = cube.contents.model() is not None
        return _Estimate(
            cube,
            summed_by_dask(sample),
            all_epochs,
            windows,
            levels,
            bool(cube.summed),
            has_model,
            nearby=wide,
        )

    estimate = without([])
    for _ in range(ROUNDS):
        staged = {"counts": cube.arrays["counts"], **runner.stage(estimate)}
        trial = Cube(cube.label, staged, None, ("energy",) * ("energy" in cube.sizes))
        estimate = without([runner.stage(_Sources(trial, nearby=narrow))["sources"]])
    return estimate


def _copies(cube: Cube, is_stored: bool) -> list[Copy]:
    """The counts, mask and exposure, where no sum has changed their meaning."""
    arrays = {
        name: Usable([array]) if name == "mask" else array
        for name, array in cube.arrays.items()
        if name != "model" and not set(cube.summed) & {*array.dims, *["time"] * (name == "exposure")}
    }
    units = cube.contents.units("exposure")
    return copy_passes(arrays, dict.fromkeys(arrays, cube.label), units, is_stored)


@dataclass(frozen=True, eq=False)
class _Totals(CubePass):
    """The counts and the template of each plane."""

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        counts, template, _ = data.pixels.cleaned()
        return {
            _plane_key(block, plane): [float(counts[plane].sum()), float(template[plane].sum())]
            for plane in self.planes(block)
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
class _Estimate(CubePass):
    """`cube` holds the pixels that get a model, and `sample` those that the sums may use."""

    sample: Cube
    all_epochs: Cube | None  # `sample` summed over time
    windows: _Windows
    levels: Mapping[str, float | None]
    with_counts: bool  # summed counts cannot be copied
    has_model: bool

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
            for cube in (self.sample, self.cube, self.all_epochs)
            if cube
            for array in cube.arrays.values()
        ]

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "levels": None}

    def context(self, block: Block) -> Any:
        return [self.levels[_plane_key(block, plane)] for plane in self.planes(block)]

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        patch, cache, leading = self.surroundings(block), data.cache, self.leading(block)
        sample = self.sample.window(patch.window(leading), cache)
        if self.all_epochs is not None:
            every = self.all_epochs.window(
                patch.window({d: leading[d] for d in leading if d != "time"}), cache
            )
            sample = Pixels(every.counts - sample.counts, np.maximum(every.model - sample.model, 0))
        counts, template, used = self.cube.pixels(block.region, cache).cleaned()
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
        models = {"given": template, "estimated": np.nan_to_num(out["model"])}
        return {
            key: tally(leading, plane_totals(leading, Pixels(counts, model, used)))
            for key, model in models.items()
        }

    def describe(self, total: Summary) -> dict[str, Any]:
        warnings = check_totals(self.cube, total["estimated"])
        if self.has_model:
            warnings += [f"Before the estimate: {text}" for text in check_totals(self.cube, total["given"])]
        _, counts, model = total["estimated"]["all"]
        return {"counts_total": int(counts), "model_total": model, "warnings": warnings}

    def _ratio(
        self, patch: Surroundings, counts: Floats, template: Floats, overall: float, wanted: NDArray[np.bool_]
    ) -> Floats:
        assert self.nearby is not None
        windows, widest = self.windows, self.nearby.reach
        centre = patch.own_sums(counts, template, windows.centre, wanted) if windows.centre else np.zeros(2)
        least = centre[1] * (1 + 1e-9)

        def window(radius: Length, where: NDArray[np.bool_] = wanted) -> tuple[Floats, Floats]:
            """Outside `where` the template sum is 0, so those pixels keep their estimate."""
            n, t = patch.own_sums(counts, template, radius, where)
            return n - centre[0], np.where((t > least) & where, t - centre[1], 0.0)

        # Each pixel's window grows until it holds enough, whatever the rest of the block needs.
        rings, short = [window(windows.radius)], wanted
        n, t = rings[0]
        for factor in GROWTH:
            if not (short := short & ((n < ENOUGH_COUNTS) | (t == 0))).any():
                break
            rings.insert(0, window(min(windows.radius * factor, widest), short))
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
class _Sources(CubePass):
    """The pixels whose aperture holds an excess."""

    @property
    def maps(self) -> Mapping[str, Variable]:
        return {"sources": Variable("bool")}

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        tested, _ = tested_pixels(self, block, data)
        out["sources"][...] = (log_tail(tested) < SOURCE_LEVEL) & (tested.counts > tested.model)
        return {}
