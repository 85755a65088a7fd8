"""The text-to-video transformer of Wan 2.1, through diffusers."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.interfaces.components import StockPipeline
from ....utils.registry import MODEL
from ...diffusion.gaussian import GaussianDiffusion
from ...pretrained.diffusers_network import DiffusersNetwork, require_widths


class TrainedOnFlow:
    def require(self, diffusion: object) -> None:
        if isinstance(diffusion, GaussianDiffusion):
            raise UserError(
                "diffusion.type: Wan's weights were trained with FlowMatching. "
                "To retrain them for another target, set model.keep_schedule=false"
            )


@MODEL.register_class()
class WanTransformer(DiffusersNetwork):
    """diffusers' WanTransformer3DModel. The defaults are those of Wan 2.1's 1.3B model.

    Args:
        pretrained: a diffusers folder or hub name, whose own architecture replaces the arguments below.
        depth: the number of blocks.
        num_heads, head_dim: the attention heads. Their product is the model's width.
        ffn_dim: the width within a feed-forward layer.
        keep_schedule: refuse to train pretrained weights with anything but flow matching.
    """

    adjustable: ClassVar[tuple[str, ...]] = ("keep_schedule",)
    network_class, subfolder = "WanTransformer3DModel", "transformer"
    stock_pipeline = StockPipeline(
        "WanPipeline",
        parts={
            "vae": ("AutoencoderKLWan",),
            "text_encoder": ("UMT5EncoderModel", "T5EncoderModel"),
            "scheduler": ("FlowMatchEulerDiscreteScheduler",),
        },
    )

    def __init__(
        self,
        in_dim: PositiveInt = 16,
        context_dim: PositiveInt | None = None,
        pretrained: str | None = None,
        depth: PositiveInt = 30,
        num_heads: PositiveInt = 12,
        head_dim: Annotated[int, Field(ge=6, multiple_of=2)] = 128,
        ffn_dim: PositiveInt = 8960,
        keep_schedule: bool = True,
        network_config: dict[str, Any] | None = None,
    ) -> None:
        arguments = {
            "in_channels": in_dim,
            "out_channels": in_dim,
            "text_dim": context_dim or 4096,
            "num_layers": depth,
            "num_attention_heads": num_heads,
            "attention_head_dim": head_dim,
            "ffn_dim": ffn_dim,
        }
        network, source = self.open_network(pretrained, network_config, arguments)
        config = network.config
        if config.image_dim is not None:
            raise UserError(f"{source}: is an image-to-video model; WanTransformer gives it text alone")
        if config.patch_size[0] != 1:
            raise UserError(f"{source}: has patches of {config.patch_size[0]} frames; only 1 is supported")
        if source is not None:
            require_widths(source, config, in_dim, context_dim)
        super().__init__(network, config.in_channels, config.text_dim, math.lcm(*config.patch_size[1:]))
        self.trained_schedule = TrainedOnFlow() if pretrained and keep_schedule else None

    def repeated_blocks(self) -> list[nn.Module]:
        return list(self.network.blocks)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor | None = None,
        fps: Tensor | None = None,
        y_mask: Tensor | None = None,
    ) -> Tensor:
        self.check_inputs(x, y)
        text, _ = self.text_or_blank(x, y, y_mask)  # Wan was trained to attend to its padding, as zeros
        out: Tensor = self.network(x, t, text).sample
        return out.clone()  # FSDP warns of outputs that are views
