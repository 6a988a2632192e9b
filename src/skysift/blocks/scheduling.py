"""Cut a pass into tasks, and send them to Dask in bounded batches."""

import contextlib
import itertools
import math
import sys
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
from dask.system import CPU_COUNT

from skysift.blocks import progress, turns
from skysift.blocks.arrays import MemoryArray
from skysift.blocks.grid import Grid
from skysift.blocks.memory import threads_that_fit
from skysift.blocks.passes import Pass, Summary
from skysift.blocks.tasks import Done, MemorySink, Sink, dask_chunks, dask_inputs, run_blocks
from skysift.store.layout import Index

TASK_SECONDS = 3.0  # long enough for one scheduler to keep over a thousand workers busy
FEWEST_TASKS = 256  # but a small job is cut finer, so that every thread has work
SHORTEST_TASK = 0.08  # seconds: and no finer than is worth sending, while 16 tasks remain
_BLOCK_SECONDS = 5e-4
_BATCH = 256

Run = list[Index]


def execute(step: Pass, sink: Sink, title: str) -> Summary:
    """Run every block. Tasks follow from the grid and merge in order, so workers change no sum."""
    state = progress.Progress(title, len(step.grid))
    progress.report(state)

    def advance(done: Done) -> None:
        state.computed += done.computed
        state.reused += done.reused
        progress.report(state)

    # A task holds all of its Dask chunks at once, so then it takes a single block.
    runs = step.grid.runs(1 if dask_inputs(step) else run_length(step.grid, step.nanoseconds))
    leaves = step.leaves()
    is_here = isinstance(sink, MemorySink) or (
        leaves and all(isinstance(leaf, MemoryArray) for leaf in leaves)
    )
    waiting: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if not is_here and (client := active_client()) is not None:
        from skysift.blocks.remote import on_cluster

        results, waiting = on_cluster(client, step, sink, runs, advance), turns.standing_aside()
    else:
        results = _on_threads(step, sink, runs, advance)
    # Closing stops the tasks, should merging fail or be interrupted.
    with waiting, contextlib.closing(results):
        return step.merged(done.summary for done in results)


def active_client() -> Any:
    """The `distributed.Client` that Dask would use. Asking Dask would import distributed for nothing."""
    if "distributed" not in sys.modules or not dask.config.get("scheduler", None):
        return None
    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


def run_length(grid: Grid, nanoseconds: float) -> int:
    """How many blocks make a task, at this cost for a voxel."""
    seconds = _BLOCK_SECONDS + math.prod(grid.block_shape) * nanoseconds * 1e-9
    worthwhile = min(math.ceil(SHORTEST_TASK / seconds), len(grid) // 16)
    return max(min(math.ceil(TASK_SECONDS / seconds), math.ceil(len(grid) / FEWEST_TASKS)), worthwhile)


def _on_threads(
    step: Pass, sink: Sink, runs: Iterator[Run], advance: Callable[[Done], None]
) -> Generator[Done, None, None]:
    serial = dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded")
    threads = threads_that_fit(step, 1 if serial else dask.config.get("num_workers", None) or CPU_COUNT)
    if (threads == 1 or len(step.grid) == 1) and not dask_inputs(step):
        for run in runs:
            advance(done := run_blocks(step, sink, run, {}))
            yield done
        return

    def finished(key: Any, result: Any, *_: Any) -> None:
        if isinstance(result, Done):
            advance(result)

    from dask.task_spec import Task
    from dask.threaded import get

    def task(key: Any, run: Run, given: Any) -> Task:
        return Task(key, run_blocks, step, sink, run, given)

    name, numbered = f"{type(step).__name__}-{uuid.uuid4().hex}", enumerate(runs)
    # Leaving the pool waits for running tasks, so that none writes after an error or an interrupt.
    with ThreadPoolExecutor(threads) as pool:
        while batch := dict(itertools.islice(numbered, max(_BATCH, 8 * threads))):
            graph, keys = task_graph(step, name, batch, task)
            yield from get(graph, keys, pool=pool, callbacks=[(None, None, None, finished, None)])


def task_graph(
    step: Pass, name: str, batch: Mapping[int, Run], task: Callable[[Any, Run, Any], Any]
) -> tuple[Any, list[Any]]:
    """A graph that runs some numbered runs, and their keys. `task` takes a key, a run and its Dask chunks."""
    from dask.highlevelgraph import HighLevelGraph

    inputs = dask_inputs(step)
    layer: dict[Any, Any] = {
        (name, i): task((name, i), run, dask_chunks(step, run) if inputs else {}) for i, run in batch.items()
    }
    if not inputs:
        return layer, list(layer)
    return dict(HighLevelGraph.from_collections(name, layer, inputs).cull(set(layer))), list(layer)
