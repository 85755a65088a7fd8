"""The diffusion task's side that makes clips: for `sample`, for previews and for metrics."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....utils.interfaces.components import AutoEncoder
from ....utils.interfaces.conditions import Given
from ....utils.interfaces.data import Bucket, ClipBatch, bucket_to_sample
from ....utils.interfaces.training import Task
from ...conditions.files import File
from ...diffusion.guidance import guided
from ...pixels import check_shape, latent_shape, to_pixels
from .conditioning import Conditioning
from .encoders import Encoders
from .inputs import Context, bind


class Generation(Task):
    """The base of `DiffusionTask`, which sets these attributes."""

    auto_encoder: AutoEncoder
    diffusion: Any
    encoders: Encoders
    conditioning: Conditioning
    buckets: Sequence[Bucket]
    device: torch.device
    guide_scale: float
    guidance_rescale: float

    @torch.no_grad()
    def generate(
        self,
        model: nn.Module,
        prompts: Sequence[str],
        seeds: Sequence[int],
        *,
        frames: int | None = None,
        size: tuple[int, int] | None = None,
        fps: float | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        guidance_rescale: float | None = None,
        negative_prompt: str | None = None,
        as_float: bool = False,
        noise_offset: float = 0.0,
        conditions: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """uint8 `[prompts, frames, height, width, 3]`. Each clip's noise comes from its own seed.

        `conditions` are batches of one, for all prompts. Both sides of the guidance have them.
        """
        bucket = self.bucket_for(frames, size, fps)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        noise = self.starting_noise(bucket, generators)
        if noise_offset:  # as in training, one draw per channel and frame
            offsets = [torch.randn(*noise.shape[1:3], 1, 1, generator=g) for g in generators]
            noise += noise_offset * torch.stack(offsets)
        rates = torch.full((len(prompts),), bucket.fps, device=self.device)
        negative = self.negative_prompt if negative_prompt is None else negative_prompt
        rows = torch.arange(len(prompts), device=self.device)
        given = {
            name: Given(v.expand(len(rows), *v.shape[1:]), rows) for name, v in (conditions or {}).items()
        }
        told = given if self.conditioning.chosen else None
        text, negative_text = self.encoders.texts(prompts, [negative] * len(prompts))
        denoise = guided(
            bind(model, Context(text, rates, told), self.model),
            bind(model, Context(negative_text, rates, told), self.model),
            self.guide_scale if guidance is None else guidance,
            self.guidance_rescale if guidance_rescale is None else guidance_rescale,
        )
        latents = self.diffusion.sample(denoise, noise.to(self.device), steps=steps, generators=generators)
        return self.encoders.decode(latents, as_float)

    def read_conditions(self, named: Mapping[str, File], bucket: Bucket) -> dict[str, Tensor]:
        return self.conditioning.of_files(named, bucket)

    def starting_noise(self, bucket: Bucket, generators: Sequence[torch.Generator]) -> Tensor:
        shape = latent_shape(self.auto_encoder, bucket)
        return torch.stack([torch.randn(shape, generator=generator) for generator in generators])

    def bucket_for(self, frames: int | None, size: tuple[int, int] | None, fps: float | None) -> Bucket:
        bucket = bucket_to_sample(self.buckets, frames, size, fps)
        check_shape(self.auto_encoder, self.model, bucket, "size", "frames")
        return bucket

    @torch.no_grad()
    def reconstruct(self, frames: Tensor) -> Tensor:
        return self.encoders.decode(self.encoders.latents(frames))

    def clips_to_score(
        self,
        model: nn.Module,
        batch: ClipBatch,
        bucket: Bucket,
        seeds: Sequence[int],
        wanted: Collection[str],
    ) -> dict[str, Any]:
        """What metrics take. The model is given the captions alone. Clips are rounded as in a file."""
        captions, clips = list(batch["caption"]), {"real": batch["video"]}
        if "reconstructed" in wanted:
            clips["reconstructed"] = self.reconstruct(batch["video"])
        if "generated" in wanted:
            size = bucket.width, bucket.height
            clips["generated"] = self.generate(
                model, captions, seeds, frames=bucket.frames, size=size, fps=bucket.fps
            )
        return {"captions": captions} | {name: to_pixels(c.to(self.device)) for name, c in clips.items()}
