"""Levenberg-Marquardt on the likelihood, and L-BFGS-B for when it stalls.

Each trial costs one pass, which also gives the derivatives for the next. A point is judged by what a
Newton step from it would still gain, never by how little the last step did.
"""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skysift.analysis.fitting.problem import Point, Problem, State, label, with_value
from skysift.kernels.types import Floats

FLAT = 1e-11  # an eigenvalue of the Fisher correlations below this is rounding
_SETTLED, _SETTLED_EXACT = 5e-7, 5e-9  # gains that mean 0.001σ and 0.0001σ from the optimum
_GOOD_ENOUGH = 5e-4  # 0.03σ, when rounding stops further progress
_ROUNDING = 1e-3  # of the likelihood, from sums and from pixel averages
_SECANTS = 8
_LARGE = 100  # parameters


@dataclass
class Search:
    """The passes made so far, and how many are allowed."""

    budget: int
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def spent(self) -> bool:
        return len(self.history) >= self.budget

    def visit(self, problem: Problem, state: State, method: str, damping: float = 0.0) -> Point:
        point = problem.evaluate(state)
        values = dict(zip(map(label, problem.free), problem.vector(state).tolist(), strict=True))
        entry = {"method": method, "nll": point.nll, "damping": damping, "accepted": method == "start"}
        self.history.append({**entry, "values": values})
        return point


def minimise(problem: Problem, point: Point, search: Search) -> tuple[Point, bool]:
    """The best point found, and whether nothing nearby is better."""
    for last in (False, False, True):
        point = marquardt(problem, point, search)
        if last or search.spent or newton(problem, point)[1] < _GOOD_ENOUGH:
            break
        better = _quasi_newton(problem, point, search)
        if better is point:
            break
        point = better
    return point, newton(problem, point)[1] < _GOOD_ENOUGH


def newton(problem: Problem, point: Point) -> tuple[Floats, float]:
    """The undamped step within the bounds, and what it should gain."""
    return _step(point, _exact_or_fisher(point), 0.0, problem.limits(point.state))


def marquardt(problem: Problem, point: Point, search: Search, settled: float = 0.0, most: int = 60) -> Point:
    settled = settled or (_SETTLED if point.curvature is None else _SETTLED_EXACT)
    damping, taken, left = 0.0, 0, newton(problem, point)[1]
    secants: list[tuple[Floats, Floats]] = []
    for _ in range(most):
        if left < settled or search.spent or damping > 1e7:
            break
        # From afar, Fisher scoring lands a linear model at once, where Newton's method would creep.
        matrix = _corrected(point.fisher if taken < 2 and left > 10 else _exact_or_fisher(point), secants)
        step, gain = _step(point, matrix, damping, problem.limits(point.state))
        trial = search.visit(problem, problem.moved(point.state, step), "levenberg-marquardt", damping)
        rise = trial.above(point)
        trial_left = newton(problem, trial)[1] if math.isfinite(rise) else math.inf
        rounding = _ROUNDING + 1e-14 * abs(point.nll)
        blurred = gain < 10 * rounding and abs(rise) < rounding  # then only the gradient can tell
        accepted = (trial_left < left or rise < -gain / 4) if blurred else rise < 0
        if point.curvature is None and math.isfinite(rise) and (left < 1 or taken >= 6):
            secants = [*secants[1 - _SECANTS :], (step, trial.gradient - point.gradient)]
        if not accepted:
            damping = max(10 * damping, 0.01)
            secants = secants[-1:] if damping < 1 else []
            if left < _GOOD_ENOUGH and damping >= 1:
                break
            continue
        search.history[-1]["accepted"] = True
        if blurred or -rise > 0.4 * gain:
            damping = damping / 20 if damping > 1e-4 else 0.0
        elif -rise < 0.2 * gain:
            damping = max(2 * damping, 0.003)
        point, left, taken = trial, trial_left, taken + 1
    return point


def _exact_or_fisher(point: Point) -> Floats:
    """A template with no counts under it has no curvature, and its step still needs a scale."""
    return point.fisher if point.curvature is None else point.curvature + 1e-8 * point.fisher


def _corrected(matrix: Floats, secants: list[tuple[Floats, Floats]]) -> Floats:
    """The Fisher matrix is the curvature on average only. BFGS updates add what the last steps measured."""
    for step, change in secants:
        expected = matrix @ step
        assumed, measured = step @ expected, step @ change
        if assumed > 0 and measured < 1e3 * assumed:
            if measured < 0.2 * assumed:  # Powell's damping keeps it positive
                share = 0.8 * assumed / (assumed - measured)
                change, measured = share * change + (1 - share) * expected, 0.2 * assumed
            matrix = matrix + np.outer(change, change / measured) - np.outer(expected, expected / assumed)
    return matrix


def _step(point: Point, matrix: Floats, damping: float, limits: Floats) -> tuple[Floats, float]:
    """Minimise the damped quadratic within limits. Directions that the data do not see are left alone."""
    step, seen = np.zeros(len(matrix)), (point.fisher.diagonal() > 0) & (matrix.diagonal() > 0)
    seen &= limits[0] < limits[1]
    if not seen.any():
        return step, 0.0
    scale = np.sqrt(matrix.diagonal()[seen])
    curvature, slope = matrix[np.ix_(seen, seen)] / scale / scale[:, None], point.gradient[seen] / scale
    low, high = limits[:, seen] * scale
    if (factor := cholesky(curvature)) is None:
        sizes, axes = np.linalg.eigh(curvature)
        curvature = axes * np.where(sizes > FLAT, sizes, 1.0) @ axes.T
    damped = curvature + damping * np.eye(len(slope)) if damping else curvature
    if factor is None or damping:
        scaled = -np.linalg.solve(damped, slope)
    else:
        from scipy.linalg import cho_solve

        scaled = -cho_solve((factor, True), slope, check_finite=False)
    if (scaled < low).any() or (scaled > high).any():
        scaled = _within(damped, slope, low, high)
    step[seen] = np.where(
        scaled <= low, limits[0, seen], np.where(scaled >= high, limits[1, seen], scaled / scale)
    )
    return step, float(-(slope + curvature @ scaled / 2) @ scaled)


def cholesky(correlations: Floats) -> Floats | None:
    """The factor of a large matrix that has no flat direction. It costs a tenth of the eigenvectors."""
    if len(correlations) < _LARGE:
        return None
    from scipy.linalg.lapack import dpotrf  # slower to load than a small fit is to run

    factor, failure = dpotrf(correlations, lower=True)
    return None if failure or not factor.diagonal().min() ** 2 > 1e-6 else factor


def _within(matrix: Floats, slope: Floats, low: Floats, high: Floats) -> Floats:
    """The minimum of a positive quadratic in a box around 0, by the active-set method.

    SciPy's bounded least squares would serve, but importing it takes longer than a small fit.
    """
    step, held = np.zeros(len(slope)), ((low == 0) & (slope > 0)) | ((high == 0) & (slope < 0))
    for _ in range(10 * len(slope)):
        change = np.zeros(len(slope))
        change[~held] = -np.linalg.solve(matrix[~held][:, ~held], (slope + matrix @ step)[~held])
        ends = np.where(change > 0, high, low)
        room = np.divide(ends - step, change, out=np.full(len(step), np.inf), where=change != 0)
        if room[first := room.argmin()] < 1:
            step += room[first] * change
            step[first], held[first] = ends[first], True
            continue
        step += change
        inward = held * np.where(step <= low, -1, 1) * (slope + matrix @ step)
        if inward.max() <= 1e-12:
            break
        held[inward.argmax()] = False
    return step


def _quasi_newton(problem: Problem, start: Point, search: Search) -> Point:
    """L-BFGS-B needs no Fisher matrix, which is what misleads the first method when it stalls."""
    from scipy.optimize import minimize

    diagonal, origin = start.fisher.diagonal(), problem.vector(start.state)
    scale = np.divide(1, np.sqrt(diagonal), out=np.zeros(len(origin)), where=diagonal > 0)
    settings = [problem.setting(key) for key in problem.free]
    ends = np.array(
        [
            (max(s.low, value / 100), min(s.high, value * 100)) if s.relative else (s.low, s.high)
            for s, value in zip(settings, origin, strict=True)
        ]
    )
    best = start

    def objective(shift: Floats) -> tuple[float, Floats]:
        nonlocal best
        if search.spent:
            raise StopIteration
        state = start.state
        for key, value in zip(problem.free, np.clip(origin + scale * shift, *ends.T).tolist(), strict=True):
            state = with_value(state, key, value)
        point = search.visit(problem, problem.moved(state, np.zeros(len(origin))), "l-bfgs-b")
        if point.above(best) < 0:
            best, search.history[-1]["accepted"] = point, True
        if not math.isfinite(point.nll):  # a steep bowl around the start turns the line search back
            return 1e3 * float(1 + shift @ shift), 2e3 * shift
        return point.above(start), point.gradient * scale

    bounds = (ends - origin[:, None]) / np.where(scale > 0, scale, 1)[:, None]
    options = {"maxfun": 60, "ftol": 1e-12, "gtol": 1e-4}
    with contextlib.suppress(StopIteration):
        minimize(
            objective, np.zeros(len(origin)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
    return best
