"""How much memory a task needs, so that a run that cannot fit is refused before it starts."""

import math

from skysift.engine.passes import Pass
from skysift.errors import InputError

_SURELY_FITS = 512 << 20
_HELD_AT_ONCE = 32  # inputs: a pass with more, such as a mosaic's, reads a few at a time
_OWN = 250 * 10**6  # Python, its libraries and the compiled kernels
# Above these shares of its limit, Dask starts no task on a worker, and ends the worker.
_PAUSE, _END = 0.8, 0.95


class TooLargeError(InputError):
    """A block does not fit in memory. With more, the same run can go on."""


def task_bytes(pass_: Pass) -> int:
    """A block with its reach, its maps, and one chunk of each input as read and as decoded."""
    grid = pass_.grid
    block = grid.block(tuple(count // 2 for count in grid.counts))
    voxels = max(math.prod(grid.block_shape), pass_.voxels(block))
    chunks = sorted(math.prod(leaf.chunks) * leaf.stored_itemsize for leaf in pass_.leaves() if leaf.chunks)
    return voxels * pass_.working_bytes + sum(chunks[-_HELD_AT_ONCE:]) + max(chunks, default=0)


def threads_that_fit(pass_: Pass, threads: int) -> int:
    """As many of this machine's threads as its memory allows."""
    need = task_bytes(pass_)
    if need * threads <= _SURELY_FITS:
        return threads
    from distributed.system import MEMORY_LIMIT  # which knows the limit of a job or a container

    refuse_unless_fits(pass_, MEMORY_LIMIT, 1, "this machine")
    return min(threads, int(_END * MEMORY_LIMIT - _OWN) // need)


def refuse_unless_fits(pass_: Pass, limit: int, threads: int, who: str) -> None:
    need = task_bytes(pass_)
    # A task may pass the pause, as long as the worker is back below it afterwards.
    if limit < (least := max(_OWN / _PAUSE, (_OWN + need * threads) / _END)):
        each = f", for each of {threads} threads" if threads > 1 else ""
        raise TooLargeError(
            f"A block with its reach and its input chunks needs about {need / 1e6:,.0f} MB{each}, "
            f"but {who} has {limit / 1e6:,.0f} MB. With Python's own {_OWN / 1e6:.0f} MB and a margin, it "
            f"needs at least {math.ceil(least / 1e6):,} MB. Use more memory or fewer threads a worker, "
            "store the cube in smaller chunks, or ask for a smaller reach."
        )
