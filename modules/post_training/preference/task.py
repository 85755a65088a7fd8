"""The task `preference`."""

import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.interfaces.data import Bucket, ClipBatch, Dataset
from ....utils.registry import TASK
from ....utils.seeding import seed_globally
from ...datasets.prompts import PromptDataset
from ...datasets.video.clips import Clips
from ...diffusion.process import Process, weighted_mean
from ...pixels import latent_shape
from ...tasks.diffusion.inputs import Context
from ..base import PostTraining
from ..inheritance import section
from .data import suited_data
from .objective import Fit, preference_loss
from .rewards import Reward

log = logging.getLogger(__name__)

REWARD_STEPS = 10
NO_PAIRS = (
    "has no pairs. Give listings with the columns caption, chosen and rejected (and 'layout: pairs' if one "
    "has another file column too), or name a task.reward"
)

Side = tuple[Tensor, Context]  # the latents of one clip of each pair


@TASK.register_class("preference")
class Preference(PostTraining):
    """Direct preference optimisation, against the model as it was at the start.

    Args:
        reward: a `REWARD` type or spec. With one, the run samples two clips for each caption, and prefers
            the one with the higher score. Without, the data must be pairs.
        beta: scales the margin. The higher it is, the sooner a pair counts as learnt.
        anchor: the weight of a pull towards the reference's predictions. 0 gives the papers' loss.
        reward_steps: the sampling steps of those clips. Unset, they are the diffusion's, but at most 10.
    """

    def __init__(
        self,
        reward: str | dict[str, Any] | None = None,
        beta: PositiveFloat = 10.0,
        anchor: NonNegativeFloat = 0.3,
        reward_steps: PositiveInt | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        if not isinstance(self.diffusion, Process):
            raise UserError("diffusion.type: the task 'preference' needs GaussianDiffusion or FlowMatching")
        if reward is None and reward_steps:
            raise UserError("task.reward_steps: has no use without task.reward")
        self.beta, self.anchor = beta, anchor
        self.reward = None if reward is None else Reward(reward, self.device)
        self.reward_steps = reward_steps or min(REWARD_STEPS, self.diffusion.sample_steps)
        self.loss_term_names = ("accuracy", "margin", "drift", *("reward", "ties") * bool(self.reward))
        if reward_steps:
            self.diffusion.sampling_levels(reward_steps)  # it refuses a number that it cannot take

    @classmethod
    def adjusted_defaults(cls, defaults: dict[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
        has_reward = section(recipe, "task").get("reward") is not None
        return defaults | {
            "data": suited_data(section(defaults, "data"), section(recipe, "data"), has_reward)
        }

    def check_data(self, dataset: Dataset) -> None:
        is_prompts = isinstance(dataset, PromptDataset)
        if self.reward is None:
            if is_prompts or (isinstance(dataset, Clips) and not dataset.has_pairs):
                raise UserError(f"data.path: {NO_PAIRS}")
            return
        if (least := self.reward.min_frames) > max(bucket.frames for bucket in self.buckets):
            raise UserError(f"task.reward: needs clips of {least} frames, and data.frame_lens has none")
        if is_prompts and any(self.needs_picture(bucket.frames) for bucket in self.buckets):
            raise UserError("data.path: this model starts from a picture, so give clips and not prompts")
        if self.device.type != "meta":
            self.reward.load()
            if isinstance(dataset, Clips) and dataset.has_pairs:
                log.warning("The pairs of data.path give only their captions, since there is a task.reward")

    def loss(self, model: nn.Module, batch: ClipBatch, step: int | None = None) -> dict[str, Tensor]:
        if self.reward is None:
            sides, logged = self._listed(model, batch), {}
            order = torch.ones(len(batch["caption"]), device=self.device)
        else:
            sides, scores = self._sampled(model, batch, self.reward)
            lead = scores[0] - scores[1]
            order = lead.sign() + 0 * lead  # a score that is not finite spoils the loss, and so is noticed
            logged = {"reward": scores, "ties": 1 - order.abs()}
        latents, context = sides[0]
        t, context = self.draw_timesteps(model, latents, context, step)
        noise, seed = self.diffusion.draw_noise(latents), random.getrandbits(63)
        first, second = (
            self._fit(model, own, told._replace(expert=context.expert), t, noise, seed) for own, told in sides
        )
        return preference_loss(first, second, order, self.beta, self.anchor) | logged

    def _fit(
        self, model: nn.Module, latents: Tensor, context: Context, t: Tensor, noise: Tensor, seed: int
    ) -> Fit:
        """All passes have one seed and one mode, and so the same dropout masks."""
        predictions = []

        def error_of(network: nn.Module) -> Tensor:
            def denoise(x: Tensor, shown: Tensor) -> Tensor:
                predictions.append(self.denoiser(network, context)(x, shown))
                return predictions[-1]

            seed_globally(seed, self.device)
            error: Tensor = self.diffusion.loss(denoise, latents, t=t, noise=noise, weights=context.weights)
            return error

        with torch.no_grad(), _in_mode(self.teacher, model.training):
            reference = error_of(self.teacher)
        gain = reference - error_of(model)
        theirs, own = predictions
        return Fit(gain, weighted_mean((own.float() - theirs.float()).square(), context.weights))

    def _listed(self, model: nn.Module, batch: ClipBatch) -> list[Side]:
        """With one seed, both sides lose the same captions and conditions."""
        if "rejected" not in batch:
            raise UserError(f"data.{'path' if model.training else 'val_path or data.test_path'}: {NO_PAIRS}")
        seed, sides = random.getrandbits(63), []
        for side in (batch, batch["rejected"]):
            seed_globally(seed, self.device)
            sides.append(self.prepare(model, side))
        return sides

    @torch.no_grad()
    def _sampled(self, model: nn.Module, batch: ClipBatch, reward: Reward) -> tuple[list[Side], Tensor]:
        """Two clips for each caption, from the model as it now is, and their scores `[2, batch]`."""
        with _in_mode(model, training=False):
            like, context = self._request(model, batch)
            denoise = self.denoiser(model, context, self.guide_scale)
            starts = torch.randn(2, *like, device=self.device)
            made = [self.diffusion.sample(denoise, noise, steps=self.reward_steps) for noise in starts]
        if context.opening and self.model.opening_use.is_kept:
            made = [torch.cat([context.opening.latents, own[:, :, 1:]], dim=2) for own in made]
        with self.encoders.auto_encoder.working() as auto_encoder:
            clips = torch.cat([auto_encoder.decode(own).float().clamp(-1, 1) for own in made])
        if model.training and self.p_zero:
            context = context._replace(text=self._drop_captions(context.text))
        return [(own, context) for own in made], reward(clips, [*batch["caption"]] * 2).view(2, -1)

    def _request(self, model: nn.Module, batch: Any) -> tuple[Sequence[int], Context]:
        """The shape of the latents to sample. Real clips give theirs, a first frame and any conditions."""
        if "bucket" not in batch:
            latents, context = self.prepare(model, batch | {"loss_mask": None})
            return latents.shape, context
        shape = len(batch["caption"]), *latent_shape(self.auto_encoder, batch["bucket"])
        return shape, Context(
            self.encoders.captions(batch), batch["fps"], {} if self.conditioning.chosen else None
        )

    def encoded(self, batch: ClipBatch) -> ClipBatch:
        if "bucket" in batch:
            return batch
        encoded = super().encoded(batch)
        return {**encoded, "rejected": super().encoded(batch["rejected"])} if "rejected" in batch else encoded

    def loss_parts(self, model: nn.Module, batch: ClipBatch) -> dict[str, Tensor]:
        """The plain denoising loss of the chosen clips, or of the real ones."""
        return {} if "bucket" in batch else super().loss_parts(model, batch)

    def example_inputs(self, bucket: Bucket, batch_size: int) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        """The backward pass needs the activations of both sides."""
        return super().example_inputs(bucket, 2 * batch_size)


@contextmanager
def _in_mode(network: nn.Module, training: bool) -> Iterator[None]:
    before = {module: module.training for module in network.modules()}
    network.train(training)
    try:
        yield
    finally:
        for module, mode in before.items():
            module.training = mode
