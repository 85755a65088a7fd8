"""Runs a command or a function on the pretend device, in a process of its own."""

import pickle
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from support import jobs, runs
from torch.utils._pytree import tree_map_only

from . import card, shim, streams

MEMORY_GB = 16


class Update(NamedTuple):
    """One try at an update, without the hooks and saves that follow it."""

    waits: list[str]
    peak_bytes: int


@dataclass
class Result(jobs.Result):
    """What happened on the device of rank 0."""

    peak_bytes: int = 0
    pinned_bytes: int = 0  # at their peak
    waits: list[str] = field(default_factory=list)  # each says why and where
    updates: list[Update] = field(default_factory=list)
    value: Any = None  # of `call`, with its tensors on the CPU


def run(*arguments, **options):
    """Run `cineloom ARGUMENTS`. `options` are those of `jobs.run`, and two more.

    `memory_gb` is the size of the card. The job fails if an update waits for the device more often than
    `waits_per_update`, which is 1. None allows any number.
    """
    return _on_a_card(_command, arguments, **options)


def train(run_dir, data, *overrides, **options):
    """Train the tiny recipe with `device=cuda`. `options` are those of `run`."""
    return run("train", *runs.train_arguments(run_dir, data, "device=cuda", *overrides), **options)


def call(function, *arguments, **options):
    """Call a function of a module's top level, with the `options` of `run`. What it raises is raised here."""
    return _on_a_card(partial(_call, function), arguments, **options)


def _on_a_card(action, arguments, memory_gb=MEMORY_GB, waits_per_update=1, **options):
    shim.compiled()
    with tempfile.TemporaryDirectory() as folder:
        # As bytes, since multiprocessing would move the arguments' tensors to shared memory.
        main = partial(_main, pickle.dumps((action, arguments)), round(memory_gb * 1e9), Path(folder))
        ended = jobs.run(main=main, **options)
        reports = [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).iterdir())]
    results = [Result(**vars(ended), **report) for report in reports or [{}]]
    for result in results:
        if isinstance(result.value, _Raised):
            raise result.value.error
        for number, update in enumerate(result.updates if waits_per_update is not None else (), 1):
            sites = "".join(f"\n{count} x {wait}" for wait, count in Counter(update.waits).items())
            count = len(update.waits)
            assert count <= waits_per_update, f"update {number} waited for the device {count} times:{sites}"
    return results[0]


def _main(task, capacity, folder, _):
    from cineloom.engine.loop.trainer import Trainer

    action, arguments = pickle.loads(task)
    card.install(capacity)
    usage, report, update = shim.device_usage(), {"updates": []}, Trainer._update

    def watched(*args, **kwargs):
        first, usage.update_peak = len(streams.waits), usage.live
        result = update(*args, **kwargs)
        report["updates"].append(Update(streams.waits[first:], usage.update_peak))
        return result

    try:
        with mock.patch.object(Trainer, "_update", watched):
            return action(report, *arguments)
    finally:
        report.setdefault("waits", streams.waits)
        report |= {"peak_bytes": usage.peak, "pinned_bytes": shim.pinned_usage().peak}
        (folder / f"{torch.cuda.current_device():03d}").write_bytes(pickle.dumps(report))


def _command(report, *arguments):
    from cineloom.tools.cli import main

    return main([str(argument) for argument in arguments])


class _Raised(NamedTuple):
    error: Exception


def _call(function, report, *arguments):
    try:
        value = function(*arguments)
    except Exception as error:
        error.add_note(f"On the pretend device:\n{traceback.format_exc()}")
        value = _Raised(error)
    report["waits"] = streams.waits.copy()
    report["value"] = tree_map_only(torch.Tensor, _fetch, value)
    return 0


def _fetch(tensor):
    torch.cuda.synchronize()
    return tensor.detach().cpu()
