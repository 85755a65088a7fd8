"""The base of denoisers that wrap one of diffusers' networks."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from ...utils.errors import UserError
from ...utils.weights import on_meta
from ..models.denoiser import VideoDenoiser
from .hub import Published, find, library_class


class DiffusersNetwork(VideoDenoiser):
    """A denoiser whose weights all lie in `network`. A subclass adds `denoise` and `repeated_blocks`.

    The network is built from a stored `network_config`, else from `pretrained`, else from diffusers' own
    `arguments`, which a dry run also assumes for a hub name. Checkpoints and exports that hold all the
    weights hand `network_config` back, so a run does not depend on the folder that it started from.
    """

    meta_init = False
    adjustable = ("keep_schedule",)
    network_class: ClassVar[str]  # diffusers'
    subfolder: ClassVar[str]  # in which a pipeline keeps it
    text_key: ClassVar[str]  # the key of its config that has the text's width

    def __init__(
        self, pretrained: str | None, network_config: Mapping[str, Any] | None, arguments: Mapping[str, Any]
    ) -> None:
        wanted = None if network_config else pretrained
        if source := find("model.pretrained", wanted, self.subfolder) if wanted else None:
            network = source.load_diffusers(self.network_class)
        else:
            network_class = library_class("diffusers", self.network_class)
            try:
                network = network_class.from_config(dict(network_config or arguments))
            except ValueError as error:
                raise UserError(
                    f"model: diffusers cannot build this {self.network_class}: {error}"
                ) from error
        super().__init__(network.config.in_channels, network.config[self.text_key], spatial_multiple=1)
        self.network, self.source = network, source
        config = json.loads(network.to_json_string())
        self.network_config = {key: value for key, value in config.items() if not key.startswith("_")}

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
        if any(name.startswith("network.") for name in state):
            return dict(state)
        return {f"network.{name}": tensor for name, tensor in state.items()}

    def to_diffusers(self) -> dict[str, Any]:
        return {self.subfolder: self.network}


def require_widths(
    source: Published | None, in_dim: int, context_dim: int | None, config: Mapping[str, Any], text_key: str
) -> None:
    """Refuse a pretrained network that does not fit the encoders."""
    if source is None or on_meta():  # a dry run only assumes the widths of an encoder from the hub
        return
    for key, wanted, origin in (
        ("in_channels", in_dim, "auto_encoder"),
        ("out_channels", in_dim, "auto_encoder"),
        (text_key, context_dim, "embedder"),
    ):
        if wanted not in (None, config[key]):
            raise UserError(
                f"{source}: has {key} {config[key]}, but the {origin} gives {wanted}. "
                f"Set {origin}.pretrained to the one that it was trained with"
            )
