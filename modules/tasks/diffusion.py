"""Text-conditioned diffusion, on latents or on pixels."""

import math
import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from ...utils.arguments import named_parameters, takes_any_name
from ...utils.errors import UserError
from ...utils.interfaces.base import implements
from ...utils.interfaces.components import Denoise, Diffusion, TextEmbedding
from ...utils.interfaces.conditions import Chosen, Given
from ...utils.interfaces.data import Bucket
from ...utils.registry import TASK
from ...utils.seeding import seed_torch
from ..cache.clips import CachedMedia
from ..cache.encodings import Encodings
from ..cache.store import FileStore
from ..conditions.files import File, Stretched
from ..datasets.video.media import MediaDataset
from ..diffusion.guidance import guided
from ..pixels import NoAutoEncoder, check_buckets, check_shape, latent_shape, to_frames, to_pixels
from .conditioning import Conditioning
from .encoders import Encoders

BANDS = 4  # of timesteps, in an evaluation


@TASK.register_class("diffusion")
class DiffusionTask:
    """A batch has `video` (uint8 `[batch, frames, height, width, 3]`), `caption` and `fps`.

    Args:
        p_zero: the chance that a caption becomes the null text, which classifier-free guidance needs.
        negative_prompt: that null text. Sampling steers away from it.
        guide_scale: the guidance that sampling uses unless told otherwise.
        guidance_rescale: from 0 to 1, how far a guided prediction is scaled back, against overexposure.
        p_drop_all, p_keep_all: the chances that a sample has none of the `conditions`, and all of them.
            Otherwise each is dropped by its own `p_drop`.
    """

    fixed_shapes = takes_clips = True

    def __init__(
        self,
        model: Any,
        auto_encoder: Any,
        embedder: Any,
        diffusion: Any,
        buckets: Sequence[Bucket],
        device: torch.device,
        p_zero: Annotated[float, Field(ge=0, le=1)] = 0.1,
        negative_prompt: str = "",
        guide_scale: NonNegativeFloat = 9.0,
        guidance_rescale: Annotated[float, Field(ge=0, le=1)] = 0.0,
        conditions: Mapping[str, Chosen] | None = None,
        data: Any = None,
        p_drop_all: Annotated[float, Field(ge=0, le=1)] = 0.1,
        p_keep_all: Annotated[float, Field(ge=0, le=1)] = 0.1,
    ) -> None:
        if p_drop_all + p_keep_all > 1:
            raise UserError("task.p_keep_all: with task.p_drop_all, it adds up to more than 1")
        for key, component in {"model": model, "embedder": embedder, "diffusion": diffusion}.items():
            if component is None:
                raise UserError(f"{key}: the diffusion task needs one")
        if getattr(embedder, "takes_pictures", False):
            raise UserError(f"embedder: the diffusion task needs one of texts, not {type(embedder).__name__}")
        self.model, self.diffusion, self.buckets, self.device = model, diffusion, buckets, device
        self.auto_encoder = NoAutoEncoder() if auto_encoder is None else auto_encoder
        self.encoders = Encoders(self.auto_encoder, embedder, negative_prompt, device)
        self.p_zero, self.negative_prompt, self.guide_scale = p_zero, negative_prompt, guide_scale
        self.guidance_rescale = guidance_rescale
        self.conditioning = Conditioning(conditions or {}, self._latents, device)
        self._stretches = data is not None and data.dataset.get("crop") == "stretch"
        self.p_drop_all, self.p_keep_all = p_drop_all, p_keep_all
        longest = max(bucket.frames for bucket in buckets)
        if idle := self.conditioning.chosen.keys() - self.conditioning.usable(longest):
            raise UserError(f"conditions: {min(idle)} needs longer clips than data.frame_lens has")
        check_buckets(self.auto_encoder, model, buckets)
        if trained := getattr(model, "trained_schedule", None):
            trained.require(diffusion)
        # A plugin's denoiser is given only the optional inputs that it names.
        forward = type(model).forward
        self._inputs = {"y", *named_parameters(forward), *(["fps"] if takes_any_name(forward) else [])}
        if conditions and "conditions" not in self._inputs:
            raise UserError(f"conditions: {type(model).__name__}.forward needs a parameter of that name")

    def loss(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        loss: Tensor = self.diffusion.loss(*self._problem(model, batch))
        return loss

    @property
    def loss_part_names(self) -> list[str]:
        """The bands of timesteps, if the diffusion can be asked for the loss within one."""
        if not implements(Diffusion.adapt(self.diffusion).loss_at):
            return []
        edges = (round(self.diffusion.num_timesteps * edge / BANDS) for edge in range(BANDS + 1))
        return [f"t{low}_{high}" for low, high in pairwise(edges)]

    def loss_parts(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        denoise, latents = self._problem(model, batch)
        return {
            name: self.diffusion.loss_at(
                denoise, latents, (band + torch.rand(len(latents), device=self.device)) / BANDS
            )
            for band, name in enumerate(self.loss_part_names)
        }

    def _problem(self, model: nn.Module, batch: Mapping[str, Any]) -> tuple[Denoise, Tensor]:
        """A batch's latents, and the denoiser with all that it is told of them."""
        encoded, text = self.encoders.encode(batch)
        latents = self.auto_encoder.sample_latents(encoded)
        if model.training and self.p_zero:
            text = self._drop_captions(text)
        return self._denoiser(model, text, batch["fps"], self._given(batch, encoded)), latents

    def _given(self, batch: Mapping[str, Any], encoded: Tensor) -> dict[str, Given]:
        if not self.conditioning.chosen:
            return {}
        frames = 1 + (encoded.shape[2] - 1) * self.auto_encoder.temporal_compression
        kept = self.conditioning.draw(len(encoded), frames, self.p_drop_all, self.p_keep_all)
        # Generators of their own, so that adding a condition changes no timestep and no noise. And latents
        # of their own, or a condition would give the target's posterior noise away.
        with torch.random.fork_rng([self.device] * (self.device.type == "cuda")):
            seed_torch(random.getrandbits(63), self.device)
            latents = self.auto_encoder.sample_latents(encoded)
            return self.conditioning.of_batch(kept, batch.get("frames", batch.get("video")), latents)

    def _drop_captions(self, text: TextEmbedding) -> TextEmbedding:
        null = self.encoders.null_text
        drop = torch.rand(len(text.tokens), 1, device=self.device) < self.p_zero
        mask = None if text.mask is None or null.mask is None else torch.where(drop, null.mask, text.mask)
        return TextEmbedding(torch.where(drop[..., None], null.tokens, text.tokens), mask)

    def _denoiser(
        self, model: nn.Module, text: TextEmbedding, fps: Tensor, given: Mapping[str, Given]
    ) -> Denoise:
        inputs = self._model_inputs(text, fps) | ({"conditions": given} if self.conditioning.chosen else {})

        def denoise(x: Tensor, t: Tensor) -> Tensor:
            prediction: Tensor = model(x, t, **inputs)
            if getattr(prediction, "shape", None) != x.shape:  # the loss would broadcast it in silence
                found = list(prediction.shape) if torch.is_tensor(prediction) else type(prediction).__name__
                raise UserError(f"model: should return a tensor like its input, {list(x.shape)}, not {found}")
            return prediction

        return denoise

    def _model_inputs(self, text: TextEmbedding, fps: Tensor) -> dict[str, Any]:
        inputs = {"y": text.tokens, "fps": fps, "y_mask": text.mask}
        return {name: value for name, value in inputs.items() if name in self._inputs}

    def example_inputs(self, bucket: Bucket, batch_size: int) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        """Arguments for the model with the shapes of a micro-batch, for the memory estimate."""
        x = torch.empty(batch_size, *latent_shape(self.auto_encoder, bucket), device=self.device)
        numbers = torch.ones(batch_size, device=self.device)
        return (x, numbers.long()), self._model_inputs(self.encoders.embed([""] * batch_size), numbers) | (
            {"conditions": {}} if self.conditioning.chosen else {}
        )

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
        denoise = guided(
            self._denoiser(model, self.encoders.embed(prompts), rates, given),
            self._denoiser(model, self.encoders.embed([negative] * len(prompts)), rates, given),
            self.guide_scale if guidance is None else guidance,
            self.guidance_rescale if guidance_rescale is None else guidance_rescale,
        )
        latents = self.diffusion.sample(denoise, noise.to(self.device), steps=steps, generators=generators)
        return self._decode(latents, as_float)

    def read_conditions(self, named: Mapping[str, File], bucket: Bucket) -> dict[str, Tensor]:
        return self.conditioning.of_files(named, Stretched(*bucket) if self._stretches else bucket)

    def starting_noise(self, bucket: Bucket, generators: Sequence[torch.Generator]) -> Tensor:
        shape = latent_shape(self.auto_encoder, bucket)
        return torch.stack([torch.randn(shape, generator=generator) for generator in generators])

    def bucket_for(self, frames: int | None, size: tuple[int, int] | None, fps: float | None) -> Bucket:
        """The shape to sample. What is not given comes from the slot of that length, or else the longest."""
        slot = max(self.buckets, key=lambda bucket: (bucket.frames == frames, bucket.frames))
        bucket = Bucket(frames or slot.frames, float(fps or slot.fps), *(size or (slot.width, slot.height)))
        check_shape(self.auto_encoder, self.model, bucket, "size", "frames")
        return bucket

    @torch.no_grad()
    def reconstruct(self, frames: Tensor) -> Tensor:
        """Frames as they come back from the autoencoder."""
        return self._decode(self._latents(frames))

    def _latents(self, frames: Tensor) -> Tensor:
        latents: Tensor = self.auto_encoder.sample_latents(self.encoders.encode_clips(frames))
        return latents

    def clips_to_score(
        self,
        model: nn.Module,
        batch: Mapping[str, Any],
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
        return {name: to_pixels(frames.to(self.device)) for name, frames in clips.items()} | {
            "captions": captions
        }

    def release(self) -> None:
        """Called after a preview, which needed the encoders."""
        self.encoders.park()

    def _decode(self, latents: Tensor, as_float: bool = False) -> Tensor:
        return to_frames(self.encoders.auto_encoder.fetch().decode(latents), as_float)

    def can_cache(self, dataset: object) -> bool:
        return isinstance(dataset, MediaDataset)

    def cached(self, dataset: MediaDataset, store: FileStore) -> CachedMedia:
        """`dataset`, read through the cache."""
        obstacle = None
        if isinstance(self.auto_encoder, NoAutoEncoder):
            obstacle = "the model trains on pixels"
        elif not getattr(self.auto_encoder, "per_frame", False):
            obstacle = "this autoencoder's latents depend on where a clip starts"
        elif dataset.crop == "random":
            obstacle = "each random crop has other latents"
        self.encoders.cache = Encodings(store, obstacle)
        return CachedMedia(dataset, self.encoders.cache, self._entry_bytes, self.conditioning.need_frames)

    def _entry_bytes(self) -> tuple[int, int]:
        """About the size of one frame's posterior (a mean and a variance per latent), and of one text."""
        latents = math.prod(latent_shape(self.auto_encoder, self.buckets[0]._replace(frames=1)))
        value_bytes = 2 if torch.is_autocast_enabled(self.device.type) else 4
        return 2 * latents * value_bytes, self.encoders.null_text.tokens.nbytes

    def encode(self, items: Iterable[Mapping[str, Any]]) -> None:
        """Add what `CachedMedia` found lacking to the cache."""
        self.encoders.store(items)
