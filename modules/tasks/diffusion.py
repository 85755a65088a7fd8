"""Text-conditioned diffusion, on latents or on pixels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from ...utils.arguments import named_parameters, takes_any_name
from ...utils.cache import CacheStore
from ...utils.errors import UserError
from ...utils.interfaces.components import Denoise, TextEmbedding
from ...utils.interfaces.data import Bucket
from ...utils.registry import TASK
from ..datasets.cached import CachedMedia
from ..datasets.encodings import Encodings
from ..datasets.media import MediaDataset
from ..diffusion.guidance import guided
from .encoders import Encoders
from .pixels import NoAutoEncoder, check_buckets, check_shape, latent_shape, to_frames


@TASK.register_class("diffusion")
class DiffusionTask:
    """A batch has `video` (uint8 `[batch, frames, height, width, 3]`), `caption` and `fps`.

    Args:
        p_zero: the chance that a caption becomes the null text, which classifier-free guidance needs.
        negative_prompt: that null text. Sampling steers away from it.
        guide_scale: the guidance that sampling uses unless told otherwise.
        guidance_rescale: from 0 to 1, how far a guided prediction is scaled back, against overexposure.
    """

    fixed_shapes = True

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
    ) -> None:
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
        check_buckets(self.auto_encoder, model, buckets)
        if trained := getattr(model, "trained_schedule", None):
            trained.require(diffusion)
        # A plugin's denoiser is given only the optional inputs that it names.
        forward = type(model).forward
        self._inputs = {"y", *named_parameters(forward), *(["fps"] if takes_any_name(forward) else [])}

    def loss(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        encoded, text = self.encoders.encode(batch)
        latents = self.auto_encoder.sample_latents(encoded)
        if model.training and self.p_zero:
            text = self._drop_captions(text)
        loss: Tensor = self.diffusion.loss(self._denoiser(model, text, batch["fps"]), latents)
        return loss

    def _drop_captions(self, text: TextEmbedding) -> TextEmbedding:
        null = self.encoders.null_text
        drop = torch.rand(len(text.tokens), 1, device=self.device) < self.p_zero
        mask = None if text.mask is None or null.mask is None else torch.where(drop, null.mask, text.mask)
        return TextEmbedding(torch.where(drop[..., None], null.tokens, text.tokens), mask)

    def _denoiser(self, model: nn.Module, text: TextEmbedding, fps: Tensor) -> Denoise:
        conditions = self._conditions(text, fps)

        def denoise(x: Tensor, t: Tensor) -> Tensor:
            prediction: Tensor = model(x, t, **conditions)
            if getattr(prediction, "shape", None) != x.shape:  # the loss would broadcast it in silence
                found = list(prediction.shape) if torch.is_tensor(prediction) else type(prediction).__name__
                raise UserError(f"model: should return a tensor like its input, {list(x.shape)}, not {found}")
            return prediction

        return denoise

    def _conditions(self, text: TextEmbedding, fps: Tensor) -> dict[str, Tensor | None]:
        inputs = {"y": text.tokens, "fps": fps, "y_mask": text.mask}
        return {name: value for name, value in inputs.items() if name in self._inputs}

    def example_inputs(self, bucket: Bucket, batch_size: int) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        """Arguments for the model with the shapes of a micro-batch, for the memory estimate."""
        x = torch.empty(batch_size, *latent_shape(self.auto_encoder, bucket), device=self.device)
        numbers = torch.ones(batch_size, device=self.device)
        return (x, numbers.long()), self._conditions(self.encoders.embed([""] * batch_size), numbers)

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
    ) -> Tensor:
        """uint8 `[prompts, frames, height, width, 3]`. Each clip's noise comes from its own seed."""
        bucket = self.bucket_for(frames, size, fps)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        noise = self.starting_noise(bucket, generators)
        if noise_offset:  # as in training, one draw per channel and frame
            offsets = [torch.randn(*noise.shape[1:3], 1, 1, generator=g) for g in generators]
            noise += noise_offset * torch.stack(offsets)
        rates = torch.full((len(prompts),), bucket.fps, device=self.device)
        negative = self.negative_prompt if negative_prompt is None else negative_prompt
        denoise = guided(
            self._denoiser(model, self.encoders.embed(prompts), rates),
            self._denoiser(model, self.encoders.embed([negative] * len(prompts)), rates),
            self.guide_scale if guidance is None else guidance,
            self.guidance_rescale if guidance_rescale is None else guidance_rescale,
        )
        latents = self.diffusion.sample(denoise, noise.to(self.device), steps=steps, generators=generators)
        return self._decode(latents, as_float)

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
        return self._decode(self.auto_encoder.sample_latents(self.encoders.encode_clips(frames)))

    def release(self) -> None:
        """Called after a preview, which needed the encoders."""
        self.encoders.park()

    def _decode(self, latents: Tensor, as_float: bool = False) -> Tensor:
        return to_frames(self.encoders.auto_encoder.fetch().decode(latents), as_float)

    def can_cache(self, dataset: object) -> bool:
        return isinstance(dataset, MediaDataset)

    def cached(self, dataset: MediaDataset, store: CacheStore) -> CachedMedia:
        """`dataset`, read through the cache."""
        obstacle = None
        if isinstance(self.auto_encoder, NoAutoEncoder):
            obstacle = "the model trains on pixels"
        elif not getattr(self.auto_encoder, "per_frame", False):
            obstacle = "this autoencoder's latents depend on where a clip starts"
        elif dataset.crop == "random":
            obstacle = "each random crop has other latents"
        self.encoders.cache = Encodings(store, obstacle)
        return CachedMedia(dataset, self.encoders.cache, self._entry_bytes)

    def _entry_bytes(self) -> tuple[int, int]:
        """About the size of one frame's posterior (a mean and a variance per latent), and of one text."""
        latents = math.prod(latent_shape(self.auto_encoder, self.buckets[0]._replace(frames=1)))
        value_bytes = 2 if torch.is_autocast_enabled(self.device.type) else 4
        return 2 * latents * value_bytes, self.encoders.null_text.tokens.nbytes

    def encode(self, items: Iterable[Mapping[str, Any]]) -> None:
        """Add what `CachedMedia` found lacking to the cache."""
        self.encoders.store(items)
