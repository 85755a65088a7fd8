"""`cineloom predict`."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...engine.checkpoint.stored import Weights
from ...modules.datasets.listing.sidecars import SidecarWriter
from ...utils.errors import Unusable, UserError
from ...utils.interfaces.training import Input
from ...utils.logs import print_result, progress_bar
from ...utils.media.types import MediaFile
from ...utils.weights import first_few
from ..pipeline import load

log = logging.getLogger(__name__)


def predict(
    run: str,
    source: str,
    beams: int | None,
    mask: Path | None,
    write_sidecars: bool,
    weights: Weights | None,
    overrides: Sequence[str],
    prompt: str | None = None,
    frames: int | None = None,
) -> None:
    """Print a JSON line for each input. One that cannot be read is named, and the others are still done."""
    pipeline = load(run, weights=weights, overrides=overrides)
    inputs = pipeline.inputs(source)
    if write_sidecars:
        _require_whole_files(inputs)
    outputs = pipeline.outputs(inputs, beams=beams, mask=mask, prompt=prompt, frames=frames)
    sidecars, failed = SidecarWriter(), []
    with progress_bar("predict", len(inputs), "input") as bar:
        for (name, item), output in zip(inputs, outputs, strict=True):
            if isinstance(output, Unusable):
                log.warning("%s: %s", name, output)
                failed.append(name)
            else:
                print_result(json.dumps(_described(name, item) | {"output": output}))
                if write_sidecars:
                    sidecars.write(Path(item.path), output)
            bar.update()
    if write_sidecars:
        log.info("Wrote %d sidecars. %d files had one, which is kept", sidecars.written, sidecars.kept)
    if failed:
        raise UserError(f"{len(failed)} of {len(inputs)} inputs could not be read: {first_few(failed)}")


def _require_whole_files(inputs: Sequence[Input]) -> None:
    for name, item in inputs:
        if not isinstance(item, MediaFile) or item.size is not None or item.is_remote:
            raise UserError("--write-sidecars: is for pictures and videos that are files of their own")
        if item.excerpt is not None:
            raise UserError(f"--write-sidecars: a sidecar captions a whole file, and {name} is a part of one")


def _described(name: str, item: object) -> dict[str, Any]:
    """Which input a line is about. A part of a file has the columns that it has in a listing."""
    if not isinstance(item, MediaFile) or item.excerpt is None:
        return {"input": name}
    start, end, box, unit = item.excerpt
    keys = ("start", "end") if unit == "seconds" else ("start_frame", "end_frame")
    span = dict(zip(keys, (start, end), strict=True)) if start or end is not None else {}
    return {"input": str(item.whole())} | span | ({"crop": box} if box else {})
