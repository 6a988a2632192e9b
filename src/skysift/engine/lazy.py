"""A pass's maps as Dask arrays, or as NumPy arrays if its input is in memory."""

import copy
import operator
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import xarray as xr

from skysift.engine.passes import Pass, PassResult, Summary
from skysift.engine.scheduling import active_client, execute, is_in_memory
from skysift.engine.tasks import BlockSink, Maps, MemorySink, dask_chunks, dask_inputs, run_blocks, task_name
from skysift.store.layout import Index


def maps_of(pass_: Pass, title: str) -> tuple[dict[str, xr.Variable], Callable[[], dict[str, Any]]]:
    """The maps, and a function that gives the described summary."""
    summary: Callable[[], dict[str, Any]]
    if is_in_memory(pass_):
        sink = MemorySink(pass_)
        data, summary = sink.maps, pass_.describe(execute(pass_, sink, title).summary).copy
    else:
        graph = _LazyPass(pass_, title)
        data, summary = {name: graph.array(name) for name in pass_.maps}, graph.summary
    maps = {name: xr.Variable(pass_.grid.dims, data[name], dict(v.attrs)) for name, v in pass_.maps.items()}
    return maps, summary


class _Ledger(dict[int, tuple[float, Summary]]):
    """The summaries of the tasks of one lazy pass that ran in this process, each with its time."""


# Dask returns only a Dataset's maps, so tasks leave their summaries here for `summary` to pick up.
_ledgers: weakref.WeakValueDictionary[str, _Ledger] = weakref.WeakValueDictionary()
_on_worker: deque[_Ledger] = deque(maxlen=32)  # a worker holds no result that would keep them alive


class _LazyPass:
    """The Dask graph of a pass. Equal passes over equal input have equal keys."""

    def __init__(self, pass_: Pass, title: str) -> None:
        from dask.base import tokenize
        from dask.highlevelgraph import HighLevelGraph
        from dask.task_spec import DataNode, Task, TaskRef

        self._pass, self._token = pass_, tokenize(title, pass_, pass_.grid)
        self._name, self._made = task_name(title, pass_, self._token), time.time()
        self._ledger = _ledgers.setdefault(self._name, _Ledger())
        inputs, shared = dask_inputs(pass_), f"pass-{self._token}"
        # Blocks that cut up one stored chunk run together, so that it is decoded once.
        self._runs = list(pass_.grid.runs(1))
        if inputs:
            self._runs = [[index] for run in self._runs for index in run]
        layer: dict[Any, Any] = {shared: DataNode(shared, pass_)}
        for number, run in enumerate(self._runs):
            key, given = (self._name, number), dask_chunks(pass_, run) if inputs else {}
            layer[key] = Task(key, _run, TaskRef(shared), self._name, number, run, given)
        self._graph = HighLevelGraph.from_collections(self._name, layer, inputs)

    def array(self, variable: str) -> Any:
        import dask.array
        from dask.base import tokenize
        from dask.task_spec import Task, TaskRef

        name, grid = f"{variable}-{tokenize(self._token, variable)}", self._pass.grid
        layer = {
            (name, *index): Task((name, *index), _chunk, TaskRef((self._name, number)), index, variable)
            for number, run in enumerate(self._runs)
            for index in run
        }
        chunks = dask.array.core.normalize_chunks(grid.block_shape, grid.shape)
        return dask.array.Array(self._with(name, layer), name, chunks, dtype=self._pass.maps[variable].dtype)

    def summary(self) -> dict[str, Any]:
        """Runs only the tasks that have not run since this graph was made."""
        if self._missing() and (client := active_client()) is not None:
            for ledger in client.run(_ledger_of, self._name, on_error="ignore").values():
                self._ledger.update({n: entry for n, entry in ledger.items() if entry[0] >= self._made})
        if missing := self._missing():
            for number, summary in zip(missing, self._compute(missing), strict=True):
                self._ledger[number] = time.time(), summary
        parts = (PassResult(copy.deepcopy(self._ledger[number][1])) for number in range(len(self._runs)))
        return self._pass.describe(self._pass.combined(parts).summary)

    def _missing(self) -> list[int]:
        # An older entry may be of a file that was since rewritten, which Dask's names can miss.
        fresh = {number for number, (when, _) in list(self._ledger.items()) if when >= self._made}
        return [number for number in range(len(self._runs)) if number not in fresh]

    def _compute(self, numbers: list[int]) -> list[Summary]:
        from dask.base import tokenize
        from dask.delayed import Delayed
        from dask.task_spec import List, Task, TaskRef

        name = f"summary-{tokenize(self._token, numbers)}"
        layer: dict[Any, Any] = {
            (name, n): Task((name, n), operator.itemgetter(1), TaskRef((self._name, n))) for n in numbers
        }
        layer[name] = Task(name, list, List(*map(TaskRef, layer)))
        return Delayed(name, self._with(name, layer)).compute()

    def _with(self, name: str, layer: dict[Any, Any]) -> Any:
        from dask.highlevelgraph import HighLevelGraph

        graph = self._graph
        return HighLevelGraph({**graph.layers, name: layer}, {**graph.dependencies, name: {self._name}})


def _run(
    pass_: Pass, name: str, number: int, run: list[Index], given: Any
) -> tuple[dict[Index, Maps], Summary]:
    sink, new = BlockSink(), _Ledger()
    summary = run_blocks(pass_, sink, run, given).summary
    if (ledger := _ledgers.setdefault(name, new)) is new:
        _on_worker.append(ledger)
    ledger[number] = time.time(), summary
    return sink.maps, summary


def _chunk(result: tuple[dict[Index, Maps], Summary], index: Index, variable: str) -> Any:
    return result[0][index][variable]


def _ledger_of(name: str) -> dict[int, tuple[float, Summary]]:
    return dict(_ledgers.get(name, {}))
