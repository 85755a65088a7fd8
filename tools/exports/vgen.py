"""One weights file as VGen saves and loads it."""

from pathlib import Path

import torch

from ...engine.checkpoint.stored import for_saving
from ...modules.models.unet3d.unet import UNet3D
from ...utils.config.specs import is_built_in
from ...utils.errors import UserError
from ..opened import Opened


def write(run: Opened, folder: Path) -> None:
    model = run.model
    rename = getattr(model, "rename_to_vgen", None)
    if rename is None and is_built_in(type(model)):  # a plugin's model has the same names in VGen
        raise UserError(f"--format vgen: VGen has no model like {type(model).__name__}; it takes UNet3D")
    if isinstance(model, UNet3D):
        model.require_as_in("VGen's UNet")
    state = (rename or dict)(for_saving(run.exported_state()))
    step = run.stored.info["progress"]["step"]
    # VGen reads the step from the end of the file's name.
    name = f"{'ema' if run.weights == 'ema' else 'non_ema'}_{step:08d}.pth"
    torch.save({"state_dict": state, "step": step}, folder / name)
