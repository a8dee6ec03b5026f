"""The C library's allocator, while training."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -4, -8  # from malloc.h


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """glibc gives large blocks back to the kernel, and keeps small ones apart by thread. Each update would then
    fault all its activations and gradients in again, and each thread would hold a set. Enter before threads start."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in ((ARENA_MAX, 1), (MMAP_MAX, 0), (TRIM_THRESHOLD, -1)):
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in ((MMAP_MAX, 2**16), (TRIM_THRESHOLD, 2**26)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)
