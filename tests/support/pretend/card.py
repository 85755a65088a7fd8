"""Turns this process into one with a CUDA device, for good."""

import ctypes
import os
from contextlib import suppress
from types import SimpleNamespace

import torch

from . import collectives, kernels, shim, streams

NAME = "Pretend card"


def install(capacity):
    """Give this process a card of so many bytes. Each of torchrun's local ranks has its own."""
    with suppress(ImportError):
        import bitsandbytes  # noqa: F401  (once there is a device, it would load its CUDA library)

    index, count = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    shim.library().install(index, count)
    shim.device_usage().capacity = capacity
    kernels.install()
    collectives.install()
    _patch_cuda(index, count)
    _patch_storages()
    torch.Tensor.record_stream = streams.record_stream
    # The device's threads could not start in a fork of a process that has made a backward pass.
    torch.autograd.set_multithreading_enabled(False)


def _patch_cuda(index, count):
    usage = shim.device_usage()
    total = usage.capacity

    def limit(fraction, device=None):
        usage.capacity = int(fraction * total)

    def reset_peak(device=None):
        usage.torch_peak = usage.live

    constants = {
        "is_available": True,
        "_is_in_bad_fork": False,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_properties": SimpleNamespace(
            name=NAME, major=8, minor=0, multi_processor_count=1, total_memory=total
        ),
        "device_count": count,
        "current_device": index,
        "_exchange_device": index,
        "_maybe_exchange_device": index,
        "set_device": None,
        "empty_cache": None,
        "_lazy_init": None,
    }
    functions = {name: lambda *_, _value=value, **__: _value for name, value in constants.items()} | {
        "mem_get_info": lambda device=None: (total - usage.live, total),
        "memory_allocated": lambda device=None: usage.live,
        "memory_reserved": lambda device=None: usage.live,
        "max_memory_allocated": lambda device=None: usage.torch_peak,
        "max_memory_reserved": lambda device=None: usage.torch_peak,
        "reset_peak_memory_stats": reset_peak,
        "set_per_process_memory_fraction": limit,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.stream,
        "set_stream": streams.set_stream,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "synchronize": streams.synchronize,
    }
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        vars(module).update({name: new for name, new in functions.items() if name in vars(module)})
    torch.cuda._initialized = True
    torch.cuda.default_generators = (torch.Generator("cuda"),) * count
    streams.default_stream()


def _patch_storages():
    """Making or resizing a storage by hand goes to CUDA's own allocator, past the kernels."""
    base = torch._C.StorageBase

    def new(cls, *args, device=None, **kwargs):
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *args, **kwargs, **{} if device is None else {"device": device})
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize(storage, size):
        if storage.device.type != "cuda":
            return base.resize_(storage, size)
        other = torch.empty(size, dtype=torch.uint8, device="cuda").untyped_storage()
        ctypes.memmove(other.data_ptr(), storage.data_ptr(), min(size, storage.nbytes()))
        shim.library().swap_memory(storage._cdata, other._cdata)
        streams.forget(storage)
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage.resize_ = resize
