"""The transformer of HunyuanVideo 1.5, on diffusers' layers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import PositiveInt
from torch import Tensor, nn

from .....utils.config.schema import FilePath
from .....utils.errors import UserError
from .....utils.interfaces.components import Opening, OpeningUse, SequenceSplit, StockPipeline
from .....utils.interfaces.conditions import ConditionShape, Given
from .....utils.registry import MODEL
from ....pretrained.hub import library_class
from ....pretrained.video_transformer import EULER, VideoTransformer, even_steps
from ..split import joint_split
from .attention import JointAttention
from .encoders import TEXT_LENGTH
from .names import NAMES

PARTS = {
    "vae": ("AutoencoderKLHunyuanVideo15",),
    "text_encoder": ("Qwen2_5_VLTextModel",),
    "scheduler": EULER,
}


def _guider(cfg: Mapping[str, Any]) -> dict[str, Any]:
    guider, task = library_class("diffusers", "ClassifierFreeGuidance"), cfg["task"]
    return {"guider": guider(task.get("guide_scale", 6.0), task.get("guidance_rescale", 0.0))}


def _caveats(cfg: Mapping[str, Any]) -> Iterator[str]:
    yield from even_steps(cfg)
    if (length := cfg["embedder"].get("max_length", TEXT_LENGTH)) != TEXT_LENGTH:
        yield f"The stock pipeline cuts texts at {TEXT_LENGTH} tokens, and this run at {length}"


@MODEL.register_class()
class HunyuanVideo15Transformer(VideoTransformer):
    """diffusers' HunyuanVideo15Transformer3DModel, from a text or, by its `task_type`, from a picture.

    Args:
        pretrained: a diffusers folder or hub name. Without one, it has the published architecture.
        keep_schedule: refuse to train pretrained weights with anything but flow matching.
        file: the transformer in one file, as ComfyUI loads it. It replaces the weights of `pretrained`.
    """

    network_class, text_key = "HunyuanVideo15Transformer3DModel", "text_embed_dim"
    block_lists, patch_embedding = ("transformer_blocks",), "x_embedder"
    original_names = NAMES

    def __init__(
        self,
        in_dim: PositiveInt = 32,
        context_dim: PositiveInt = 3584,
        pretrained: str | None = None,
        keep_schedule: bool = True,
        conditions: Mapping[str, ConditionShape] | None = None,
        network_config: dict[str, Any] | None = None,
        file: FilePath | None = None,
    ) -> None:
        arguments = {"in_channels": 2 * in_dim + 1, "out_channels": in_dim, "task_type": "t2v"}
        super().__init__(
            pretrained, network_config, arguments | {self.text_key: context_dim}, keep_schedule, file=file
        )
        if self.network.config.get("use_meanflow"):
            raise UserError(f"{self.source}: was distilled to a mean flow, which cannot be fine-tuned here")
        self.fit_to(in_dim, context_dim, in_dim + 1)
        self.take_conditions(conditions)
        for block in self.repeated_blocks():
            block.attn.set_processor(JointAttention())
        # Published pipelines say it in both places. The config's default is a picture.
        name = self.facts.get("_class_name")
        if from_picture := "ImageToVideo" in name if name else self.network.config.task_type == "i2v":
            self.opening_use = OpeningUse(has_features=True)
        name = f"HunyuanVideo15{'ImageToVideo' * from_picture}Pipeline"
        self.stock_pipeline = StockPipeline(name, PARTS, _guider, _caveats)

    def tokenwise_layers(self) -> list[nn.Module]:
        return [block.ff for block in self.repeated_blocks()]

    def sequence_split(self) -> SequenceSplit:
        return joint_split(self.network)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor,
        y_mask: Tensor,
        glyphs: Tensor,
        glyph_mask: Tensor,
        opening: Opening | None = None,
        conditions: Mapping[str, Given] | None = None,
    ) -> Tensor:
        """The network's own pass sorts the padding to the end, which waits for the device to no effect."""
        self.check_inputs(x, y)
        net, given = self.network, x.new_zeros(len(x), self.in_dim + 1, *x.shape[2:])
        contexts = [
            (net.context_embedder(y, t, y_mask), y_mask),
            (net.context_embedder_2(glyphs), glyph_mask),
        ]
        if opening is not None:
            assert opening.features is not None
            given[:, :, :1] = F.pad(opening.latents, (0, 0, 0, 0, 0, 0, 0, 1), value=1)
            contexts += [(net.image_embedder(opening.features), y_mask.new_ones(opening.features.shape[:2]))]
        kinds = net.cond_type_embed.weight
        context = torch.cat([tokens + kinds[index] for index, (tokens, _) in enumerate(contexts)], dim=1)
        mask, time, angles = torch.cat([mask for _, mask in contexts], dim=1), net.time_embed(t), net.rope(x)
        with self.conditioned(x, conditions):
            tokens = net.x_embedder(torch.cat([x, given], dim=1))
        mask = F.pad(mask, (tokens.shape[1], 0), value=True)
        for block in net.transformer_blocks:
            tokens, context = block(tokens, context, time, mask, angles)
        side, out = self.spatial_multiple, net.proj_out(net.norm_out(tokens, time))
        sizes = {"f": x.shape[2], "h": x.shape[3] // side, "p": side, "q": side}
        return rearrange(out, "b (f h w) (c p q) -> b c f (h p) (w q)", **sizes).clone()  # type: ignore[no-any-return]
