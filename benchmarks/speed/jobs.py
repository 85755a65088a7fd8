"""Real `cineloom train` jobs, watched by the hook in `stopwatch.py`."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from .footage import write_footage

STOPWATCH = Path(__file__).with_name("stopwatch.py")
ROOT = Path(__file__).resolve().parents[2]


def write_clips(folder: Path, count: int, size: tuple[int, int], seconds: float) -> Path:
    folder.mkdir(parents=True)
    for number in range(count):
        path = write_footage(folder / f"{number}.mp4", size, seconds, seed=number)
        path.with_suffix(".txt").write_text(f"a pan over landscape number {number}")
    return folder


def cineloom(command: str, recipe: Mapping[str, Any], *overrides: object) -> str:
    """Run a command with one thread for each rank, and return its output."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "recipe.yaml")
        file.write_text(yaml.safe_dump({"run_dir": f"{scratch}/run", "device": "cpu", **recipe}))
        result = subprocess.run(
            [sys.executable, "-m", "cineloom", command, "--cfg", str(file), *map(str, overrides)],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
    if result.returncode:
        raise RuntimeError(f"cineloom {command} failed:\n{result.stderr}")
    return result.stdout


def watch(recipe: Mapping[str, Any], *overrides: object) -> dict[str, Any]:
    """Train. `wall` and `busy` are each rank's seconds for each update, and `batch_sizes` those it used."""
    watched = {**recipe, "imports": [str(STOPWATCH)], "hooks": [{"type": "Stopwatch"}]}
    return json.loads(cineloom("train", watched, *overrides))
