"""A task: a run of blocks, read, computed and handed to a sink. Every driver runs this same code."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.blocks.arrays import DaskArray
from skysift.blocks.grid import Block
from skysift.blocks.passes import Maps, Pass, Summary
from skysift.store.arrays import Array, Cache
from skysift.store.layout import Index

Chunks = Sequence[tuple[Array, Index]]


class Sink:
    """Where the maps of a pass go. This one drops them, for a pass that is run for its summary."""

    def check(self) -> None:
        """Refuse if the sink cannot be reached from here."""

    def stamps(self, block: Block, chunks: Chunks) -> Any:
        """What to record of a block's input, taken before it is read."""

    def recall(self, block: Block, stamps: Any) -> Summary | None:
        """The summary of a block that is done already."""
        return None

    def room(self, block: Block, spare: Maps) -> Maps:
        """The arrays for a block to fill."""
        return spare

    def keep(self, block: Block, stamps: Any, maps: Maps, summary: Summary) -> None:
        """Take a finished block."""


class MemorySink(Sink):
    """Arrays that cover the whole grid."""

    def __init__(self, step: Pass) -> None:
        self.maps = {name: np.empty(step.grid.shape, variable.dtype) for name, variable in step.maps.items()}

    def _views(self, block: Block) -> Maps:
        key: Any = (*block.region.values(), ...)
        return {name: array[key] for name, array in self.maps.items()}

    def room(self, block: Block, spare: Maps) -> Maps:
        return {
            name: view if view.flags.c_contiguous else spare[name]
            for name, view in self._views(block).items()
        }

    def keep(self, block: Block, stamps: Any, maps: Maps, summary: Summary) -> None:
        for name, view in self._views(block).items():
            if not view.flags.c_contiguous:
                view[...] = maps[name]


class BlockSink(Sink):
    """Arrays of its own for each block, to become Dask chunks."""

    def __init__(self) -> None:
        self.maps: dict[Index, Maps] = {}

    def room(self, block: Block, spare: Maps) -> Maps:
        return self.maps.setdefault(
            block.index, {name: np.empty_like(array) for name, array in spare.items()}
        )


@dataclass(frozen=True)
class Done:
    summary: Summary
    computed: int
    reused: int


def run_blocks(step: Pass, sink: Sink, indices: Sequence[Index], given: Mapping[Any, NDArray[Any]]) -> Done:
    sink.check()
    blocks = [step.grid.block(index) for index in indices]
    reads = [Counter(step.touches(block)) for block in blocks]
    cache = Cache(given)
    for chunks in reads:
        cache.wanted.update(chunks.keys())
    # One set of buffers serves the whole run: fresh pages cost as much as the pixel test.
    size = int(np.prod(step.grid.block_shape))
    buffers = {name: np.empty(size, variable.dtype) for name, variable in step.maps.items()}
    total: Summary = {}
    computed = 0
    for block, chunks in zip(blocks, reads, strict=True):
        cache.begin(chunks)
        stamps = sink.stamps(block, list(chunks))
        if (summary := sink.recall(block, stamps)) is None:
            used = int(np.prod(block.shape))
            out = sink.room(
                block, {name: buffer[:used].reshape(block.shape) for name, buffer in buffers.items()}
            )
            summary = step.run(block, cache, out)
            sink.keep(block, stamps, out, summary)
            computed += 1
        total = step.merge(total, summary)
    for leaf in step.leaves():
        leaf.check_current()
    return Done(total, computed, len(blocks) - computed)


def dask_inputs(step: Pass) -> list[Any]:
    """The Dask arrays that a pass reads."""
    return [leaf.data for leaf in step.leaves() if isinstance(leaf, DaskArray)]


def dask_chunks(step: Pass, indices: Sequence[Index]) -> Any:
    """The `given` argument of `run_blocks`, as a part of a Dask graph."""
    from dask.task_spec import List, Task, TaskRef

    touched = (pair for index in indices for pair in step.touches(step.grid.block(index)))
    keys = list(
        dict.fromkeys((array.name, *index) for array, index in touched if isinstance(array, DaskArray))
    )
    return Task(None, _by_key, _Literal(keys), List(*map(TaskRef, keys)))


@dataclass(frozen=True)
class _Literal:
    """Hides keys from Dask, which renames those that it finds."""

    keys: list[Any]


def _by_key(names: _Literal, chunks: list[Any]) -> dict[Any, Any]:
    return dict(zip(names.keys, chunks, strict=True))
