"""From an observation to its best values."""

import math
from dataclasses import dataclass

from skysift.analysis.fitting.optimiser import Search, marquardt, minimise
from skysift.analysis.fitting.problem import DISPERSION, Point, Problem, with_value
from skysift.analysis.fitting.starting import starting_values, survey
from skysift.engine.passes import Summary
from skysift.engine.runners import Runner
from skysift.errors import InputError
from skysift.models.observation import Observation


@dataclass(frozen=True)
class Solution:
    problem: Problem
    point: Point
    settled: bool  # no step from here gains anything
    search: Search
    totals: Summary  # of the survey


def free_keys(observation: Observation, dispersed: bool) -> tuple[tuple[str, str], ...]:
    keys = [(c.name, key) for c in observation.components for key in c.settings if key not in c.fixed]
    return tuple(keys + [DISPERSION] * dispersed)


def solve(observation: Observation, runner: Runner, dispersed: bool, most: int) -> Solution:
    grid, search = observation.grid(), Search(most)
    totals = survey(observation, grid, runner)
    problem = Problem(
        observation, grid, runner, int(totals["data"]["used"]), free_keys(observation, dispersed)
    )
    poisson = problem.holding(DISPERSION)
    point = search.visit(poisson, starting_values(observation, grid, runner, totals), "start")
    if not math.isfinite(point.nll):
        raise InputError(
            "At the starting values the model is negative, not finite, or 0 where there are counts. "
            "Start the norms above 0, or give other values."
        )
    if dispersed:  # the scatter about a rough Poisson fit gives the dispersion its start
        point = marquardt(poisson, point, search, settled=10.0, most=3)
        start = max(point.tallies["scatter"], 0.0) / (point.tallies["scatter_per_dispersion"] or 1.0)
        point = search.visit(problem, with_value(point.state, DISPERSION, min(start, 10.0)), "start")
    return Solution(problem, *minimise(problem, point, search), search, totals)
