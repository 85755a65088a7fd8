"""Runs a command, and reads its peak memory from the kernel."""

import os
import re
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Ended(NamedTuple):
    out: str
    peak: int  # the most resident bytes of any of its processes, mapped files included
    seconds: float

    def number(self, pattern: str) -> float:
        return float(re.findall(pattern, self.out)[-1])


def cineloom(*arguments: object) -> Ended:
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out:
        process = subprocess.Popen([sys.executable, "-m", "cineloom", *map(str, arguments)], stdout=out)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        out.seek(0)
        unit = 1 if sys.platform == "darwin" else 1024
        return Ended(out.read(), usage.ru_maxrss * unit, time.perf_counter() - began)
