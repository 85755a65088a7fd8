"""The KL autoencoder of latent diffusion (Rombach et al. 2022), applied frame by frame."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from einops import rearrange
from pydantic import Field, PositiveFloat, PositiveInt
from safetensors.torch import save_file
from torch import Tensor, nn

from ...utils.errors import UserError
from ...utils.interfaces.components import Posterior
from ...utils.registry import AUTO_ENCODER, DISTRIBUTION
from ...utils.weights import SUFFIXES, match_state, on_meta, read_state

STABLE_DIFFUSION_SCALE = 0.18215
LATENT_SCALE_FILE = "latent_scale.safetensors"


@AUTO_ENCODER.register_class()
class AutoencoderKL(nn.Module):
    """The defaults are Stable Diffusion's.

    Args:
        pretrained: a diffusers folder or hub name, whose own architecture replaces the arguments below;
            or a weights file, such as another run's `auto_encoder/weights.safetensors`.
        scale_factor: multiplies the latents. Unset, it is the pretrained model's, or is measured by the fit.
        chunk_size: how many frames pass at a time, outside the fit.
        posterior: a `DISTRIBUTION` spec; `DiagonalGaussian` by default.
    """

    per_frame = True
    temporal_compression = 1
    adjustable: ClassVar[tuple[str, ...]] = ("chunk_size", "posterior")

    scale: Tensor
    shift: Tensor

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
    ) -> None:
        from diffusers import AutoencoderKL as Network

        super().__init__()
        self.chunk_size, self.scale_factor = chunk_size, scale_factor
        self.posterior = posterior or {"type": "DiagonalGaussian"}
        DISTRIBUTION.check(self.posterior, offered=["parameters"])
        if any(width % norm_num_groups for width in block_out_channels):
            raise UserError(
                f"auto_encoder.norm_num_groups: {norm_num_groups} must divide each block's channels"
            )

        is_file = pretrained is not None and (
            Path(pretrained).is_file() or Path(pretrained).suffix in SUFFIXES
        )
        if pretrained and not is_file and (Path(pretrained).is_dir() or not on_meta()):
            self.network = _from_diffusers(Network, pretrained)
        else:
            self.network = Network(
                down_block_types=["DownEncoderBlock2D"] * len(block_out_channels),
                up_block_types=["UpDecoderBlock2D"] * len(block_out_channels),
                block_out_channels=block_out_channels,
                layers_per_block=layers_per_block,
                latent_channels=latent_channels,
                norm_num_groups=norm_num_groups,
                mid_block_add_attention=mid_block_attention,
                scaling_factor=STABLE_DIFFUSION_SCALE if pretrained else 1.0,
            )
        config = self.network.config
        self.latent_channels: int = config.latent_channels
        self.spatial_compression: int = 2 ** (len(config.block_out_channels) - 1)
        self.register_buffer("scale", torch.tensor(scale_factor or float(config.scaling_factor)))
        self.register_buffer("shift", torch.full((self.latent_channels, 1, 1, 1), config.shift_factor or 0.0))
        if pretrained and not on_meta():
            self._load_ours(Path(pretrained), is_file)

    def _load_ours(self, path: Path, is_file: bool) -> None:
        """Load what diffusers has not: a weights file, or the measured scale beside an exported folder."""
        if is_file:
            state = read_state(path)
            target = self if "scale" in state else self.network  # the latter in diffusers' names
            target.load_state_dict(match_state(target, state, f"auto_encoder.pretrained: {path}"))
        elif (path / LATENT_SCALE_FILE).is_file():
            self.load_state_dict(read_state(path / LATENT_SCALE_FILE), strict=False)
        if self.scale_factor:
            self.scale.fill_(self.scale_factor)

    def save_weights(self, folder: Path) -> Path:
        """Write what `pretrained` needs to rebuild this architecture."""
        self.network.save_pretrained(folder)
        save_file({"scale": self.scale, "shift": self.shift}, folder / LATENT_SCALE_FILE)
        return folder

    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior's parameters, `[batch, 2 * latent_channels, frames, height, width]`."""
        return self._each_frame(lambda frames: self.network.encode(frames).latent_dist.parameters, pixels)

    def sample_latents(self, encoded: Tensor) -> Tensor:
        shift, scale = self.shift.to(encoded.device), self.scale.to(encoded.device)
        return (self._posterior(encoded).sample() - shift) * scale

    def decode(self, latents: Tensor) -> Tensor:
        return self._decode(latents / self.scale + self.shift)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        posterior = self._posterior(self.encode(pixels))
        return self._decode(posterior.sample()), posterior.kl()

    def calibrate(self, encoded: Tensor) -> None:
        latents = self._posterior(encoded).sample()
        self.shift.copy_(latents.mean(dim=(0, 2, 3, 4)).view_as(self.shift))
        self.scale.fill_(self.scale_factor or 1 / (latents - self.shift).std().clamp(min=1e-6))

    def _posterior(self, encoded: Tensor) -> Posterior:
        posterior: Posterior = DISTRIBUTION.build(self.posterior, parameters=encoded)
        return posterior

    def _decode(self, unscaled: Tensor) -> Tensor:
        return self._each_frame(lambda frames: self.network.decode(frames).sample, unscaled)

    def _each_frame(self, function: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
        frames = rearrange(clips, "b c t h w -> (b t) c h w").contiguous(memory_format=torch.channels_last)
        chunks = [frames] if torch.is_grad_enabled() else frames.split(self.chunk_size)
        return rearrange(
            torch.cat([function(chunk) for chunk in chunks]), "(b t) c h w -> b c t h w", b=len(clips)
        )


def _from_diffusers(network: Any, name: str) -> Any:
    """The autoencoder that a folder or a hub repository is, or has as its `vae`."""
    from huggingface_hub.errors import HFValidationError

    if Path(name).is_absolute() and not Path(name).exists():
        raise UserError(f"auto_encoder.pretrained: no such folder: {name}")
    causes = []
    for subfolder in ("vae", None):
        try:
            config = network.load_config(name, subfolder=subfolder)
            if config.get("_class_name") != "AutoencoderKL":
                raise UserError(f"auto_encoder.pretrained: {name} holds a {config.get('_class_name')}")
            if on_meta():
                return network.from_config(config)
            return network.from_pretrained(name, subfolder=subfolder, torch_dtype=torch.float32)
        except (OSError, HFValidationError) as error:
            causes.append(str(error).splitlines()[0])
    raise UserError(
        f"auto_encoder.pretrained: cannot load '{name}' ({causes[-1]}). "
        "Download the model elsewhere, and give its diffusers folder"
    )
