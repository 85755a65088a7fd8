"""The transformer of LTX-Video, through diffusers."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import PositiveInt
from torch import Tensor, nn

from ....utils.config.schema import FilePath
from ....utils.interfaces.components import Opening, OpeningUse, SequenceSplit, StockPipeline, Tokens
from ....utils.interfaces.conditions import ConditionShape, Given
from ....utils.registry import MODEL
from ...models.denoiser import parts_of
from ...pretrained.video_transformer import EULER, VideoTransformer, even_steps, text_length
from .names import NAMES

TEXT_LENGTH, FPS = 128, 25  # the stock pipelines' defaults
PARTS = {"vae": ("AutoencoderKLLTXVideo",), "text_encoder": ("T5EncoderModel",), "scheduler": EULER}


def _caveats(cfg: Mapping[str, Any]) -> Iterator[str]:
    yield from (*text_length(TEXT_LENGTH)(cfg), *even_steps(cfg))
    if (fps := cfg["data"]["sample_fps"][-1]) != FPS:
        yield f"Pass frame_rate={fps:g} to the pipeline, which is the run's"


@MODEL.register_class()
class LTXTransformer(VideoTransformer):
    """diffusers' LTXVideoTransformer3DModel, which makes clips from a text, or from a picture and a text.

    Args:
        pretrained: a diffusers folder or hub name. Without one, it has the 2B model's architecture.
        compression: the autoencoder's, in time and in space. Positions are in seconds and pixels.
        keep_schedule: refuse to train pretrained weights with anything but flow matching.
        file: the transformer in one file, as ComfyUI loads it. It replaces the weights of `pretrained`.
    """

    network_class, text_key = "LTXVideoTransformer3DModel", "caption_channels"
    block_lists, patch_embedding = ("transformer_blocks",), "proj_in"
    original_names = NAMES
    opening_use = OpeningUse(is_kept=True)

    def __init__(
        self,
        in_dim: PositiveInt = 128,
        context_dim: PositiveInt = 4096,
        pretrained: str | None = None,
        compression: tuple[PositiveInt, PositiveInt] = (8, 32),
        keep_schedule: bool = True,
        conditions: Mapping[str, ConditionShape] | None = None,
        network_config: dict[str, Any] | None = None,
        file: FilePath | None = None,
    ) -> None:
        arguments = {"in_channels": in_dim, "out_channels": in_dim, self.text_key: context_dim}
        super().__init__(pretrained, network_config, arguments, keep_schedule, file=file)
        self.fit_to(in_dim, context_dim)
        self.take_conditions(conditions)
        self._compression = compression
        name = self.facts.get("_class_name")
        name = name if name == "LTXImageToVideoPipeline" else "LTXPipeline"
        self.stock_pipeline = StockPipeline(name, PARTS, caveats=_caveats)

    def tokenwise_layers(self) -> list[nn.Module]:
        return [block.ff for block in self.repeated_blocks()]

    def sequence_split(self) -> SequenceSplit:
        net, blocks = self.network, self.repeated_blocks()
        return SequenceSplit(
            net.config.num_attention_heads,
            cut=[Tokens(net, "timestep"), Tokens(net.rope), Tokens(blocks[0], "hidden_states")],
            join=[Tokens(net.proj_out)],
            attention=parts_of(blocks, "attn1"),
            layers=[
                *parts_of(blocks, "attn1", "attn2.to_q", "attn2.to_out", "ff"),
                net.time_embed,
                net.proj_out,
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
    ) -> Tensor:
        self.check_inputs(x, y)
        text, mask = self.text_or_blank(x, y, y_mask)
        x, t = self.with_kept_frame(x, t, opening) if opening else (x, t)
        frames, pixels = self._compression
        seconds = frames / (FPS if fps is None else fps.float().view(-1, 1, 1, 1, 1))
        with self.conditioned(x, conditions):
            out: Tensor = self.network(
                x.flatten(2).transpose(1, 2), text, t, mask, *x.shape[2:], (seconds, pixels, pixels)
            ).sample
        return out.transpose(1, 2).reshape(x.shape).clone()
