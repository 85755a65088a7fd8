"""`cineloom report`."""

from collections.abc import Sequence
from pathlib import Path

from ...engine.report import write_report
from ...engine.report.records import run_folder_of
from ...engine.run_folder import REPORT
from ...utils.files import make_folder


def report(runs: Sequence[Path], out: Path | None) -> None:
    """Write the page, and print its path."""
    folders = [run_folder_of(run) for run in runs]
    out = out or (folders[0] if len(folders) == 1 else Path.cwd()) / REPORT
    if out.is_dir():
        out /= REPORT
    make_folder(out.absolute().parent, "--out")
    write_report(folders, out)
    print(out)
