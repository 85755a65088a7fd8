"""Runs commands in real processes.

`start` forks them from a server that has imported torch already, which saves seconds per rank. Several
ranks get torchrun's variables. `start_script` goes the whole way, for tests of the launcher itself.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 300

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["pytest", "cineloom.tools.api", "torch._dynamo", "torch.utils.tensorboard"])


@dataclass
class Result:
    code: int
    out: str
    err: str


class Job:
    """A running command. `pids` are its ranks in order, or its launcher."""

    def __init__(self):
        self._files = [tempfile.NamedTemporaryFile(mode="a") for _ in range(2)]  # noqa: SIM115
        self._processes = []

    @property
    def pids(self):
        return [process.pid for process in self._processes]

    @property
    def err(self):
        return Path(self._files[1].name).read_text()

    def _codes(self):
        return [p.poll() if isinstance(p, subprocess.Popen) else p.exitcode for p in self._processes]

    def running(self):
        return None in self._codes()

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            if not self.running() or time.monotonic() > deadline:
                self.kill()
                assert condition(), f"the job never got there:\n{self.err}"
            time.sleep(0.005)

    def wait(self):
        """Like torchrun, this ends the other ranks when one fails."""
        self.wait_until(lambda: not self.running() or any(self._codes()))
        code = next(filter(None, self._codes()), 0)
        self.kill()
        return Result(code, Path(self._files[0].name).read_text(), self.err)

    def family(self):
        """The job's processes, with all their descendants."""
        found = []
        for pid, code in zip(self.pids, self._codes(), strict=True):
            if code is None and psutil.pid_exists(pid):
                found += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return found

    def kill(self):
        for process in self._processes:
            process.kill()
        while self.running():
            time.sleep(0.005)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(*arguments, ranks=1, env=None, cwd=None):
    """Start `cineloom ARGUMENTS`."""
    job, port = Job(), free_port()
    for rank in range(ranks):
        variables = os.environ | (env or {})
        if ranks > 1:
            variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        streams = [file.name for file in job._files]
        process = _server.Process(target=_main, args=(arguments, variables, cwd or Path.cwd(), streams))
        process.start()
        job._processes.append(process)
    return job


def start_script(*command, env=None, cwd=None):
    """Start `python COMMAND`, in a process group of its own."""
    job = Job()
    variables = {name: str(value) for name, value in (os.environ | (env or {})).items()}
    job._processes.append(
        subprocess.Popen(
            [sys.executable, *map(str, command)],
            env=variables,
            cwd=cwd or ROOT,
            stdout=job._files[0],
            stderr=job._files[1],
            start_new_session=True,
        )
    )
    return job


def run(*arguments, expect=0, **options):
    """Run `cineloom ARGUMENTS` to its end, and check its exit status."""
    result = start(*arguments, **options).wait()
    assert result.code == expect, f"exit status {result.code}:\n{result.err}"
    return result


def _main(arguments, variables, cwd, streams):
    from cineloom.tools.cli import main

    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.chdir(cwd)
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.set_start_method(None, force=True)
    try:
        code = main([str(argument) for argument in arguments])
    except Exception:
        traceback.print_exc()
        code = 1
    sys.exit(code)
