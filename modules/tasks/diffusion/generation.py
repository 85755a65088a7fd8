"""The diffusion task's side that makes clips: for `sample`, for previews and for metrics."""

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.interfaces.components import AutoEncoder, Denoise, Opening, TextEmbedding
from ....utils.interfaces.conditions import Given
from ....utils.interfaces.data import Bucket, ClipBatch, bucket_to_sample
from ....utils.interfaces.training import Task
from ...conditions.files import File, read_still
from ...diffusion.guidance import guided
from ...diffusion.process import Process
from ...pixels import check_shape, latent_shape, to_pixels
from .conditioning import Conditioning
from .encoders import Encoders
from .inputs import Context, bind

log = logging.getLogger(__name__)

FIRST = "first_frame"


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
        rows, conditions = torch.arange(len(prompts), device=self.device), dict(conditions or {})
        opening = self._opening(
            conditions.pop(FIRST, None) if self.model.opening_use else None, bucket, len(rows)
        )
        given = {name: Given(v.expand(len(rows), *v.shape[1:]), rows) for name, v in conditions.items()}
        if self.model.embeds_guidance and (negative_prompt or guidance_rescale):
            option = "negative_prompt" if negative_prompt else "guidance_rescale"
            raise UserError(f"{option}: this model takes its guidance as an input, and makes no second pass")
        scale = self.guide_scale if guidance is None else guidance
        self._warn_of_guidance(scale, negative_prompt=negative_prompt, guidance_rescale=guidance_rescale)
        negative = self.negative_prompt if negative_prompt is None else negative_prompt
        text, negative_text = self.encoders.texts(prompts, [negative] * len(prompts))
        denoise = self.steered(
            model,
            Context(text, rates, given if self.conditioning.chosen else None, opening),
            negative_text,
            scale,
            self.guidance_rescale if guidance_rescale is None else guidance_rescale,
        )
        latents = self.diffusion.sample(denoise, noise.to(self.device), steps=steps, generators=generators)
        if opening and self.model.opening_use.is_kept:
            latents = torch.cat([opening.latents, latents[:, :, 1:]], dim=2)
        return self.encoders.decode(latents, as_float)

    def _warn_of_guidance(self, scale: float, **options: object) -> None:
        """Of `options` that need a second pass where there is none, and of a second pass by a student."""
        is_student = isinstance(self.diffusion, Process) and self.diffusion.is_distilled
        warnings = set[str]()
        if scale == 1:
            warnings = {f"{name} has no effect at a guidance of 1" for name in options if options[name]}
        elif is_student and not self.model.embeds_guidance:
            warnings = {f"A distilled model has its guidance built in, and {scale:g} comes on top of that"}
        for warning in sorted(warnings - self._warned):
            log.warning("%s", warning)
        self._warned.update(warnings)

    @cached_property
    def _warned(self) -> set[str]:
        return set()

    def steered(
        self, network: nn.Module, context: Context, away_from: TextEmbedding, scale: float, rescale: float
    ) -> Denoise:
        """The network under guidance."""
        if self.model.embeds_guidance:
            scales = torch.full((len(context.fps),), scale, device=self.device)
            return bind(network, context._replace(guidance=scales), self.model)
        both = (bind(network, each, self.model) for each in (context, context._replace(text=away_from)))
        return guided(next(both), next(both), scale, rescale)

    def needs_picture(self, frames: int) -> bool:
        """Whether the model makes clips of this length only from a first frame."""
        return bool((use := self.model.opening_use) and not use.is_kept and frames > 1)

    def _opening(self, pictures: Tensor | None, bucket: Bucket, count: int) -> Opening | None:
        if pictures is None:
            if self.needs_picture(bucket.frames):
                raise UserError("first_frame: this model makes its clips from a picture; give --first-frame")
            return None
        if bucket.frames == 1:
            raise UserError("first_frame: applies to clips of several frames")
        opening = self.encoders.encode_opening(pictures, bucket.frames)
        return Opening(*(t.expand(count, *t.shape[1:]) for t in opening if t is not None))

    def read_conditions(self, named: Mapping[str, File], bucket: Bucket) -> dict[str, Tensor]:
        """For a model that takes it itself, `first_frame` stays uint8 `[1, height, width, 3]`."""
        if not (self.model.opening_use and FIRST in named):
            return self.conditioning.of_files(named, bucket)
        others = self.conditioning.of_files({name: f for name, f in named.items() if name != FIRST}, bucket)
        try:
            return others | {FIRST: read_still(named[FIRST], self.conditioning.framed(bucket))}
        except UserError as error:
            raise UserError(f"{FIRST}: {error}") from error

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
        """What metrics take. The model gets the captions, and a first frame if it must. Clips are rounded."""
        captions, real = list(batch["caption"]), batch.get("video")
        clips = {} if real is None else {"real": real}  # a batch of bare prompts has none
        if "reconstructed" in wanted and real is not None:
            clips["reconstructed"] = self.reconstruct(real)
        options: Any = {"frames": bucket.frames, "size": (bucket.width, bucket.height), "fps": bucket.fps}
        if self.needs_picture(bucket.frames) and real is not None:
            options["conditions"] = {FIRST: real[:, 0]}
        if "generated" in wanted:
            clips["generated"] = self.generate(model, captions, seeds, **options)
        if "by_teacher" in wanted:
            clips["by_teacher"] = self.generate_as_teacher(captions, seeds, **options)
        return {"captions": captions} | {name: to_pixels(c.to(self.device)) for name, c in clips.items()}
