"""The base of denoisers that wrap one of diffusers' networks."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from ...utils.errors import UserError
from ...utils.interfaces.components import StockPipeline
from ...utils.weights import on_meta
from ..models.denoiser import Denoiser
from .hub import Published, find, library_class


class DiffusersNetwork(Denoiser):
    """A denoiser whose weights all lie in `network`. A subclass gets that from `open_network`.

    Checkpoints and exports keep `network_config`, and hand it back to the constructor when they hold all
    the weights. So a run does not depend on the folder that it started from.
    """

    meta_init: ClassVar[bool] = False
    adjustable: ClassVar[tuple[str, ...]] = ()
    #: diffusers' class, and the subfolder in which a pipeline keeps it.
    network_class: ClassVar[str]
    subfolder: ClassVar[str]
    stock_pipeline: ClassVar[StockPipeline]

    def __init__(self, network: Any, in_dim: int, context_dim: int, spatial_multiple: int) -> None:
        super().__init__(in_dim, context_dim, spatial_multiple)
        self.network = network

    @classmethod
    def open_network(
        cls, pretrained: str | None, network_config: Mapping[str, Any] | None, arguments: Mapping[str, Any]
    ) -> tuple[Any, Published | None]:
        """The network, and where its weights came from, if it has any but random ones.

        A stored `network_config` comes first, then `pretrained`, then diffusers' own `arguments`.
        A dry run of a hub name falls back on those too.
        """
        network_class = library_class("diffusers", cls.network_class)
        wanted = None if network_config else pretrained
        if wanted and (source := find("model.pretrained", wanted, cls.subfolder)):
            source.require(cls.network_class)
            return source.load(network_class), source
        try:
            return network_class.from_config(dict(network_config or arguments)), None
        except ValueError as error:
            raise UserError(f"model: diffusers cannot build this {cls.network_class}: {error}") from error

    @property
    def network_config(self) -> dict[str, Any]:
        """The network's config, as plain data."""
        config = json.loads(self.network.to_json_string())
        return {key: value for key, value in config.items() if not key.startswith("_")}

    def rename_foreign(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A state dict in diffusers' names under ours. One of ours comes back unchanged."""
        if any(name.startswith("network.") for name in state):
            return dict(state)
        return {f"network.{name}": tensor for name, tensor in state.items()}

    def to_diffusers(self) -> dict[str, Any]:
        return {self.subfolder: self.network}


def require_widths(
    source: Published, config: Mapping[str, Any], in_dim: int, context_dim: int | None
) -> None:
    """Refuse a pretrained network that does not fit the encoders."""
    if on_meta():  # where the widths of an encoder from the hub are only assumed
        return
    text_key = "cross_attention_dim" if "cross_attention_dim" in config else "text_dim"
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
