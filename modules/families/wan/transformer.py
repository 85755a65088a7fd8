"""The transformers of Wan 2.1 and 2.2, through diffusers."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ....utils.config.schema import FilePath
from ....utils.errors import UserError
from ....utils.interfaces.components import Expert, Opening, OpeningUse, SequenceSplit, StockPipeline, Tokens
from ....utils.interfaces.conditions import ConditionShape, Given
from ....utils.registry import MODEL
from ...diffusion.flow import TIME_SCALE
from ...diffusion.multistep import SCHEDULERS
from ...models.denoiser import parts_of
from ...pretrained.diffusers_network import in_float32
from ...pretrained.video_transformer import EULER, VideoTransformer, text_length
from .names import NAMES

TEXT_LENGTH = 512  # the stock pipeline's default
MASK_CHANNELS = 4  # one for each of the frames that make a latent
PARTS = {
    "vae": ("AutoencoderKLWan",),
    "text_encoder": ("UMT5EncoderModel", "T5EncoderModel"),
    "scheduler": (*EULER, *SCHEDULERS.values()),
}


def _caveats(cfg: Mapping[str, Any]) -> Iterator[str]:
    yield from text_length(TEXT_LENGTH)(cfg)  # Wan attends to its padding
    if not cfg["embedder"].get("clean_text", True):
        yield "The stock pipeline cleans its prompts, which this run did not (embedder.clean_text)"
    if cfg["diffusion"].get("even_steps"):
        yield "The stock pipeline spaces its steps otherwise (diffusion.even_steps)"


@MODEL.register_class()
class WanTransformer(VideoTransformer):
    """diffusers' WanTransformer3DModel, or Wan 2.2's pair. The defaults are those of Wan 2.1's 1.3B model.

    Args:
        pretrained: a diffusers folder or hub name, whose own architecture replaces the arguments below.
        depth: the number of blocks.
        num_heads, head_dim: the attention heads. Their product is the model's width.
        ffn_dim: the width within a feed-forward layer.
        keep_schedule: refuse to train pretrained weights with anything but flow matching.
        expert: which of a pair is trained: that for `high` noise, that for `low` noise, or `both` in turns.
        file: the transformer in one file, as ComfyUI loads it. It replaces the weights of `pretrained`.
        file_high, file_low: the same for each of a pair of experts.
    """

    network_class, text_key = "WanTransformer3DModel", "text_dim"
    block_lists, patch_embedding = ("blocks",), "patch_embedding"
    original_names = NAMES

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
        expert: Literal["both", "high", "low"] = "both",
        conditions: Mapping[str, ConditionShape] | None = None,
        base_config: dict[str, Any] | None = None,
        file: FilePath | None = None,
        file_high: FilePath | None = None,
        file_low: FilePath | None = None,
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
        files = {"file": file, "file_high": file_high, "file_low": file_low}
        super().__init__(pretrained, network_config, arguments, keep_schedule, base_config, **files)
        config = self.network.config
        joins_picture = config.in_channels == 2 * self.in_dim + MASK_CHANNELS
        if config.pos_embed_seq_len:
            raise UserError(f"{self.source}: takes a first and a last frame (FLF2V), which is not supported")
        if config.image_dim and not joins_picture:
            raise UserError(f"{self.source}: is an image-to-video model without channels for its picture")
        self.fit_to(in_dim, context_dim, (in_dim + MASK_CHANNELS) * joins_picture)
        self.take_conditions(conditions)
        for part in self.float32_parts():
            part.forward = partial(in_float32, part)

        if joins_picture:
            self.opening_use = OpeningUse(is_padded=True, has_features=bool(config.image_dim))
        elif self.facts.get("expand_timesteps"):
            self.opening_use = OpeningUse(is_kept=True)
        from_picture = joins_picture or self.facts.get("_class_name") == "WanImageToVideoPipeline"
        options = {name: value for name, value in self.facts.items() if name != "_class_name"}
        name = "WanImageToVideoPipeline" if from_picture else "WanPipeline"
        self.stock_pipeline = StockPipeline(name, PARTS, options, _caveats)

        self._trains = expert
        if expert != "both" and not self.timestep_experts() and (self.source or network_config):
            raise UserError(f"model.expert: {pretrained} has one transformer, and no pair of experts")
        for each in self.timestep_experts():
            each.module.requires_grad_(each.is_trained)

    def timestep_experts(self) -> list[Expert]:
        if "boundary_ratio" not in self.facts:
            return []
        boundary = self.facts["boundary_ratio"] * TIME_SCALE
        return [
            Expert(self.network, boundary, TIME_SCALE, self._trains != "low"),
            Expert(self.network_2, 0, boundary, self._trains != "high"),
        ]

    def float32_parts(self) -> list[nn.Module]:
        return [network.condition_embedder.time_embedder for network in self.networks.values()]

    def tokenwise_layers(self) -> list[nn.Module]:
        # Autocast widens the norms of the queries and the keys, which would keep their float32 inputs.
        blocks = self.repeated_blocks()
        return [
            part for b in blocks for part in (b.ffn, b.attn1.norm_q, b.attn1.norm_k, b.attn2.norm_q) if part
        ]

    def sequence_split(self) -> SequenceSplit:
        networks, blocks = self.networks.values(), self.repeated_blocks()
        cuts = ("", "timestep"), ("rope", None), ("blocks.0", "hidden_states")
        times = "condition_embedder.time_embedder", "condition_embedder.time_proj"
        return SequenceSplit(
            self.network.config.num_attention_heads,
            cut=[Tokens(net.get_submodule(path), argument) for net in networks for path, argument in cuts],
            join=[Tokens(net.proj_out) for net in networks],
            attention=parts_of(blocks, "attn1"),
            layers=[
                *parts_of(blocks, "attn1", "attn2.to_q", "attn2.to_out", "ffn"),
                *parts_of(networks, *times, "proj_out"),
            ],
        )

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor | None = None,
        fps: Tensor | None = None,
        y_mask: Tensor | None = None,
        conditions: Mapping[str, Given] | None = None,
        opening: Opening | None = None,
        expert: int | None = None,
    ) -> Tensor:
        self.check_inputs(x, y)
        text, _ = self.text_or_blank(x, y, y_mask)  # Wan was trained to attend to its padding, as zeros
        inputs = self._inputs(x, t, text, opening)

        def predict(second: bool) -> Tensor:
            with self.conditioned(x, conditions, "_2" * second):
                out: Tensor = (self.network_2 if second else self.network)(*inputs).sample
            return out.clone()  # FSDP warns of outputs that are views

        if expert is not None or not (experts := self.timestep_experts()):
            return predict(bool(expert))
        is_low = t < experts[0].low
        if len(needed := set(is_low.tolist())) == 1:
            return predict(*needed)
        return torch.where(is_low.view(-1, 1, 1, 1, 1), predict(True), predict(False))

    def _inputs(self, x: Tensor, t: Tensor, text: Tensor, opening: Opening | None) -> tuple[Tensor, ...]:
        if (use := self.opening_use) is None or use.is_kept:
            return (*self.with_kept_frame(x, t, opening), text) if opening else (x, t, text)
        # A photo has no opening. It is then like a clip's later frames, of which nothing is given.
        is_given = x.new_zeros(len(x), MASK_CHANNELS, *x.shape[2:])
        is_given[:, :, 0].fill_(opening is not None)
        x = torch.cat([x, is_given, opening.latents if opening else torch.zeros_like(x)], dim=1)
        if not use.has_features:
            return x, t, text
        if text.shape[1] != TEXT_LENGTH:
            raise UserError(f"embedder.max_length: this model finds its picture before {TEXT_LENGTH} tokens")
        features = opening.features if opening else None
        return (
            x,
            t,
            text,
            x.new_zeros(len(x), 1, self.network.config.image_dim) if features is None else features,
        )
