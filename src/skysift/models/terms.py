"""Components as an instrument sees them: convolved with its PSF, then times its exposure."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skysift.errors import InputError
from skysift.models.component import ComponentBase, Slopes, Values
from skysift.models.patch import Patch

_DIFFERENCE = 1e-6


class Term(NamedTuple):
    """Arrays that broadcast to a patch."""

    component: ComponentBase
    value: Any
    slopes: Slopes
    total: Any  # of this term and those before it


def terms(
    components: Sequence[ComponentBase],
    at: Patch,
    values: Mapping[str, Values],
    free: Mapping[str, Collection[str]],
    counts: NDArray[Any] | None = None,
) -> Iterator[Term]:
    """Each component's expected counts, and their derivatives in its `free` parameters.

    However faint the model is, it keeps its relative accuracy in the pixels that have `counts`.
    """
    total, psf = None, at.psf
    for component in sorted(components, key=lambda component: component.convolved):
        exposure = at.variables.get("exposure") if component.exposure else None
        wanted = [key for key in component.active(at) if key in free.get(component.name, ())]
        if component.convolved and psf is not None:
            from skysift.models.convolution import convolve

            wide = dataclasses.replace(at, margin=(psf.shape[0] // 2, psf.shape[1] // 2))
            layers = _layers(component, wide, values[component.name], wanted, (wide.y.size, wide.x.size))
            stack = np.array([np.broadcast_to(layer, (wide.y.size, wide.x.size)) for layer in layers])
            layers = list(convolve(stack, psf, _beneath(total, exposure, counts)))
        else:
            layers = _layers(component, at, values[component.name], wanted, at.shape)
        if exposure is not None:
            layers = [layer * exposure for layer in layers]
        total = layers[0] if total is None else total + layers[0]
        yield Term(component, layers[0], dict(zip(wanted, layers[1:], strict=True)), total)


def _layers(
    component: ComponentBase, at: Patch, values: Values, wanted: Sequence[str], shape: tuple[int, ...]
) -> list[Any]:
    def evaluated(values: Values) -> tuple[Any, Slopes]:
        result = component.evaluate(at, values)
        value, slopes = result if isinstance(result, tuple) else (result, {})
        return np.asarray(value, np.float64), slopes

    def difference(key: str) -> Any:
        setting, step = component.settings[key], _DIFFERENCE * (abs(values[key]) or 1.0)
        low, high = setting.clip(values[key] - step), setting.clip(values[key] + step)
        return (evaluated({**values, key: high})[0] - evaluated({**values, key: low})[0]) / (high - low)

    value, slopes = evaluated(values)
    sides = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(side not in (1, wanted_side) for side, wanted_side in sides):
        raise InputError(
            f"{type(component).__name__}.evaluate gave the shape {value.shape} for a patch of {shape}. "
            "Compute from the patch's coordinates, such as at['energy']: it may be a part of the cube."
        )
    return [value, *(slopes[key] if key in slopes else difference(key) for key in wanted)]


def _beneath(total: Any, exposure: Any, counts: NDArray[Any] | None) -> Any:
    """The least model so far under any counts in each pixel of the image, for unit exposure."""
    if counts is None:
        return np.inf
    rest = np.float64(0.0) if total is None else total
    with np.errstate(divide="ignore", invalid="ignore"):
        least = np.where(counts > 0, rest if exposure is None else rest / exposure, np.inf)
    return np.fmin.reduce(least.reshape(-1, *counts.shape[-2:]))
