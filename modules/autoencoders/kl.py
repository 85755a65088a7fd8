"""The KL autoencoder of latent diffusion (Rombach et al. 2022), applied frame by frame."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from safetensors.torch import save_file
from torch import Tensor, nn

from ...utils.errors import UserError
from ...utils.registry import AUTO_ENCODER
from ...utils.weights import SUFFIXES, match_state, on_meta, read_state
from ..pretrained.deferred import existing
from ..pretrained.hub import find, library_class
from .per_frame import INITIAL_LOG_VARIANCE, PerFrameAutoEncoder
from .variational import TILE_PARTS, DiffusersAutoEncoder

LATENT_SCALE_FILE = "latent_scale.safetensors"

State = dict[str, Tensor]
#: Families add the formats of their own checkpoints. Given a file's tensors and its name for messages,
#: each gives the network's arguments and the tensors under diffusers' names, or None for another format.
FILE_FORMATS: list[Callable[[State, str], tuple[dict[str, Any], State] | None]] = []


@AUTO_ENCODER.register_class()
class AutoencoderKL(PerFrameAutoEncoder, DiffusersAutoEncoder):
    """The defaults are Stable Diffusion's.

    Args:
        pretrained: a diffusers folder or hub name, whose own architecture replaces the arguments below;
            a Stable Diffusion `.ckpt` or `.safetensors`, whose shapes do that, but for the norm groups;
            or another weights file, such as a run's `auto_encoder/weights.safetensors`.
        scale_factor: multiplies the latents. Unset, it is the pretrained model's, or is measured by the fit.
        chunk_size: how many frames pass at a time, outside the fit.
        decode_chunk_size: the same for decoding, which takes more memory. Unset, it is `chunk_size`.
        posterior: a `DISTRIBUTION` spec; `DiagonalGaussian` by default.
    """

    def __init__(
        self,
        pretrained: str | None = None,
        latent_channels: PositiveInt = 4,
        block_out_channels: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (128, 256, 512, 512),
        layers_per_block: PositiveInt = 2,
        norm_num_groups: PositiveInt = 32,
        mid_block_attention: bool = True,
        scale_factor: PositiveFloat | None = None,
        chunk_size: PositiveInt = 16,
        posterior: dict[str, Any] | None = None,
        decode_chunk_size: PositiveInt | None = None,
    ) -> None:
        super().__init__(scale_factor, chunk_size, decode_chunk_size, posterior)
        arguments = {
            "block_out_channels": block_out_channels,
            "layers_per_block": layers_per_block,
            "latent_channels": latent_channels,
            "norm_num_groups": norm_num_groups,
            "mid_block_add_attention": mid_block_attention,
        }
        if pretrained:
            measured = self._open(pretrained, arguments)
        else:
            self.network, measured = _build(arguments | {"scaling_factor": 1.0}), {}
            _ready_for_fit(self.network)
        config = self.network.config
        self.latent_channels = config.latent_channels
        self.spatial_compression = 2 ** (len(config.block_out_channels) - 1)
        self.tile_multiple = TILE_PARTS * self.spatial_compression
        self.add_scale(float(config.scaling_factor), config.shift_factor or 0.0)
        if not on_meta():
            self.load_state_dict(measured, strict=False)
        if scale_factor:
            self.scale.fill_(scale_factor)

    def save_weights(self, folder: Path) -> Path:
        super().save_weights(folder)
        save_file({"scale": self.scale, "shift": self.shift}, folder / LATENT_SCALE_FILE)
        return folder

    @torch.no_grad()
    def to_diffusers(self) -> dict[str, Any]:
        """Pipelines know no shift per channel, so it goes into the 1x1 convolutions around the latents."""
        network, shift = copy.deepcopy(self.loaded_network()), self.shift.flatten()
        network.quant_conv = network.quant_conv or _identity_conv(2 * len(shift))
        network.post_quant_conv = network.post_quant_conv or _identity_conv(len(shift))
        network.quant_conv.bias[: len(shift)] -= shift
        network.post_quant_conv.bias += network.post_quant_conv.weight.flatten(1) @ shift
        network.register_to_config(
            scaling_factor=float(str(self.scale.numpy())),  # float32's shortest spelling: 0.18215
            shift_factor=None,
            use_quant_conv=True,
            use_post_quant_conv=True,
        )
        return {"vae": network}

    def encode_frames(self, frames: Tensor) -> Tensor:
        self._set_tiles()
        parameters: Tensor = self.network.encode(frames).latent_dist.parameters
        return parameters

    def decode_frames(self, unscaled: Tensor) -> Tensor:
        self._set_tiles()
        pixels: Tensor = self.network.decode(unscaled).sample
        return pixels

    def _set_tiles(self) -> None:
        network = self.network
        network.use_tiling = bool(self.tile_size)
        if self.tile_size:
            network.tile_sample_min_size, network.tile_overlap_factor = self.tile_size, 1 / TILE_PARTS
            network.tile_latent_min_size = self.tile_size // self.spatial_compression

    def _open(self, pretrained: str, arguments: dict[str, Any]) -> State:
        """Set the network. Returns the `scale` and `shift` that a fit measured, if one did."""
        path = Path(pretrained)
        is_file = not path.is_dir() and (path.is_file() or path.suffix.lower() in SUFFIXES)
        if is_file and (path.exists() or not on_meta()):
            self.open_network(partial(_read_network, path, arguments), partial(existing, path))
            return _read_file(path)[1]
        if is_file or (source := find("auto_encoder.pretrained", pretrained, "vae")) is None:
            self.open_network(partial(_build, arguments))
            return {}
        self.open_network(partial(source.load_diffusers, "AutoencoderKL"), source.files)
        measured = path / LATENT_SCALE_FILE
        return read_state(measured) if measured.is_file() and not on_meta() else {}


def _build(arguments: dict[str, Any]) -> Any:
    widths, groups = arguments["block_out_channels"], arguments["norm_num_groups"]
    if any(width % groups for width in widths):
        raise UserError(f"auto_encoder.norm_num_groups: {groups} must divide each block's channels")
    return library_class("diffusers", "AutoencoderKL")(
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        **arguments,
    )


@torch.no_grad()
def _ready_for_fit(network: Any) -> None:
    """Start as a plain stack of convolutions that keep their input's variance, with little posterior noise.

    With torch's defaults, hardly any of the picture reaches the output at first. The fit then settles on
    brightness alone and codes colour as the latents' strength, which a denoiser learns only slowly.
    """
    for name, layer in network.named_modules():
        if name.endswith((".conv2", ".to_out.0")):  # they end the residual branches
            gain = 0.0
        elif isinstance(layer, nn.Conv2d) and not name.endswith(".conv1"):
            gain = 0.1 if layer is network.decoder.conv_out else 3**0.5
        else:
            continue
        layer.get_parameter("weight").mul_(gain)
        layer.get_parameter("bias").zero_()
    network.quant_conv.bias[network.config.latent_channels :] = INITIAL_LOG_VARIANCE


def _read_file(path: Path) -> tuple[State, State]:
    """The network's tensors, and what a fit measured."""
    with torch.device("cpu"):  # the file is mapped, so a dry run can afford to look at its shapes
        state = read_state(path)
    measured: State = {name: state.pop(name).clone() for name in ("scale", "shift") if name in state}
    return {name.removeprefix("network."): tensor for name, tensor in state.items()}, measured


def _read_network(path: Path, arguments: dict[str, Any]) -> Any:
    source, state = f"auto_encoder.pretrained: {path}", _read_file(path)[0]
    architecture, state = next(filter(None, (read(state, source) for read in FILE_FORMATS)), ({}, state))
    network = _build(arguments | architecture)
    state = match_state(network, state, source)
    if not on_meta():
        network.load_state_dict(state)
    return network


def _identity_conv(channels: int) -> nn.Conv2d:
    conv = nn.Conv2d(channels, channels, 1)
    conv.load_state_dict({"weight": torch.eye(channels)[..., None, None], "bias": torch.zeros(channels)})
    return conv
