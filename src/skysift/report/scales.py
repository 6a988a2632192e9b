"""Colour scales. All can be read with any common colour blindness, and none holds the grey of a mask."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import AsinhNorm, Colormap, ListedColormap, Normalize
from numpy.typing import NDArray

Kind = Literal["logp", "sigma", "root_ts", "signed", "counts", "plain"]

MASKED = "#8c8c8c"
CAPS = {"logp": 15.0, "root_ts": 15.0, "sigma": 5.0}
_COLOURS = {"root_ts": "magma", "counts": "magma", "plain": "viridis"}
_FADE = (0, 0.17, 0.27, 0.42, 1), (0, 0.02, 0.15, 0.55, 1)  # shares of the scale, and their depth of colour
_SAMPLE = 200_000


@dataclass(frozen=True)
class Scale:
    kind: Kind
    low: float
    high: float
    knee: float | None = None  # where an asinh stretch turns from linear to logarithmic

    @property
    def diverging(self) -> bool:
        return self.kind not in _COLOURS

    def colours(self, name: Any = None) -> Colormap:
        colours = colormaps.get_cmap(name or _COLOURS.get(self.kind, "RdBu_r"))
        if name is None and self.kind == "logp":
            # The extreme of many sound pixels is near 2 or 3, which would tint the whole sky as an excess.
            share = np.linspace(-1, 1, 255)
            depth = np.sign(share) * np.interp(abs(share), *_FADE)
            colours = ListedColormap(colours((depth + 1) / 2), colours.name)
        return colours.with_extremes(bad=MASKED)

    def norm(self) -> Normalize:
        return AsinhNorm(self.knee, self.low, self.high) if self.knee else Normalize(self.low, self.high)

    def share(self, values: NDArray[Any]) -> NDArray[Any]:
        """How far along the scale each value lies, from 0 to 1."""
        values = np.clip(values, self.low, self.high)
        if self.knee:
            return np.arcsinh(values / self.knee) / float(np.arcsinh(self.high / self.knee))
        return (values - self.low) / (self.high - self.low)

    def value(self, share: NDArray[Any]) -> NDArray[Any]:
        if self.knee:
            return self.knee * np.sinh(share * np.arcsinh(self.high / self.knee))
        return self.low + share * (self.high - self.low)

    def ticks(self) -> list[float]:
        """A few round values along the scale."""
        if self.knee:
            return sorted({float(f"{tick:.1g}") for tick in self.value(np.linspace(0, 0.88, 4))})
        from matplotlib.ticker import MaxNLocator

        ticks = MaxNLocator(6 if self.kind in CAPS else 4, steps=[1, 2, 5, 10]).tick_values(
            self.low, self.high
        )
        return [float(f"{tick:.10g}") for tick in ticks if self.low <= tick <= self.high]


def scale_for(kind: Kind, values: NDArray[Any], limit: float | None = None) -> Scale:
    """Significance has fixed ends, so that figures compare. Other scales leave out the few wildest values."""
    if kind in CAPS:
        limit = limit or CAPS[kind]
        return Scale(kind, 0.0 if kind == "root_ts" else -limit, limit)
    shown = values[np.isfinite(values) & ((values != 0) | (kind == "plain"))]
    shown = shown[:: len(shown) // _SAMPLE + 1].astype(float) if shown.size else np.ones(1)
    if kind == "signed":
        limit = limit or float(np.quantile(abs(shown), 0.99))
        return Scale(kind, -limit, limit)
    if kind == "counts":
        limit = limit or float(np.quantile(abs(shown), 0.9999))
        return Scale(kind, 0.0, limit, min(float(np.median(abs(shown))), limit))
    low, high = map(float, np.quantile(shown, [0.005, 0.995]))
    high = limit or high
    return (
        Scale(kind, low, high)
        if low < high
        else Scale(kind, high - (abs(high) or 1), high + (abs(high) or 1))
    )
