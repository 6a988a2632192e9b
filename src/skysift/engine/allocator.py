"""Let a process that skysift runs in bulk reuse the memory of one block for the next."""

import ctypes
import functools
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.cache
def keep_block_memory() -> None:
    """Dask starts its workers with glibc set to return freed memory at once.

    Every chunk then lands on fresh pages, which doubles the cost of a scan.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 96 << 20)
