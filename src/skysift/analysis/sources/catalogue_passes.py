"""The passes of a catalogue: find seeds in the residual, refit parts of the list, and check each row.

Each holds the whole list, but a block depends only on the sources near it.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import cKDTree
from scipy.special import xlogy

from skysift.analysis.sources.deblending import SOURCE, Deblender
from skysift.analysis.sources.field import Field, full_reach, pixels_within
from skysift.analysis.sources.footprints import Footprints
from skysift.analysis.sources.peak_search import EPOCH_GAP, PeakSearch
from skysift.analysis.sources.ts_map import SourceFit
from skysift.analysis.tallies import block_totals
from skysift.engine.cube_passes import BlockData, CubePass, cube_grid
from skysift.engine.grid import Block, Grid
from skysift.engine.passes import BlockOutput, Rows, Summary
from skysift.kernels.pixels import Pixels
from skysift.kernels.types import Floats, Indices
from skysift.schema import Region, Variable, extent
from skysift.sky.charts import Chart
from skysift.sky.neighbours.base import Neighbourhood, Surroundings
from skysift.sky.neighbours.choosing import for_discs
from skysift.store.arrays import Array, Cache
from skysift.store.layout import Index

SOURCE_COLUMNS = {name: Variable(str(SOURCE[name].base)) for name in SOURCE.names or ()}
_TILE = 128  # pixels on a side: parts within one share their field
_PATCH_COST = 10_000  # the pixels that take as long as the fixed work of a search
_RINGS = 3  # of a core's width each, in which a source's residual is checked


def as_rows(sources: np.ndarray) -> Rows:
    return {name: sources[name] for name in SOURCE_COLUMNS}


def as_sources(rows: Mapping[str, Any]) -> np.ndarray:
    sources = np.zeros(len(rows["pixel"]), SOURCE)
    for name in SOURCE_COLUMNS:
        sources[name] = np.reshape(rows[name], sources[name].shape)
    return sources


def in_space(sources: np.ndarray) -> Floats:
    """Points with a fourth coordinate that keeps epochs apart."""
    return np.column_stack([sources["point"], EPOCH_GAP * sources["epoch"]])


def pairs_within(centres: Floats, radii: Floats, points: Floats) -> tuple[Indices, Indices]:
    """Each disc's number with that of each point in it, sorted by the first and then the second."""
    found = cKDTree(points).query_ball_point(centres, radii, return_sorted=True) if len(centres) else []
    sizes = np.array([len(near) for near in found], np.int64)
    return np.repeat(np.arange(len(sizes)), sizes), np.array([i for near in found for i in near], np.int64)


class SourceDiscs(NamedTuple):
    centres: Floats  # as from `in_space`
    radii: Floats


def meet_region(chart: Chart, region: dict[str, slice], discs: SourceDiscs) -> np.ndarray:
    """Which discs may touch a region."""
    centre, radius = chart.ball(region)
    epochs, own = region.get("time", slice(0, 1)), np.rint(discs.centres[:, 3] / EPOCH_GAP)
    is_near = np.linalg.norm(discs.centres[:, :3] - centre, axis=1) <= discs.radii + radius
    return is_near & (own >= epochs.start) & (own < epochs.stop)


@dataclass(frozen=True, eq=False)
class _Residual(BlockData):
    """A block's data, with sources added to its model."""

    with_sources: Pixels

    @property
    def pixels(self) -> Pixels:
        return self.with_sources


@dataclass(frozen=True, eq=False)
class Seeds(SourceFit):
    """The peaks of the TS map on the model and the known sources, within the discs `changed` or anywhere."""

    footprints: Footprints
    search: PeakSearch
    least_ts: float
    index: float
    known: np.ndarray
    changed: SourceDiscs | None

    @property
    def columns(self) -> Mapping[str, Variable]:
        return SOURCE_COLUMNS

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "known": None, "changed": self.changed is not None}

    def context(self, block: Block) -> Any:
        if self.changed is None:
            return None
        discs = self._discs_near(block.region, self.changed)
        return [*discs, as_rows(self._known_near(block.region, self.known))] if len(discs.radii) else []

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        if self.changed is None:
            seeds, tested = self._peaks(block, data)
            out.add_rows(**as_rows(seeds))
            return {"tested": tested, "totals": block_totals(self, block, data)}
        known = self._known_near(block.region, self.known)
        for region, discs in self._patches(block.region, self.changed):
            patch = Block(block.index, region)
            seeds, _ = self._peaks(patch, self._residual(patch, self._known_near(region, known), data.cache))
            out.add_rows(**as_rows(seeds[np.unique(pairs_within(*discs, in_space(seeds))[1])]))
        return {}

    def _patches(
        self, region: dict[str, slice], discs: SourceDiscs
    ) -> Iterator[tuple[dict[str, slice], SourceDiscs]]:
        """Parts of a region that hold all its pixels within the discs. It is halved while that saves work."""
        if not len((discs := self._discs_near(region, discs)).radii):
            return
        chart, sizes = self.source.forward.chart, dict(zip(region, extent(region), strict=True))
        work = np.sum((2 * (discs.radii + self._margin) / chart.pixel_size) ** 2 + _PATCH_COST)
        dim = "time" if sizes.get("time", 1) > 1 else max(chart.geometry.sizes, key=sizes.__getitem__)
        if math.prod(sizes.values()) <= work:
            if box := self._box(region, discs):
                yield box, discs
            return
        start, middle, stop = region[dim].start, region[dim].start + sizes[dim] // 2, region[dim].stop
        for half in (slice(start, middle), slice(middle, stop)):
            yield from self._patches({**region, dim: half}, discs)

    def _box(self, region: dict[str, slice], discs: SourceDiscs) -> dict[str, slice] | None:
        """The least part of a region that holds its pixels within the discs, if there are any."""
        chart = self.source.forward.chart
        numbers = chart.pixels_in(region)
        inside = numbers[pixels_within(chart.mesh(numbers), discs.centres[:, :3], discs.radii)]
        if not inside.size:
            return None
        sizes = chart.geometry.sizes
        places = zip(sizes, np.unravel_index(inside, tuple(sizes.values())), strict=True)
        return region | {dim: slice(int(at.min()), int(at.max()) + 1) for dim, at in places}

    def _peaks(self, block: Block, data: BlockData) -> tuple[np.ndarray, int]:
        """Also gives the number of pixels tested."""
        around, first = self.surroundings(block), block.region.get("time", slice(0, 1)).start
        found, tested = [np.zeros(0, SOURCE)], 0
        for plane, pixels, named in self.fits(block, data):
            window, ts = Pixels(pixels.counts.sum(axis=0), pixels.model.sum(axis=0)), named["ts"]
            tested += int(np.count_nonzero(around.own(ts == ts)))
            heights = np.where(ts > self.least_ts, ts, np.nan)
            columns = {**named, "background": around.at_targets(window.model)}
            if rows := self.search.rows(self, block, plane, window, heights, columns):
                found.append(self._seeds(rows, first + sum(plane), data))
        return np.concatenate(found), tested

    def _seeds(self, rows: Rows, epoch: int, data: BlockData) -> np.ndarray:
        chart, seeds = self.source.forward.chart, np.zeros(len(rows["pixel"]), SOURCE)
        for name in ("pixel", "ts", "flux", "flux_err", "background"):
            seeds[name] = rows[name]
        seeds["point"] = chart.mesh(rows["pixel"]).centres[: len(seeds), :3]
        seeds["exposure"] = rows["amplitude"] / rows["flux"]
        seeds["scale"], seeds["index"], seeds["epoch"], seeds["is_seed"] = 1.0, self.index, epoch, True
        if self.scales is not None:
            sizes = chart.geometry.sizes
            for seed, *place in zip(
                seeds, *np.unravel_index(rows["pixel"], tuple(sizes.values())), strict=True
            ):
                at = {dim: slice(int(i), int(i) + 1) for dim, i in zip(sizes, place, strict=True)}
                seed["scale"] = np.nan_to_num(self.scales.read(at, data.cache).item()) or 1.0
        seeds["reach"] = self.footprints.reaches(seeds)
        return seeds[np.isfinite(seeds["point"]).all(axis=1)]

    def _residual(self, block: Block, known: np.ndarray, cache: Cache) -> BlockData:
        data = BlockData(self.cube, self.window(block) or block.region, cache)
        model = np.array(data.pixels.model, np.float64)
        epochs, around = block.region.get("time", slice(0, 1)), self.surroundings(block)
        by_epoch = model.reshape(epochs.stop - epochs.start, -1, math.prod(around.sky.shape))
        for epoch in np.unique(known["epoch"]).tolist():
            field = Field.read(self.cube, self.source.forward, self.exposure, None, around, epoch, cache)
            added = np.pad(field.expected(known[known["epoch"] == epoch]), [(0, 0), (0, 1)])
            by_epoch[epoch - epochs.start] += added[:, field.of_place]
        return _Residual(data.cube, data.area, cache, data.pixels._replace(model=model))

    @cached_property
    def _margin(self) -> float:
        """How far beyond a block the pixels lie that decide its seeds."""
        assert self.nearby is not None
        return sum(self.footprints.of(part) for part in (self.nearby.reach, self.nearby.halo) if part)

    def _discs_near(self, region: dict[str, slice], discs: SourceDiscs) -> SourceDiscs:
        near = meet_region(self.source.forward.chart, region, discs)
        return SourceDiscs(discs.centres[near], discs.radii[near])

    def _known_near(self, region: dict[str, slice], known: np.ndarray) -> np.ndarray:
        discs = SourceDiscs(in_space(known), full_reach(known) + 1.5 * self._margin)  # a stamp has corners
        return known[meet_region(self.source.forward.chart, region, discs)]


class Part(NamedTuple):
    """Some rows of the list. The first of its own says which block takes it."""

    own: Indices
    beside: Indices  # neighbours that are fitted too, but get their values from another part


@dataclass(frozen=True, eq=False)
class _AtParts(CubePass):
    """Visits the blocks that hold some parts, and reads only the sky around those."""

    footprints: Footprints
    exposure: Array | None
    scales: Array | None
    known: np.ndarray
    parts: list[Part]

    whole = ("energy",)
    nanoseconds = 200.0

    @property
    def arrays(self) -> Iterable[Array]:
        return [*super().arrays, *(array for array in (self.exposure, self.scales) if array is not None)]

    @cached_property
    def grid(self) -> Grid:  # type: ignore[override]
        sky = len(self.cube.geometry.sizes)
        return dataclasses.replace(self._full_grid, visited=frozenset(index[-sky:] for index in self._tiles))

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "known": None, "parts": None}

    def context(self, block: Block) -> Any:
        numbers = [number for tile in self._tiles.get(block.index, []) for number in tile]
        rows = [rows for number in numbers for rows in (*self.parts[number], self._others(number))]
        listed = self.known[np.concatenate(rows)] if rows else self.known[:0]
        return [np.array([len(some) for some in rows]), as_rows(listed)]

    def regions(self, block: Block) -> Iterable[Region]:
        windows = (
            self._around(tile).window(self.leading(block)) for tile in self._tiles.get(block.index, [])
        )
        return [piece.source for window in windows for piece in window.pieces]

    def visits(self, block: Block, data: BlockData) -> Iterator[tuple[Field, Part, np.ndarray]]:
        """Each of a block's parts, with its field and the other sources that shine on it."""
        for tile in self._tiles.get(block.index, []):
            epoch, forward = int(self._anchors["epoch"][tile[0]]), self.footprints.forward
            field = Field.read(
                self.cube, forward, self.exposure, self.scales, self._around(tile), epoch, data.cache
            )
            for number in tile:
                yield field, self.parts[number], self.known[self._others(number)]

    def radii(self, sources: np.ndarray) -> Floats:
        """Of the pixels that it needs around each source."""
        return self.footprints.fit_radii(sources)

    @cached_property
    def _full_grid(self) -> Grid:
        return cube_grid(self.cube, self.whole)

    @cached_property
    def _anchors(self) -> np.ndarray:
        return self.known[np.array([part.own[0] for part in self.parts], np.int64)]

    @cached_property
    def _places(self) -> Indices:
        return np.column_stack(
            np.unravel_index(self._anchors["pixel"], tuple(self.cube.geometry.sizes.values()))
        )

    @cached_property
    def _spans(self) -> Floats:
        """How far each part's pixels lie from its first source."""
        members = [np.concatenate(part) for part in self.parts]
        owners = np.repeat(np.arange(len(members)), [len(rows) for rows in members])
        sources, spans = self.known[np.concatenate(members)], np.zeros(len(members))
        apart = np.linalg.norm(sources["point"] - self._anchors["point"][owners], axis=1)
        np.maximum.at(spans, owners, apart + self.radii(sources))
        return spans + 2 * self.footprints.forward.chart.pixel_size

    @cached_property
    def _tiles(self) -> dict[Index, list[list[int]]]:
        """By block, the numbers of its parts, in runs that lie close together in one epoch."""
        grid, epochs = self._full_grid, self._anchors["epoch"][:, None]
        places = np.hstack([epochs, self._places]) if "time" in grid.dims else self._places
        side = _TILE if self._places.shape[1] == 2 else _TILE**2
        tiles: dict[Index, dict[Index, list[int]]] = {}
        keys = zip(
            (places // grid.block_shape).tolist(),
            np.hstack([epochs, self._places // side]).tolist(),
            strict=True,
        )
        for number, (block, tile) in enumerate(keys):
            tiles.setdefault(tuple(block), {}).setdefault(tuple(tile), []).append(number)
        return {block: list(own.values()) for block, own in tiles.items()}

    @cached_property
    def _shining(self) -> tuple[Indices, Indices]:
        """The sources that may reach each part, and where each part's begin in that list."""
        sources, centres, spans = in_space(self.known), in_space(self._anchors), self._spans
        reaches, count = full_reach(self.known), len(self.known)
        # Two discs that overlap have their centres within twice the larger radius.
        first, second = pairs_within(centres, 2 * spans, sources), pairs_within(sources, 2 * reaches, centres)
        parts, rows = np.divmod(np.union1d(first[0] * count + first[1], second[1] * count + second[0]), count)
        meet = np.linalg.norm(sources[rows] - centres[parts], axis=1) <= reaches[rows] + spans[parts]
        return rows[meet], np.searchsorted(parts[meet], np.arange(len(spans) + 1))

    def _others(self, number: int) -> Indices:
        rows, starts = self._shining
        near = rows[starts[number] : starts[number + 1]]
        return near[(near[:, None] != np.concatenate(self.parts[number])).all(axis=1)]

    @cached_property
    def _margins(self) -> Floats:
        """From the pixel of each part's first source, which may itself lie in a gap or off the map."""
        chart = self.footprints.forward.chart
        return 1.02 * (self._spans + self._anchors["offset"]) + chart.pixel_size

    @cached_property
    def _nearby(self) -> Neighbourhood:
        return for_discs(self.cube.geometry, self.footprints.as_length(self._margins.max()))

    def _around(self, tile: list[int]) -> Surroundings:
        low, high = self._places[tile].min(axis=0).tolist(), self._places[tile].max(axis=0).tolist()
        region = {dim: slice(a, b + 1) for dim, a, b in zip(self.cube.geometry.sizes, low, high, strict=True)}
        reach = self.footprints.as_length(self._margins[tile].max())
        return dataclasses.replace(self._nearby, reach=reach).surroundings(region)


@dataclass(frozen=True, eq=False)
class Refit(_AtParts):
    """A row for each source that the parts now have, and one with no flux for each that they lost."""

    deblender: Deblender

    @property
    def columns(self) -> Mapping[str, Variable]:
        return {
            **SOURCE_COLUMNS,
            "part": Variable("int64"),  # the pixel of its first source, which names it
            "change": Variable("float64"),
            **dict.fromkeys(("is_new", "is_restless"), Variable("bool")),
        }

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        found = []
        for field, part, others in self.visits(block, data):
            before = self.known[part.own]
            after, origins = self.deblender.refit(field, before, self.known[part.beside], others)
            lost = before[(np.arange(len(before))[:, None] != origins).all(axis=1)]
            lost["flux"] = 0.0
            earlier = before[origins]
            earlier["flux"][origins < 0] = 0.0
            name = np.full(len(after) + len(lost), before["pixel"][0])
            found.append((np.concatenate([after, lost]), np.concatenate([earlier, lost]), name))
        if found:
            after, before, names = (np.concatenate(some) for some in zip(*found, strict=True))
            out.add_rows(**as_rows(after), part=names, **self._changes(before, after))
        return {}

    def _changes(self, before: np.ndarray, after: np.ndarray) -> Rows:
        """About how many σ the counts of each source have changed, and whether it needs another fit."""
        footprints, significance = self.footprints, np.sqrt(after["ts"].clip(0))
        cores, moves = footprints.cores(after), np.linalg.norm(after["point"] - before["point"], axis=1)
        with np.errstate(all="ignore"):
            shares = [
                1 - before["flux"] / after["flux"],
                moves / cores,
                1 - (footprints.cores(before) / cores) ** 2,
            ]
            shares.append((after["index"] - before["index"]) / after["index_err"] / significance)
        change = significance * np.fmin(np.linalg.norm(shares, axis=0), 1.0)
        is_restless = (
            (before["flux"] == 0)
            | (moves > 0.9 * footprints.cores(before))
            | (footprints.fit_radii(after) > 1.25 * footprints.fit_radii(before))
            | (after["scale"] != before["scale"])
            | ((after["extent"] > 0) != (before["extent"] > 0))
            | (after["converged"] == 0) & ((before["converged"] != 0) | (before["is_seed"] != 0))
        )
        is_new = (before["is_seed"] != 0) | (before["flux"] == 0)
        return {"change": change, "is_new": is_new, "is_restless": is_restless & (after["flux"] > 0)}


@dataclass(frozen=True, eq=False)
class Checks(_AtParts):
    """Each source with the counts and the model in its core, and how far the data around it are off."""

    told: Summary  # what the earlier passes found

    @property
    def columns(self) -> Mapping[str, Variable]:
        return {**SOURCE_COLUMNS, **dict.fromkeys(("counts", "model", "misfit"), Variable("float64"))}

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "told": None}

    def radii(self, sources: np.ndarray) -> Floats:
        return _RINGS * self.footprints.cores(sources)

    def compute(self, block: Block, data: BlockData, out: BlockOutput) -> Summary:
        rows, checks = [], []
        for field, part, others in self.visits(block, data):
            source = self.known[part.own]
            core = self.footprints.cores(source)[0] * (1 + 1e-6)
            pixels = field.within(source["point"], self.radii(source))
            rings = (field.distances(source["point"][0], pixels) // core).astype(np.int64).clip(max=_RINGS)
            light = field.expected(np.concatenate([source, others]), pixels)
            errors = 0 * light if field.uncertainty is None else field.uncertainty[:, pixels]
            counts, model, added, error = (
                np.bincount(rings, values.sum(axis=0), _RINGS + 1)[:_RINGS]
                for values in (field.counts[:, pixels], field.model[:, pixels], light, errors)
            )
            expected = np.maximum(model + added, 1e-100)
            deviance = 2 * (xlogy(counts, counts / expected) - counts + expected) / (1 + error**2 / expected)
            rows.append(part.own[0])
            checks.append((counts[0], model[0], math.sqrt(max(deviance.max(), 0))))
        if rows:
            counts, model, misfit = np.transpose(checks)
            out.add_rows(**as_rows(self.known[rows]), counts=counts, model=model, misfit=misfit)
        return {}

    def describe(self, total: Summary) -> dict[str, Any]:
        return self.told
