"""The 2D UNet of Stable Diffusion (Rombach et al. 2022), through diffusers."""

from itertools import zip_longest
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.interfaces.components import StockPipeline
from ....utils.registry import MODEL
from ...diffusion.schedulers import SCHEDULER_CLASSES, TrainedSchedule
from ...pretrained.diffusers_network import DiffusersNetwork, require_widths

#: Settings of SDXL and others, with which the network asks for more than a timestep and text.
FURTHER_INPUTS = ("addition_embed_type", "class_embed_type", "num_class_embeds", "encoder_hid_dim")


@MODEL.register_class()
class UNet2D(DiffusersNetwork):
    """diffusers' UNet2DConditionModel, for images. The defaults are those of Stable Diffusion 1.

    Args:
        pretrained: a diffusers folder or hub name, whose own architecture replaces the arguments below.
        keep_schedule: refuse a `diffusion` other than the one in the pretrained pipeline's scheduler.
        block_out_channels: the channels of each level, at `1 / 2**level` of the input's size.
        layers_per_block: residual blocks per level on the way down; the way up has one more.
        attention_levels: the levels, from 0, that have transformers. The middle always has one.
        num_heads: heads of every attention layer.
    """

    network_class, subfolder, text_key = "UNet2DConditionModel", "unet", "cross_attention_dim"
    stock_pipeline = StockPipeline(
        "StableDiffusionPipeline",
        parts={"vae": ("AutoencoderKL",), "text_encoder": ("CLIPTextModel",), "scheduler": SCHEDULER_CLASSES},
        options={"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False},
    )
    max_frames = 1

    def __init__(
        self,
        in_dim: PositiveInt = 4,
        context_dim: PositiveInt | None = None,
        pretrained: str | None = None,
        keep_schedule: bool = True,
        block_out_channels: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (320, 640, 1280, 1280),
        layers_per_block: PositiveInt = 2,
        attention_levels: tuple[NonNegativeInt, ...] = (0, 1, 2),
        num_heads: PositiveInt = 8,
        norm_num_groups: PositiveInt = 32,
        network_config: dict[str, Any] | None = None,
    ) -> None:
        for name, count in {"num_heads": num_heads, "norm_num_groups": norm_num_groups}.items():
            if any(width % count for width in block_out_channels):
                raise UserError(f"model.{name}: {count} must divide each of model.block_out_channels")
        kinds = ["CrossAttn" * (level in attention_levels) for level in range(len(block_out_channels))]
        arguments = {
            "in_channels": in_dim,
            "out_channels": in_dim,
            "cross_attention_dim": context_dim or 768,
            "block_out_channels": block_out_channels,
            "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
            "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
            "layers_per_block": layers_per_block,
            "attention_head_dim": num_heads,  # diffusers reads it as the number of heads
            "norm_num_groups": norm_num_groups,
        }
        super().__init__(pretrained, network_config, arguments)
        config, source = self.network.config, self.source
        if extra := next((key for key in FURTHER_INPUTS if config[key] is not None), None):
            raise UserError(f"{source}: takes further conditions ({extra}); UNet2D gives it text alone")
        require_widths(source, in_dim, context_dim, config, self.text_key)
        if source or network_config or not pretrained:  # a dry run does not know a hub model's levels
            self.spatial_multiple = 2 ** (len(config.block_out_channels) - 1)
        self.trained_schedule = TrainedSchedule.of(source) if keep_schedule else None

    def repeated_blocks(self) -> list[nn.Module]:
        network, blocks = self.network, []
        for level in filter(None, [*network.down_blocks, network.mid_block, *network.up_blocks]):
            for residual, attention in zip_longest(level.resnets, getattr(level, "attentions", ())):
                blocks += [residual, *getattr(attention, "transformer_blocks", ())]
        return blocks

    def denoise(self, x: Tensor, t: Tensor, text: Tensor, mask: Tensor | None) -> Tensor:
        if x.shape[2] != 1:
            raise UserError(f"UNet2D takes clips of one frame, got {x.shape[2]}")
        out: Tensor = self.network(x[:, :, 0], t, text, encoder_attention_mask=mask).sample
        return out[:, :, None]
