"""The estimate from the other epochs, in which steady sources are part of the model."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.analysis.background.levels import PlaneSums, levels_of
from skysift.analysis.background.result import ResultForm, ScaleTemplate
from skysift.analysis.trials import tested_pixels
from skysift.cube.selection import Cube
from skysift.engine.cube_passes import BlockData, CleanCube, CubePass, summed_by_dask
from skysift.engine.grid import Block
from skysift.engine.passes import BlockOutput, Summary
from skysift.engine.runners import Runner
from skysift.errors import InputError
from skysift.kernels.pixels import Pixels
from skysift.kernels.poisson import log_tail
from skysift.kernels.types import Floats
from skysift.schema import Variable
from skysift.sky.lengths import Length
from skysift.sky.neighbours.base import Surroundings
from skysift.sky.neighbours.choosing import for_discs, widest_on_grid
from skysift.sky.scales import in_degrees
from skysift.store.arrays import Array

ENOUGH_COUNTS, FEWEST_COUNTS = 1000, 50  # for a window not to grow, and not to borrow from its plane
GROWTH = (4, 2)
ROUNDS = 2  # of finding flares
BRIGHTER, FAINTER = math.log(0.03), math.log(1e-5)  # the ln p at which a smaller window overrules
FLARE_LEVEL = math.log(1e-5)


def check_epochs(cube: Cube) -> None:
    if cube.sizes.get("time", 1) < 2:
        raise InputError(
            f"--over time needs two or more epochs, but {cube.label} has one. Ingest with --stack time."
        )


def model_over_time(
    runner: Runner, cube: Cube, sample: Cube, radius: Length, source_radius: Length
) -> ScaleTemplate:
    """Estimate, find flares in the sum of the bands, and estimate again without them."""
    geometry = cube.geometry
    pixel = Length(1.0 if radius.in_pixels else in_degrees(Length(1, True), geometry), radius.in_pixels)
    room = max(widest_on_grid(geometry) / radius.value, 1) if radius.in_pixels else math.inf
    wider = tuple(radius * min(factor, room) for factor in GROWTH)
    ladder = (radius * 2 ** (-step / 2) for step in range(40))
    # Down to the pixel itself, which alone has the shape of a steady source.
    smaller = (radius, *(size for size in ladder if radius.value > size.value >= pixel.value), pixel * 0.01)
    wide, narrow = for_discs(geometry, wider[0]), for_discs(geometry, source_radius)

    def without(flares: list[Array]) -> _FromOtherEpochs:
        steady = sample.without(flares)
        staged = runner.stage(CleanCube(dataclasses.replace(steady, summed=("time", *steady.summed))))
        every = Cube(cube.label, {name: staged[name] for name in ("counts", "model")})
        levels = levels_of(runner.summary(PlaneSums(steady)), has_epochs=True)
        form = ResultForm.of(cube)
        return _FromOtherEpochs(
            cube, levels, form, summed_by_dask(steady), every, wider, smaller, nearby=wide
        )

    estimate = without([])
    for _ in range(ROUNDS):
        staged = {"counts": cube.arrays["counts"], **runner.stage(estimate)}
        arrays = {name: staged[name] for name in ("counts", "model")}
        trial = Cube(cube.label, arrays, None, ("energy",) * ("energy" in cube.sizes))
        estimate = without([runner.stage(_FlareApertures(trial, nearby=narrow))["flares"]])
    return estimate


@dataclass(frozen=True, eq=False)
class _FromOtherEpochs(ScaleTemplate):
    sample: Cube  # the pixels that the sums may use
    all_epochs: Cube  # their sum over time
    wider: tuple[Length, ...]
    smaller: tuple[Length, ...]

    nanoseconds = 300.0
    working_bytes = 128

    @property
    def arrays(self) -> Iterable[Array]:
        return [array for cube in (self.sample, self.cube, self.all_epochs) for array in cube.arrays.values()]

    def scaled(self, block: Block, data: BlockData, template: NDArray[Any], out: BlockOutput) -> None:
        around, leading = self.surroundings(block), self.leading(block)
        own = self.sample.window(around.window(leading), data.cache)
        bands = {dim: part for dim, part in leading.items() if dim != "time"}
        every = self.all_epochs.window(around.window(bands), data.cache)
        others = every.counts - own.counts, np.maximum(every.model - own.model, 0)
        for plane in self.planes(block):
            level = self.level(block, plane)
            ratio, counts = self._ratio(
                around, others[0][plane], others[1][plane], level.ratio if level else 1.0
            )
            out["model"][plane] = template[plane] * ratio
            out["uncertainty"][plane] = out["model"][plane] / np.sqrt(counts)

    def _ratio(
        self, around: Surroundings, counts: Floats, template: Floats, level: float
    ) -> tuple[Floats, Floats]:
        """The ratio in the widest window that no smaller one contradicts, and the counts that it rests on."""
        sums = (around.own(around.disc_sums(counts, template, size)) for size in (*self.wider, *self.smaller))
        n, t = next(sums)
        lacking = np.maximum(FEWEST_COUNTS - n, 0)
        ratio, basis = (n + lacking) / (t + lacking / level), n + lacking
        for step, (n, t) in enumerate(sums, 1):
            log_p, brighter = log_tail(Pixels(n, ratio * t, t > 0)), n > ratio * t
            disagrees = (log_p < np.where(brighter, BRIGHTER, FAINTER)) & ~(brighter & (n < 3))
            taken = disagrees | ((n >= ENOUGH_COUNTS) & (t > 0) & (step <= len(self.wider)))
            basis = np.where(taken, n + (disagrees & ~brighter), basis)
            ratio = np.where(taken, basis / np.where(taken, t, 1), ratio)
        return ratio, basis


@dataclass(frozen=True, eq=False)
class _FlareApertures(CubePass):
    """The pixels whose aperture holds an excess."""

    @property
    def maps(self) -> Mapping[str, Variable]:
        return {"flares": Variable("bool")}

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        tested, _ = tested_pixels(self, block, data)
        out["flares"][...] = (log_tail(tested) < FLARE_LEVEL) & (tested.counts > tested.model)
        return {}
