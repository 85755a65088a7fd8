"""Measures what a long `metrics.jsonl` costs `cineloom report`, and a resume that cuts it back.

    python benchmarks/long_metrics.py [--lines 1000000]

Each runs in a process of its own, whose peak resident memory includes the libraries. It exits 1 if the long
file adds over 50 MB to what a short one takes.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NAMES = ("loss", "grad_norm", "lr", "step_s", "samples_per_s", "data_wait", "tflops", "peak_memory_gb")
SHORT, MOST_MB = 100, 50
CUT_BACK = """
import pathlib, sys
from cineloom.engine.run_folder import METRICS, keep_json_lines
keep_json_lines(pathlib.Path(sys.argv[1], METRICS), lambda line: line["step"] <= int(sys.argv[2]))
"""


def write_run(folder: Path, lines: int) -> None:
    (folder / "config.yaml").write_text("seed: 0\n")
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, lines + 1):
            file.write(json.dumps({"step": step} | {name: random.random() for name in NAMES}) + "\n")


def cost(*arguments: object) -> tuple[float, float]:
    """The megabytes and the CPU seconds of `python ARGUMENTS`."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), usage.ru_utime + usage.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lines", type=int, default=10**6)
    peaks: dict[str, list[float]] = {"report": [], "resume": []}
    for lines in (SHORT, parser.parse_args().lines):
        with tempfile.TemporaryDirectory() as folder:
            write_run(Path(folder), lines)
            commands = {
                "report": ["-m", "cineloom", "report", folder],
                "resume": ["-c", CUT_BACK, folder, lines - 10],
            }
            for name, command in commands.items():
                megabytes, seconds = cost(*command)
                peaks[name].append(megabytes)
                print(f"{name}, {lines:>9,} lines: {megabytes:6,.0f} MB, {seconds:5.1f} s of CPU", flush=True)
    return int(any(long - short > MOST_MB for short, long in peaks.values()))


if __name__ == "__main__":
    sys.exit(main())
