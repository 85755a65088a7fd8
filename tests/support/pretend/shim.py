"""Compiles and loads `shim.cpp`."""

import ctypes
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_suffix(".cpp")


class Usage(ctypes.Structure):
    """An allocator's counters, in bytes. It sees what is written here."""

    _fields_ = [(name, ctypes.c_int64) for name in ("live", "peak", "torch_peak", "update_peak", "capacity")]


@cache
def compiled() -> Path:
    """The library for this source and this torch. One test process compiles it, and the rest wait."""
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    path = SOURCE.parent / "__pycache__" / f"shim-{digest}.so"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            root, unfinished = Path(torch.__file__).parent, path.with_suffix(".part")
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", SOURCE]
            command += [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-o", unfinished]
            subprocess.run(command, check=True)
            unfinished.rename(path)
    return path


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(compiled()))
    loaded.device_usage.restype = loaded.pinned_usage.restype = ctypes.POINTER(Usage)
    loaded.swap_memory.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    return loaded


@cache
def operator(name: str):
    library()
    return getattr(torch.ops.pretend, name).default


def device_usage() -> Usage:
    return library().device_usage().contents


def pinned_usage() -> Usage:
    return library().pinned_usage().contents
