"""Records of any length are read a line at a time."""

import json
import re
import tracemalloc

import pytest

from cineloom.engine.report import write_report
from cineloom.engine.report.curves import MOST_POINTS, Curve
from cineloom.engine.run_folder import METRICS, keep_json_lines

LINES, SPIKE = 30_000, 12_345


@pytest.fixture
def run_dir(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 0\n")
    lines = ({"step": step, "loss": 9.0 if step == SPIKE else 1.0} for step in range(1, LINES + 1))
    (tmp_path / METRICS).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return tmp_path


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_report_holds_no_lines_and_shows_a_spike_of_one_step(run_dir):
    write_report([run_dir], page := run_dir / "report.html")  # this compiles the templates
    assert peak_bytes(lambda: write_report([run_dir], page)) < 50 * LINES  # a line's dict takes over 200
    band, line = (
        [
            tuple(map(float, point.split(",")))
            for point in re.search(f'<{tag} points="(.*?)"', page.read_text())[1].split()
        ]
        for tag in ("polygon", "polyline")
    )
    x, y = min(band, key=lambda point: point[1])
    assert y < 20 and all(height > 140 for _, height in line)  # of 190, from the top
    assert (x - line[0][0]) / (line[-1][0] - line[0][0]) == pytest.approx(SPIKE / LINES, abs=0.01)


def test_a_resume_holds_less_than_the_file_while_it_cuts_it_back(run_dir):
    path = run_dir / METRICS
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines) + '{"step": 30001, "lo')
    assert peak_bytes(lambda: keep_json_lines(path, lambda line: line["step"] <= SPIKE)) < 100_000
    assert path.read_text() == "".join(lines[:SPIKE])


@pytest.mark.parametrize("count", [MOST_POINTS, MOST_POINTS + 1, 5000])
def test_a_curve_keeps_the_mean_and_the_extremes_of_each_stretch(count):
    values, curve = [(step * 7919) % 101 for step in range(count)], Curve()
    for step, value in enumerate(values):
        curve.add(step, value)
    parts = [values[start : start + curve.stretch_length] for start in range(0, count, curve.stretch_length)]
    assert MOST_POINTS / 2 < len(curve) <= MOST_POINTS
    assert [(each.low, each.value, each.high) for each in curve] == [
        (min(part), sum(part) / len(part), max(part)) for part in parts
    ]
