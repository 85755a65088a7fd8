"""A LoRA that has inherited from a run keeps a copy of its base, since that run may move on or be deleted."""

from pathlib import Path

from ...utils.deferred import write_safetensors
from ...utils.files import replacing, sync
from ..checkpoint.locate import read_weights
from ..checkpoint.stored import Stored
from ..run_folder import KEPT_BASE
from .plan import Origin, Stage


def kept_base(adapters: Stored) -> Path | None:
    """The copy in the run folder of this checkpoint, if there is one."""
    checkpoints = adapters.folder.resolve().parent
    is_kept = checkpoints.name == "checkpoints" and adapters.config.get("inherited")
    return path if is_kept and (path := checkpoints.with_name(KEPT_BASE)).is_file() else None


def keep_base(origin: Origin, stage: Stage) -> None:
    path, adapters = stage.folder / KEPT_BASE, stage.resumed or origin.adapted
    if (
        stage.recipe.lora
        and stage.recipe.inherited
        and origin.init_from
        and not (stage.resumed and path.is_file())
    ):
        kept = kept_base(adapters) if adapters else None
        with replacing(path) as temporary:
            write_safetensors(temporary, read_weights(kept) if kept else origin.initial_weights())
            sync(temporary)
