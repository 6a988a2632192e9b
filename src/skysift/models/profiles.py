"""Elliptical profiles, averaged over each pixel.

With dx, dy from (`x`, `y`), r² = (dx·sin pa - dy·cos pa)² + ((dx·cos pa + dy·sin pa)/q)².
"""

import cmath
import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np
from scipy.special import digamma, gammaincinv

from skysift.errors import OptionError
from skysift.kernels.sersic import sersic_layers
from skysift.kernels.types import Floats
from skysift.models.component import Parameter, Slopes, Values
from skysift.models.located import Blob, Located
from skysift.models.patch import Patch

_ELLIPSE = {
    "x": Parameter(),
    "y": Parameter(),
    "q": Parameter(low=0.02, high=1.0, relative=True),
    "pa": Parameter(),
}
_RADIUS = Parameter(low=0.02, high=1e6, relative=True)
_AMPLITUDE = Parameter(low=0.0, relative=True)
# Bounds cannot be widened beyond these: the cost of averaging over pixels has no limit there.
_WIDEST = {"q": (1e-3, 1.0), "n": (0.05, 30.0), "r_eff": (1e-4, 1e12), "sigma": (1e-4, 1e12)}


class _Elliptical(Located):
    convolved = True
    radius: ClassVar[str]

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__(name, **options)
        for key in self.bounds.keys() & _WIDEST.keys():
            setting, (least, most) = self.settings[key], _WIDEST[key]
            low, high = max(setting.low, least), min(setting.high, most)
            if low > high or not low <= self.given.get(key, low) <= high:
                raise OptionError(f"{self.name}.{key} must lie within {least:g} to {most:g}.")
            self.settings[key] = dataclasses.replace(setting, low=low, high=high)
        if "q" in self.fixed and self.given["q"] == 1:  # a circle has no angle
            self.settings["pa"] = Parameter(self.given.get("pa", 0.0))
            self.fixed.add("pa")

    def ranges(self, free: Collection[str]) -> Mapping[str, Parameter]:
        if not self._turns_freely(free):
            return self.settings
        return {**self.settings, "q": dataclasses.replace(self.settings["q"], high=math.inf)}

    def moved(self, values: Values, step: Values) -> dict[str, float]:
        moved = super().moved(values, step)
        if self._turns_freely(step):
            # q and pa are polar coordinates. A straight line in their plane passes through round
            # shapes with no bound at q = 1 in its way, and keeps the area on its course.
            flat = -math.log(values["q"])
            plane = complex(flat - step["q"] / values["q"], 2 * flat * step["pa"])
            q = self.settings["q"].clip(math.exp(-abs(plane)))
            moved[self.radius] *= math.sqrt(max(moved["q"], self.settings["q"].low) / q)
            moved |= {"q": q, "pa": values["pa"] + cmath.phase(plane) / 2}
        if "pa" in step and "pa" not in self.bounds:
            moved["pa"] = moved["pa"] % math.pi % math.pi  # twice, as a tiny negative angle rounds to π
        return {key: self.settings[key].clip(value) for key, value in moved.items()}

    def _turns_freely(self, free: Collection[str]) -> bool:
        unbounded = "pa" not in self.bounds and self.settings["q"].high == 1
        return unbounded and all(key in free for key in ("q", "pa", self.radius))

    def _ellipse(self, blob: Blob) -> dict[str, float]:
        pa, setting = blob.pa, self.settings["pa"]
        if "pa" in self.bounds and math.isfinite(middle := (setting.low + setting.high) / 2):
            pa = middle + math.remainder(pa - middle, math.pi)
        return {"x": blob.x, "y": blob.y, "q": blob.q, "pa": pa}

    def _mix(self, values: Values, n: float, b: float) -> tuple[Floats, dict[str, Floats]]:
        """The kernel's axes, and the derivatives of exp(-b·(s - 1)) as combinations of its moments."""
        q, radius, sin, cos = values["q"], values[self.radius], math.sin(values["pa"]), math.cos(values["pa"])
        axes = np.array([[sin, -cos], [cos / q, sin / q]]) / radius
        _, fs, _, gu, gv, gvv, guv = np.eye(7) * (b / n)
        return axes, {
            "x": gu * axes[0, 0] + gv * axes[1, 0],
            "y": gu * axes[0, 1] + gv * axes[1, 1],
            "q": gvv / q,
            "pa": guv * (1 / q - q),
            self.radius: fs / radius,
        }

    def _layers(
        self, at: Patch, values: Values, axes: Floats, n: float, b: float, value: Floats, slopes: Slopes
    ) -> tuple[Floats, Slopes]:
        mix = np.array([value, *slopes.values()])
        layers = sersic_layers(at.x - values["x"], at.y[:, 0] - values["y"], axes, n, b, mix)
        return layers[0], dict(zip(slopes, layers[1:], strict=True))


class Sersic(_Elliptical):
    """I = i_eff·exp(-b_n·((r/r_eff)^(1/n) - 1)), with b_n such that r_eff holds half the light."""

    parameters: ClassVar[Mapping[str, Parameter]] = {
        **_ELLIPSE,
        "n": Parameter(low=0.2, high=10.0, relative=True),
        "r_eff": _RADIUS,
        "i_eff": _AMPLITUDE,
    }
    radius = "r_eff"

    def evaluate(self, at: Patch, values: Values) -> tuple[Floats, Slopes]:
        n, i_eff = values["n"], values["i_eff"]
        b, b_slope = _half_light(n)
        axes, slopes = self._mix(values, n, b)
        f, fs, fs_log = np.eye(3, 7)
        slopes["n"] = b_slope * (f - fs) + fs_log * (b / (2 * n * n))
        scaled = {key: slope * i_eff for key, slope in slopes.items()}
        return self._layers(at, values, axes, n, b, f * i_eff, {**scaled, "i_eff": f})

    def flux(self, values: Values) -> tuple[float, Values]:
        """2π·q·r_eff²·i_eff·n·e^b·Γ(2n)/b^2n."""
        q, n, r_eff, i_eff = (values[key] for key in ("q", "n", "r_eff", "i_eff"))
        b, b_slope = _half_light(n)
        flux = 2 * math.pi * q * r_eff**2 * i_eff * n * math.exp(b + math.lgamma(2 * n) - 2 * n * math.log(b))
        per_n = 1 / n + b_slope * (1 - 2 * n / b) + 2 * float(digamma(2 * n)) - 2 * math.log(b)
        return flux, {"q": flux / q, "n": flux * per_n, "r_eff": 2 * flux / r_eff, "i_eff": flux / i_eff}

    def moved(self, values: Values, step: Values) -> dict[str, float]:
        moved = super().moved(values, step)
        if "i_eff" in step:  # the data pin down the flux, so the likelihood's valley is straight in that
            flux, slopes = self.flux(values)
            growth = math.exp(sum(slopes.get(key, 0.0) * change for key, change in step.items()) / flux)
            if not self.bounds.keys() & {"i_eff"}:
                moved["i_eff"] *= flux * growth / self.flux(moved)[0]
        return moved

    def guess(self, blob: Blob) -> dict[str, float]:
        n = float(np.interp(blob.concentration, [2.9, 3.6, 5.7, 11.3], [0.6, 1.0, 2.0, 4.0]))
        shape = self._allowed({**self._ellipse(blob), "n": n, "r_eff": blob.radius})
        return shape | self._allowed({"i_eff": blob.flux / self.flux({**shape, "i_eff": 1.0})[0]})


class Gaussian(_Elliptical):
    """I = flux/(2π·q·sigma²)·exp(-r²/(2·sigma²)). With fixed={"q": 1} it is round."""

    parameters: ClassVar[Mapping[str, Parameter]] = {**_ELLIPSE, "sigma": _RADIUS, "flux": _AMPLITUDE}
    radius = "sigma"

    def evaluate(self, at: Patch, values: Values) -> tuple[Floats, Slopes]:
        q, sigma, flux = values["q"], values["sigma"], values["flux"]
        axes, slopes = self._mix(values, 0.5, 0.5)
        f, unit = np.eye(7)[0], math.exp(-0.5) / (2 * math.pi * q * sigma**2)
        slopes["q"] -= f / q
        slopes["sigma"] -= 2 * f / sigma
        scaled = {key: slope * (flux * unit) for key, slope in slopes.items()}
        return self._layers(at, values, axes, 0.5, 0.5, f * (flux * unit), {**scaled, "flux": f * unit})

    def flux(self, values: Values) -> tuple[float, Values]:
        return values["flux"], {"flux": 1.0}

    def guess(self, blob: Blob) -> dict[str, float]:
        sigma = blob.radius / math.sqrt(math.log(4))
        return self._allowed({**self._ellipse(blob), "sigma": sigma, "flux": blob.flux})


@functools.lru_cache(maxsize=16)
def _half_light(n: float) -> tuple[float, float]:
    """b_n, and its derivative to 1e-10: the inverse gamma function has none in closed form."""
    step = 1e-5 * n
    below, b, above = gammaincinv(2 * np.array([n - step, n, n + step]), 0.5).tolist()
    return b, (above - below) / (2 * step)
