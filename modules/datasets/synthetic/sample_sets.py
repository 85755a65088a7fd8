"""Writes the data that a small recipe trains on when it is given none."""

import logging
from collections.abc import Callable
from pathlib import Path

from ....utils.files import replacing

log = logging.getLogger(__name__)


def write_once(folder: Path, what: str, fill: Callable[[Path], None]) -> Path:
    """Unless `folder` is there, have `fill` write into an empty one, which appears whole or not at all."""
    if not folder.exists():
        log.info("There is no data.path, so %s is written to %s", what, folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as temporary:
            temporary.mkdir()
            fill(temporary)
    return folder
