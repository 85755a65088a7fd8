"""The 3D UNet, started from a model in diffusers' format, such as ModelScope's (Wang et al. 2023)."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import PositiveInt

from ....utils.errors import UserError
from ....utils.interfaces.conditions import ConditionShape
from ....utils.registry import MODEL
from ....utils.weights import on_meta
from ...diffusion.schedulers import TrainedSchedule
from ...models.denoiser import DropoutRate
from ...models.unet3d.diffusers_format import FIRST_HEADS
from ...models.unet3d.layers import NORM_GROUPS
from ...models.unet3d.unet import UNet3D
from ...pretrained.diffusers_network import require_widths
from ...pretrained.hub import find

#: The settings that diffusers offers, and the one value that UNet3D has for each.
FIXED = {
    "norm_num_groups": NORM_GROUPS,
    "norm_eps": 1e-5,
    "act_fn": "silu",
    "downsample_padding": 1,
    "mid_block_scale_factor": 1,
    "time_cond_proj_dim": None,
}


@MODEL.register_class()
class ModelScopeUNet(UNet3D):
    """A UNet3D with the architecture and the weights of a UNet3DConditionModel.

    Args:
        pretrained: a diffusers folder or hub name. A dry run takes a hub name to be of UNet3D's default size.
        keep_schedule: refuse a `diffusion` other than the one in the pretrained pipeline's scheduler.
        dropout: inside the residual blocks.
    """

    meta_init = False
    adjustable = ("dropout", "keep_schedule")

    def __init__(
        self,
        pretrained: str,
        in_dim: PositiveInt = 4,
        context_dim: PositiveInt | None = None,
        keep_schedule: bool = True,
        dropout: DropoutRate = 0.1,
        network_config: dict[str, Any] | None = None,
        conditions: Mapping[str, ConditionShape] | None = None,
    ) -> None:
        assumed = {"in_dim": in_dim} | ({"context_dim": context_dim} if context_dim else {})
        arguments, state = network_config or assumed, None
        source = None if network_config else find("model.pretrained", pretrained, "unet")
        if source is not None:
            network = source.load_diffusers("UNet3DConditionModel")
            require_widths(source, in_dim, context_dim, network.config, "cross_attention_dim")
            arguments, state = _arguments(network.config, str(source)), network.state_dict()
        with torch.device("meta"):  # the weights come from `pretrained`, or later from a checkpoint
            super().__init__(**arguments, dropout=dropout)
        if state is not None and not on_meta():
            self.load_state_dict(self.rename_foreign(state), assign=True)
        self.add_conditions(conditions, (1, 1, 1), self.dim, 4 * self.dim)
        self.network_config = arguments  # checkpoints keep it, as they do a DiffusersNetwork's
        self.trained_schedule = TrainedSchedule.of(source) if keep_schedule else None


def _arguments(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Those of UNet3D for the whole config of a UNet3DConditionModel."""
    widths = config["block_out_channels"]
    down, up = ([k.startswith("CrossAttn") for k in config[f"{way}_block_types"]] for way in ("down", "up"))
    unfit = [key for key, value in FIXED.items() if config[key] != value]
    unfit += ["block_out_channels"] * any(width % widths[0] for width in widths)
    unfit += ["up_block_types"] * (down != up[::-1])
    if unfit:
        raise UserError(f"{source}: UNet3D cannot have {unfit[0]} {config[unfit[0]]}")
    return {
        "in_dim": config["in_channels"],
        "out_dim": config["out_channels"],
        "context_dim": config["cross_attention_dim"],
        "dim": widths[0],
        "dim_mult": tuple(width // widths[0] for width in widths),
        "num_res_blocks": config["layers_per_block"],
        "attn_scales": tuple(0.5**level for level, has_attention in enumerate(down) if has_attention),
        "head_dim": config["attention_head_dim"],
        "num_heads": FIRST_HEADS,
    }
