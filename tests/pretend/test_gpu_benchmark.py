"""`benchmarks/gpu.py`, which must work the first time that it meets a card."""

import os
import signal
import sys
import time
from importlib import import_module

import pytest
from support import jobs


def script():
    sys.path.append(str(jobs.ROOT / "benchmarks"))
    return import_module("gpu")


def command(arguments):
    return script().main(arguments)


def table(text):
    header, _, *rows = (line[1:-1].split("|") for line in text.splitlines() if line.startswith("|"))
    rows = [dict(zip(map(str.strip, header), map(str.strip, row), strict=True)) for row in rows]
    return {row["Row"]: row for row in rows}


def test_a_rehearsal_measures_each_kind_of_row():
    kinds = ["wan 14B in", "wan 14B, diffusers", "unet 1.4B, diffusers", "dit 1B, compiled"]
    rows = table(jobs.run("--rehearse", *kinds, main=command).out)
    assert rows.pop("wan files") and len(rows) == len(kinds)
    assert all(float(row[key]) > 0 for row in rows.values() for key in ("Seconds", "TFLOP/s", "Peak GB"))

    ours, peer = rows["wan 14B in 16 GB"], rows["wan 14B, diffusers and peft"]
    assert "offload_blocks=" in ours["Notes"] and float(ours["Peak GB"]) < float(peer["Peak GB"])
    assert float(ours["Estimate GB"].split()[0]) == pytest.approx(float(ours["Peak GB"]), rel=0.1)
    work = [float(row["Seconds"]) * float(row["TFLOP/s"]) for row in (ours, peer)]
    assert work[0] == pytest.approx(work[1], rel=0.03)


def troubled(_):
    gpu = script()
    rows = {
        "raises": gpu.Work(lambda *_: 1 / 0, 60),
        "crashes": gpu.Work(lambda *_: os.kill(os.getpid(), signal.SIGKILL), 60),
        "hangs": gpu.Work(lambda *_: time.sleep(600), 0.1),
        "works": gpu.Work(lambda *_: "fine", 60),
    }
    late = {"slow": gpu.Work(lambda *_: time.sleep(600), 60), "last": rows["works"]}
    print([gpu.print_table(rows, tiny=True), gpu.print_table(late, tiny=True, budget=0.1)])
    return 0


def test_a_row_that_fails_says_why_and_the_others_go_on_until_time_runs_out():
    result = jobs.run(main=troubled)
    assert {name: row["Notes"] for name, row in table(result.out).items() if name.isalpha()} == {
        "raises": "**failed**: ZeroDivisionError: division by zero",
        "crashes": "**failed**: its process ended with status -9",
        "hangs": "**failed**: stopped after 0 s",
        "works": "fine",
        "Row": "Notes",
        "slow": "skipped: time ran out",
        "last": "skipped: no time is left",
    }
    assert result.out.endswith("[False, True]\n") and "Traceback" in result.err
