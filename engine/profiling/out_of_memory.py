"""Recognises an allocation that failed, and says what to change."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...utils.errors import RunError

#: Only CUDA's own allocator raises an `OutOfMemoryError`.
_OTHER_FAILURES = re.compile(
    r"MPS backend out of memory|DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|CUDA error: (out of memory|CUBLAS_STATUS_ALLOC_FAILED)"
)


class OutOfMemory(RunError, torch.OutOfMemoryError):
    """Commands print it without a traceback, and a program can still catch it as torch's."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.distributed.DistError):  # its whole text is needed, to find the rank at fault
        return False
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_OTHER_FAILURES.search(str(error)))
    )


@contextmanager
def advising_on_memory(advice: str) -> Iterator[None]:
    """Turns a failed allocation into a short error that ends with `advice`."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, RunError) or not is_out_of_memory(error):
            raise
        size = re.search(r"ried to allocate ([\d.]+ \w+)", str(error))
        asked = f", on a request for {size[1]}" if size else ""
        raise OutOfMemory(f"out of memory{asked}. {advice}") from error
