"""Data sets opened as training opens them, and a watch on the files that decoders open."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import torch
from support import jobs, runs
from support.clips import cut_off, write_clip

from cineloom.engine.data.loader import MicroBatches
from cineloom.engine.data.order import SampleOrder, Slots
from cineloom.engine.data.splits import open_splits
from cineloom.engine.distributed.world import World
from cineloom.tools import api  # noqa: F401  (registers the components)
from cineloom.utils.config import load_config

PLUGINS = f"imports=[{Path(__file__).with_name('data_plugins.py')}]"

# Python runs this in every decoder process that has its folder on PYTHONPATH.
_SITECUSTOMIZE = """
import os, sys, time

def watch(event, arguments):
    if event == "open" and str(arguments[0]).endswith((".mp4", ".png")):
        with open(os.environ["EVENTS"], "a") as log:
            print("open", os.path.basename(arguments[0]), file=log)
        if "hanging" in os.path.basename(arguments[0]):
            time.sleep(1000)

sys.addaudithook(watch)
"""


class Events:
    """What `data_plugins` and the decoders did in jobs with `env`. There, `hanging.mp4` never opens."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self._log = folder / "events"
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        self.env = {"EVENTS": self._log, "PYTHONPATH": os.pathsep.join(paths)}

    def take(self):
        """The events since the last call, in order."""
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        self._log.unlink(missing_ok=True)
        return lines


def of_kind(kind, events):
    return [event.partition(" ")[2] for event in events if event.partition(" ")[0] == kind]


@contextmanager
def opened(run_dir, path, *overrides):
    """The tiny recipe's splits, and its micro-batches."""
    given = json.dumps(path, default=str)
    cfg = load_config(runs.TINY, [f"run_dir={run_dir}", f"data.path={given}", *overrides])
    with open_splits(
        cfg.data, Path(cfg.run_dir), cfg.seed, World(torch.device("cpu")), "val", "test"
    ) as splits:
        yield splits, MicroBatches(splits["train"], SampleOrder(splits["train"], Slots(cfg.data), cfg.seed))


def names(dataset, rows=None):
    return [Path(dataset.name(row)).name for row in (range(len(dataset)) if rows is None else rows)]


def write_list(path, files):
    """A VGen list. The files need not exist."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{file}|||about {Path(file).stem}\n" for file in files))
    return path


def write_untidy(folder, good=10):
    """Good clips among bad files. Returns the listing, and each bad file's reason."""
    runs.write_clips(folder, good)
    (folder / "empty.mp4").touch()
    (folder / "page.mp4").write_text("<!DOCTYPE html><html><body>404 Not Found</body></html>")
    cut_off(write_clip(folder / "cut.mp4", container_options={"movflags": "+faststart"}))
    os.mkfifo(folder / "pipe.mp4")
    bad = {
        "empty.mp4": "empty",
        "page.mp4": "not a video",
        "cut.mp4": "cut off",
        "pipe.mp4": "not a file",
        "gone.mp4": "missing",
    }
    return write_list(folder / "list.txt", [*(f"clip{n:02d}.mp4" for n in range(good)), *bad]), bad


def verdicts(path, *arguments, **options):
    """`check --json` with the tiny recipe, by file name."""
    out = jobs.run("check", path, "--cfg", runs.TINY, "--json", "--workers=1", *arguments, **options).out
    return {Path(line["path"]).name: line for line in map(json.loads, out.splitlines())}
