"""Writes the data that a small recipe trains on when it is given none."""

import logging
from collections.abc import Callable
from pathlib import Path

from ....utils.files import replacing
from ....utils.interfaces.training import Ranks

log = logging.getLogger(__name__)


def write_for_all(write: Callable[[Path], Path], run_dir: Path, world: Ranks) -> Path:
    """Rank 0 goes first. Other ranks write the same set if they do not share its run folder."""
    folder = run_dir / "sample_data"
    world.on_main(lambda: write(folder))
    return write(folder)


def write_once(folder: Path, what: str, fill: Callable[[Path], None]) -> Path:
    """Unless `folder` is there, have `fill` write into an empty one, which appears whole or not at all."""
    if not folder.exists():
        log.info("There is no data.path, so %s is written to %s", what, folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            with replacing(folder) as temporary:
                temporary.mkdir()
                fill(temporary)
        except OSError:
            if not folder.exists():  # or else another rank of this machine was quicker
                raise
    return folder
