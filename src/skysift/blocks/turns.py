"""Threads that share a cluster take turns on the driver, since reading FITS headers is not thread-safe."""

import contextlib
import threading
from collections.abc import Iterator

_turn = threading.Lock()
_thread = threading.local()


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    with _turn:
        _thread.has_turn = True
        try:
            yield
        finally:
            _thread.has_turn = False


@contextlib.contextmanager
def standing_aside() -> Iterator[None]:
    """Let another thread go on while this one waits for workers."""
    if not getattr(_thread, "has_turn", False):
        yield
        return
    _turn.release()
    try:
        yield
    finally:
        _turn.acquire()
