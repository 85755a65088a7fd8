"""Reads the run from which a recipe with `model.type: auto` takes its defaults."""

from ...utils.config.source import SOURCE, SourceRun
from ...utils.errors import UserError
from ..checkpoint.locate import local_path, open_stored
from ..checkpoint.stored import MANIFEST
from ..run_folder import CONFIG


@SOURCE.register_function()
def stored(place: str) -> SourceRun:
    try:
        if not (path := local_path(place)).exists():
            raise UserError(f"{place} does not exist. A pipeline's hub name goes in model.pretrained")
        if not any((path / name).exists() for name in (CONFIG, MANIFEST, "checkpoints")):
            raise UserError(
                f"{place} is no run, checkpoint, export or pipeline, so it does not say which model to "
                "build. Give its pipeline as model.pretrained too"
            )
        run = open_stored(path)
    except UserError as error:
        raise UserError(f"init_from: {error}") from error
    # An export's copy of an encoder would go with the export, so the original comes first.
    config = run.relocated_config(prefer_copies=False)
    return SourceRun(config, None if run.info.get("lora_base") else run.info.get("network_config"))
