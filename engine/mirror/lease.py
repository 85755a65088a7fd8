"""Lets one job at a time write a mirror.

Object stores have no locks, but they can create an object only if it is absent. Each job creates the next
number under `jobs/`, and rewrites that object while it lives. The highest number holds the mirror, so a job
that was taken for dead finds out before it next changes anything.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import psutil

from ...utils.errors import RunError, UserError
from ...utils.storage.remote import Remote

log = logging.getLogger(__name__)

BEAT_SECONDS = 4.0
SILENT_SECONDS = 20.0  # no clocks are compared: a newcomer watches for so long
LEAVING_SECONDS = 3.0  # the ranks of a job that was just killed need a moment to go


class Lease:
    def __init__(self, mirror: Remote) -> None:
        self._mirror, self._jobs = mirror, mirror / "jobs"
        self._holder = {"job": uuid.uuid4().hex, "host": socket.gethostname()} | _process(os.getpid())
        self._number, self._ended = 0, threading.Event()
        self._beating = threading.Thread(target=self._beat, name="mirror lease", daemon=True)

    @property
    def file(self) -> Remote:
        return self._file(self._number)

    def __enter__(self) -> Self:
        while True:
            earlier = self._numbers()
            if earlier:
                self._require_ended(self._file(earlier[-1]))
            self._number = max(earlier, default=0) + 1
            if self.file.create(self._content()) and self._numbers()[-1:] == [self._number]:
                break
        self._jobs.remove(self._file(number).name for number in earlier)
        self._beating.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._beating.join(SILENT_SECONDS)

    def check(self) -> None:
        if self._number < max(self._numbers(), default=0):
            raise RunError(
                f"checkpoint.mirror: another job has taken over {self._mirror}, since this one was silent "
                f"for over {SILENT_SECONDS:g} s. This one writes no more there"
            )

    def _beat(self) -> None:
        file, has_ended = replace(self.file, patience=0, is_work=False), False
        while not has_ended:
            has_ended = self._ended.wait(BEAT_SECONDS)
            try:
                file.write_bytes(self._content(ended=has_ended))
            except (RunError, UserError) as error:  # the next upload meets it too, and waits or fails
                log.debug("The mirror's lease was not renewed: %s", error)

    def _require_ended(self, file: Remote) -> None:
        first, started = _read(file), time.monotonic()
        is_local = first.get("machine") == self._holder["machine"]
        if not (first.get("ended") or is_local):
            log.info(
                "Waiting up to %g s to see whether the last job on %s lives",
                SILENT_SECONDS,
                file.parent.parent,
            )
        while not (holder := _read(file)).get("ended"):
            waited = time.monotonic() - started
            if is_local and _process(holder.get("pid", 0)).items() - holder.items():
                return
            if waited > LEAVING_SECONDS and (is_local or holder != first):
                raise UserError(
                    f"checkpoint.mirror: {self._mirror} is in use by another job "
                    f"(process {holder.get('pid')} on {holder.get('host')})"
                )
            if waited > SILENT_SECONDS:
                return
            time.sleep(0.2 if is_local else 1)

    def _numbers(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in self._jobs.files())
        return sorted(int(stem) for stem in stems if stem.isdecimal() and len(stem) == 8)

    def _file(self, number: int) -> Remote:
        return self._jobs / f"{number:08d}.json"

    def _content(self, ended: bool = False) -> bytes:
        return json.dumps(self._holder | {"time": time.time(), "ended": ended}).encode()


def _read(file: Remote) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:  # a successor has removed it, and holds the next number
        return {"ended": True}
    except ValueError:  # a folder's file is being rewritten, or a kill cut it off
        return {}


def _process(pid: int) -> dict[str, Any]:
    """What tells a living process from any other. Containers on one host count their processes apart."""
    namespace, started = Path("/proc/self/ns/pid"), None
    with suppress(psutil.NoSuchProcess):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            started = round(process.create_time() - psutil.boot_time(), 1)
    boot = Path("/proc/sys/kernel/random/boot_id")
    machine = (
        f"{boot.read_text().strip()} {namespace.stat().st_ino}" if boot.exists() else socket.gethostname()
    )
    return {"machine": machine, "pid": pid, "started": started}
