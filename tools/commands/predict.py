"""`cineloom predict`."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from ...engine.checkpoint.stored import Weights
from ...modules.datasets.listing.sidecars import SidecarWriter
from ...utils.errors import Unusable, UserError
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
) -> None:
    """Print a JSON line for each input. One that cannot be read is named, and the others are still done."""
    pipeline = load(run, weights=weights, overrides=overrides)
    inputs = pipeline.inputs(source)
    if write_sidecars and not all(
        isinstance(item, MediaFile) and item.size is None and not item.is_remote for _, item in inputs
    ):
        raise UserError("--write-sidecars: is for pictures and videos that are files of their own")
    sidecars, failed = SidecarWriter(), []
    with progress_bar("predict", len(inputs), "input") as bar:
        for (name, item), output in zip(
            inputs, pipeline.outputs(inputs, beams=beams, mask=mask), strict=True
        ):
            if isinstance(output, Unusable):
                log.warning("%s: %s", name, output)
                failed.append(name)
            else:
                print_result(json.dumps({"input": name, "output": output}))
                if write_sidecars:
                    sidecars.write(Path(item.path), output)
            bar.update()
    if write_sidecars:
        log.info("Wrote %d sidecars. %d files had one, which is kept", sidecars.written, sidecars.kept)
    if failed:
        raise UserError(f"{len(failed)} of {len(inputs)} inputs could not be read: {first_few(failed)}")
