"""The lazy driver: Dask arrays of a pass's maps, or NumPy arrays if its input is in memory."""

import itertools
import operator
import uuid
from typing import Any

import xarray as xr

from skysift.blocks.arrays import MemoryArray
from skysift.blocks.passes import Maps, Pass, Summary
from skysift.blocks.scheduling import execute
from skysift.blocks.tasks import BlockSink, MemorySink, dask_chunks, dask_inputs, run_blocks
from skysift.store.layout import Index

_FAN_IN = 32


def maps_of(step: Pass, title: str) -> tuple[dict[str, xr.Variable], Any]:
    """The maps, and the described summary, which is a Dask Delayed if they are lazy."""
    leaves = step.leaves()
    if leaves and all(isinstance(leaf, MemoryArray) for leaf in leaves):
        sink = MemorySink(step)
        data, summary = sink.maps, step.describe(execute(step, sink, title))
    else:
        data, summary = _graphs(step)
    return {
        name: xr.Variable(step.grid.dims, data[name], dict(v.attrs)) for name, v in step.maps.items()
    }, summary


def _graphs(step: Pass) -> tuple[dict[str, Any], Any]:
    import dask.array
    from dask.delayed import Delayed
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import DataNode, List, Task, TaskRef

    grid, token, inputs = step.grid, uuid.uuid4().hex, dask_inputs(step)
    name, shared = f"{type(step).__name__}-{token}", f"pass-{token}"
    indices = list(itertools.product(*map(range, grid.counts)))

    # Blocks that cut up one stored chunk run together, so that it is decoded once.
    blocks: dict[Any, Any] = {shared: DataNode(shared, step)}
    places: dict[Index, Any] = {}
    for number, run in enumerate([[index] for index in indices] if inputs else grid.runs(1)):
        given = dask_chunks(step, run) if inputs else {}
        blocks[name, number] = Task((name, number), _run, TaskRef(shared), run, given)
        places |= dict.fromkeys(run, (name, number))
    base = HighLevelGraph.from_collections(name, blocks, inputs)

    def on_top(layer_name: str, layer: dict[Any, Any]) -> HighLevelGraph:
        return HighLevelGraph({**base.layers, layer_name: layer}, {**base.dependencies, layer_name: {name}})

    chunks = dask.array.core.normalize_chunks(grid.block_shape, grid.shape)
    arrays = {}
    for variable, form in step.maps.items():
        own = f"{variable}-{token}"
        layer = {(own, *i): Task((own, *i), _map, TaskRef(places[i]), i, variable) for i in indices}
        arrays[variable] = dask.array.Array(on_top(own, layer), own, chunks, dtype=form.dtype)

    own = f"summary-{token}"
    tree = {
        (own, 0, key[1]): Task((own, 0, key[1]), operator.itemgetter(1), TaskRef(key))
        for key in places.values()
    }
    level, depth = list(tree), 0
    while len(level) > 1:
        groups, depth = [level[i : i + _FAN_IN] for i in range(0, len(level), _FAN_IN)], depth + 1
        level = [(own, depth, i) for i in range(len(groups))]
        for key, group in zip(level, groups, strict=True):
            tree[key] = Task(key, _merge, TaskRef(shared), List(*map(TaskRef, group)))
    return arrays, Delayed(
        own, on_top(own, {**tree, own: Task(own, _describe, TaskRef(shared), TaskRef(level[0]))})
    )


def _run(step: Pass, run: list[Index], given: Any) -> tuple[dict[Index, Maps], Summary]:
    sink = BlockSink()
    return sink.maps, run_blocks(step, sink, run, given).summary


def _map(result: tuple[dict[Index, Maps], Summary], index: Index, name: str) -> Any:
    return result[0][index][name]


def _merge(step: Pass, parts: list[Summary]) -> Summary:
    return step.merged(parts)


def _describe(step: Pass, total: Summary) -> dict[str, Any]:
    return step.describe(total)
