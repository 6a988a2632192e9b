"""Shapes of Dask graph that keep a reduction's memory bounded."""

import uuid
from collections.abc import Callable
from typing import Any

_FAN_IN = 4


def in_a_tree(parts: Any, combine: Callable[[Any], Any]) -> Any:
    """Reduce the first axis of a Dask array in order. `combine` takes a few parts, and leaves one."""
    while len(parts) > 1:
        parts = parts.rechunk({0: _FAN_IN})
        chunks = ((1,) * parts.numblocks[0], *parts.chunks[1:])
        parts = parts.map_blocks(combine, chunks=chunks, meta=parts._meta)
    return parts[0]


def detached(array: Any) -> Any:
    """The same Dask array, sharing no computation with any other. Data that is held already is shared.

    `dask.graph_manipulation.clone` is meant for this, but leaves graphs that Dask cannot fuse.
    """
    import dask.array
    from dask.core import flatten
    from dask.task_spec import Alias, Task

    token, keys = uuid.uuid4().hex, list(flatten(array.__dask_keys__()))
    graph = dict(array.__dask_optimize__(array.__dask_graph__(), keys))

    def renamed(key: Any) -> Any:
        return (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key}-{token}"

    names = {
        key: renamed(key)
        for key, node in graph.items()
        if isinstance(node, Task) or (isinstance(node, Alias) and node.target != key)
    }
    tasks = {
        names.get(key, key): node.substitute(names, names[key]) if key in names else node
        for key, node in graph.items()
    }
    return dask.array.Array(tasks, renamed(array.name), array.chunks, meta=array._meta)
