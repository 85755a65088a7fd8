"""The base of denoisers that wrap one of diffusers' networks."""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...utils.errors import UserError
from ...utils.interfaces.components import PipelinePart
from ...utils.weights import on_meta, weights_are_deferred
from ..models.denoiser import VideoDenoiser
from .hub import Published, find, library_class
from .weight_files import published_state


class DiffusersNetwork(VideoDenoiser):
    """A denoiser whose weights all lie in `network`. A subclass adds `denoise` and `repeated_blocks`.

    The network is built from a stored `network_config`, else from `pretrained`, else from diffusers' own
    `arguments`, which a dry run also assumes for a hub name. Checkpoints and exports that hold all the
    weights hand `network_config` back, so a run does not depend on the folder that it started from.
    """

    meta_init = False
    adjustable: ClassVar[tuple[str, ...]] = ("keep_schedule",)
    network_class: ClassVar[str]  # diffusers'
    subfolder: ClassVar[str]  # in which a pipeline keeps it
    text_key: ClassVar[str]  # the key of its config that has the text's width

    def __init__(
        self,
        pretrained: str | None,
        network_config: Mapping[str, Any] | None,
        arguments: Mapping[str, Any],
        is_replaced: bool = False,
    ) -> None:
        """With `is_replaced`, the subclass has other weights for the network than those of `pretrained`."""
        wanted = None if network_config else pretrained
        source = find("model.pretrained", wanted, self.subfolder) if wanted else None
        has_weights = bool(source or network_config or is_replaced)
        self._is_deferred = has_weights and weights_are_deferred() and not on_meta()
        network = self.open_network(source, network_config or arguments, is_replaced)
        super().__init__(network.config.in_channels, network.config[self.text_key], spatial_multiple=1)
        self.network, self.source = network, source
        config = json.loads(network.to_json_string())
        self.network_config = {key: value for key, value in config.items() if not key.startswith("_")}

    def open_network(
        self, source: Published | None, arguments: Mapping[str, Any], is_replaced: bool = False
    ) -> Any:
        from accelerate import init_empty_weights

        if source and not (self._is_deferred or is_replaced):
            return source.load_diffusers(self.network_class)
        if source and (found := source.config.get("_class_name", source.model_type)) != self.network_class:
            raise UserError(
                f"{source}: should hold diffusers' {self.network_class}, not {found or 'this config'}"
            )
        network_class = library_class("diffusers", self.network_class)
        # Buffers, which the files may lack, are computed all the same.
        with init_empty_weights(include_buffers=False) if self._is_deferred else nullcontext():
            if source:
                with source.reading():
                    return network_class.from_config(source.config)
            try:
                return network_class.from_config({k: v for k, v in arguments.items() if k[0] != "_"})
            except ValueError as error:
                raise UserError(
                    f"model: diffusers cannot build this {self.network_class}: {error}"
                ) from error

    def published_weights(self) -> dict[str, Tensor]:
        if self.source is None or not self._is_deferred:
            return {}
        return self.rename_foreign(published_state(self.source, self.network))

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor | None = None,
        fps: Tensor | None = None,
        y_mask: Tensor | None = None,
    ) -> Tensor:
        self.check_inputs(x, y)
        out = self.denoise(x, t, *self.text_or_blank(x, y, y_mask))
        return out.clone()  # FSDP warns of outputs that are views

    def denoise(self, x: Tensor, t: Tensor, text: Tensor, mask: Tensor | None) -> Tensor:
        """The network's prediction, shaped like `x`. `text` is zero on padding, where `mask` is false."""
        raise NotImplementedError

    def rename_foreign(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A state dict in diffusers' names under ours. One of ours comes back unchanged."""
        if any(name.startswith(("network.", "network_2.")) for name in state):
            return dict(state)
        return {f"network.{name}": tensor for name, tensor in state.items()}

    def pipeline_parts(self) -> list[PipelinePart]:
        return [PipelinePart("network", self.subfolder)]

    def to_diffusers(self) -> dict[str, Any]:
        return {self.subfolder: self.network}


def in_float32(layer: nn.Module, x: Tensor, /, *arguments: Any, **named: Any) -> Any:
    """The layer's own forward pass without autocast, as diffusers runs its `_keep_in_fp32_modules`."""
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        return type(layer).forward(layer, x.float(), *arguments, **named)


def require_widths(
    source: Published | None,
    in_dim: int,
    context_dim: int | None,
    config: Mapping[str, Any],
    text_key: str,
    further_channels: int = 0,
) -> None:
    """Refuse a pretrained network that does not fit the encoders."""
    if source is None or on_meta():  # a dry run only assumes the widths of an encoder from the hub
        return
    for key, wanted, origin in (
        ("in_channels", in_dim + further_channels, "auto_encoder"),
        ("out_channels", in_dim, "auto_encoder"),
        (text_key, context_dim, "embedder"),
    ):
        if wanted not in (None, config[key]):
            raise UserError(
                f"{source}: has {key} {config[key]}, but the {origin} gives {wanted}. "
                f"Set {origin}.pretrained to the one that it was trained with"
            )
