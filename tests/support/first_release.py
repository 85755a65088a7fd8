"""What the first release wrote and gave, as `tests/release/make_fixtures.py` recorded it."""

import json
import platform
import shutil
import tarfile
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "release"
RECORDED = json.loads((FOLDER / "recorded.json").read_text())

#: Relative. Kernels without vector instructions move these values by 3e-6, and another draw by far more.
TOLERANCE = 1e-4

trains_on_stored_clips = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="FFmpeg rounds an unscaled clip's colours otherwise than on x86"
)


def unpack(folder):
    """Lay out the working folder in which the release ran."""
    shutil.copytree(FOLDER / "inputs", folder, dirs_exist_ok=True)
    with tarfile.open(FOLDER / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_same_curves(run_dir, recorded):
    """Each value that the release logged, for the run and for its autoencoder's fit. A line may have more."""
    assert "metrics.jsonl" in recorded
    for name, expected in recorded.items():
        lines = [json.loads(line) for line in (run_dir / name).read_text().splitlines()]
        assert [line["step"] for line in lines] == [line["step"] for line in expected], name
        for line, wanted in zip(lines, expected, strict=True):
            found = {key: line.get(key) for key in wanted}
            assert found == pytest.approx(wanted, rel=TOLERANCE), f"{name}, step {wanted['step']}"
