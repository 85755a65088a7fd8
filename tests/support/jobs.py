"""Runs commands in real processes.

`run` and `start` fork them from a server that has imported the libraries already, which saves seconds per
rank and leaves nothing behind in the test's process. Several ranks get torchrun's variables.
A fork cannot use a GPU that a library's import has opened, so forks see none, and `device=cuda` starts anew.
`start_script` goes the whole way, for tests of the launcher itself.
"""

import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import psutil
import torch

ROOT = Path(__file__).resolve().parents[2]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
TIMEOUT = 300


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

    def wait_until(self, condition, interval=0.01):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            if not self.running() or time.monotonic() > deadline:
                self.kill()
                assert condition(), f"the job never got there:\n{self.err}"
            forked = [p for p in self._processes if not isinstance(p, subprocess.Popen)]
            multiprocessing.connection.wait([p.sentinel for p in forked if p.exitcode is None], interval)

    def wait(self):
        """Like torchrun, this ends the other ranks when one fails."""
        self.wait_until(lambda: not self.running() or any(self._codes()), interval=0.1)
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


def _hub_settings(variables):
    """What Hugging Face's libraries read only while they are imported."""
    return {name: str(value) for name, value in variables.items() if name.startswith("HF_")}


@cache
def _server():
    """The fork server's context, and the hub settings that it started with."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preload"])
    # The server does not get `sys.path`, and says nothing when it cannot find a module.
    paths = filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, NO_GPU, PYTHONPATH=os.pathsep.join(paths)):
        multiprocessing.forkserver.ensure_running()
    return context, _hub_settings(os.environ)


def start(*arguments, ranks=1, env=None, cwd=None, decoders=True, fork_ranks=False, main=None):
    """Start `cineloom ARGUMENTS`.

    Without `decoders`, it reads media in its own process. With `fork_ranks`, the ranks of `parallel.nproc`
    are forked, and do not import everything anew. `main` runs in place of the command line's.
    """
    (context, hub_settings), job, port = _server(), Job(), free_port()
    needs_gpu = "device=cuda" in arguments and torch.cuda.is_available()
    for rank in range(ranks):
        variables = os.environ | (env or {})
        if ranks > 1:
            variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        if _hub_settings(variables) == hub_settings and not needs_gpu:
            variables |= NO_GPU
            setup = (variables, cwd or Path.cwd(), [file.name for file in job._files], decoders, fork_ranks)
            process = context.Process(target=_main, args=(main, arguments, *setup))
            process.start()
        else:
            assert main is None, "the fork server has other hub settings"
            process = _python(job, ["-m", "cineloom", *arguments], variables, cwd or Path.cwd())
        job._processes.append(process)
    return job


def start_script(*command, env=None, cwd=None):
    """Start `python COMMAND`, in a process group of its own."""
    job = Job()
    job._processes.append(_python(job, command, os.environ | (env or {}), cwd or ROOT))
    return job


def _python(job, command, variables, cwd):
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        env={name: str(value) for name, value in variables.items()},
        cwd=cwd,
        stdout=job._files[0],
        stderr=job._files[1],
        start_new_session=True,
    )


def run(*arguments, expect=0, decoders=None, **options):
    """Run `cineloom ARGUMENTS` to its end, and check its exit status.

    Starting a decoder is half of a tiny job's time. So by default only `check`, which runs a pool of them,
    and jobs with a PYTHONPATH, by which tests watch them, have `decoders`.
    """
    if decoders is None:
        decoders = arguments[:1] == ("check",) or "PYTHONPATH" in (options.get("env") or {})
    result = start(*arguments, decoders=decoders, **options).wait()
    assert result.code == expect, f"exit status {result.code}:\n{result.err}"
    return result


def decode_here(decoder, function, file, *arguments):
    """Stands in for `Decoder._call`, and does what the decoder's process would."""
    return function(file._replace(path=str(Path(file.path).absolute())), *arguments, lambda: None)


def _fork_ranks(function, arguments, **options):
    from torch.multiprocessing import start_processes

    return start_processes(function, pickle.loads(pickle.dumps(arguments)), start_method="fork", **options)


def _main(main, arguments, variables, cwd, streams, decoders, fork_ranks):
    from cineloom.tools import cli
    from cineloom.utils.media.decoder import Decoder

    assert "support.preload" in sys.modules, "the fork server could not import it"
    if not decoders:
        mock.patch.object(Decoder, "_call", decode_here).start()
    if fork_ranks:
        mock.patch("torch.multiprocessing.spawn", _fork_ranks).start()
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.chdir(cwd)
    tempfile.tempdir = None
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.set_start_method(None, force=True)
    try:
        code = (main or cli.main)([str(argument) for argument in arguments])
    except Exception:
        traceback.print_exc()
        code = 1
    sys.exit(code)
