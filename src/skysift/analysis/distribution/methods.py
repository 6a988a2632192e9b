"""`skysift.Distribution`: what users call."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import xarray as xr

from skysift.analysis.distribution import inputs
from skysift.analysis.distribution.inputs import Edges
from skysift.analysis.distribution.marginals import marginal, normaliser
from skysift.analysis.distribution.mass import Kind, Mass
from skysift.analysis.distribution.mixtures import mix
from skysift.analysis.distribution.space import Dims, Space
from skysift.analysis.distribution.statistics import statistics_pass
from skysift.analysis.distribution.tallies import Covariance, Moments, Tally, statistic
from skysift.config.options import items
from skysift.cube.contents import Contents, CubeLike
from skysift.engine import lazy
from skysift.errors import InputError, OptionError
from skysift.sky.marker import marked_dataset
from skysift.wording import show_sizes

Dim = str | Sequence[str]


class Distribution:
    """A non-negative array as a probability distribution over its named, binned dimensions.

    `mass` holds the mass of each cell, on any scale, with NaN where masked. It is not copied, and
    its values are checked by the method that reads them. `weights` multiply it, broadcast by name.
    `edges` gives some dimensions their n + 1 edges. The others take theirs from the coordinates
    `<dim>_min` and `<dim>_max`, or else midway between the values of their own coordinate.

    Every method takes `given`, the dimensions to condition on, and sums over those not named. It
    returns a DataArray, which is lazy unless the data is in memory, with NaN for a condition that
    has no mass. A list in place of a dimension stacks the results along `variable`.
    """

    def __init__(self, mass: xr.DataArray, edges: Edges = None, weights: xr.DataArray | None = None) -> None:
        plain, self._space = inputs.from_array("the mass", mass, "amount", edges)
        self._mass = inputs.times_weights(plain, self._space, weights)

    @classmethod
    def from_density(
        cls, density: xr.DataArray, edges: Edges = None, weights: xr.DataArray | None = None
    ) -> Self:
        """From mass per unit volume of all the dimensions."""
        return cls._from_density("the density", density, "amount", edges).weighted(weights)

    @classmethod
    def from_log_density(
        cls, log_density: xr.DataArray, edges: Edges = None, weights: xr.DataArray | None = None
    ) -> Self:
        """From the natural logarithm of a density, however far that would underflow or overflow."""
        return cls._from_density("the log density", log_density, "log", edges).weighted(weights)

    @classmethod
    def from_cube(
        cls,
        cube: CubeLike,
        variable: str = "counts",
        *,
        edges: Edges = None,
        weights: xr.DataArray | str | None = None,
    ) -> Self:
        """From a variable of a cube or a store, without its masked pixels.

        The variable "components" is the mixture of every `model_<name>`. `weights` may name a
        variable or a coordinate of the cube.
        """
        return cls._of(*inputs.from_cube(Contents.of(cube), variable, weights, edges))

    @classmethod
    def mixture(
        cls,
        components: Mapping[Any, "Distribution"] | Sequence["Distribution"],
        weights: Mapping[Any, float] | Sequence[float] | None = None,
    ) -> Self:
        """Σ wᵢ·pᵢ, with the weights scaled to sum to 1. Without weights, each brings its own mass.

        The mixture has one more dimension, `component`. Like any other it is summed over, unless
        it is named as a variable or in `given`.
        """
        named = dict(components if isinstance(components, Mapping) else enumerate(components))
        if not named or not all(isinstance(part, Distribution) for part in named.values()):
            raise InputError("A mixture needs a list or a dict of one or more skysift.Distribution.")
        return cls._of(*mix({name: (part._mass, part._space) for name, part in named.items()}, weights))

    def weighted(self, weights: xr.DataArray | None) -> Self:
        """This distribution with its mass multiplied by `weights`, such as the light of each cell."""
        return self._of(inputs.times_weights(self._mass, self._space, weights), self._space)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self._space.sizes)

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self._space.sizes)

    def __repr__(self) -> str:
        return f"<skysift.Distribution {show_sizes(self.sizes)}>"

    def p(self, *dims: Dim, given: Dims = None, density: bool = True) -> xr.DataArray:
        """p(dims | given), with the dimensions in that order: a density, or the probability of each bin."""
        result = self._normalised(self._mass, dims, given, density)
        return (result.copy(data=np.exp(result.data)) if self._mass.log else result).rename("p")

    def log_p(self, *dims: Dim, given: Dims = None, density: bool = True) -> xr.DataArray:
        """ln p(dims | given). It is summed in log space, so it is finite wherever there is any mass."""
        return self._normalised(dataclasses.replace(self._mass, log=True), dims, given, density).rename(
            "log_p"
        )

    def mean(self, dim: Dim, given: Dims = None) -> xr.DataArray:
        """E(x). Like all ordinary moments, it puts each bin's mass at its coordinate."""
        return self._moment("mean", dim, given)

    def variance(self, dim: Dim, given: Dims = None) -> xr.DataArray:
        """μ₂ = σ²."""
        return self._moment("variance", dim, given)

    def skewness(self, dim: Dim, given: Dims = None) -> xr.DataArray:
        """μ₃/σ³, or NaN where all the mass is in one bin."""
        return self._moment("skewness", dim, given)

    def kurtosis(self, dim: Dim, given: Dims = None) -> xr.DataArray:
        """μ₄/σ⁴, or NaN where all the mass is in one bin."""
        return self._moment("kurtosis", dim, given)

    def excess_kurtosis(self, dim: Dim, given: Dims = None) -> xr.DataArray:
        """μ₄/σ⁴ − 3."""
        return self._moment("excess_kurtosis", dim, given)

    def central_moment(self, dim: Dim, order: int, given: Dims = None) -> xr.DataArray:
        """μₙ = E((x − E(x))ⁿ)."""
        return self._moment(_of_order("central_moment", order), dim, given)

    def excess_moment(self, dim: Dim, order: int, given: Dims = None) -> xr.DataArray:
        """μₙ/σⁿ less a Gaussian's, which is (n − 1)!! for even n and 0 for odd n."""
        return self._moment(_of_order("excess_moment", order), dim, given)

    def moment(
        self, dim: Dim, order: int, given: Dims = None, about: float | xr.DataArray = 0.0
    ) -> xr.DataArray:
        """E((x − about)ⁿ). `about` may vary with the conditions, and along `variable`."""
        highest = statistic(_of_order("central_moment", order))[1]
        names = [f"central_moment{k}" for k in range(highest + 1)]

        def one(dim: str) -> xr.DataArray:
            maps = self._maps(Moments(self._space.bins(dim), ("mean", *names)), given)
            is_stacked = isinstance(about, xr.DataArray) and "variable" in about.dims
            with xr.set_options(arithmetic_join="exact"):
                shift = maps["mean"] - (
                    xr.DataArray(about).sel(variable=dim, drop=True) if is_stacked else about
                )
            terms = [
                math.comb(highest, k) * maps[name] * shift ** (highest - k) for k, name in enumerate(names)
            ]
            return sum(terms[1:], terms[0]).drop_attrs(deep=False).rename(f"moment{highest}")

        return self._stacked(dim, one)

    def l_mean(self, dim: Dim, given: Dims = None) -> xr.DataArray:
        """λ₁. Like all L-moments, it spreads each bin's mass evenly between its edges."""
        return self._moment("l_mean", dim, given)

    def l_variance(self, dim: Dim, given: Dims = None) -> xr.DataArray:
        """λ₂, the L-scale: half the mean distance between two draws."""
        return self._moment("l_variance", dim, given)

    def l_skewness(self, dim: Dim, given: Dims = None) -> xr.DataArray:
        """λ₃/λ₂."""
        return self._moment("l_skewness", dim, given)

    def l_kurtosis(self, dim: Dim, given: Dims = None) -> xr.DataArray:
        """λ₄/λ₂."""
        return self._moment("l_kurtosis", dim, given)

    def excess_l_kurtosis(self, dim: Dim, given: Dims = None) -> xr.DataArray:
        """λ₄/λ₂ less a Gaussian's 0.1226."""
        return self._moment("excess_l_kurtosis", dim, given)

    def l_moment(self, dim: Dim, order: int, given: Dims = None) -> xr.DataArray:
        """λₙ = ∫ x·P*ₙ₋₁(F) dF, with the shifted Legendre polynomial P* (Hosking 1990)."""
        return self._moment(_of_order("l_moment", order), dim, given)

    def excess_l_moment(self, dim: Dim, order: int, given: Dims = None) -> xr.DataArray:
        """λₙ/λ₂ less a Gaussian's."""
        return self._moment(_of_order("excess_l_moment", order), dim, given)

    def covariance(self, first: Dim, second: Dim, given: Dims = None) -> xr.DataArray:
        """E((x − E(x))·(y − E(y))). Two lists give a matrix over `variable` and `other`."""
        return self._of_pair("covariance", first, second, given)

    def correlation(self, first: Dim, second: Dim, given: Dims = None) -> xr.DataArray:
        """The covariance over both standard deviations, or NaN where one of them is 0."""
        return self._of_pair("correlation", first, second, given)

    def plot(
        self,
        *dims: Dim,
        given: Dims = None,
        moments: Sequence[str] = ("mean", "variance", "skewness", "kurtosis"),
        **options: Any,
    ) -> Any:
        """Draw the density, or maps of its moments, and return the matplotlib Figure.

        One dimension gives a curve, or one for each position along `given`; none gives the curve of each;
        two give their joint density. Given two dimensions, or HEALPix cells, one dimension gives maps of
        its `moments`. `options`, such as `ax`, are those of `Dataset.skysift.plot`.
        """
        variables = [name for dim in dims for name in self._space.named(dim)]
        conditions = self._space.named(given)
        if len(variables) == 1 and (len(conditions) > 1 or conditions == ["cell"]):
            names = tuple(items(moments))
            for name in names:
                statistic(name)  # which refuses an unknown one
            maps = self._maps(Moments(self._space.bins(variables[0]), names), conditions)
            return maps[list(names)].skysift.plot(**options)
        if conditions and not variables:
            raise OptionError(
                f"Name the dimension to draw for each {conditions[0]}, as in plot(dim, given=...)."
            )
        bar = f" | {', '.join(conditions)}" if conditions else ""
        joint = [variables] if variables else [[dim] for dim in self.dims]
        densities = {f"p({', '.join(own)}{bar})": self.p(own, given=conditions) for own in joint}
        if not variables:  # what each keeps of the dimensions that it sums would clash
            densities = {name: values.reset_coords(drop=True) for name, values in densities.items()}
        if len(variables) == 1 and variables != ["cell"]:
            options.setdefault("along", variables[0])
        return xr.Dataset(densities).skysift.plot(**options)

    @classmethod
    def _of(cls, mass: Mass, space: Space) -> Self:
        made = cls.__new__(cls)
        made._mass, made._space = mass, space
        return made

    @classmethod
    def _from_density(cls, name: str, values: xr.DataArray, kind: Kind, edges: Edges) -> Self:
        density, space = inputs.from_array(name, values, kind, edges)
        return cls._of(inputs.times_volumes(density, space), space)

    def _normalised(self, mass: Mass, dims: Sequence[Dim], given: Dims, density: bool) -> xr.DataArray:
        """The probability, or its logarithm if the mass is kept as one."""
        space = self._space
        variables, conditions = (
            self._variables([name for dim in dims for name in space.named(dim)]),
            space.named(given),
        )
        space.check_roles(variables, conditions)
        widths = [xr.Variable(d, w) for d in variables if density and (w := space.widths(d)) is not None]
        joint = marginal(mass, [*variables, *conditions])
        total = normaliser(mass.replaced_by(joint), conditions)
        if mass.log:
            for divisor in (total, *(width.copy(data=np.log(width.data)) for width in widths)):
                joint -= divisor
        else:
            for divisor in (total, *widths):
                joint /= divisor
        return xr.DataArray(joint, space.coords_of([*variables, *conditions]).coords)

    def _moment(self, name: str, dim: Dim, given: Dims) -> xr.DataArray:
        return self._stacked(
            dim, lambda one: self._maps(Moments(self._space.bins(one), (name,)), given)[name]
        )

    def _of_pair(self, name: str, first: Dim, second: Dim, given: Dims) -> xr.DataArray:
        def of(a: str, b: str) -> xr.DataArray:
            return self._maps(Covariance(self._space.bins(a), self._space.bins(b), name), given)[name]

        inner = "variable" if self._is_one(first) else "other"
        return self._stacked(first, lambda a: self._stacked(second, lambda b: of(a, b), inner))

    def _maps(self, tally: Tally, given: Dims) -> xr.Dataset:
        conditions = self._space.named(given)
        self._space.check_roles(tally.dims, conditions)
        maps, _ = lazy.maps_of(statistics_pass(self._mass, tally, conditions), "moments")
        return marked_dataset(maps, self._space.coords_of(conditions))

    def _stacked(self, dim: Dim, one: Callable[[str], xr.DataArray], along: str = "variable") -> xr.DataArray:
        dims = self._variables(self._space.named(dim))
        if self._is_one(dim):
            return one(dims[0])
        index = xr.DataArray(dims, dims=along)
        stack = xr.concat(list(map(one, dims)), index, coords="minimal", compat="override")
        return stack.drop_attrs(deep=False)  # each dimension has units of its own

    def _is_one(self, dim: Dim) -> bool:
        return isinstance(dim, str) and len(self._space.named(dim)) == 1

    def _variables(self, dims: list[str]) -> list[str]:
        if not dims:
            raise OptionError(f"Name at least one of the dimensions {', '.join(self.dims)}.")
        return dims


def _of_order(kind: str, order: int) -> str:
    if isinstance(order, bool) or not isinstance(order, int | np.integer):
        raise OptionError(f"The order of a moment must be a whole number, not {order!r}.")
    return f"{kind}{order}"
