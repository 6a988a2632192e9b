"""Which of some intervals a value lies in: bands, epochs and good times alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skysift.errors import OptionError
from skysift.kernels.types import Floats
from skysift.kernels.voxels import add_lookup

MOST_LAYERS = 32


@dataclass(frozen=True)
class Lookup:
    edges: Floats
    shares: Floats

    @staticmethod
    def of(low: Floats, high: Floats, shares: Floats | float = 0.0) -> "Lookup":
        """For rising intervals that do not overlap. Each holds its lower edge, and not its upper."""
        edges = np.append(-np.inf, np.column_stack([low, high]))
        found = np.full(len(edges), np.nan)
        found[1::2] = shares
        wide = np.append(edges[:-1] < edges[1:], True)
        wide[0] = True
        padding = (0, (1 << int(wide.sum() - 1).bit_length()) - wide.sum())
        return Lookup(*(np.pad(part[wide], padding, constant_values=np.nan) for part in (edges, found)))

    def add(self, values: Floats, voxels: Floats) -> int:
        """Add each value's share to its voxel number. Returns how many events are in no interval."""
        return add_lookup(values, self.edges, self.shares, voxels)


@dataclass(frozen=True)
class OverlappingBins:
    """An event counts in each bin that holds it. A layer holds bins that do not overlap."""

    layers: list[Lookup]
    union: Lookup

    @staticmethod
    def of(low: Floats, high: Floats, shares: Floats) -> "OverlappingBins":
        order = np.argsort(low, kind="stable")
        low, high, shares = low[order], high[order], shares[order]
        # Edges that meet may differ by the rounding of float32.
        slack = np.minimum(1e-4 * (high - low), 3e-7 * np.abs(high))
        high = np.append(np.where(np.abs(low[1:] - high[:-1]) <= slack[:-1], low[1:], high[:-1]), high[-1])
        layers: list[Any] = [slice(None)] if (high[:-1] <= low[1:]).all() else _layers(low, high)
        return OverlappingBins(
            [Lookup.of(low[i], high[i], shares[i]) for i in layers], Lookup.of(*covered(low, high))
        )

    def add(self, values: Floats, voxels: list[Floats]) -> tuple[list[Floats], int]:
        """The voxel numbers of the same events in each layer, and how many events are in no bin."""
        if len(self.layers) == 1:
            return voxels, max(self.layers[0].add(values, part) for part in voxels)
        lost = self.union.add(values, np.fmax.reduce(voxels))
        copies = [(layer, part.copy()) for layer in self.layers for part in voxels]
        for layer, part in copies:
            layer.add(values, part)
        return [part for _, part in copies], lost


def _layers(low: Floats, high: Floats) -> list[list[int]]:
    layers: list[list[int]] = []
    for i, start in enumerate(low):
        if (free := next((layer for layer in layers if high[layer[-1]] <= start), None)) is None:
            layers.append(free := [])
        free.append(i)
        if len(layers) > MOST_LAYERS:
            raise OptionError(
                f"More than {MOST_LAYERS} bands or epochs overlap. Bin on separate ones, and add them."
            )
    return layers


def covered(low: Floats, high: Floats, depth: int = 1) -> tuple[Floats, Floats]:
    """The rising, separate intervals that lie in at least `depth` of these."""
    ends = np.concatenate([low, high])
    order = np.argsort(ends, kind="stable")
    inside = np.cumsum(np.where(order < len(low), 1, -1)) >= depth
    turns = ends[order][np.diff(inside, prepend=False)]
    return turns[::2], turns[1::2]


def overlap(spans: list[tuple[Floats, Floats]], depth: int) -> tuple[Floats, Floats]:
    """The same for several sets of starts and stops."""
    low, high = np.concatenate(spans, axis=1)
    return covered(low, high, depth)
