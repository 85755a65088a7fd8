"""The 3D UNet, started from a model in diffusers' format, such as ModelScope's (Wang et al. 2023)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt

from ....utils.interfaces.conditions import ConditionShape
from ....utils.registry import MODEL
from ....utils.weights import on_meta
from ...diffusion.schedulers import TrainedSchedule
from ...models.denoiser import DropoutRate
from ...models.layers.condition_encoders import ConditionEncoders
from ...models.unet3d.diffusers_format import from_diffusers_config
from ...models.unet3d.unet import UNet3D
from ...pretrained.diffusers_network import require_widths
from ...pretrained.hub import find, library_class


@MODEL.register_class()
class ModelScopeUNet(UNet3D):
    """A UNet3D with the architecture and the weights of a UNet3DConditionModel.

    Args:
        pretrained: a diffusers folder or hub name. A dry run takes a hub name to be of UNet3D's default size.
        keep_schedule: refuse a `diffusion` other than the one in the pretrained pipeline's scheduler.
        dropout: inside the residual blocks.
    """

    meta_init: ClassVar[bool] = False
    adjustable: ClassVar[tuple[str, ...]] = ("dropout", "keep_schedule")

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
            source.require("UNet3DConditionModel")
            network = source.load(library_class("diffusers", "UNet3DConditionModel"))
            require_widths(source, network.config, in_dim, context_dim)
            arguments, state = from_diffusers_config(network.config, str(source)), network.state_dict()
        with torch.device("meta"):  # the weights come from `pretrained`, or later from a checkpoint
            super().__init__(**arguments, dropout=dropout)
        if state is not None and not on_meta():
            self.load_state_dict(self.rename_foreign(state), assign=True)
        self.conditions = ConditionEncoders(conditions or {}, (1, 1, 1), self.dim, 4 * self.dim)
        self.network_config = arguments  # checkpoints keep it, as they do a DiffusersNetwork's
        self.trained_schedule = TrainedSchedule.of(source) if keep_schedule else None
