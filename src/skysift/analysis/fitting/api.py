"""`skysift.fit`, and the command that chooses its components from options."""

import functools
import re
import uuid
from collections.abc import Sequence
from typing import Annotated, Any

from skysift import schema
from skysift.analysis.exclusions import Exclude, recorded
from skysift.analysis.fitting.excluding import without
from skysift.analysis.fitting.output import cube_passes
from skysift.analysis.fitting.result import FitResult, profile_intervals, state_of
from skysift.analysis.fitting.solving import solve
from skysift.analysis.fitting.verdict import verdict_on
from skysift.blocks import summaries
from skysift.blocks.drivers import Driver
from skysift.blocks.jobs import Job
from skysift.blocks.passes import Pass
from skysift.blocks.source import CubeArgument, Source
from skysift.errors import OptionError
from skysift.formats.copying import with_counts_type
from skysift.formats.psf import Psf
from skysift.models import Component, Constant, Gaussian, PointSource, Sersic, Template
from skysift.models.observation import observe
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
    flag,
    items,
    whole,
)
from skysift.store.checksum import digest

VERSION = 1


def _likelihood(value: Any) -> str:
    return choice("poisson", "negative-binomial")(re.sub(r"(?<=\w)[ _](?=\w)", "-", str(value)))


def _components(value: Any) -> list[Component]:
    components = list(value) if isinstance(value, list | tuple) else [value]
    if not components or not all(isinstance(component, Component) for component in components):
        raise ValueError("a list of components, such as [Template('dif'), Sersic()]")
    names = [component.name for component in components]
    if twice := [name for name in names if names.count(name) > 1]:
        raise OptionError(
            f"Two components are named '{twice[0]}'. Give each its own name, as in Sersic('bulge')."
        )
    return components


Likelihood = Annotated[
    str, Option("The negative binomial also fits a dispersion.", _likelihood, "poisson|negative-binomial")
]
Intervals = Annotated[bool, Option("Add 1σ profile-likelihood intervals, at many more passes.", flag)]
Iterations = Annotated[int, Option("Give up after this many passes of the optimiser.", whole(1), "N")]


@checked
def fit(
    cube: CubeArgument,
    components: Annotated[
        Component | Sequence[Component] | None, Option("What adds up to the model.", _components)
    ] = None,
    *,
    likelihood: Likelihood = "poisson",
    psf: Psf = None,
    exclude: Exclude = None,
    ordering: Ordering = None,
    bands: Bands = None,
    sum_bands: SumBands = False,
    sum_time: SumTime = False,
    intervals: Intervals = False,
    max_iterations: Iterations = 300,
    output: Output = None,
    overwrite: Overwrite = False,
) -> FitResult:
    """Fit a sum of components from `skysift.models` to the counts, by maximum likelihood.

    By default there is a `Template` for each model_<name>, or else one for `model`. `exclude` keeps
    pixels out of the fit but not out of its model: a map, an array, a cut such as "|b|<2", or a list.
    `output` stores the counts with the fitted model, ready for `scan`.

    Returns
    -------
    FitResult
        Values, errors and the fitted model. Check `converged` and `warnings`.
    """
    source = Source.of(cube)
    chosen = _components(components or _templates(source))
    whole_sky, coords = observe(source, chosen, psf, bands=bands, sum_bands=sum_bands, sum_time=sum_time)
    for dim in schema.LEADING:
        schema.check_disjoint(source.label, coords, dim)
    fitted = without(whole_sky, exclude or (), source, ordering)

    def summarised(driver: Driver) -> dict[str, Any]:
        solution = solve(fitted, driver, likelihood != "poisson", max_iterations)
        summary = verdict_on(solution)
        if intervals and summary["converged"]:
            ends = profile_intervals(solution.problem, summary, summary["free"], 1.0)
            summary["intervals"] = {name: list(pair) for name, pair in ends.items()}
        return summary

    if output is None:
        return FitResult(summarised(Driver("fit")), source, coords, whole_sky, fitted)

    def plan(counts_type: str, driver: Driver) -> list[Pass]:
        summary = summarised(driver)
        return cube_passes(whole_sky, source, state_of(summary), summary, counts_type)

    options = {
        "components": list(map(_recorded, chosen)),
        "likelihood": likelihood,
        "psf": None if psf is None else digest(whole_sky.frame.psf),
        "exclude": recorded(exclude),
        "ordering": ordering,
        "bands": fitted.cube.bands and list(fitted.cube.bands),
        "sum_bands": sum_bands,
        "sum_time": sum_time,
        "intervals": intervals,
        "max_iterations": max_iterations,
    }
    job = Job("fit", VERSION, options, coords, fitted.arrays, source.origins)
    stored = with_counts_type(
        lambda counts_type: job.run(functools.partial(plan, counts_type), output, overwrite)
    )
    return FitResult(summaries.summary_of(stored), source, coords, whole_sky, fitted)


@checked
def fit_command(
    cube: CubeArgument,
    *,
    template: Annotated[
        Sequence[str] | None,
        Option(
            "Scale the cube's model_NAME; `model` scales the whole model.",
            lambda value: [name for part in items(value) for name in items(str(part))],
            "NAME",
            repeated=True,
        ),
    ] = None,
    per_band: Annotated[bool, Option("Give templates and the constant a norm for each band.", flag)] = False,
    constant: Annotated[bool, Option("Add a flat background.", flag)] = False,
    sersic: Annotated[bool, Option("Add a Sérsic profile.", flag)] = False,
    gaussian: Annotated[bool, Option("Add an elliptical Gaussian.", flag)] = False,
    point_source: Annotated[bool, Option("Add a point source, which needs --psf.", flag)] = False,
    psf: Psf = None,
    likelihood: Likelihood = "poisson",
    exclude: Exclude = None,
    ordering: Ordering = None,
    bands: Bands = None,
    sum_bands: SumBands = False,
    sum_time: SumTime = False,
    intervals: Intervals = False,
    max_iterations: Iterations = 300,
    output: Output = None,
    overwrite: Overwrite = False,
) -> dict[str, Any]:
    """Fit the model to the counts, by maximum likelihood.

    The model is the sum of the components that are named. If none is, every template of the cube is
    fitted. -o stores the counts with the fitted model, ready for `scan`.

    Returns
    -------
    dict
        The fit's summary.
    """
    source = Source.of(cube)
    components: list[Component] = [Template(name, per_band=per_band) for name in template or ()]
    components += [Constant(per_band=per_band)] * constant
    components += [Sersic()] * sersic + [Gaussian()] * gaussian + [PointSource()] * point_source
    return fit(
        source,
        components or _templates(source, per_band),
        likelihood=likelihood,
        psf=psf,
        exclude=exclude,
        ordering=ordering,
        bands=bands,
        sum_bands=sum_bands,
        sum_time=sum_time,
        intervals=intervals,
        max_iterations=max_iterations,
        output=output,
        overwrite=overwrite,
    ).summary()


def _templates(source: Source, per_band: bool = False) -> list[Component]:
    names = list(source.components)
    if not names and "counts" in source.arrays and "model" not in source.arrays:
        raise OptionError(
            f"{source.label} has no model to scale. Name what to fit, such as --sersic or Sersic()."
        )
    return [Template(name, per_band=per_band) for name in names or ["model"]]


def _recorded(component: Component) -> str:
    """A user's class may have been edited since the last run, so its result is never reused."""
    own = type(component).__module__.startswith("skysift.")
    return " ".join([repr(component), *component.reads, *[uuid.uuid4().hex] * (not own)])
