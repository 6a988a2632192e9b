"""Many small requests at once, and how threads learn that the command is to end."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

interrupted = threading.Event()  # set by the command on a signal, so that no request is tried again


def in_parallel(
    function: Callable[[Any], Any], items: Iterable[Any], threads: int
) -> Iterator[tuple[Any, Any]]:
    """Each item with its result, in bounded memory."""
    stream = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(islice(stream, 1024)):
            yield from zip(batch, pool.map(function, batch), strict=True)
