"""Streams and events as vector clocks, and the record of the host's waits.

Every kernel runs at once, so the numbers are always right. The clocks say whether they would be on a card,
where only a wait orders the work of two streams.
"""

import sys
import threading
import time
import traceback
from collections import defaultdict
from contextlib import contextmanager
from operator import mul
from pathlib import Path

import torch

#: Each time that the host waited for the device: why, and where.
waits: list[str] = []


class StreamRace(RuntimeError):
    """On a card, the result would depend on which of two streams is faster."""


class Clock(dict):
    """For each stream, how many of its kernels are known to have ended."""

    def __missing__(self, stream):
        return 0

    def advance_to(self, other):
        self.update({stream: count for stream, count in other.items() if count > self[stream]})


_host = Clock()
_streams: list["Stream"] = []
_thread = threading.local()


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.stream_id = self.cuda_stream = len(_streams)
        self.clock = Clock()
        self.freed = []  # other streams' last kernels on memory that has returned to this one's pool
        _streams.append(self)

    def __repr__(self):
        return f"stream {self.stream_id}"

    def __enter__(self):
        self._outer = current_stream()
        set_stream(self)
        return self

    def __exit__(self, *error):
        set_stream(self._outer)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.clock.advance_to(stream.clock)

    def synchronize(self):
        host_waits("Stream.synchronize", self.clock)

    def query(self):
        _host.advance_to(self.clock)
        return True

    def has_waited_for(self, stream, kernel):
        return kernel <= max(self.clock[stream], _host[stream])


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._clock, self._time = Clock(), None

    def record(self, stream=None):
        self._clock, self._time = Clock((stream or current_stream()).clock), time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).clock.advance_to(self._clock)

    def synchronize(self):
        host_waits("Event.synchronize", self._clock)

    def query(self):
        _host.advance_to(self._clock)
        return True

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


def default_stream(device=None):
    return _streams[0] if _streams else Stream()


def current_stream(device=None):
    return vars(_thread).get("stream") or default_stream()


def set_stream(stream):
    _thread.stream = stream


@contextmanager
def stream(chosen):
    outer = current_stream()
    set_stream(chosen or outer)
    try:
        yield
    finally:
        set_stream(outer)


def synchronize(device=None):
    host_waits("synchronize", *(stream.clock for stream in _streams))


def host_waits(reason, *clocks):
    waits.append(f"{reason} at {_call_site()}")
    for clock in clocks:
        _host.advance_to(clock)


def _call_site():
    """The innermost line outside torch and this package, and the product's line that led there."""
    sites = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if module.startswith(("torch.", __package__)) or code.co_name.startswith("__torch_"):
            continue
        if not sites or module.startswith("cineloom."):
            sites.append(f"{'/'.join(Path(code.co_filename).parts[-2:])}:{line}")
        if module.startswith("cineloom."):
            break
    return " from ".join(sites)


class History:
    """The kernels that used one storage."""

    def __init__(self, owner):
        self.owner = owner  # the stream whose pool the memory returns to; pinned memory's waits by itself
        self.recorded = {owner}  # the streams that the allocator knows to wait for
        self.uses = defaultdict(dict)  # stream -> (first byte, last byte, is a write) -> its last kernel

    def __del__(self):
        if self.owner is not None:
            others = self.uses.keys() - self.recorded
            self.owner.freed += [(stream, max(self.uses[stream].values())) for stream in others]


def _history(tensor):
    """It is kept on the storage, and so dies with it."""
    kept = vars(tensor.untyped_storage())
    if "history" not in kept:
        kept["history"] = History(current_stream() if tensor.is_cuda else None)
    return kept["history"]


def record_stream(tensor, stream):
    _history(tensor).recorded.add(stream)


def forget(storage):
    """The storage has been given other memory."""
    vars(storage).pop("history", None)


def launch(name, read, written):
    """Put a kernel on the current stream. Raises unless it comes after all that it conflicts with."""
    own = current_stream()
    own.clock[own] += 1
    while written and own.freed:
        other, kernel = own.freed.pop()
        if not own.has_waited_for(other, kernel):
            raise StreamRace(
                f"{name} on {own} may be given the memory of a freed tensor that {other} still uses. "
                "Call record_stream, or wait before freeing it"
            )
    for tensors, writes in ((read, False), (written, True)):
        for tensor in tensors:
            if tensor.numel():
                _use(name, own, tensor, writes)


def _use(name, own, tensor, writes):
    uses, size = _history(tensor).uses, tensor.element_size()
    reach = sum(map(mul, tensor.shape, strides := tensor.stride())) - sum(strides)
    first = tensor.storage_offset() * size
    last = first + (reach + 1) * size - 1
    for other in uses.keys() - {own}:
        for (start, end, wrote), kernel in uses[other].items():
            if (writes or wrote) and start <= last and first <= end and not own.has_waited_for(other, kernel):
                raise StreamRace(
                    f"{name} on {own} {'writes' if writes else 'reads'} a tensor of {tuple(tensor.shape)} "
                    f"that {other} {'writes' if wrote else 'reads'}, with no wait in between"
                )
    uses[own][first, last, writes] = own.clock[own]
