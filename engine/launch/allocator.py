"""Tunes the C allocator for training on the CPU."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
KEPT_BYTES = 256 * 2**20
LARGEST_FROM_HEAP = 32 * 2**20  # the most that glibc accepts


def keep_freed_memory() -> None:
    """Left alone, glibc returns each update's activations to the kernel, and faults them in again."""
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGEST_FROM_HEAP)
        mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
