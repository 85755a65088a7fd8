"""What a rank's watchdog can see of its work, from another thread and at no cost to a busy rank.

Time on the CPU or the GPU shows nothing: a loop that spins uses it, and so does a wait inside NCCL.
"""

import json
import os
import sys
import threading
import time
import traceback
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ...utils.progress import note_progress, take_progress

LEAST_RATE = 64 * 2**10  # bytes a second. A loop that polls a file, or a thread's heartbeat, moves some too.
QUIET_LOOKS = 2  # after this many without progress, calls of modules are listened for


class Activity:
    """The signs of progress in this process, whose work is done by the thread that makes this."""

    def __init__(self) -> None:
        self._thread, self._native_id = threading.get_ident(), threading.get_native_id()
        self._traffic, self._collectives = _Traffic(), ""
        self._quiet_looks = 0
        self._listener: RemovableHandle | None = None

    def has_progressed(self) -> bool:
        """Whether, since the last look, it noted progress, called a module, moved data or a collective."""
        traffic, collectives = _traffic(self._native_id), json.dumps([_groups(GLOO), _groups(NCCL)])
        moved = take_progress() or traffic.exceeds(self._traffic) or collectives != self._collectives
        self._traffic, self._collectives = traffic, collectives
        self._quiet_looks = 0 if moved else self._quiet_looks + 1
        # A hook that appears in mid-compilation would break the guards that are being made.
        if (
            self._quiet_looks >= QUIET_LOOKS
            and not self._listener
            and "convert_frame.py" not in self._files()
        ):
            self._listener = register_module_forward_pre_hook(self._on_call)
        return moved

    def is_waiting(self) -> bool:
        """Whether it has begun a collective that has not ended, or is making a process group."""
        if self._files()[:1] == ["distributed_c10d.py"] or _is_behind(_groups(NCCL)):
            return True
        return _is_behind(groups := _groups(GLOO)) and _gloo_has_work(json.dumps(groups))

    def stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames()[self._thread]))

    def stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.remove()

    def _on_call(self, module: torch.nn.Module, inputs: Any) -> None:
        """It fires once, since a hook on all modules slows each call."""
        if not torch.compiler.is_compiling():
            note_progress()
            self.stop_listening()

    def _files(self) -> list[str]:
        """The names of those on the stack, the innermost first."""
        frames = traceback.walk_stack(sys._current_frames()[self._thread])
        return [Path(frame.f_code.co_filename).name for frame, _ in frames]


class _Traffic(NamedTuple):
    """Bytes that Linux has counted."""

    time: float = 0.0
    written: int = 0  # by the working thread
    moved: int = 0  # read and written by Python's threads, which leaves out the sockets of torch's store
    stored: int = 0  # to and from disks, also by native threads and through mapped files

    def exceeds(self, before: "_Traffic") -> bool:
        moved = max(self.moved - before.moved, self.stored - before.stored)
        return self.written > before.written or moved > LEAST_RATE * max(1.0, self.time - before.time)


def _traffic(working: int) -> _Traffic:
    """Without the caller's own. `working` is a thread's number, which a `Thread` has wrong after a fork."""
    others = {working, *(thread.native_id for thread in threading.enumerate())} - {threading.get_native_id()}
    threads = {thread: _counters(f"/proc/self/task/{thread}/io") for thread in others}
    process, own = _counters("/proc/self/io"), _counters("/proc/thread-self/io")
    return _Traffic(
        time.monotonic(),
        threads[working].get("wchar", 0),
        sum(counters.get(key, 0) for counters in threads.values() for key in ("rchar", "wchar")),
        sum(process.get(key, 0) - own.get(key, 0) for key in ("read_bytes", "write_bytes")),
    )


def _counters(path: str) -> dict[str, int]:
    try:
        lines = Path(path).read_text().splitlines()
    except OSError:  # the thread has ended, or the system keeps no such counts
        return {}
    return {name: int(count) for name, count in (line.split(":") for line in lines)}


# torch's flight recorder is the one place that knows of the collectives which DDP and FSDP begin in C++.
GLOO, NCCL = "_dump_fr_trace_json", "_dump_nccl_trace_json"


def sees_collectives() -> bool:
    """False if the environment has turned the flight recorder off."""
    return os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")) != "0"


def _record(backend: str, with_entries: bool = False) -> Any:
    dump = getattr(torch._C._distributed_c10d, backend, None)  # a build may lack NCCL
    return json.loads(dump(includeCollectives=with_entries)) if dump else {}


def _groups(backend: str) -> list[tuple[str, str]]:
    """For each process group, the numbers of the last collective begun and of the last one ended."""
    groups = _record(backend).get("pg_status", {}).values()
    return [(group["last_enqueued_collective"], group["last_completed_collective"]) for group in groups]


def _is_behind(groups: list[tuple[str, str]]) -> bool:
    return any(begun != ended for begun, ended in groups)


@lru_cache(1)
def _gloo_has_work(groups: str) -> bool:
    """gloo's threads may end collectives out of order. The slow look at each is made once for `groups`."""
    return not all(entry["retired"] for entry in _record(GLOO, with_entries=True).get("entries", ()))
