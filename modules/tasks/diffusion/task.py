"""The diffusion task: its loss, and the steps from which a subclass makes another."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from ....utils.arguments import named_parameters, takes_any_name
from ....utils.config.specs import is_built_in
from ....utils.errors import UserError
from ....utils.interfaces.base import implements
from ....utils.interfaces.components import AutoEncoder, Denoise, Denoiser, Diffusion, Embedder, TextEmbedding
from ....utils.interfaces.conditions import Chosen, Given
from ....utils.interfaces.data import Bucket, CachedDataset, ClipBatch
from ....utils.registry import TASK
from ....utils.seeding import seed_torch
from ...datasets.video.media import MediaDataset
from ...pixels import NoAutoEncoder, check_buckets, latent_shape
from .conditioning import Conditioning
from .encoders import Encoders
from .generation import Generation
from .inputs import Context, bind
from .weights import loss_weights

BANDS = 4  # of timesteps, in an evaluation

Share = Annotated[float, Field(ge=0, le=1)]


@TASK.register_class("diffusion")
class DiffusionTask(Generation):
    """Trains a denoiser on a `ClipBatch`. A subclass may override `loss` alone.

    Args:
        p_zero: the chance that a caption becomes the null text, which classifier-free guidance needs.
        negative_prompt: that null text. Sampling steers away from it.
        guide_scale: the guidance that sampling uses unless told otherwise.
        guidance_rescale: from 0 to 1, how far a guided prediction is scaled back, against overexposure.
        p_drop_all, p_keep_all: the chances that a sample has none of the `conditions`, and all of them.
            Otherwise each is dropped by its own `p_drop`.
        p_first_frame: for a model that works with and without a first frame, the share of batches with one.
            Unset, it is half.
    """

    fixed_shapes = fixed_calls = takes_clips = True

    def __init__(
        self,
        model: Any,
        auto_encoder: Any,
        embedder: Any,
        diffusion: Any,
        buckets: Sequence[Bucket],
        device: torch.device,
        p_zero: Share = 0.1,
        negative_prompt: str = "",
        guide_scale: NonNegativeFloat = 9.0,
        guidance_rescale: Share = 0.0,
        conditions: Mapping[str, Chosen] | None = None,
        data: Any = None,
        p_drop_all: Share = 0.1,
        p_keep_all: Share = 0.1,
        p_first_frame: Share | None = None,
    ) -> None:
        if p_drop_all + p_keep_all > 1:
            raise UserError("task.p_keep_all: with task.p_drop_all, it adds up to more than 1")
        for key, component in {"model": model, "embedder": embedder, "diffusion": diffusion}.items():
            if component is None:
                raise UserError(f"{key}: the diffusion task needs one")
        if Embedder.adapt(embedder).takes_pictures:
            raise UserError(f"embedder: the diffusion task needs one of texts, not {type(embedder).__name__}")
        self.model, self.diffusion = Denoiser.adapt(model), Diffusion.adapt(diffusion)
        self.buckets, self.device = buckets, device
        self.auto_encoder = NoAutoEncoder() if auto_encoder is None else AutoEncoder.adapt(auto_encoder)
        use, self.p_first_frame = self.model.opening_use, 0.5 if p_first_frame is None else p_first_frame
        if p_first_frame is not None and not (use and use.is_kept):
            raise UserError(
                f"task.p_first_frame: this model {'always' if use else 'never'} starts from a picture"
            )
        if self.model.embeds_guidance and (guidance_rescale or (negative_prompt and not p_zero)):
            key = "guidance_rescale" if guidance_rescale else "negative_prompt"
            raise UserError(
                f"task.{key}: this model takes its guidance as an input, and makes no second pass"
            )
        self.encoders = Encoders(self.auto_encoder, embedder, negative_prompt, device, use)
        if use and "first_frame" in (conditions or ()):
            raise UserError("conditions: the model takes a first frame itself; leave first_frame out")
        self.p_zero, self.negative_prompt, self.guide_scale = p_zero, negative_prompt, guide_scale
        self.guidance_rescale = guidance_rescale
        stretches = data is not None and data.dataset.get("crop") == "stretch"
        self.conditioning = Conditioning(conditions or {}, self.encoders.latents, device, stretches)
        self.p_drop_all, self.p_keep_all = p_drop_all, p_keep_all
        longest = max(bucket.frames for bucket in buckets)
        if idle := self.conditioning.chosen.keys() - self.conditioning.usable(longest):
            raise UserError(f"conditions: {min(idle)} needs longer clips than data.frame_lens has")
        check_buckets(self.auto_encoder, self.model, buckets)
        self.model.check_diffusion(self.diffusion)
        if conditions and "conditions" not in named_parameters(type(model).forward):
            raise UserError(f"conditions: {type(model).__name__}.forward needs a parameter of that name")

    def loss(
        self, model: nn.Module, batch: ClipBatch, step: int | None = None
    ) -> Tensor | Mapping[str, Tensor]:
        latents, context = self.prepare(model, batch)
        given = self._weighting(self.diffusion.loss, context)
        if self.model.timestep_experts():
            given["t"], context = self.draw_timesteps(model, latents, context, step)
        loss: Tensor = self.diffusion.loss(self.denoiser(model, context), latents, **given)
        return loss

    def draw_timesteps(
        self, model: nn.Module, latents: Tensor, context: Context, step: int | None
    ) -> tuple[Tensor, Context]:
        """Timesteps to train on. With experts, the context names the one whose turn it is."""
        if not (experts := self.model.timestep_experts()):
            return self.diffusion.draw_timesteps(latents), context
        trained = [index for index, expert in enumerate(experts) if expert.is_trained]
        if model.training and step is not None:
            # Each has one update of a round. In a fixed order, it might always meet the same slots.
            turn = random.Random(step // len(trained)).sample(trained, len(trained))[step % len(trained)]
            trained, context = [turn], context._replace(expert=turn)
        low, high = min(experts[i].low for i in trained), max(experts[i].high for i in trained)
        return self.diffusion.draw_between(latents, low, high), context

    def encoded(self, batch: ClipBatch) -> ClipBatch:
        if not is_built_in(type(self)):  # a plugin's loss may change the frames or the captions first
            return batch
        return self.encoders.encoded(batch, self.conditioning.need_frames)

    def prepare(self, model: nn.Module, batch: ClipBatch) -> tuple[Tensor, Context]:
        """A batch's latents, and what a denoiser is told of them. If `model` trains, captions are dropped."""
        use = self.model.opening_use
        opens = use is not None and (not use.is_kept or random.random() < self.p_first_frame)
        with self.encoders.auto_encoder.staying():
            encoded = self.encoders.clips(batch)
            opening = self.encoders.openings(batch) if opens and encoded.shape[2] > 1 else None
        text, latents = self.encoders.captions(batch), self.auto_encoder.sample_latents(encoded)
        if model.training and self.p_zero:
            text = self._drop_captions(text)
        weights = loss_weights(batch.get("loss_mask"), latents, bool(use and use.is_kept and opening))
        return latents, Context(text, batch["fps"], self._given(batch, encoded), opening, weights=weights)

    def _weighting(self, loss: Callable[..., Tensor], context: Context) -> dict[str, Tensor]:
        if context.weights is None:
            return {}
        if not ("weights" in named_parameters(loss) or takes_any_name(loss)):
            raise UserError(
                f"diffusion: for a loss mask or a kept first frame, its {loss.__name__} needs weights"
            )
        return {"weights": context.weights}

    def denoiser(self, network: nn.Module, context: Context, guidance: float = 1.0) -> Denoise:
        """Any network as `(x_t, t) -> prediction`. `guidance` steers it away from the null text."""
        if guidance == 1:
            return bind(network, context, self.model)
        null = self.encoders.null_text.map(Tensor.expand_as, context.text)
        return self.steered(network, context, null, guidance, self.guidance_rescale)

    def _drop_captions(self, text: TextEmbedding) -> TextEmbedding:
        null = self.encoders.null_text
        drop = torch.rand(len(text.tokens), device=self.device) < self.p_zero
        return text.map(
            lambda own, other: torch.where(drop.view(-1, *[1] * (own.ndim - 1)), other, own), null
        )

    def _given(self, batch: ClipBatch, encoded: Tensor) -> dict[str, Given] | None:
        if not self.conditioning.chosen:
            return None
        frames = 1 + (encoded.shape[2] - 1) * self.auto_encoder.temporal_compression
        kept = self.conditioning.draw(len(encoded), frames, self.p_drop_all, self.p_keep_all)
        # Generators of their own, so that adding a condition changes no timestep and no noise. And latents
        # of their own, or a condition would give the target's posterior noise away.
        with torch.random.fork_rng([self.device] * (self.device.type == "cuda")):
            seed_torch(random.getrandbits(63), self.device)
            latents = self.auto_encoder.sample_latents(encoded)
            return self.conditioning.of_batch(kept, batch.get("frames", batch.get("video")), latents)

    @property
    def loss_part_names(self) -> Sequence[str]:  # type: ignore[override]
        """The bands of timesteps, if the diffusion can be asked for the loss within one."""
        edges = (round(self.diffusion.num_timesteps * edge / BANDS) for edge in range(BANDS + 1))
        return [f"t{low}_{high}" for low, high in pairwise(edges) if implements(self.diffusion.loss_at)]

    def loss_parts(self, model: nn.Module, batch: ClipBatch) -> dict[str, Tensor]:
        latents, context = self.prepare(model, batch)
        denoise, parts = self.denoiser(model, context), {}
        given = self._weighting(self.diffusion.loss_at, context)
        for band, name in enumerate(self.loss_part_names):
            levels = (band + torch.rand(len(latents), device=self.device)) / BANDS
            parts[name] = self.diffusion.loss_at(denoise, latents, levels, **given)
        return parts

    def example_inputs(self, bucket: Bucket, batch_size: int) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        x = torch.empty(batch_size, *latent_shape(self.auto_encoder, bucket), device="meta")
        ones = torch.ones(batch_size, device=self.device)
        context = Context(
            self.encoders.example_text(batch_size),
            ones,
            {} if self.conditioning.chosen else None,
            self.encoders.example_opening(x) if bucket.frames > 1 else None,
            expert=next((i for i, each in enumerate(self.model.timestep_experts()) if each.is_trained), None),
        )
        return (x, ones.long()), context.arguments(type(self.model))

    def can_cache(self, dataset: object) -> bool:
        return isinstance(dataset, MediaDataset)

    def cached(self, dataset: MediaDataset, store: Any) -> CachedDataset:
        # The first release cached no windows, and a plugin that was written for it may count on their frames.
        with_video = not (is_built_in(type(self)) or self.auto_encoder.per_frame)
        return self.encoders.cached(dataset, store, self.conditioning.need_frames, with_video)

    def encode(self, items: Iterable[Mapping[str, Any]]) -> None:
        assert self.encoders.writer is not None
        self.encoders.writer.store(items)

    def cache_texts(self, texts: Iterable[str]) -> None:
        self.encoders.store_texts(texts)
