"""Rewards: how one is called and checked, and the built-in ones."""

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....utils.arguments import named_parameters
from ....utils.devices import to_device
from ....utils.errors import UserError, suggest
from ....utils.registry import REWARD
from ....utils.seeding import keeping_generators, seed_globally
from ...metrics.clips import AmountOfMotion, ClipSimilarity

KEY = REWARD.key
INPUTS = ("clips", "captions")


class Reward:
    """The function or class that `task.reward` selects. A class is built by `load`, which sampling spares."""

    def __init__(self, spec: str | Mapping[str, Any], device: torch.device) -> None:
        self._spec = {"type": spec} if isinstance(spec, str) else dict(spec)
        self._name, self._device = self._spec.get("type"), device
        self._score: Callable[..., Any] | None = None
        self._target = target = REWARD.target(self._spec)
        if taken := [name for name in INPUTS if name in self._spec]:
            raise UserError(f"{KEY}.{taken[0]}: is given by the task. Remove it")
        parameters = _call_parameters(target) if inspect.isclass(target) else named_parameters(target)
        if "clips" not in parameters:
            raise UserError(f"{KEY}: {self._name} should take `clips`, and `captions` if it needs them")
        self._inputs = [name for name in INPUTS if name in parameters]
        for name, parameter in parameters.items() if inspect.isclass(target) else ():
            if name not in INPUTS and parameter.default is parameter.empty:
                raise UserError(f"{KEY}: {self._name} is called with no '{name}'. {suggest(name, INPUTS)}")
        self._arguments = REWARD.check(self._spec, offered=() if inspect.isclass(target) else INPUTS)

    @property
    def min_frames(self) -> int:
        """Shorter clips all tie."""
        return AmountOfMotion.min_frames if self._target is motion else 1

    def load(self) -> Callable[..., Any]:
        if self._score is None and inspect.isclass(self._target):
            with keeping_generators():  # it has the same weights on every rank, and after a resume
                seed_globally(0)
                built: Any = self._target(**self._arguments)
            if isinstance(built, nn.Module):
                built.requires_grad_(False).eval().to(self._device)
            self._score = built
        return self._score or partial(self._target, **self._arguments)

    @torch.no_grad()
    def __call__(self, clips: Tensor, captions: Sequence[str]) -> Tensor:
        """A score for each clip, on the device. One that was made there is not checked for being finite."""
        inputs = {"clips": clips, "captions": list(captions)}
        with torch.autocast(self._device.type, enabled=False):  # half precision would tie close scores
            result = self.load()(**{name: inputs[name] for name in self._inputs})
        wanted = f"{KEY}: {self._name} should give one number for each of {len(clips)} clips"
        try:
            scores = result if isinstance(result, Tensor) else torch.tensor([*map(float, result)])
        except (TypeError, ValueError):
            raise UserError(f"{wanted}, not {reprlib.repr(result)}") from None
        if scores.shape not in ((len(clips),), (len(clips), 1)):
            raise UserError(f"{wanted}, not a result of the shape {list(scores.shape)}")
        scores = scores.flatten().float()
        if scores.is_cpu and len(bad := (~scores.isfinite()).nonzero()):
            row = int(bad[0])
            raise UserError(f"{KEY}: {self._name} gave {scores[row]:g} for a clip of {captions[row]!r}")
        return to_device(scores, self._device)


def _call_parameters(kind: type) -> dict[str, inspect.Parameter]:
    method = kind.forward if issubclass(kind, nn.Module) else inspect.getattr_static(kind, "__call__", None)
    return dict(list(named_parameters(method).items())[1:]) if inspect.isfunction(method) else {}


@REWARD.register_function()
def motion(clips: Tensor, target: float | None = None) -> Tensor:
    """The mean length of a clip's optical flow, in pixels per frame.

    Args:
        target: the amount to come near. Unset, more is better.
    """
    if clips.shape[2] < AmountOfMotion.min_frames:  # pictures tie
        return clips.new_zeros(len(clips))
    amount = AmountOfMotion().measure(clips)
    return amount if target is None else -(amount - target).abs()


@REWARD.register_class("clip_similarity")
class CaptionSimilarity(ClipSimilarity):
    """The cosine between CLIP's embeddings of a clip's caption and of its frames.

    Args:
        pretrained: a CLIP model's hub name or transformers folder.
    """

    key = f"{KEY}.pretrained"

    def forward(self, clips: Tensor, captions: list[str]) -> Tensor:
        return self.measure(clips, captions)
